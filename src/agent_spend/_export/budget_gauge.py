"""Exports each shared budget's use as a gauge."""

import time
from collections.abc import Iterable

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from agent_spend._base.guard import warn_once
from agent_spend._engine import shared_budgets
from agent_spend._engine.shared_budgets import Use
from agent_spend._export import names, sdk_state
from agent_spend._export.settings import for_metrics
from agent_spend._ledger.ledger import Ledger
from agent_spend._model.budgets import Share

MAX_BUDGETS = 200
IDLE_SECONDS = 30 * 60

_Series = tuple[tuple[str, str], ...]


class BudgetGauge:
    """Shows the budgets that this process has met, as the ledger has them at each collection.

    Sessions share one series, which has the fullest as of its last send here.
    """

    def __init__(self, meter: Meter) -> None:
        self.clear()
        description = "A shared budget's spend, divided by its limit"
        self.instrument = meter.create_observable_gauge(
            "agent_spend.budget.utilization", [self._observe], "{ratio}", description
        )

    def clear(self) -> None:
        self._watched: dict[Share, tuple[Use, float]] = {}
        """Each budget's use, and when this process last met it."""
        self._ratios: dict[_Series, float] = {}

    def watch(self, uses: Iterable[Use]) -> None:
        self._watched.update((use.share, (use, time.monotonic())) for use in uses)
        if len(self._watched) > 2 * MAX_BUDGETS:
            self._trim()

    def refresh(self, ledger: Ledger | None) -> None:
        """Read the budgets for the next collection."""
        self._trim()
        shares = [share for share in self._watched if share.rule.kind != "session"]
        for use in shared_budgets.read(ledger, shares) if ledger else ():
            before, seen_at = self._watched[use.share]
            if use.certain or use.spent > _spent_now(before):  # else it may be too low
                self._watched[use.share] = use, seen_at
        uses = sorted((use for use, _ in self._watched.values()), key=_ratio)
        self._ratios = {_series(use.share): _ratio(use) for use in uses}  # the fullest wins

    def _trim(self) -> None:
        """Keep the fullest budgets. One with no period never empties, so it leaves when idle."""
        since = time.monotonic() - IDLE_SECONDS
        kept = (use for use, at in self._watched.values() if use.share.rule.per or at > since)
        fullest = [use.share for use in sorted(kept, key=_ratio, reverse=True)]
        sessions = [share for share in fullest if share.rule.kind == "session"]
        others = [share for share in fullest if share.rule.kind != "session"]
        if len(others) > MAX_BUDGETS:
            message = "more than %d budgets are in use; the gauge shows the fullest"
            warn_once("budget gauge", message, MAX_BUDGETS)
        self._watched = {it: self._watched[it] for it in sessions[:1] + others[:MAX_BUDGETS]}

    def _observe(self, _: CallbackOptions) -> Iterable[Observation]:
        sdk_state.forget(self.instrument)
        return [Observation(ratio, dict(series)) for series, ratio in self._ratios.items()]


def _spent_now(use: Use) -> int:
    """Return zero if a new period has begun since the reading."""
    return use.spent if use.account == use.share.account() else 0


def _ratio(use: Use) -> float:
    limit = use.share.rule.limit
    return _spent_now(use) / limit if limit else 1.0


def _series(share: Share) -> _Series:
    rule = share.rule
    period = rule.per or ("session" if rule.kind == "session" else "lifetime")
    label = for_metrics(((rule.key, share.subject),)) if rule.kind == "label" else ()
    return (names.BUDGET_KEY, rule.key), (names.BUDGET_PERIOD, period), *label
