"""Declares every metric, and records sends and phases in them.

The engine adds its sends' spend when the metrics are collected, so it knows what each export holds.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from opentelemetry.metrics import CallbackOptions, Histogram, Meter, Observation
from opentelemetry.trace import NonRecordingSpan, SpanContext, set_span_in_context

from agent_spend._base.guard import warn_once
from agent_spend._base.values import dollars
from agent_spend._engine import lifecycle, shared_budgets
from agent_spend._engine.engine import Engine
from agent_spend._engine.outbox import CountedSends
from agent_spend._engine.shared_budgets import BudgetUse
from agent_spend._export import names, sdk_state, tracking
from agent_spend._export.settings import OFF_METRICS, for_metrics
from agent_spend._ledger.ledger import Ledger
from agent_spend._model.budgets import Budget
from agent_spend._model.counting import Amounts
from agent_spend._model.record import UNKNOWN_BILLING, Labels, Record

MAX_EXPORTED = 1900  # below the SDK's limit of 2,000 attribute sets
MAX_NEW = 1500  # leaves room for the expensive sessions that did not change
MAX_WAITING = 10_000
MAX_BUDGETS = 200
IDLE_SECONDS = 30 * 60

_Key = tuple[str, str | Labels]
"""The runtime, and the session or else the labels."""
Series = tuple[tuple[str, str | bool | None], ...]
"""A series' attributes. Those that are None are left out."""

OTHER = "_other"
MAX_VALUES = 200
MAX_SERIES = 1500  # below the SDK's 2,000, past which it drops every label
_ALWAYS_KEPT = {names.OUTCOME, names.UNMETERED, names.COST_SOURCE, names.BILLING, names.TOKEN_TYPE}
_OURS = {names.RUNTIME, names.MODEL, names.PHASE, names.PHASE_OUTCOME}
_ADVICE = (
    f". To keep a label off the metrics, name it in {OFF_METRICS};"
    " `agent-spend report` still has all of its values"
)
_SHARE_OF_TIMEOUT = 0.8
"""Of the SDK's time limit for a collection, past which it drops the program's own metrics too."""
_COST_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 100)
_DURATION_BUCKETS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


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
        self._watched: dict[Budget, tuple[BudgetUse, float]] = {}
        """Each budget's use, and when this process last met it."""
        self._ratios: dict[Labels, float] = {}

    def watch(self, uses: Iterable[BudgetUse]) -> None:
        self._watched.update((use.budget, (use, time.monotonic())) for use in uses)
        if len(self._watched) > 2 * MAX_BUDGETS:
            self._trim()

    def refresh(self, ledger: Ledger | None) -> None:
        """Read the budgets for the next collection."""
        self._trim()
        budgets = [budget for budget in self._watched if budget.rule.kind != "session"]
        for use in shared_budgets.read(ledger, budgets) if ledger else ():
            before, seen_at = self._watched[use.budget]
            if use.certain or use.spent > _spent_now(before):  # else it may be too low
                self._watched[use.budget] = use, seen_at
        uses = sorted((use for use, _ in self._watched.values()), key=_ratio)
        self._ratios = {_series(use.budget): _ratio(use) for use in uses}  # the fullest wins

    def _trim(self) -> None:
        """Keep the fullest budgets. One with no period never empties, so it leaves when idle."""
        since = time.monotonic() - IDLE_SECONDS
        kept = (use for use, at in self._watched.values() if use.budget.rule.per or at > since)
        fullest = [use.budget for use in sorted(kept, key=_ratio, reverse=True)]
        sessions = [budget for budget in fullest if budget.rule.kind == "session"]
        others = [budget for budget in fullest if budget.rule.kind != "session"]
        if len(others) > MAX_BUDGETS:
            message = "more than %d budgets are in use; the gauge shows the fullest"
            warn_once("budget gauge", message, MAX_BUDGETS)
        self._watched = {it: self._watched[it] for it in sessions[:1] + others[:MAX_BUDGETS]}

    def _observe(self, _: CallbackOptions) -> Iterable[Observation]:
        sdk_state.forget(self.instrument)
        return [Observation(ratio, dict(series)) for series, ratio in self._ratios.items()]


def _spent_now(use: BudgetUse) -> int:
    """Return zero if a new period has begun since the reading."""
    return use.spent if use.account == use.budget.account() else 0


def _ratio(use: BudgetUse) -> float:
    limit = use.budget.rule.limit
    return _spent_now(use) / limit if limit else 1.0


def _series(budget: Budget) -> Labels:
    rule = budget.rule
    period = rule.per or ("session" if rule.kind == "session" else "lifetime")
    label = for_metrics(((rule.key, budget.subject),)) if rule.kind == "label" else ()
    return ("agent_spend.budget.key", rule.key), ("agent_spend.budget.period", period), *label


class ValueCap:
    """Lets each label take a limited number of values; later ones all become `_other`."""

    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = {}

    def value(self, key: str, value: str) -> str:
        if key not in self._seen and len(self._seen) >= MAX_VALUES:
            return OTHER
        seen = self._seen.setdefault(key, set())
        if value not in seen:
            if len(seen) >= MAX_VALUES:
                message = "the label %r has more than %d values; metrics show the rest as %r"
                advice = "" if key in _OURS else _ADVICE
                warn_once(("label", key), message + advice, key, MAX_VALUES, OTHER)
                return OTHER
            seen.add(value)
        return value


class Sum:
    """Keeps exact sums of integers, which are nanodollars for money. Only the worker adds to it.

    If an amount is taken back after its export, the counter stands still until it is reached again.
    """

    def __init__(self, meter: Meter, cap: ValueCap, name: str, unit: str, description: str) -> None:
        self._cap, self._is_money = cap, unit == "{USD}"
        self.clear()
        self.instrument = meter.create_observable_counter(name, [self._observe], unit, description)

    def add(self, series: Series, amount: int) -> None:
        self.sums[series if series in self.sums else self._admit(series)] += amount

    def clear(self) -> None:
        self.sums: dict[Series, int] = {}
        self.to_export: dict[Series, int] = {}
        """The copy of `sums` that the current collection exports."""
        self._exported: dict[Series, int] = {}

    def _admit(self, series: Series) -> Series:
        series = tuple((k, self._cap.value(k, v) if isinstance(v, str) else v) for k, v in series)
        if series not in self.sums and len(self.sums) >= MAX_SERIES:
            message = "labels have more than %d combinations; metrics show the rest without them"
            warn_once("series", message + _ADVICE, MAX_SERIES)
            kept = (pair for pair in series if pair[0] in _ALWAYS_KEPT)
            series = ((names.RUNTIME, OTHER), *kept)
        self.sums.setdefault(series, 0)
        return series

    def _observe(self, _: CallbackOptions) -> Iterable[Observation]:
        for series, total in self.to_export.items():
            amount = self._exported[series] = max(total, self._exported.get(series, 0))
            attributes = {key: value for key, value in series if value is not None}
            yield Observation(dollars(amount) if self._is_money else amount, attributes)


class Metrics:
    """Implements the engine's `Counters`. Only the worker changes it."""

    def __init__(self, meter: Meter) -> None:
        self._cap = ValueCap()
        self._open_by_runtime: dict[str, int] = {}
        self._latest: tuple[CountedSends, dict[Sum, dict[Series, int]]] = {}, {}
        """The sends and the sums of the last collection that the worker has finished."""
        # First, since its callback brings all the others up to date.
        self._open = meter.create_observable_gauge(
            "agent_spend.sends.open", [self._collect], "{send}", "Sends under way"
        )
        self._sums: list[Sum] = []

        def add(name: str, unit: str, description: str) -> Sum:
            self._sums.append(Sum(meter, self._cap, name, unit, description))
            return self._sums[-1]

        self._cost = add("agent_spend.cost", "{USD}", "Spend")
        self._confirmed = add("agent_spend.cost.confirmed", "{USD}", "Estimates that proved right")
        self._sends = add("agent_spend.sends", "{send}", "Finished sends")
        self._tokens = add("agent_spend.tokens", "{token}", "Tokens, by types that do not overlap")
        self._phases = add("agent_spend.phases", "{phase}", "Finished phases")
        self._phase_cost = add("agent_spend.phase.cost", "{USD}", "Spend by phase outcome")
        self._send_cost = _histogram(meter, "cost", "{USD}", _COST_BUCKETS)
        self._send_duration = _histogram(meter, "duration", "s", _DURATION_BUCKETS)
        self._sessions, self._budgets = SessionGauge(meter), BudgetGauge(meter)

    def count(self, record: Record, more: Amounts, span: SpanContext) -> None:
        runtime = names.RUNTIME, record.runtime
        scope: Series = (names.PHASE, record.phase), *for_metrics(record.labels)
        spend: Series = (names.BILLING, record.billing or UNKNOWN_BILLING), *scope
        for source, amounts in ("reported", more.reported), ("estimated", more.estimated):
            for model, cost in amounts.items():
                series = runtime, (names.MODEL, model), (names.COST_SOURCE, source), *spend
                self._cost.add(series, cost)
        for model, cost in more.confirmed.items():
            self._confirmed.add((runtime, (names.MODEL, model), *spend), cost)
        for kind, amounts in more.tokens.items():
            for model, tokens in amounts.items():
                self._tokens.add((runtime, (names.MODEL, model), (names.TOKEN_TYPE, kind)), tokens)
        if more.whole and not record.unprompted:
            outcome = names.OUTCOME, record.outcome
            unmetered = names.UNMETERED, record.reason is not None
            reason = names.UNMETERED_REASON, record.reason
            self._sends.add((runtime, outcome, unmetered, reason, *scope), 1)
            self._record_histograms(record, span)

    def count_session(self, record: Record, cost: int) -> None:
        self._sessions.update(record, cost)

    def watch_budgets(self, uses: Iterable[BudgetUse]) -> None:
        self._budgets.watch(uses)

    def count_phase(self, name: str, outcome: str, labels: Labels, cost: int, count: int) -> None:
        series = (names.PHASE, name), (names.PHASE_OUTCOME, outcome)
        self._phases.add(series, count)
        self._phase_cost.add((*series, *for_metrics(labels)), cost)

    def reset(self) -> None:
        """Forget, in a forked child, what the parent has recorded and will export."""
        sdk_state.unlock(self._open)
        ours: list[Sum | SessionGauge | BudgetGauge] = [*self._sums, self._sessions, self._budgets]
        for kept in ours:
            kept.clear()
            sdk_state.forget(kept.instrument)
        self._open_by_runtime, self._latest = {}, ({}, {})
        for instrument in self._open, self._send_cost, self._send_duration:
            sdk_state.forget(instrument)

    def _record_histograms(self, record: Record, span: SpanContext) -> None:
        labels = {names.RUNTIME: self._cap.value(names.RUNTIME, record.runtime)}
        exemplar = set_span_in_context(NonRecordingSpan(span))
        seconds = max(0, record.ended_ns - record.started_ns) / 1e9
        self._send_duration.record(seconds, labels, exemplar)
        if record.cost is not None:
            self._send_cost.record(dollars(record.cost), labels, exemplar)

    def _collect(self, options: CallbackOptions) -> Iterable[Observation]:
        """Choose what a collection exports. If the worker is late, that is the same as last time.

        So an export holds just the dollars that its success will record as delivered.
        """
        if (engine := lifecycle.running()) is not None:
            engine.call(
                lambda: self._update(engine), _SHARE_OF_TIMEOUT * options.timeout_millis / 1000
            )
            sends, copies = self._latest
            for counter, copy in copies.items():
                counter.to_export = copy
            tracking.next_export.set((self, sends))
        return [Observation(n, {names.RUNTIME: it}) for it, n in self._open_by_runtime.items()]

    def _update(self, engine: Engine) -> None:
        engine.recorder.write_all()
        engine.outbox.count()
        self._latest = engine.outbox.counted_sends(self), {it: it.sums.copy() for it in self._sums}
        self._sessions.select()
        sends = (it.started for it in engine.recorder.open.values() if it.output.counters is self)
        found = Counter(
            self._cap.value(names.RUNTIME, it.runtime) for it in sends if not it.unprompted
        )
        # A runtime with no open send falls to zero, and does not just disappear.
        self._open_by_runtime = dict.fromkeys(self._open_by_runtime, 0) | found
        # The last collection can come after the ledger has closed, and must not open it again.
        self._budgets.refresh(engine.writer.ledger if engine.writer.is_open else None)


def _histogram(meter: Meter, of: str, unit: str, buckets: Sequence[float]) -> Histogram:
    name, text = f"agent_spend.send.{of}", f"The {of} of one send"
    return meter.create_histogram(name, unit, text, explicit_bucket_boundaries_advisory=buckets)
