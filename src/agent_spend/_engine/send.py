"""Holds one send from its start until it is exported: its reports, its span and its cost."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from opentelemetry import trace
from opentelemetry.context import Context

from agent_spend._base.guard import attempt, warn_once
from agent_spend._base.projects import checkout_of
from agent_spend._base.values import text
from agent_spend._engine.output import NoOutput, Output, RequestSpans
from agent_spend._engine.scope import NestedSums, attached, scope_of
from agent_spend._engine.worker import JobQueue
from agent_spend._ledger.entries import Account, is_watched
from agent_spend._model.budgets import Budget, BudgetExceeded, budgets_for
from agent_spend._model.counting import Amounts
from agent_spend._model.events import (
    Charge,
    Ended,
    Event,
    Numbered,
    SendInfo,
    SendTotal,
    SessionTotal,
    Started,
    Trace,
)
from agent_spend._model.record import Record
from agent_spend._model.send_events import SendEvents
from agent_spend._model.settings import configured_billing
from agent_spend._model.tally import is_about_cost
from agent_spend._model.usage import Report, Usage, charge_of, check, events_of, id_text
from agent_spend._pricing.prices import priced, priced_total


def new_id() -> str:
    return os.urandom(12).hex()


class TrackedSend:
    """Collects a send's reports. It is made on the caller's thread, and then only the worker
    changes it. It implements `OpenSend`."""

    def __init__(
        self,
        started: Started,
        parent: Context,
        output: Output,
        on_change: Callable[["TrackedSend"], None],
        queue: JobQueue,
    ) -> None:
        self.started, self.parent, self.queue = started, parent, queue
        self.scope = scope_of(parent)
        self.output = NoOutput() if self.scope.origin == "history" else output
        self.span: trace.Span = trace.INVALID_SPAN
        self.request_spans: RequestSpans | None = None
        self.nested: NestedSums | None = None
        """For an adapter's send whose reports may include the sends inside it."""
        self.refusal: BudgetExceeded | None = None
        self.stopped_by: str | None = None

        self.info = SendInfo()
        self.events = SendEvents()
        """All its reports but those in `info`."""
        self.has_cost_report = self.ended = False
        self._on_change = on_change
        self._places = self._ended_ns = 0

        # What the ledger and the counters have of it
        self.ledger_id = started.id
        self.unwritten: dict[str, Numbered] = {}
        """The requests that have not been written to the ledger yet, by key."""
        self.taken: set[str] = set()
        """The keys of those that it has given to other sends."""
        self.watched: set[str] = set()
        """Those of them that a watcher saw first."""
        self.record: Record | None = None
        self.spent: Record | None = None
        """The record that its block budgets count: see `with_all_requests`."""
        self.closed = False
        self.counted = Amounts()
        self.inherited: tuple[Account, ...] | None = None
        """Set on a send that was adopted from a dead process: its budgets' accounts."""

    def start_span(self) -> None:
        """Start its span, and add the span's ids and the scope's labels and phase to `started`."""
        phases = self.scope.phases
        started = self.started._replace(
            phase=phases[-1].name if phases else None,
            labels=self.scope.labels,
            origin=self.scope.origin,
            billing=configured_billing(),
        )
        self.span = attempt(self.output.start_span, started, self.parent) or trace.INVALID_SPAN
        own = self.span.get_span_context()
        above = trace.get_current_span(self.parent).get_span_context()
        if own.is_valid and own != above:
            place = Trace(own.trace_id, own.span_id, above.span_id or None, own.trace_flags.sampled)
            started = started._replace(trace=place)
        self.started = started
        self.request_spans = attempt(self.output.request_spans, self.span, started)

    def restart_span(self) -> None:
        """Start the span of a dead process's send again. Call it after `take_over`."""
        self.span = attempt(self.output.restart_span, self.started) or self.span
        self.request_spans = attempt(self.output.request_spans, self.span, self.started)
        if self.request_spans is not None:
            attempt(self.request_spans.resume, list(self.own_charges()), ended=self.ended)

    def own_charge(self, key: str) -> Charge | None:
        """Return a request, or None if the ledger has given its key to another send."""
        event = self.events.charges[key].event
        return event if isinstance(event, Charge) and key not in self.taken else None

    def own_charges(self) -> Iterator[Charge]:
        return filter(None, map(self.own_charge, self.events.charges))

    def cost_of(self, keys: Iterable[str]) -> int:
        """Return the cost of those of these requests that were made since the send began."""
        events = (self.events.charges[key].event for key in keys if key in self.events.charges)
        since_ns = self.started.started_ns
        return sum(it.cost or 0 for it in events if isinstance(it, Charge) and it.at_ns >= since_ns)

    def with_all_requests(self, record: Record) -> Record:
        """Add the cost of its requests that a watcher, or a recovery, recorded first."""
        keys = self.watched if self.ledger_id == self.started.id else self.taken
        return record._replace(cost=(record.cost or 0) + self.cost_of(keys)) if keys else record

    @property
    def context(self) -> Context:
        return trace.set_span_in_context(self.span, self.parent)

    def current(self) -> AbstractContextManager[None]:
        return attached(self.context)

    @property
    def can_be_stopped(self) -> bool:
        return self.scope.stops

    @property
    def pid(self) -> int | None:
        return self.scope.pid() if self.scope.pid else None

    @property
    def session(self) -> tuple[str, str | None]:
        return self.started.runtime, self.info.session_id

    def budgets(self) -> list[Budget]:
        """Return its shared budgets, except those whose period began after it ended."""
        if not self.scope.rules:
            return []
        found = budgets_for(self.scope.rules, *self.session, self.scope.labels)
        if not (self.ended and is_watched(self.ledger_id)):
            return list(found)
        return [s for s in found if not s.rule.per or s.period()[0] * 10**9 <= self._ended_ns]

    def warn_cannot_stop(self, why: str) -> None:
        if self.can_be_stopped:
            message = "a budget cannot stop sends of %r in time: %s"
            warn_once(
                ("unstoppable", self.started.runtime, why), message, self.started.runtime, why
            )

    def report(self, *reports: Report | Event) -> None:
        for report in reports:
            if self.ended:
                return
            if isinstance(report, Usage):
                self._report_usage(report)
            else:
                self._take(report)

    def report_total(self, parts: Iterable[Usage]) -> None:
        self.report(SendTotal(tuple(map(charge_of, parts))))

    def _report_usage(self, usage: Usage) -> None:
        known, provider = self.info, text(usage.provider)
        is_new_session = usage.session_id not in (None, known.session_id)
        if is_new_session or not known.model or (provider and not known.provider):
            model = known.model or text(usage.model)
            self._take(SendInfo(id_text(usage.session_id), model, known.provider or provider))
        for event in events_of(usage):
            self._take(event, provider)

    def _take(self, event: Event, provider: str | None = None) -> None:
        ready = self._priced(event, provider) if isinstance(event, Charge) else self._checked(event)
        if ready is not None and self.add(ready):
            self._on_change(self)

    def add(self, event: Event) -> bool:
        """Keep a report that is checked and priced. Return False if it changes nothing."""
        if not isinstance(event, SendInfo):
            self._places += 1
        if isinstance(event, Charge) and event.key is None and (event.cost or event.tokens):
            event = event._replace(key=f"{self.started.id}/{self._places}")
        return self._keep(Numbered(self._places, event))

    def take_over(self, events: Iterable[Numbered]) -> None:
        """Go on from the reports that a dead process left in the ledger."""
        for numbered in sorted(events, key=lambda numbered: numbered.place):
            self._places = numbered.place
            self._keep(numbered)
        self.unwritten.clear()

    def _keep(self, numbered: Numbered) -> bool:
        if isinstance(numbered.event, SendInfo):
            before, self.info = self.info, self.info.updated(numbered.event)
            return self.info != before
        if (kept := self.events.add(numbered)) is None:
            return False
        event = kept.event
        self.has_cost_report = self.has_cost_report or is_about_cost(event)
        if isinstance(event, Charge) and event.key is not None:
            self.unwritten[event.key] = kept
        elif isinstance(event, Ended):
            self.ended, self._ended_ns = True, event.at_ns
        return True

    def _checked(self, event: Event) -> Event:
        """Check a report, and give it its price and its time."""
        check(event)
        if isinstance(event, SendInfo) and event.project:
            project, branch = checkout_of(event.project, self.started.started_ns)
            branch = text(event.branch) or branch
            if branch is None and project != self.info.project:
                branch = ""  # it replaces the branch of the project that was assumed
            return event._replace(project=project, branch=branch)
        if isinstance(event, SendTotal):
            return SendTotal(tuple(filter(None, map(self._priced, event.parts))))
        if isinstance(event, SessionTotal):
            return priced_total(event, self.info.model)
        if isinstance(event, Ended):
            if self.stopped_by is not None:
                event = Ended("cancelled", None, event.at_ns, self.stopped_by)
            return event._replace(at_ns=event.at_ns or time.time_ns())
        return event

    def _priced(self, charge: Charge, provider: str | None = None) -> Charge | None:
        if charge.model and not self.info.model:
            self.report(SendInfo(model=charge.model))
        found, gap = priced(charge, self.info.model, provider or self.info.provider)
        if gap is not None:
            self.report(gap)
        if found is None:
            return None
        if found.unpriced:
            self.warn_cannot_stop(f"the model {found.model or self.info.model!r} has no price")
        return found if found.at_ns else found._replace(at_ns=time.time_ns())
