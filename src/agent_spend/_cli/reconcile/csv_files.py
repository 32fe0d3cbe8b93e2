"""Reads a bill in CSV: a provider's own export, or any table of date, cost and model."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from agent_spend._cli.reconcile.bills import (
    ANTHROPIC,
    GITHUB,
    OPENAI,
    BadFile,
    Day,
    Line,
    Page,
    model_in,
    nanos,
)
from agent_spend._cli.report import dates

_HEADINGS = {
    "date": ("date", "day", "date utc", "usage date", "usage date utc", "start time iso"),
    "cost": ("cost", "cost usd", "amount", "amount usd", "amount value", "total cost", "usd"),
    "model": ("model", "model name"),
    "currency": ("currency", "amount currency"),
}
_EXPORTS: dict[str, tuple[set[str], dict[str, tuple[str, ...]]]] = {
    ANTHROPIC: ({"usage date utc", "token type"}, {}),
    OPENAI: ({"start time", "amount value"}, {"date": ("start time",), "item": ("line item",)}),
    # The gross amount includes what the plan covers, as the ledger does.
    GITHUB: ({"sku", "gross amount"}, {"cost": ("gross amount",), "item": ("unit type",)}),
}
"""For each provider: the headings that identify its export, and those that it uses differently."""
_GITHUB_MODEL_UNITS = ("", "ai-credits", "requests")
_NO_MODEL = ("", "-", "--")
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20
_MAX_DAYS = 3660
_TOTAL = re.compile(r"(?:grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_MONEY = re.compile(r"(?:US)?\$|USD|[\s'\u2019]", re.IGNORECASE)
_WITH_POINT = re.compile(
    r"[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d*)?(?:[eE][+-]?\d{1,4})?"
)
_YEAR_LAST = re.compile(r"^(\d\d?)[./-](\d\d?)[./-](\d{4})")
_POINT_FOR_COMMA = str.maketrans(",.", ".,")


class _Row(NamedTuple):
    number: int
    date: str
    cost: str
    model: str = ""
    currency: str = ""
    item: str = ""
    """What the row is for: OpenAI's line item, or GitHub's unit."""


class _Layout(NamedTuple):
    delimiter: str
    skipped: int
    """How many rows come before the first cost."""
    heading: list[str]
    provider: str | None
    columns: dict[str, int]
    """The position of each field of `_Row`."""


def read(file: str, content: str) -> list[Page]:
    """Reads every day from the first to the last. A day that has no row cost nothing."""
    try:
        layout = _layout(content)
        rows = list(_rows(content, layout))
    except csv.Error as error:
        raise BadFile(f"it is not CSV: {error}") from None
    if not rows:
        raise BadFile("it has a heading and no rows")
    separator = _decimal_separator([_without_currency(row.cost) for row in rows])
    order = _date_order({row.date for row in rows})
    lines: defaultdict[date, list[Line]] = defaultdict(list)
    for row in rows:
        try:
            lines[_day(row.date, order)] += _lines(row, layout.provider, separator)
        except (ValueError, OverflowError, BadFile) as error:
            raise BadFile(f"line {row.number}: {error}") from None
    first, last = min(lines), max(lines)
    if (last - first).days > _MAX_DAYS:
        raise BadFile(f"it runs from {first} to {last}, which is over ten years")
    days = (first + timedelta(number) for number in range((last - first).days + 1))
    return [Page(file, [Day(layout.provider, day, tuple(lines[day])) for day in days])]


def _lines(row: _Row, provider: str | None, separator: str) -> list[Line]:
    """Returns a row's cost, or nothing for an idle day and for GitHub's seats and minutes."""
    if provider and not row.cost:
        return []
    if provider == GITHUB and row.item not in _GITHUB_MODEL_UNITS:
        return []
    if (amount := _number(_without_currency(row.cost), separator)) is None:
        raise BadFile(f"{row.cost!r:.40} is not a cost in dollars; write it like 1234{separator}50")
    model = model_in(row.item) if row.model in _NO_MODEL else row.model
    return [Line(model, nanos(amount, row.currency), rounded=provider == ANTHROPIC)]


def _rows(content: str, layout: _Layout) -> Iterator[_Row]:
    heading = layout.heading
    for number, cells in islice(_cells(content, layout.delimiter), layout.skipped, None):
        padded = cells + [""] * len(heading)
        row = _Row(number, **{name: padded[at] for name, at in layout.columns.items()})
        # A workspace or a user may be called "total" too, but then the row has a date.
        if cells == heading or (
            any(map(_TOTAL.fullmatch, cells)) and not re.search(r"\d", row.date)
        ):
            continue
        if any(cells[len(heading) :]):
            raise BadFile(f"line {number} has too many cells; quote a cost that has a comma")
        yield row


def _cells(content: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is not blank, with its line number."""
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True
    )
    for row in reader:
        if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("#"):
            yield reader.line_num, cells


def _layout(content: str) -> _Layout:
    for delimiter in _DELIMITERS:
        for count, (_, cells) in enumerate(islice(_cells(content, delimiter), _TITLE_ROWS), 1):
            provider, columns = _columns(cells)
            if {"date", "cost"} <= columns.keys():
                return _Layout(delimiter, count, cells, provider, columns)
    for delimiter in _DELIMITERS:
        for _, cells in islice(_cells(content, delimiter), 1):
            if len(cells) in (2, 3) and re.fullmatch(r"\d{4}-\d\d-\d\d", cells[0]):
                heading = ["date", "cost", "model"]
                return _Layout(delimiter, 0, heading, *_columns(heading))
    raise BadFile(
        "no heading names the columns `date` and `cost`. In a provider's console, export the"
        " cost and not the token usage"
    )


def _columns(heading: Sequence[str]) -> tuple[str | None, dict[str, int]]:
    """Returns whose export has this heading, and the position of each column that we read."""
    words = [" ".join(re.findall("[a-z]+", cell.lower())) for cell in heading]
    provider = next((it for it, (signs, _) in _EXPORTS.items() if signs <= set(words)), None)
    columns = {
        name: [at for at, word in enumerate(words) if word in spellings]
        for name, spellings in (_HEADINGS | (_EXPORTS[provider][1] if provider else {})).items()
    }
    for name, found in columns.items():
        if len(found) > 1 and columns["date"] and columns["cost"]:
            both = " and ".join(repr(heading[at]) for at in found[:2])
            raise BadFile(f"the {name} could be in the columns {both}; rename one")
    return provider, {name: found[0] for name, found in columns.items() if found}


def _date_order(cells: Iterable[str]) -> str | None:
    """Returns a template that puts the year of 01/12/2026 first, if any date shows the order."""
    found = [it for it in map(_YEAR_LAST.match, cells) if it]
    day_first, month_first = (any(int(it[group]) > 12 for it in found) for group in (1, 2))
    return None if day_first == month_first else r"\3-\2-\1" if day_first else r"\3-\1-\2"


@lru_cache(maxsize=4096)
def _day(cell: str, order: str | None) -> date:
    """Parses a date, a time or Unix seconds. A time without a zone is in UTC."""
    if re.fullmatch(r"\d{10}", cell):
        return datetime.fromtimestamp(int(cell), UTC).date()
    cell = _YEAR_LAST.sub(order, cell) if order else cell
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell)
        return (moment.astimezone(UTC) if moment.tzinfo else moment).date()
    return dates.day_of(re.sub(r",? (?:0?0:00(?::00)?|12:00(?::00)? ?AM)$", "", cell))


def _without_currency(cost: str) -> str:
    """Removes the currency sign, and reads brackets as a minus, as accountants do."""
    return re.sub(r"^\((.*)\)$", r"-\1", _MONEY.sub("", cost).replace("\u2212", "-"))


def _number(cost: str, separator: str) -> Decimal | None:
    spelled = cost.translate(_POINT_FOR_COMMA) if separator == "," else cost
    return Decimal(spelled.replace(",", "")) if _WITH_POINT.fullmatch(spelled) else None


def _decimal_separator(costs: Sequence[str]) -> str:
    """Takes the separator from the first cost that can be read only one way, or else a point."""
    for cost in costs:
        possible = [it for it in ".," if _number(cost, it) is not None]
        if len(possible) == 1:
            return possible[0]
    if doubtful := next((it for it in costs if "," in it and _number(it, ".")), None):
        raise BadFile(
            f"the comma in {doubtful!r} may be for thousands or cents; write like 1234.50"
        )
    return "."
