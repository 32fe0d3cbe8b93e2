"""Puts a send on counters that cannot fall, while its cost is still changing.

Each export adds what the send has spent since the last. When the runtime's own figure arrives,
only the rest is added, and the estimated dollars that it agrees with are counted as confirmed.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from agent_spend._model.record import Record, split

ByModel = Mapping[str, int]

_NONE: Mapping[str, Any] = {}

TOKEN_TYPES = ("input", "output", "cache_read", "cache_write")


class Amounts(NamedTuple):
    """What the counters have of a send, or are to be given. Money is in nanodollars."""

    reported: ByModel = _NONE
    estimated: ByModel = _NONE
    confirmed: ByModel = _NONE
    tokens: Mapping[str, ByModel] = _NONE
    """By `TOKEN_TYPES`."""
    whole: bool = False
    """The send itself is counted, and so all of its cost."""

    def plus(self, more: "Amounts") -> "Amounts":
        return Amounts(
            _added(self.reported, more.reported),
            _added(self.estimated, more.estimated),
            _added(self.confirmed, more.confirmed),
            {k: _added(self.tokens.get(k, {}), more.tokens.get(k, {})) for k in TOKEN_TYPES},
            self.whole or more.whole,
        )


class DeliveryProgress(NamedTuple):
    """How much of a pending send has been delivered. The ledger stores it as JSON."""

    counted: Amounts = Amounts()
    span: bool = False
    first: bool = False
    """It is the first send on its process's counters, and no export of those is known to have
    arrived. Recovery can then repeat that export as the same instance, which counts once."""
    phase_outcome: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.span and self.counted.whole

    def dumps(self) -> str:
        fields = self._asdict() | self.counted._asdict() | {"counted": None}
        return json.dumps({name: value for name, value in fields.items() if value})

    @classmethod
    def loads(cls, text: str | None) -> Self:
        found = json.loads(text or "{}")
        counted = Amounts(**{name: found[name] for name in Amounts._fields if name in found})
        return cls(counted, **{name: found[name] for name in cls._fields if name in found})


def increase(counted: Amounts, record: Record, *, ended: bool) -> Amounts:
    """Return what is still to be added. A negative amount comes off a later increase."""
    if counted.whole:
        return Amounts()
    rest = _rest(_added(counted.reported, counted.estimated), record.cost_by_model)
    excess = any(amount < 0 for amount in rest.values())
    as_estimate = bool(counted.estimated) if excess else record.estimated
    confirmed = _NONE
    if ended and counted.estimated and not record.estimated:
        agreed = max(0, (record.cost or 0) - sum(counted.reported.values()))
        confirmed = split(min(agreed, sum(counted.estimated.values())), counted.estimated)
    tokens = {
        kind: _rest(counted.tokens.get(kind, {}), _tokens(record, kind)) for kind in TOKEN_TYPES
    }
    return Amounts(
        {} if as_estimate else rest, rest if as_estimate else {}, confirmed, tokens, ended
    )


def _rest(before: ByModel, now: ByModel) -> ByModel:
    """Subtract by the sums, since a request and a total can spell one model in two ways."""
    if not before:
        return now
    rest = sum(now.values()) - sum(before.values())
    changes = _added(now, {model: -amount for model, amount in before.items()})
    if rest > 0:
        return split(rest, {model: change for model, change in changes.items() if change > 0})
    if rest < 0:
        excess = split(-rest, {model: -change for model, change in changes.items() if change < 0})
        return {model: -amount for model, amount in excess.items()}
    return {}


def _tokens(record: Record, kind: str) -> ByModel:
    field = "uncached" if kind == "input" else kind
    counts = {model: getattr(tokens, field) for model, tokens in record.tokens_by_model.items()}
    return {model: count for model, count in counts.items() if count}


def _added(one: ByModel, other: ByModel) -> ByModel:
    return {model: one.get(model, 0) + other.get(model, 0) for model in {**one, **other}}
