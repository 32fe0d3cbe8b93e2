"""A send as a row of the SQLite ledger."""

import json
from functools import lru_cache
from typing import Any

from agent_spend._accounting.record import Labels, build
from agent_spend._accounting.totals import Settlement
from agent_spend._ledger.store import Row

SEND_VALUES = "?, ?, ?, nullif(?, ''), ?, ?, ?, ?, nullif(?, ''), ?, ?"
"""The placeholders for what `encode` returns."""

_DECODER = json.JSONDecoder()


def encode(row: Row, settlement: Settlement) -> tuple[object, ...]:
    """`row.settled`, in integers and strings: None and bool take `sqlite3` five times as long."""
    labels, weights = _to_json(row.labels, *row.weights.items())
    return (
        row.ended_ns,
        row.runtime,
        row.session_id,
        row.phase or "",
        labels,
        weights,
        row.outcome,
        1 if row.unprompted else 0,
        row.reason or (settlement.reason if settlement.no_baseline else ""),
        1 if row.estimated or settlement.estimated else 0,
        settlement.cost,
    )


def decode(found: tuple[Any, ...]) -> Row:
    at, runtime, session, phase, labels, weights, outcome, unasked, reason, estimated, cost = found
    labels, weights = _labels(labels), _from_json(weights)
    unasked, estimated = unasked != 0, estimated != 0
    fields = at, runtime, session, phase, labels, weights, outcome, unasked, reason, estimated, cost
    return build(Row, fields)


@lru_cache(maxsize=1024)
def _to_json(labels: Labels, *weights: tuple[str, int]) -> list[str]:
    return [json.dumps(dict(pairs), separators=(",", ":")) for pairs in (labels, weights)]


@lru_cache(maxsize=4096)
def _from_json(encoded: str) -> Any:
    return _DECODER.raw_decode(encoded)[0]  # half the time of `json.loads`


@lru_cache(maxsize=4096)
def _labels(encoded: str) -> Labels:
    return tuple(json.loads(encoded).items())
