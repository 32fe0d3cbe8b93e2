"""One send, from its start to the record that is booked and exported."""

import sys
import time
from collections.abc import Callable

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context

from agent_spend import _lifecycle, _telemetry
from agent_spend._accounting.record import UNKNOWN_MODEL, Outcome, Record, Tokens, split
from agent_spend._accounting.tally import Tally
from agent_spend._accounting.totals import Claim, Settlement, settle
from agent_spend._budgets import shared
from agent_spend._guard import guarded
from agent_spend._ledger import ledger
from agent_spend._ledger.store import Entry, Row
from agent_spend._scopes import budget
from agent_spend._scopes.scope import scope_of
from agent_spend._telemetry import recovered, spans


class Send(Tally):
    """Starts a send's span. Add evidence with the methods of `Tally`, then call `end`.

    `parent` is the context whose span, labels, phase and budgets apply; by default the current one.
    A `refusable` send has not reached the runtime yet, and a budget that is used up raises
    `BudgetExceeded` instead. An `unprompted` one is spend that no prompt caused; it is not counted.
    """

    ending_order = -sys.maxsize

    def __init__(
        self,
        runtime: str,
        *,
        session_id: str | None = None,
        parent: Context | None = None,
        agent_name: str | None = None,
        refusable: bool = False,
        unprompted: bool = False,
        started_ns: int | None = None,
    ) -> None:
        super().__init__()
        self.runtime = runtime
        self.session_id = session_id
        self.unprompted = unprompted
        self.salvage: Callable[[], object] | None = None
        """Called if the process exits first: the last chance to add evidence, or to end it."""
        self.parent = otel_context.get_current() if parent is None else parent
        self._scope = scope_of(self.parent)
        if not unprompted:
            budget.admit(self._scope, runtime, session_id, refusable=refusable)
            for phase in self._scope.phases:
                phase.count_send()
        self._started_ns = started_ns or time.time_ns()
        self._telemetry = _telemetry.current()
        self._span = self._start_span(agent_name) or trace.INVALID_SPAN
        self.context = trace.set_span_in_context(self._span, self.parent)
        """`parent`, with this send's span."""
        self.ended = False
        for enclosure in self._scope.enclosures:
            enclosure.enter(self)
        _lifecycle.track(self)

    @guarded
    def _start_span(self, agent_name: str | None) -> trace.Span:
        tracer, labels = self._telemetry.tracer, self._scope.labels
        return spans.start(tracer, self.parent, self.runtime, agent_name, labels, self._started_ns)

    def end(
        self, outcome: Outcome, error_type: str | None = None, *, ended_ns: int | None = None
    ) -> None:
        """Book and export the send. Only the first call counts, and none raises.

        A send without evidence is unmetered. The outcome alone does not make it so: call `flag`.
        """
        self.ended = True
        ended = ended_ns or time.time_ns()
        _lifecycle.uninterrupted(lambda: self._finish(outcome, error_type, ended))

    def cost_so_far(self) -> int | None:
        """What the send would book if it ended now."""
        return self._preview(self._close()[0]).cost

    def _preview(self, claim: Claim) -> Settlement:
        if claim.first is None or self.session_id is None:
            return settle(None, claim)
        return settle(ledger().session(self.runtime, self.session_id), claim)

    def abandon(self) -> None:
        if self.salvage is not None:
            guarded(self.salvage)()
        self.flag("no_result")
        self.end("died", "process_exit")

    @guarded
    def _finish(self, outcome: Outcome, error_type: str | None, ended_ns: int) -> None:
        if not _lifecycle.release(self):
            return
        self.salvage = None
        record = self._book(outcome, error_type, ended_ns)
        _export_span(self._span, record)
        for phase in self._scope.phases:
            phase.add(record, innermost=phase is self._scope.phases[-1])
        for enclosure in self._scope.enclosures:
            enclosure.leave(self, record)
        budget.charge(self._scope, record)
        self._telemetry.metrics.record_send(record, self.context)

    def _book(self, outcome: Outcome, error_type: str | None, ended_ns: int) -> Record:
        if not self.has_evidence:
            self.flag("no_usage" if outcome == "passed" else "no_result")
        claim, reason, estimated = self._close()
        weights = self._weights
        if len(weights) < 2:
            weights = {next(iter(weights), self.model or UNKNOWN_MODEL): 1}
        scope = self._scope
        phase = scope.phases[-1].name if scope.phases else None
        row = Row(
            ended_ns,
            self.runtime,
            self.session_id,
            phase,
            scope.labels,
            weights,
            outcome,
            self.unprompted,
            reason,
            estimated,
        )
        rules = scope.rules
        charges = rules and shared.charges(rules, self.runtime, self.session_id, scope.labels)
        entry = Entry(row, claim, time.time_ns() // 1000, charges or ())
        settlement = _book(entry) or settle(None, claim._replace(resumed=True))
        row = row.settled(settlement)
        spent = settlement.session.spent
        on_the_books = self.session_id is not None and not settlement.in_doubt
        session_known = on_the_books and (spent > 0 or row.cost is not None)
        tokens: Tokens | None = None
        for counted in self._tokens.values():
            tokens = counted if tokens is None else tokens.plus(counted)
        return Record(
            self.runtime,
            self.session_id,
            self.model,
            self.provider,
            outcome,
            error_type or (outcome if outcome in ("failed", "died") else None),
            row.reason,
            row.cost,
            row.estimated or (settlement.no_baseline and self._covered.estimated),
            {} if row.cost is None else split(row.cost, weights),
            self._tokens,
            tokens,
            spent if session_known else None,
            self.reported_total,
            self.unprompted,
            phase,
            scope.labels,
            self._started_ns,
            ended_ns,
        )


_export_span = guarded(spans.end)
_book = guarded(lambda entry: ledger().book(entry, recovered.export))
