"""A send as a row of the SQLite ledger."""

import json
from functools import lru_cache
from typing import Any

from agent_spend._accounting.record import Labels, build
from agent_spend._ledger.store import Row

SEND_VALUES = ", ".join("?" * len(Row._fields))
"""The placeholders for what `encode` returns."""

_from_json = lru_cache(maxsize=4096)(json.JSONDecoder().decode)


def encode(row: Row) -> tuple[object, ...]:
    """Flags go as integers, which `sqlite3` binds without a search for an adapter."""
    labels, weights = _to_json(row.labels, *row.weights.items())
    flags = int(row.unprompted), row.reason, int(row.estimated)
    return (*row[:4], labels, weights, row.outcome, *flags, row.cost)


def decode(found: tuple[Any, ...]) -> Row:
    at, runtime, session, phase, labels, weights, outcome, unasked, reason, estimated, cost = found
    labels, weights = _labels(labels), _from_json(weights)
    unasked, estimated = bool(unasked), bool(estimated)
    fields = at, runtime, session, phase, labels, weights, outcome, unasked, reason, estimated, cost
    return build(Row, fields)


@lru_cache(maxsize=1024)
def _to_json(labels: Labels, *weights: tuple[str, int]) -> list[str]:
    return [json.dumps(dict(pairs), separators=(",", ":")) for pairs in (labels, weights)]


@lru_cache(maxsize=4096)
def _labels(encoded: str) -> Labels:
    return tuple(json.loads(encoded).items())
