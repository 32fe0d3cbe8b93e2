"""Compares the ledger's spend with a bill, by day and model."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from agent_spend._base.values import NANOS_PER_USD
from agent_spend._cli.reconcile.bills import ANTHROPIC, GITHUB, OPENAI, BillDay
from agent_spend._cli.report.dimensions import DAY, Field, Filter, Grouping
from agent_spend._cli.report.totals import Query, SpendReport, SpendTotal, add_up
from agent_spend._ledger.store import Store
from agent_spend._sources import registry

ALL_MODELS = "(all)"
NO_MODEL = "(no model)"

_CENT = NANOS_PER_USD // 100
# How the names of each provider's models begin.
_FAMILIES = {ANTHROPIC: re.compile("claude"), OPENAI: re.compile(r"gpt|chatgpt|codex|o\d")}
_VERSION = re.compile(r"(?:[- ]20\d\d-?\d\d-?\d\d|-latest)?(?:\[\w+\]| \(.{0,40}\))?$")
_runtime_named = cache(registry.named)
_SOURCES = ("time", "model", "provider", "runtime", "billing")

_RowKey = tuple[str, str | None, str]
"""A day, a bill's provider, and a model."""


class ComparedRow(NamedTuple):
    """The bill's and the ledger's figure for one day and model, in nanodollars."""

    day: str
    provider: str | None
    model: str
    billed: int
    ledger: SpendTotal
    rounding: int
    """How far the provider's rounding can have moved `billed`."""

    @property
    def difference(self) -> int:
        """Return the ledger's figure minus the bill's."""
        return self.ledger.cost - self.billed


class Comparison(NamedTuple):
    rows: list[ComparedRow]
    ledger: SpendReport
    """The spend that should be in the bills."""
    left_out: dict[str, int]
    """The rest of the ledger's spend on those days, by the reason it is left out."""
    over_tolerance: set[ComparedRow]
    """The rows that differ by more than the tolerance."""

    @property
    def total(self) -> ComparedRow:
        billed = sum(it.billed for it in self.rows)
        return ComparedRow("total", None, " ", billed, self.ledger.total, 0)


def compare(
    store: Store, days: Sequence[BillDay], where: tuple[Filter, ...], tolerance: Fraction | None
) -> Comparison:
    bills = _Bills(days, any_provider=any(it.field.name == "provider" for it in where))
    first, last = min(it.day for it in days), max(it.day for it in days)
    since, until = (datetime.combine(it, time.min, UTC) for it in (first, last + timedelta(1)))
    reason = Field("reason", _SOURCES, bills.left_out_reason)

    def added_up(field: Field, *only: Filter) -> SpendReport:
        return add_up(store, Query(Grouping((), (DAY, field)), (*where, *only), since, until, UTC))

    ledger = added_up(Field("model", _SOURCES, bills.row_key), Filter(reason, (None,)))
    spent: dict[_RowKey, SpendTotal] = {row: total for (_, row), total in ledger.groups.items()}
    rows = [
        ComparedRow(*key, bills.costs[key], spent.get(key, SpendTotal()), bills.rounding[key])
        for key in {**bills.costs, **spent}
    ]
    rows.sort(key=lambda it: (it.day, it.provider or "", -max(it.billed, it.ledger.cost), it.model))
    left_out = Counter[str]()
    for (_, why), total in added_up(reason).groups.items():
        left_out[why] += total.cost if why else 0
    over_tolerance = set() if tolerance is None else set(_over_tolerance(rows, tolerance))
    return Comparison(rows, ledger, dict((+left_out).most_common()), over_tolerance)


def _over_tolerance(rows: Sequence[ComparedRow], tolerance: Fraction) -> Iterator[ComparedRow]:
    """Yield the rows that differ by more than the tolerance, and by more than rounding.

    If a bill has costs that name no model, such as web searches, its day is judged as a whole,
    because the ledger has those under the model that caused them.
    """
    whole = {(it.day, it.provider) for it in rows if it.model == NO_MODEL and it.billed}
    judged: defaultdict[_RowKey, list[ComparedRow]] = defaultdict(list)
    for row in rows:
        model = ALL_MODELS if (row.day, row.provider) in whole else row.model
        judged[row.day, row.provider, model].append(row)
    for some in judged.values():
        difference = abs(sum(it.difference for it in some))
        allowed = tolerance * abs(sum(it.billed for it in some))
        rounding = sum(it.rounding for it in some)
        if difference >= _CENT and difference > allowed and difference > rounding:
            yield from some


class _Bills:
    """Finds the bill's row for some of the ledger's spend. Its public methods take `_SOURCES`."""

    def __init__(self, days: Sequence[BillDay], *, any_provider: bool) -> None:
        self._any_provider = any_provider
        self._providers = {it.provider for it in days}
        self._covered = {(it.day, it.provider) for it in days}
        self._lists_models = {it.provider for it in days if any(line.model for line in it.lines)}
        self._lacks_models = {
            (it.day, it.provider)
            for it in days
            if it.lines and not any(line.model for line in it.lines)
        }
        self._spellings: dict[str, str] = {}
        self.costs, self.rounding = Counter[_RowKey](), Counter[_RowKey]()
        for it in days:
            for model, cost, rounded in it.lines:
                key = self._key(it.day, it.provider, model)
                self.costs[key] += cost
                self.rounding[key] += rounded * _CENT // 2

    def row_key(self, at: datetime, model: str, *sent_by: Any) -> _RowKey:
        return self._key(at.date(), self._bill(_seller(model, *sent_by)), model)

    def left_out_reason(
        self, at: datetime, model: str, provider: str | None, runtime: str, billing: str | None
    ) -> str | None:
        """Return why this spend belongs in none of the bills, or None if it belongs in one."""
        bill = self._bill(seller := _seller(model, provider, runtime, billing))
        if billing == "subscription" and bill != GITHUB:  # GitHub's bill lists plan usage too
            return "on a subscription"
        if bill not in self._providers:
            return f"from {seller or 'an unknown provider'}"
        return None if (at.date(), bill) in self._covered else "on days that no file covers"

    def _bill(self, seller: str | None) -> str | None:
        """Return the provider whose bill has a seller's spend. None is a bill that names none."""
        if self._any_provider and len(self._providers) == 1:
            return next(iter(self._providers))
        return seller if seller in self._providers else None

    def _key(self, day: date, provider: str | None, model: str | None) -> _RowKey:
        """Return a row's key. Spellings of one model share a row, under the bill's spelling."""
        if provider not in self._lists_models or (day, provider) in self._lacks_models:
            return str(day), provider, ALL_MODELS
        if model is None:
            return str(day), provider, NO_MODEL
        plain = _base_name(model)
        # A console writes "Claude Haiku 3.5" for claude-3-5-haiku, so the order of words is free.
        words = sorted(re.findall(r"[^\s._-]+", plain), key=lambda it: "" if it.isdigit() else it)
        return str(day), provider, self._spellings.setdefault(" ".join(words), plain)


@cache
def _base_name(model: str) -> str:
    """Remove what a runtime and a bill spell differently, such as a prefix or a snapshot date."""
    return _VERSION.sub("", model.lower().removeprefix("auto: ").rpartition("/")[2])


def _seller(model: str, provider: str | None, runtime: str, billing: str | None) -> str | None:
    """Return who bills for a model. A send's subagents may use another provider's models."""
    if provider is None and billing != "api" and (found := _runtime_named(runtime)):
        provider = found.default_provider
    if provider is not None and provider not in _FAMILIES:
        return provider
    name = _base_name(model)
    return next((it for it, family in _FAMILIES.items() if family.match(name)), provider)
