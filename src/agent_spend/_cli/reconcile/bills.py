"""Reads providers' saved bills, in CSV or as replies of their cost APIs."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from agent_spend._base.values import NANOS_PER_USD, Json, obj, text
from agent_spend._cli.report import dates

ANTHROPIC, OPENAI, GITHUB = "anthropic", "openai", "github.copilot"
"""The providers, by OpenTelemetry's names for them."""

_MAX_MEGABYTES = 50
_MAX_USD = 10**12
_NON_SPACE = re.compile(r"\S")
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
_CURRENCY_AND_SPACES = re.compile(r"(?:US)?\$|USD|[\s'\u2019]", re.IGNORECASE)
_NUMBER = re.compile(
    r"[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d*)?(?:[eE][+-]?\d{1,4})?"
)
_YEAR_LAST = re.compile(r"^(\d\d?)[./-](\d\d?)[./-](\d{4})")
_POINT_FOR_COMMA = str.maketrans(",.", ".,")

_Cells = Iterator[tuple[int, list[str]]]
"""The rows of a CSV file that are not blank, each with its line number."""


class BillError(Exception):
    """A file cannot be used. The message tells the user why."""


class BillLine(NamedTuple):
    model: str | None
    cost: int
    """In nanodollars. A refund is negative."""
    rounded: bool = False
    """The provider rounded it to a cent."""


class BillDay(NamedTuple):
    """One day of a bill, in UTC. With no lines, nothing was spent."""

    provider: str | None
    """None if the file does not say."""
    day: date
    lines: tuple[BillLine, ...]
    has_next_page: bool = False
    """It is the last day in a reply which says that more follow."""


def read(files: Iterable[str]) -> list[BillDay]:
    """Return the days of all bills, or raise `BillError`."""
    bills = {}  # by content, so that a file that is given twice counts once
    for file in files:
        try:
            content = _content(Path(file))
            reader = _read_json if content.lstrip().startswith(("{", "[")) else _read_csv
            bills[content] = [(file, day) for day in reader(content)]
        except BillError as error:
            raise BillError(f"{file}: {error}") from None
    if not any(bills.values()):
        raise BillError("the files cover no day")
    return _merge_days([it for days in bills.values() for it in days])


def _content(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_MEGABYTES * 10**6 + 1)
        if len(raw) > _MAX_MEGABYTES * 10**6:
            raise BillError(f"it is over {_MAX_MEGABYTES} MB; ask the provider for fewer groups")
        return raw.decode("utf-8-sig")
    except OSError as error:
        raise BillError(error.strerror) from None
    except UnicodeDecodeError:
        raise BillError("it is not UTF-8 text; save it as JSON or CSV in UTF-8") from None


def _merge_days(days: Sequence[tuple[str, BillDay]]) -> list[BillDay]:
    """Check that the days of all files agree, and that no page is missing.

    A provider's day that was saved twice counts once. Days that name no provider add up.
    """
    found: dict[tuple[str | None, date], tuple[str, BillDay]] = {}
    for file, day in (it for it in days if it[1].provider):
        other, known = found.setdefault((day.provider, day.day), (file, day))
        if Counter(known.lines) != Counter(day.lines):
            raise BillError(
                f"{other} and {file} differ on {day.day}. Give only the newer one, or if they are"
                " parts of one bill, put their rows in one CSV file"
            )
    for file, day in days:
        if day.has_next_page and (day.provider, day.day + timedelta(1)) not in found:
            raise BillError(
                f"{file}: the page after {day.day} is missing. Ask again with `page` set to this"
                " reply's `next_page`, until `has_more` is false"
            )
    return [day for _, day in found.values()] + [day for _, day in days if not day.provider]


def _nanos(amount: Decimal, currency: str | None) -> int:
    """Convert dollars to nanodollars, and raise `BillError` for any other currency."""
    if (currency or "usd").strip().lower() not in ("usd", "$", "us$"):
        raise BillError(f"the currency is {currency!r:.20}, and the ledger is in USD")
    if not amount.is_finite() or amount.copy_abs() > _MAX_USD:
        raise BillError(f"{amount!s:.30} is not an amount of dollars")
    return round(amount * NANOS_PER_USD)


def _model_in(line_item: str) -> str | None:
    """Return the model of an OpenAI line item, such as `batch api | gpt-5, input`."""
    product, comma, _ = line_item.rpartition("|")[2].partition(",")
    return product.strip() if comma else None


def _read_json(content: str) -> Iterator[BillDay]:
    """Read one reply of a cost API, a list of replies, or one reply after another."""
    decoder, end = json.JSONDecoder(parse_float=Decimal), 0
    try:
        while start := _NON_SPACE.search(content, end):
            value, end = decoder.raw_decode(content, start.start())
            for reply in value if isinstance(value, list) else [value]:
                yield from _read_page(obj(reply))
    except json.JSONDecodeError as error:
        raise BillError(f"it is not JSON: {error}") from None
    except (LookupError, TypeError, ValueError, ArithmeticError, OSError, RecursionError):
        raise BillError(
            "it is not a reply from Anthropic's /cost_report or OpenAI's /costs"
        ) from None


def _read_page(reply: Json) -> list[BillDay]:
    if error := reply.get("error"):
        raise BillError(f"it is the provider's error: {obj(error).get('message', error)!s:.200}")
    days = sorted(map(_read_bucket, reply["data"]), key=lambda it: it.day)
    if reply["has_more"] and days:
        days[-1] = days[-1]._replace(has_next_page=True)
    return days


def _read_bucket(bucket: Json) -> BillDay:
    if "starting_at" in bucket:
        start, end = (datetime.fromisoformat(bucket[it]) for it in ("starting_at", "ending_at"))
        provider, lines = ANTHROPIC, map(_anthropic_line, bucket["results"])
    else:
        start, end = (datetime.fromtimestamp(bucket[it], UTC) for it in ("start_time", "end_time"))
        provider, lines = OPENAI, map(_openai_line, bucket["results"])
    midnight = datetime.combine(start.astimezone(UTC).date(), time.min, UTC)
    if start != midnight or end - start > timedelta(1):
        raise BillError(f"the bucket from {start} is not a day in UTC; ask from a midnight, by 1d")
    return BillDay(provider, midnight.date(), tuple(lines))


def _anthropic_line(result: Json) -> BillLine:
    cents = Decimal(result["amount"])
    return BillLine(text(result.get("model")), _nanos(cents / 100, text(result.get("currency"))))


def _openai_line(result: Json) -> BillLine:
    amount = obj(result["amount"])
    model = text(result.get("model")) or _model_in(text(result.get("line_item")) or "")
    return BillLine(model, _nanos(Decimal(amount.get("value") or 0), text(amount.get("currency"))))


class _CsvRow(NamedTuple):
    number: int
    date: str
    cost: str
    model: str = ""
    currency: str = ""
    item: str = ""
    """What the row is for: OpenAI's line item, or GitHub's unit."""


def _read_csv(content: str) -> list[BillDay]:
    """Read every day from the first to the last. A day that has no row cost nothing."""
    try:
        heading, cells = _heading_and_rest(content)
        provider, columns = _columns(heading)
        rows = list(_rows(heading, columns, cells))
    except csv.Error as error:
        raise BillError(f"it is not CSV: {error}") from None
    if not rows:
        raise BillError("it has a heading and no rows")
    separator = _decimal_separator([_without_currency(row.cost) for row in rows])
    order = _date_order({row.date for row in rows})
    lines: defaultdict[date, list[BillLine]] = defaultdict(list)
    for row in rows:
        try:
            lines[_day(row.date, order)] += _lines(row, provider, separator)
        except (ValueError, OverflowError, BillError) as error:
            raise BillError(f"line {row.number}: {error}") from None
    first, last = min(lines), max(lines)
    if (last - first).days > _MAX_DAYS:
        raise BillError(f"it runs from {first} to {last}, which is over ten years")
    days = (first + timedelta(number) for number in range((last - first).days + 1))
    return [BillDay(provider, day, tuple(lines[day])) for day in days]


def _lines(row: _CsvRow, provider: str | None, separator: str) -> list[BillLine]:
    """Return a row's cost, or nothing for an idle day and for GitHub's seats and minutes."""
    if provider and not row.cost:
        return []
    if provider == GITHUB and row.item not in _GITHUB_MODEL_UNITS:
        return []
    if (amount := _number(_without_currency(row.cost), separator)) is None:
        raise BillError(
            f"{row.cost!r:.40} is not a cost in dollars; write it like 1234{separator}50"
        )
    model = _model_in(row.item) if row.model in _NO_MODEL else row.model
    return [BillLine(model, _nanos(amount, row.currency), rounded=provider == ANTHROPIC)]


def _rows(heading: list[str], columns: dict[str, int], lines: _Cells) -> Iterator[_CsvRow]:
    for number, cells in lines:
        padded = cells + [""] * len(heading)
        row = _CsvRow(number, **{name: padded[at] for name, at in columns.items()})
        # A workspace or a user may be called "total" too, but then the row has a date.
        is_total = any(map(_TOTAL.fullmatch, cells)) and not re.search(r"\d", row.date)
        if cells == heading or is_total:
            continue
        if any(cells[len(heading) :]):
            raise BillError(f"line {number} has too many cells; quote a cost that has a comma")
        yield row


def _cells(content: str, delimiter: str) -> _Cells:
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True
    )
    for row in reader:
        if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("#"):
            yield reader.line_num, cells


def _heading_and_rest(content: str) -> tuple[list[str], _Cells]:
    """Find the delimiter and the heading, which may follow a title or be left out."""
    for delimiter in _DELIMITERS:
        for _, cells in islice(rest := _cells(content, delimiter), _TITLE_ROWS):
            if {"date", "cost"} <= _columns(cells)[1].keys():
                return cells, rest
    for delimiter in _DELIMITERS:
        for _, cells in islice(_cells(content, delimiter), 1):
            if len(cells) in (2, 3) and re.fullmatch(r"\d{4}-\d\d-\d\d", cells[0]):
                return ["date", "cost", "model"], _cells(content, delimiter)
    raise BillError(
        "no heading names the columns `date` and `cost`. In a provider's console, export the"
        " cost and not the token usage"
    )


def _columns(heading: Sequence[str]) -> tuple[str | None, dict[str, int]]:
    """Return whose export has this heading, and the position of each column that we read."""
    words = [" ".join(re.findall("[a-z]+", cell.lower())) for cell in heading]
    provider = next((it for it, (headings, _) in _EXPORTS.items() if headings <= set(words)), None)
    columns = {
        name: [at for at, word in enumerate(words) if word in spellings]
        for name, spellings in (_HEADINGS | (_EXPORTS[provider][1] if provider else {})).items()
    }
    for name, found in columns.items():
        if len(found) > 1 and columns["date"] and columns["cost"]:
            both = " and ".join(repr(heading[at]) for at in found[:2])
            raise BillError(f"the {name} could be in the columns {both}; rename one")
    return provider, {name: found[0] for name, found in columns.items() if found}


def _date_order(cells: Iterable[str]) -> str | None:
    """Return a template that puts the year of 01/12/2026 first, if any date shows the order."""
    found = [it for it in map(_YEAR_LAST.match, cells) if it]
    day_first, month_first = (any(int(it[group]) > 12 for it in found) for group in (1, 2))
    return None if day_first == month_first else r"\3-\2-\1" if day_first else r"\3-\1-\2"


@lru_cache(maxsize=4096)
def _day(cell: str, order: str | None) -> date:
    """Parse a date, a time or Unix seconds. A time without a zone is in UTC."""
    if re.fullmatch(r"\d{10}", cell):
        return datetime.fromtimestamp(int(cell), UTC).date()
    cell = _YEAR_LAST.sub(order, cell) if order else cell
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell)
        return (moment.astimezone(UTC) if moment.tzinfo else moment).date()
    return dates.day_of(re.sub(r",? (?:0?0:00(?::00)?|12:00(?::00)? ?AM)$", "", cell))


def _without_currency(cost: str) -> str:
    """Remove the currency sign, and read brackets as a minus, as accountants do."""
    return re.sub(r"^\((.*)\)$", r"-\1", _CURRENCY_AND_SPACES.sub("", cost).replace("\u2212", "-"))


def _number(cost: str, separator: str) -> Decimal | None:
    spelled = cost.translate(_POINT_FOR_COMMA) if separator == "," else cost
    return Decimal(spelled.replace(",", "")) if _NUMBER.fullmatch(spelled) else None


def _decimal_separator(costs: Sequence[str]) -> str:
    """Take the separator from the first cost that can be read only one way, or else a point."""
    for cost in costs:
        possible = [it for it in ".," if _number(cost, it) is not None]
        if len(possible) == 1:
            return possible[0]
    if doubtful := next((it for it in costs if "," in it and _number(it, ".")), None):
        raise BillError(
            f"the comma in {doubtful!r} may be for thousands or cents; write like 1234.50"
        )
    return "."
