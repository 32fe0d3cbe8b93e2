"""Adds up the ledger's rows by day, session, runtime, model, phase or label."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import date, datetime
from functools import cache
from typing import NamedTuple

from agent_spend._accounting.record import Labels, split
from agent_spend._ledger.store import Row

Key = tuple[str | None, ...]

_QUARTER_HOUR_NS = 900 * 10**9


@dataclass(slots=True)
class Total:
    """Money is in nanodollars."""

    known: int = 0
    estimated: int = 0
    sends: int = 0
    unmetered: int = 0
    lower_bound: bool = False
    """Some spend may be missing. Unprompted spend can cause that without being a send."""

    @property
    def cost(self) -> int | None:
        """None if nothing is known of spend that there may have been."""
        return None if self.lower_bound and not self.known else self.known

    def add(self, row: Row, cost: int | None) -> None:
        if cost:
            self.known += cost
            if row.estimated:
                self.estimated += cost
        if not row.unprompted:
            self.sends += 1
        if row.reason or cost is None:
            self.lower_bound = True
            self.unmetered += not row.unprompted


class Grouping(NamedTuple):
    name: str
    """As given to `--by`."""
    fields: tuple[str, ...]
    """A name for each part of a key."""
    key: Callable[[Row], Key] | None
    """None for models, between which a row is shared."""

    @property
    def title(self) -> str:
        return self.name.removeprefix("label:")


class Report(NamedTuple):
    by: Grouping
    since: datetime | None
    until: datetime | None
    groups: list[tuple[Key, Total]]
    """Days in order; anything else with the dearest first."""
    total: Total


def grouping(name: str) -> Grouping:
    """Raises `ValueError`, with a message for the person who typed the name."""
    kind, _, label = (part.strip() for part in name.partition(":"))
    match kind.lower().removesuffix("s"), label:
        case "day", "":
            day = cache(_day)
            return Grouping("day", ("day",), lambda row: day(row.ended_ns // _QUARTER_HOUR_NS))
        case "session", "":
            fields = ("session", "runtime")
            return Grouping("session", fields, lambda row: (row.session_id, row.runtime))
        case "runtime", "":
            return Grouping("runtime", ("runtime",), lambda row: (row.runtime,))
        case "model", "":
            return Grouping("model", ("model",), None)
        case "phase", "":
            return Grouping("phase", ("phase",), lambda row: (row.phase,))
        case "label", "":
            return Grouping("label", ("label",), lambda row: _all_labels(row.labels))
        case "label", _:
            return Grouping(f"label:{label}", ("label",), lambda r: (dict(r.labels).get(label),))
    raise ValueError(
        f"cannot group by {name!r:.60}; use day, session, runtime, model, phase, label,"
        " or one label as in label:team"
    )


def _day(quarter_hour: int) -> Key:
    """Every time zone's midnight falls on a quarter hour, so one look-up serves many rows."""
    return (date.fromtimestamp(quarter_hour * 900).isoformat(),)


def _all_labels(labels: Labels) -> Key:
    return (",".join(map("=".join, labels)) or None,)


def add_up(rows: Iterable[Row], by: Grouping) -> tuple[list[tuple[Key, Total]], Total]:
    groups: defaultdict[Key, Total] = defaultdict(Total)
    if (key := by.key) is None:
        total = _share_between_models(rows, groups)
    else:
        for row in rows:
            groups[key(row)].add(row, row.cost)
        total = combine(groups.values())
    if by.name == "day":
        return sorted(groups.items()), total
    return sorted(groups.items(), key=lambda group: -group[1].known), total


def _share_between_models(rows: Iterable[Row], groups: defaultdict[Key, Total]) -> Total:
    """Returns the total, in which a send counts once however many models it used."""
    total = Total()
    for row in rows:
        cost, weights = row.cost, row.weights
        total.add(row, cost)
        shares = split(cost, weights) if cost and len(weights) > 1 else None
        for model in weights:
            groups[model,].add(row, shares[model] if shares else cost)
    return total


def combine(totals: Collection[Total]) -> Total:
    return Total(
        sum(total.known for total in totals),
        sum(total.estimated for total in totals),
        sum(total.sends for total in totals),
        sum(total.unmetered for total in totals),
        any(total.lower_bound for total in totals),
    )
