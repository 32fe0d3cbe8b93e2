"""Exports each shared budget's use as a gauge."""

import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from agent_spend._base.guard import warn_once
from agent_spend._engine import lifecycle
from agent_spend._engine.shared_budgets import Use
from agent_spend._export import names, sdk_state
from agent_spend._export.settings import for_metrics
from agent_spend._model.budgets import Share

MAX_BUDGETS = 200
IDLE_SECONDS = 30 * 60

_Series = tuple[tuple[str, str], ...]


class _Watched(NamedTuple):
    use: Use
    seen_at: float


class BudgetGauge:
    """Shows the budgets that this process has met, as the ledger has them at each collection.

    Sessions share one series, which has the fullest as of its last send here.
    """

    def __init__(self, meter: Meter) -> None:
        self.clear()
        self.instrument = meter.create_observable_gauge(
            "agent_spend.budget.utilization",
            [self._observe],
            "{ratio}",
            "A shared budget's spend, divided by its limit",
        )

    def clear(self) -> None:
        self._lock = threading.Lock()  # between the worker and a collecting thread
        self._watched: dict[Share, _Watched] = {}

    def watch(self, uses: Iterable[Use]) -> None:
        with self._lock:
            for use in uses:
                self._watched[use.share] = _Watched(use, time.monotonic())
            if len(self._watched) > 2 * MAX_BUDGETS:
                self._trim()

    def _trim(self) -> None:
        """A budget with no period never empties, so it leaves when it is idle."""
        active_since = time.monotonic() - IDLE_SECONDS
        kept = {
            share: watched
            for share, watched in self._watched.copy().items()
            if share.rule.per or watched.seen_at > active_since
        }
        fullest = sorted(kept, key=lambda share: _ratio(kept[share].use), reverse=True)
        sessions = [share for share in fullest if share.rule.kind == "session"]
        others = [share for share in fullest if share.rule.kind != "session"]
        if len(others) > MAX_BUDGETS:
            message = "more than %d budgets are in use; the gauge shows the fullest"
            warn_once("budget gauge", message, MAX_BUDGETS)
        self._watched = {share: kept[share] for share in sessions[:1] + others[:MAX_BUDGETS]}

    def _refresh(self) -> list[Use]:
        with self._lock:
            self._trim()
            shares = [share for share in self._watched if share.rule.kind != "session"]
        engine = lifecycle.running()
        fresh = engine.read_budgets(shares) if engine and shares else []
        with self._lock:
            for use in fresh:
                before = self._watched.get(use.share)
                # A doubtful reading may be too low.
                if before and (use.certain or use.spent > _spent_now(before.use)):
                    self._watched[use.share] = before._replace(use=use)
            return [watched.use for watched in self._watched.copy().values()]

    def _observe(self, _: CallbackOptions) -> Iterable[Observation]:
        if not self._watched:
            return
        sdk_state.forget(self.instrument)
        ratios: dict[_Series, float] = {}
        for use in self._refresh():
            series = _series(use.share)
            ratios[series] = max(ratios.get(series, 0.0), _ratio(use))
        for series, ratio in ratios.items():
            yield Observation(ratio, dict(series))


def _spent_now(use: Use) -> int:
    """Nothing, if the period has rolled over since the reading."""
    return use.spent if use.account == use.share.account() else 0


def _ratio(use: Use) -> float:
    limit = use.share.rule.limit
    return _spent_now(use) / limit if limit else 1.0


def _series(share: Share) -> _Series:
    rule = share.rule
    period = rule.per or ("session" if rule.kind == "session" else "lifetime")
    label = for_metrics(((rule.key, share.subject),)) if rule.kind == "label" else ()
    return (names.BUDGET_KEY, rule.key), (names.BUDGET_PERIOD, period), *label
