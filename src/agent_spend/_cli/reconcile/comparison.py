"""Compares the ledger's spend with a bill, by day and model."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from agent_spend._base.values import NANOS_PER_USD
from agent_spend._cli.reconcile.bills import ANTHROPIC, GITHUB, OPENAI, Day
from agent_spend._cli.report.dimensions import DAY, Field, Filter, Grouping
from agent_spend._cli.report.totals import Query, Report, Total, add_up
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

_Row = tuple[str, str | None, str]
"""A day, a bill's provider, and a model."""


class Pair(NamedTuple):
    """The bill's and the ledger's figure for one day and model, in nanodollars."""

    day: str
    provider: str | None
    model: str
    billed: int
    ours: Total
    rounding: int
    """How far the provider's rounding can have moved `billed`."""

    @property
    def difference(self) -> int:
        """Return the ledger's figure minus the bill's."""
        return self.ours.cost - self.billed


class Comparison(NamedTuple):
    pairs: list[Pair]
    ours: Report
    """The spend that should be in the bills."""
    left_out: dict[str, int]
    """The rest of the ledger's spend on those days, by the reason it is left out."""
    beyond: set[Pair]
    """The pairs that differ by more than the tolerance."""

    @property
    def total(self) -> Pair:
        return Pair("total", None, " ", sum(it.billed for it in self.pairs), self.ours.total, 0)


def compare(
    store: Store, days: Sequence[Day], where: tuple[Filter, ...], tolerance: Fraction | None
) -> Comparison:
    bills = _Bills(days, any_provider=any(it.field.name == "provider" for it in where))
    first, last = min(it.day for it in days), max(it.day for it in days)
    since, until = (datetime.combine(it, time.min, UTC) for it in (first, last + timedelta(1)))
    reason = Field("reason", _SOURCES, bills.left_out_reason)

    def added_up(field: Field, *only: Filter) -> Report:
        return add_up(store, Query(Grouping((), (DAY, field)), (*where, *only), since, until, UTC))

    ours = added_up(Field("model", _SOURCES, bills.row), Filter(reason, (None,)))
    spent: dict[_Row, Total] = {row: total for (_, row), total in ours.groups.items()}
    pairs = [
        Pair(*key, bills.costs[key], spent.get(key, Total()), bills.rounding[key])
        for key in {**bills.costs, **spent}
    ]
    pairs.sort(key=lambda it: (it.day, it.provider or "", -max(it.billed, it.ours.cost), it.model))
    left_out = Counter[str]()
    for (_, why), total in added_up(reason).groups.items():
        left_out[why] += total.cost if why else 0
    beyond = set() if tolerance is None else set(_beyond(pairs, tolerance))
    return Comparison(pairs, ours, dict((+left_out).most_common()), beyond)


def _beyond(pairs: Sequence[Pair], tolerance: Fraction) -> Iterator[Pair]:
    """Yield the pairs that differ by more than the tolerance, and by more than rounding.

    If a bill has costs of no model, such as web searches, its day is judged as a whole,
    because the ledger has those under the model that caused them.
    """
    whole = {(it.day, it.provider) for it in pairs if it.model == NO_MODEL and it.billed}
    judged: defaultdict[_Row, list[Pair]] = defaultdict(list)
    for pair in pairs:
        model = ALL_MODELS if (pair.day, pair.provider) in whole else pair.model
        judged[pair.day, pair.provider, model].append(pair)
    for some in judged.values():
        difference = abs(sum(it.difference for it in some))
        allowed = tolerance * abs(sum(it.billed for it in some))
        rounding = sum(it.rounding for it in some)
        if difference >= _CENT and difference > allowed and difference > rounding:
            yield from some


class _Bills:
    """Finds the bill's row for some of the ledger's spend. Its public methods take `_SOURCES`."""

    def __init__(self, days: Sequence[Day], *, any_provider: bool) -> None:
        self._any_provider = any_provider
        self._providers = {it.provider for it in days}
        self._covered = {(it.day, it.provider) for it in days}
        self._by_model = {it.provider for it in days if any(line.model for line in it.lines)}
        self._whole = {
            (it.day, it.provider)
            for it in days
            if it.lines and not any(line.model for line in it.lines)
        }
        self._spellings: dict[str, str] = {}
        self.costs, self.rounding = Counter[_Row](), Counter[_Row]()
        for it in days:
            for model, cost, rounded in it.lines:
                key = self._row(it.day, it.provider, model)
                self.costs[key] += cost
                self.rounding[key] += rounded * _CENT // 2

    def row(self, at: datetime, model: str, *sent_by: Any) -> _Row:
        return self._row(at.date(), self._bill(_seller(model, *sent_by)), model)

    def left_out_reason(
        self, at: datetime, model: str, provider: str | None, runtime: str, billing: str | None
    ) -> str | None:
        """Return why no bill should have it, or None if one should."""
        bill = self._bill(seller := _seller(model, provider, runtime, billing))
        if billing == "subscription" and bill != GITHUB:  # its report has what a plan covers too
            return "on a subscription"
        if bill not in self._providers:
            return f"from {seller or 'an unknown provider'}"
        return None if (at.date(), bill) in self._covered else "on days that no file covers"

    def _bill(self, seller: str | None) -> str | None:
        """Return whose bill should have it. A bill with no provider gets all the rest."""
        if self._any_provider and len(self._providers) == 1:
            return next(iter(self._providers))
        return seller if seller in self._providers else None

    def _row(self, day: date, provider: str | None, model: str | None) -> _Row:
        """Name the row by the model as it was first spelled, which is by the bill."""
        if provider not in self._by_model or (day, provider) in self._whole:
            return str(day), provider, ALL_MODELS
        if model is None:
            return str(day), provider, NO_MODEL
        plain = _plain(model)
        # A console writes "Claude Haiku 3.5" for claude-3-5-haiku, so the order of words is free.
        words = sorted(re.findall(r"[^\s._-]+", plain), key=lambda it: "" if it.isdigit() else it)
        return str(day), provider, self._spellings.setdefault(" ".join(words), plain)


@cache
def _plain(model: str) -> str:
    """Remove what a runtime and a bill spell differently, such as a prefix or a snapshot date."""
    return _VERSION.sub("", model.lower().removeprefix("auto: ").rpartition("/")[2])


def _seller(model: str, provider: str | None, runtime: str, billing: str | None) -> str | None:
    """Return who bills for a model. A send's subagents may use another provider's models."""
    if provider is None and billing != "api" and (found := _runtime_named(runtime)):
        provider = found.default_provider
    if provider is not None and provider not in _FAMILIES:
        return provider
    return next((it for it, family in _FAMILIES.items() if family.match(_plain(model))), provider)
