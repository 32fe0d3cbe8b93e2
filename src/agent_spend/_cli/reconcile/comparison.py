"""Compares the ledger's spend with a bill, by day and model."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from agent_spend._base.values import NANOS_PER_USD
from agent_spend._cli.reconcile.bills import ANTHROPIC, GITHUB, OPENAI, Day
from agent_spend._cli.report.dimensions import DAY, Field, Filter, Grouping
from agent_spend._cli.report.totals import Query, Report, Total, add_up
from agent_spend._ledger.store import Store
from agent_spend._sources import registry

ALL_MODELS = "(all)"
NO_MODEL = "(no model)"

_CENT = NANOS_PER_USD // 100
_FAMILIES = {ANTHROPIC: re.compile("claude"), OPENAI: re.compile(r"gpt|chatgpt|codex|o\d")}
_VERSION = re.compile(r"(?:[- ]20\d\d-?\d\d-?\d\d|-latest)?(?:\[\w+\]| \(.{0,40}\))?$")
_runtime_named = cache(registry.named)
_SOURCES = ("day", "model", "provider", "runtime", "billing")


class Pair(NamedTuple):
    """The bill's and the ledger's figure for one day and model, in nanodollars."""

    day: date
    provider: str | None
    model: str
    billed: int
    ours: Total
    rounding: int
    """How far the provider's rounding can have moved `billed`."""

    @property
    def difference(self) -> int:
        """Returns the ledger's figure minus the bill's."""
        return self.ours.known - self.billed


class Comparison(NamedTuple):
    pairs: list[Pair]
    ours: Report
    """The spend that should be in the bills."""
    left_out: dict[str, int]
    """The rest of the ledger's spend on those days, by the reason it is left out."""

    def beyond(self, tolerance: Fraction) -> list[Pair]:
        """Returns the pairs that differ by more than the tolerance, and by more than rounding.

        If a bill has costs of no model, such as web searches, its day is judged as a whole,
        because the ledger has those under the model that caused them.
        """
        whole = {(it.day, it.provider) for it in self.pairs if it.model == NO_MODEL and it.billed}
        judged: defaultdict[tuple[date, str | None, str], list[Pair]] = defaultdict(list)
        for pair in self.pairs:
            model = ALL_MODELS if (pair.day, pair.provider) in whole else pair.model
            judged[pair.day, pair.provider, model].append(pair)
        found = []
        for pairs in judged.values():
            difference = abs(sum(it.difference for it in pairs))
            allowed = tolerance * abs(sum(it.billed for it in pairs))
            rounding = sum(it.rounding for it in pairs)
            if difference >= _CENT and difference > allowed and difference > rounding:
                found += pairs
        return found


def compare(store: Store, days: Sequence[Day], where: tuple[Filter, ...]) -> Comparison:
    bills = _Bills(days, any_provider=any(it.field.name == "provider" for it in where))
    first, last = min(it.day for it in days), max(it.day for it in days)
    since, until = (datetime.combine(it, time.min, UTC) for it in (first, last + timedelta(1)))
    reason = Field("reason", _SOURCES, bills.left_out_reason)

    def added_up(fields: tuple[Field, ...], *only: Filter) -> Report:
        return add_up(store, Query(Grouping((), fields), (*where, *only), since, until, UTC))

    keys = DAY, Field("bill", _SOURCES, bills.provider), Field("model", _SOURCES, bills.model)
    ours = added_up(keys, Filter(reason, (None,)))
    spent = {
        (date.fromisoformat(str(day)), provider, str(model)): total
        for (day, provider, model), total in ours.groups
    }
    pairs = [
        Pair(*key, bills.costs[key], spent.get(key, Total()), bills.rounding[key])
        for key in {**bills.costs, **spent}
    ]
    pairs.sort(key=lambda it: (it.day, it.provider or "", -max(it.billed, it.ours.known), it.model))
    left_out = {why: it.known for (why,), it in added_up((reason,)).groups if why and it.known}
    return Comparison(pairs, ours, left_out)


class _Bills:
    """Finds the bill's row for some of the ledger's spend. Its methods take `_SOURCES`."""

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
        self.costs: Counter[tuple[date, str | None, str]] = Counter()
        self.rounding = self.costs.copy()
        for provider, day, lines in days:
            for model, cost, rounded in lines:
                key = day, provider, self._name(day, provider, model)
                self.costs[key] += cost
                self.rounding[key] += rounded * _CENT // 2

    def provider(
        self, day: date, model: str, provider: str | None, runtime: str, billing: str | None
    ) -> str | None:
        """Returns whose bill should have it. A bill with no provider gets all the rest."""
        if self._any_provider and len(self._providers) == 1:
            return next(iter(self._providers))
        seller = _seller(model, provider, runtime, billing)
        return seller if seller in self._providers else None

    def model(
        self, day: date, model: str, provider: str | None, runtime: str, billing: str | None
    ) -> str:
        return self._name(day, self.provider(day, model, provider, runtime, billing), model)

    def left_out_reason(
        self, day: date, model: str, provider: str | None, runtime: str, billing: str | None
    ) -> str | None:
        """Returns why no bill should have it, or None if one should."""
        bill = self.provider(day, model, provider, runtime, billing)
        if billing == "subscription" and bill != GITHUB:  # its report has what a plan covers too
            return "on a subscription"
        if bill not in self._providers:
            return f"from {_seller(model, provider, runtime, billing) or 'an unknown provider'}"
        return None if (day, bill) in self._covered else "on days that no file covers"

    def _name(self, day: date, provider: str | None, model: str | None) -> str:
        """Returns the row's name: the model as it was first spelled, which is by the bill."""
        if provider not in self._by_model or (day, provider) in self._whole:
            return ALL_MODELS
        if model is None:
            return NO_MODEL
        plain = _plain(model)
        # A console writes "Claude Haiku 3.5" for claude-3-5-haiku, so the order of words is free.
        words = sorted(re.findall(r"[^\s._-]+", plain), key=lambda it: "" if it.isdigit() else it)
        return self._spellings.setdefault(" ".join(words), plain)


@cache
def _plain(model: str) -> str:
    """Removes what a runtime and a bill spell differently, such as a prefix or a snapshot date."""
    return _VERSION.sub("", model.lower().removeprefix("auto: ").rpartition("/")[2])


def _seller(model: str, provider: str | None, runtime: str, billing: str | None) -> str | None:
    """Returns who bills for a model. A send's subagents may use another provider's models."""
    if provider is None and billing != "api" and (found := _runtime_named(runtime)):
        provider = found.default_provider
    if provider is not None and provider not in _FAMILIES:
        return provider
    return next((it for it, family in _FAMILIES.items() if family.match(_plain(model))), provider)
