"""A send as a row of the SQLite ledger."""

import json
from functools import lru_cache
from typing import Any

from agent_spend._accounting.record import Labels
from agent_spend._accounting.totals import Settlement
from agent_spend._ledger.store import Row

SEND_VALUES = "?, ?, ?, nullif(?, ''), ?, ?, ?, ?, nullif(?, ''), ?, ?"
"""The placeholders for what `encode` returns."""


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
    fields = list(found)
    fields[4], fields[5] = _labels(found[4]), _from_json(found[5])
    fields[7], fields[9] = bool(found[7]), bool(found[9])
    return Row._make(fields)


@lru_cache(maxsize=1024)
def _to_json(labels: Labels, *weights: tuple[str, int]) -> list[str]:
    return [json.dumps(dict(pairs), separators=(",", ":")) for pairs in (labels, weights)]


@lru_cache(maxsize=4096)
def _from_json(encoded: str) -> Any:
    return json.loads(encoded)


@lru_cache(maxsize=4096)
def _labels(encoded: str) -> Labels:
    return tuple(json.loads(encoded).items())
