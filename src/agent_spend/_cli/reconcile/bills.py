"""Holds what providers say was spent, whichever kind of file it came from."""

from collections import Counter
from collections.abc import Sequence
from datetime import date, timedelta
from decimal import Decimal
from typing import NamedTuple

from agent_spend._base.values import NANOS_PER_USD

ANTHROPIC, OPENAI, GITHUB = "anthropic", "openai", "github.copilot"
_MAX_USD = 10**12


class BadFile(Exception):
    """A file cannot be used. The message names the cause, for the person who saved it."""


class Line(NamedTuple):
    model: str | None
    cost: int
    """In nanodollars. A refund is negative."""
    rounded: bool = False
    """The provider rounded it to a cent."""


class Day(NamedTuple):
    """One day of a bill, in UTC. With no lines, nothing was spent."""

    provider: str | None
    """None if the file does not say."""
    day: date
    lines: tuple[Line, ...]


class Page(NamedTuple):
    """One reply of a provider's API, or one CSV file."""

    file: str
    days: list[Day]
    has_more: bool = False


def join(pages: Sequence[Page]) -> list[Day]:
    """Returns the days of all pages, or raises `BadFile` if they conflict or one is missing.

    A provider's day that was saved twice counts once. Days that name no provider add up.
    """
    found: dict[tuple[str | None, date], tuple[str, Day]] = {}
    for page in pages:
        for day in (it for it in page.days if it.provider):
            file, known = found.setdefault((day.provider, day.day), (page.file, day))
            if Counter(known.lines) != Counter(day.lines):
                raise BadFile(
                    f"{file} and {page.file} differ on {day.day}. Give only the newer one, or"
                    " if they are parts of one bill, put their rows in one CSV file"
                )
    for page in pages:
        if page.has_more and page.days:
            provider, last, _ = max(page.days, key=lambda it: it.day)
            if (provider, last + timedelta(1)) not in found:
                raise BadFile(
                    f"{page.file}: the page after {last} is missing. Ask again with `page` set to"
                    " this reply's `next_page`, until `has_more` is false"
                )
    unnamed = [day for page in pages for day in page.days if not day.provider]
    return [day for _, day in found.values()] + unnamed


def nanos(amount: Decimal, currency: str | None) -> int:
    """Converts dollars to nanodollars, and raises `BadFile` for any other currency."""
    if (currency or "usd").strip().lower() not in ("usd", "$", "us$"):
        raise BadFile(f"the currency is {currency!r:.20}, and the ledger is in USD")
    if not amount.is_finite() or amount.copy_abs() > _MAX_USD:
        raise BadFile(f"{amount!s:.30} is not an amount of dollars")
    return round(amount * NANOS_PER_USD)


def model_in(line_item: str) -> str | None:
    """Returns the model of an OpenAI line item, such as `batch api | gpt-5, input`."""
    product, comma, _ = line_item.rpartition("|")[2].partition(",")
    return product.strip() if comma else None
