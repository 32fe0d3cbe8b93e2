"""Exports each session's cost and each shared budget's use as gauges, in bounded memory."""

import time
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from agent_spend._base.guard import warn_once
from agent_spend._base.values import dollars
from agent_spend._engine import shared_budgets
from agent_spend._engine.shared_budgets import Use
from agent_spend._export import names, sdk_state
from agent_spend._export.settings import for_metrics
from agent_spend._ledger.ledger import Ledger
from agent_spend._model.budgets import Share
from agent_spend._model.record import Labels, Record

MAX_EXPORTED = 1900  # below the SDK's limit of 2,000 attribute sets
MAX_NEW = 1500  # leaves room for the expensive sessions that did not change
MAX_WAITING = 10_000
MAX_BUDGETS = 200
IDLE_SECONDS = 30 * 60

_Key = tuple[str, str | Labels]
"""The runtime, and the session or else the labels."""


class _Reading(NamedTuple):
    cost: int
    changed_at: float
    labels: Labels


class SessionGauge:
    """Exports the sessions that changed, and then the active ones, the most expensive first."""

    def __init__(self, meter: Meter) -> None:
        self.clear()
        self.instrument = meter.create_observable_gauge(
            "agent_spend.session.cost", [self._observe], "{USD}", "A session's spend so far"
        )

    def clear(self) -> None:
        self._changed: dict[_Key, _Reading] = {}
        self._exported: dict[_Key, _Reading] = {}

    def update(self, record: Record, cost: int) -> None:
        """Note a session's cost. Sends with no session share a series, which has the highest."""
        labels = for_metrics(record.labels)
        key = record.runtime, record.session_id or labels
        highest = self._changed.get(key) or self._exported.get(key)
        if record.session_id or highest is None or highest.cost <= cost:
            self._changed[key] = _Reading(cost, time.monotonic(), labels)
        if len(self._changed) > MAX_WAITING + MAX_NEW:
            self._changed = _most_expensive(self._changed, MAX_WAITING)

    def select(self) -> None:
        """Choose the sessions for the next collection."""
        chosen = _most_expensive(self._changed, MAX_NEW)
        self._changed = {key: it for key, it in self._changed.items() if key not in chosen}
        since = time.monotonic() - IDLE_SECONDS
        before = self._exported.items()
        active = {key: it for key, it in before if key not in chosen and it.changed_at > since}
        self._exported = chosen | _most_expensive(active, MAX_EXPORTED - len(chosen))

    def _observe(self, _: CallbackOptions) -> Iterable[Observation]:
        sdk_state.forget(self.instrument)
        for (runtime, session), reading in self._exported.items():
            named = {names.SESSION: session} if isinstance(session, str) else {}
            attributes = {names.RUNTIME: runtime, **named, **dict(reading.labels)}
            yield Observation(dollars(reading.cost), attributes)


def _most_expensive(readings: dict[_Key, _Reading], limit: int) -> dict[_Key, _Reading]:
    """Return the sessions with the highest cost and, among equals, the newest."""
    return dict(sorted(readings.items(), key=itemgetter(1), reverse=True)[:limit])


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
        self._ratios: dict[Labels, float] = {}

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


def _series(share: Share) -> Labels:
    rule = share.rule
    period = rule.per or ("session" if rule.kind == "session" else "lifetime")
    label = for_metrics(((rule.key, share.subject),)) if rule.kind == "label" else ()
    return ("agent_spend.budget.key", rule.key), ("agent_spend.budget.period", period), *label
