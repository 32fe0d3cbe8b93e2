"""Holds the events of one send, and counts a request once however often it is reported.

Between sends the ledger does that, by giving each request's key to one send only.

A pending send's events are stored as JSON *notes*, for the process that may have to finish it.
Another release may read them, so fields go by name, and one that is unknown is ignored.
"""

import json
from bisect import bisect
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, get_args

from agent_spend._model.events import (
    Charge,
    Event,
    Nested,
    Numbered,
    SendTotal,
    SessionTotal,
    Started,
    Trace,
    Unmetered,
)
from agent_spend._model.record import Tokens
from agent_spend._model.tally import QUARTER_HOUR_NS
from agent_spend._model.totals import MAX_SEND_COST

_PLACE = attrgetter("place")
_KINDS = {kind.__name__: kind for kind in get_args(Event)}


class SendEvents:
    """Events must be added in the order of their places."""

    def __init__(self) -> None:
        self.charges: dict[str, Numbered] = {}
        self._others: dict[object, Numbered] = {}
        self._totals: list[tuple[int, SessionTotal]] = []
        self._sums: list[tuple[int, Charge]] = []
        self._unsummed: dict[str, tuple[int, Charge]] = {}

    def add(self, numbered: Numbered) -> Numbered | None:
        """Add an event. Return what is now kept for it, or None if it changed nothing."""
        place, event = numbered
        if isinstance(event, Charge) and event.key is not None:
            return self._add_charge(event.key, place, event)
        if isinstance(event, SessionTotal):
            self._add_total(place, event)
        key: object = event.reason if isinstance(event, Unmetered) else place
        if isinstance(event, Nested):  # a sum that only grows, so the latest is enough
            self._others.pop(key := Nested, None)
        return numbered if self._others.setdefault(key, numbered) is numbered else None

    @property
    def others(self) -> list[Numbered]:
        """All but the charges that have keys."""
        return list(self._others.values())

    def in_order(self) -> list[Event]:
        return [it.event for it in sorted([*self.charges.values(), *self.others], key=_PLACE)]

    def summed(self) -> list[Event]:
        """Return the events in order, with requests of the same kind added up.

        An open send is tallied again and again. This keeps each tally short in a long send.
        """
        totals, sums = [place for place, _ in self._totals], dict[object, tuple[int, Charge]]()
        final = [key for key, (_, charge) in self._unsummed.items() if charge.final]
        for place, charge in [*self._sums, *map(self._unsummed.pop, final)]:
            kind = bisect(totals, place), _kind(charge)
            first, before = sums.get(kind, (place, None))
            sums[kind] = min(first, place), _plus(before, charge) if before else charge
        self._sums = list(sums.values())
        charges = map(Numbered._make, [*self._sums, *self._unsummed.values()])
        return [it.event for it in sorted([*charges, *self.others], key=_PLACE)]

    def _add_charge(self, key: str, place: int, charge: Charge) -> Numbered | None:
        if (before := self.charges.get(key)) and isinstance(before.event, Charge):
            if charge.fullness <= before.event.fullness:
                return None
            place = before.place
            if key not in self._unsummed:  # a sum has the old copy, so they are all made again
                charges = self.charges.items()
                self._sums = []
                self._unsummed = {k: (at, it) for k, (at, it) in charges if isinstance(it, Charge)}
        self._unsummed[key] = place, charge
        self.charges[key] = Numbered(place, charge)
        return self.charges[key]

    def _add_total(self, place: int, total: SessionTotal) -> None:
        """Drop the previous total if it is only a step on the way from an earlier one to this."""
        if len(self._totals) >= 2:
            (_, start), (middle, step) = self._totals[-2:]
            grows = start.amount <= step.amount <= total.amount <= start.amount + MAX_SEND_COST
            alike = {it._replace(amount=0) for it in (self._totals[0][1], start, step, total)}
            if grows and len(alike) == 1 and total.start is None and not total.baseline_only:
                del self._totals[-1], self._others[middle]
        self._totals.append((place, total))


def _kind(it: Charge) -> object:
    """Return a value that is equal for the charges which a tally and a report treat alike."""
    if not 0 <= (it.cost or 0) <= MAX_SEND_COST:
        return it.key
    rest = it._replace(key=None, at_ns=it.at_ns // QUARTER_HOUR_NS, tokens=None, cost=None)
    return rest, it.tokens is None, it.cost is None, not it.cost


def _plus(one: Charge, other: Charge) -> Charge:
    return one._replace(
        at_ns=max(one.at_ns, other.at_ns),
        tokens=one.tokens and other.tokens and one.tokens.plus(other.tokens),
        cost=one.cost and other.cost and one.cost + other.cost,
    )


def write_notes(started: Started, events: Iterable[Numbered]) -> str:
    entries = [(place, type(event).__name__, _fields(event)) for place, event in events]
    return json.dumps({"started": _fields(started), "facts": entries}, separators=(",", ":"))


def read_notes(notes: str) -> tuple[Started, list[Numbered]]:
    found = json.loads(notes)
    started: Started = _make(Started, found["started"])
    started = started._replace(
        labels=tuple((name, value) for name, value in started.labels),
        trace=started.trace and Trace(*started.trace),
    )
    known = (entry for entry in found["facts"] if entry[1] in _KINDS)
    return started, [Numbered(place, _make(_KINDS[kind], fields)) for place, kind, fields in known]


def _fields(value: Event | Started) -> dict[str, Any]:
    if isinstance(value, SendTotal):
        return {"parts": [_fields(part) for part in value.parts]}
    defaults = value._field_defaults
    return {k: v for k, v in value._asdict().items() if k not in defaults or v != defaults[k]}


def _make(kind: Any, fields: dict[str, Any]) -> Any:
    if kind is SendTotal:
        return SendTotal(tuple(_make(Charge, part) for part in fields["parts"]))
    if kind is Charge and fields.get("tokens"):
        fields["tokens"] = Tokens(*fields["tokens"])
    return kind(**{name: value for name, value in fields.items() if name in kind._fields})
