"""Prints a comparison as a table, Markdown, JSON or CSV."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from agent_spend._base.values import dollars
from agent_spend._cli.reconcile.comparison import Comparison, Pair
from agent_spend._cli.report import data, table
from agent_spend._cli.report.totals import Total
from agent_spend._cli.tables import Table, counted, money, shown
from agent_spend._cli.terminal import printable

_FIGURES = ("billed_usd", "ledger_usd", "difference_usd", "unmetered_sends", "lower_bound")
_FIELDS = ("day", "provider", "model", *_FIGURES, "beyond_tolerance")


class Result(NamedTuple):
    comparison: Comparison
    tolerance: str | None
    """As it was typed."""
    beyond: frozenset[Pair]

    @property
    def total(self) -> tuple[int, Total]:
        return sum(pair.billed for pair in self.comparison.pairs), self.comparison.ours.total


def as_json(result: Result) -> str:
    document = {
        "rows": [dict(zip(_FIELDS, row, strict=True)) for row in _rows(result)],
        "total": dict(zip(_FIGURES, _figures(*result.total), strict=True)),
        "left_out_usd": {why: dollars(cost) for why, cost in result.comparison.left_out.items()},
    }
    return json.dumps(document) + "\n"


def as_csv(result: Result) -> str:
    return data.csv_of(_FIELDS, ((*map(data.cell, it[:3]), *it[3:]) for it in _rows(result)))


def _rows(result: Result) -> Iterator[tuple[Any, ...]]:
    for it in result.comparison.pairs:
        yield str(it.day), it.provider, it.model, *_figures(it.billed, it.ours), it in result.beyond


def notes(result: Result) -> Iterator[str]:
    pairs, ours, left_out = result.comparison
    yield "The difference is the ledger's figure minus the bill's."
    if ours.total.unmetered > ours.total.guessed:
        sends = counted(ours.total.unmetered - ours.total.guessed, "unmetered send")
        yield f"+ means at least: {sends} may explain where the ledger has less."
    yield from table.caveats(ours)
    yield from (it.replace("he total", "he ledger's total") for it in table.price_note(ours.total))
    if left_out:
        parts = ", ".join(f"{money(cost)} {printable(why)}" for why, cost in left_out.items())
        yield f"Left out of the ledger's figures: {parts}."
    if pairs and pairs[-1].day >= datetime.now(UTC).date():
        yield "Today is not over in UTC, and a provider's figures can be late."
    if any(pair.provider is None and pair.ours.known and not pair.billed for pair in pairs):
        yield "A CSV names no provider, so all charged spend is compared. See --where."
    if result.beyond:
        rows = counted(len(result.beyond), "row")
        yield f"! means a difference over the tolerance of {result.tolerance}: {rows}."
    elif result.tolerance:
        yield f"No difference is over the tolerance of {result.tolerance}."


def _figures(billed: int, ours: Total) -> tuple[float, ...]:
    amounts = billed, ours.known, ours.known - billed
    return *map(dollars, amounts), ours.unmetered, ours.lower_bound


def _title(result: Result) -> str:
    pairs, ours, _ = result.comparison
    bills = sorted({pair.provider or "CSV" for pair in pairs}) or ["provider's"]
    query = ours.query._replace(where=ours.query.where[:-1])  # the last is the comparison's own
    return f"The ledger compared with the {' and '.join(bills)} bill, {table.describe(query)} (UTC)"


def as_table(result: Result) -> Table:
    pairs = result.comparison.pairs
    names = [
        ["day", *(pair.day.isoformat() for pair in pairs), "total"],
        ["model", *(shown(pair.model) for pair in pairs), " "],
    ]
    if len({pair.provider for pair in pairs}) > 1:
        names.insert(1, ["bill", *(pair.provider or "CSV" for pair in pairs), " "])
    rows = [*((pair.billed, pair.ours) for pair in pairs), result.total]
    flags = [*("!" if pair in result.beyond else " " for pair in pairs), " "]
    figures = [
        ["billed", *(money(billed) for billed, _ in rows)],
        ["ledger ", *(money(it.known) + it.sign for _, it in rows)],
        ["difference", *(_difference(it.known - billed) for billed, it in rows)],
        ["% ", *(_percent(b, it.known) + flag for (b, it), flag in zip(rows, flags, strict=True))],
        ["unmetered", *(f"{it.unmetered:,}" for _, it in rows)],
    ]
    return Table(_title(result), names, figures, list(notes(result)), has_total=True)


def _difference(nanos: int) -> str:
    """Formats a difference to the cent, since a bill is rounded."""
    cents = round(nanos, -7)
    return "+" * (cents > 0) + money(cents)


def _percent(billed: int, ours: int) -> str:
    return f"{(ours - billed) / abs(billed):+z.1%}" if billed else "-"
