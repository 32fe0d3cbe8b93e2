"""Holds the open sends, and ends each in the same way, whatever made it end.

Sends that have ended are written in a batch before any caller is released. Open ones are written
on the worker's tick.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import takewhile

from opentelemetry import trace
from opentelemetry.context import Context

from agent_spend._base.guard import attempt
from agent_spend._base.values import Recent
from agent_spend._engine import shared_budgets
from agent_spend._engine.outbox import Outbox
from agent_spend._engine.output import Output
from agent_spend._engine.scope import with_scope
from agent_spend._engine.send import TrackedSend, new_id
from agent_spend._engine.webhook import Webhook
from agent_spend._engine.writer import LedgerWriter
from agent_spend._ledger.entries import WrittenLate, is_watched
from agent_spend._model.counting import Amounts
from agent_spend._model.events import Nested, Started
from agent_spend._model.record import Record, split
from agent_spend._model.send_events import SendEvents

_MAX_LATE = 10_000


class Recorder:
    """Records sends in the ledger, in their spans and in the sums that budgets and phases keep.

    Only the worker calls it.
    """

    def __init__(self, output: Callable[[], Output]) -> None:
        self._output = output
        self.writer = LedgerWriter()
        self.outbox = Outbox(self.writer, self._open_cost)
        self.webhook = Webhook(self.writer)
        self.open: dict[str, TrackedSend] = {}
        """By id, until they are closed in the ledger."""
        self._changed: dict[TrackedSend, None] = {}
        self._ended: list[TrackedSend] = []
        self._spending: defaultdict[object, set[TrackedSend]] = defaultdict(set)
        """The open sends that have a cost so far, by session."""
        self._late: Recent[str, TrackedSend] = Recent(_MAX_LATE)

    def enter(self, send: TrackedSend) -> None:
        self.open[send.started.id] = send
        for nested in send.scope.nested_sums:
            nested.open.add(send.started.id)
        for phase in send.scope.phases:
            phase.open.add(send.started.id)
            phase.sends += not send.started.unprompted
        self.changed(send)

    def changed(self, send: TrackedSend) -> None:
        if send.ended:
            self._changed.pop(send, None)
            self._ended.append(send)
        else:
            self._changed[send] = None

    def write_ended(self) -> None:
        while self._ended:
            # A send with others inside it needs to know what they have cost.
            first, *rest = self._ended
            batch = [first, *takewhile(lambda s: not (s.nested and s.nested.open), rest)]
            del self._ended[: len(batch)]
            self._write(batch)

    def write_all(self) -> None:
        self.write_ended()
        batch, self._changed = list(self._changed), {}
        if batch:
            self._write(batch)

    def write_spent(self) -> None:
        """Write the sends that can count for a budget. Those with no cost yet wait for the tick."""
        self.write_ended()
        if batch := [send for send in self._changed if send.has_cost_report]:
            self._changed = {send: None for send in self._changed if not send.has_cost_report}
            self._write(batch)

    def take_late(self, written: list[WrittenLate]) -> None:
        """Export what the ledger could work out only after a send's span had ended."""
        for send_id, row, left_out, session_cost in written:
            send = self._late.pop(send_id, None)
            if send is None or send.record is None or left_out <= 0:
                continue
            started = Started(new_id(), row.runtime, time.time_ns(), unprompted=True)
            rest = TrackedSend(
                started, with_scope(Context(), send.scope), send.output, self.changed, send.queue
            )
            rest.start_span()
            record = send.record._replace(
                model=None,
                provider=None,
                outcome="passed",
                error_type=None,
                reason=None,
                cost=left_out,
                estimated=row.estimated,
                cost_by_model=split(left_out, row.weights),
                tokens_by_model={},
                tokens=None,
                session_cost=session_cost,
                reported_total=None,
                unprompted=True,
                started_ns=started.started_ns,
                ended_ns=started.started_ns,
                stopped_by=None,
            )
            self._close(rest, record)

    def _write(self, sends: list[TrackedSend]) -> None:
        self.writer.destination = self._output().destination
        for send in sends:
            self._note_nested(send)
            if send.started.origin != "history":
                self.webhook.note(send.budgets)
            if send.request_spans is not None:
                send.request_spans.note(send.unwritten)
        if records := attempt(self.writer.write, sends, self._shown_by_others):
            for send, record in zip(sends, records, strict=True):
                attempt(self._take_record, send, record)
        elif len(sends) > 1:  # a faulty send must not keep the others out of the ledger
            for send in sends:
                self._write([send])
        elif sends[0].ended:
            self.open.pop(sends[0].started.id, None)

    def _take_record(self, send: TrackedSend, record: Record | None) -> None:
        self._undo_update(send)
        if record is None:
            self._start_over(send)
        elif send.ended:
            self._close(send, record)
        else:
            self._update_open(send, record)

    def _update_open(self, send: TrackedSend, record: Record) -> None:
        send.record = record
        if send.request_spans is not None:
            attempt(send.request_spans.update, send, record, ended=False)
        if record.cost:
            self._spending[record.runtime, record.session_id].add(send)
        send.spent = send.with_all_requests(record)
        for block in send.scope.block_budgets:
            block.cost += block.held(send.spent)
        self.outbox.written(send)

    def _undo_update(self, send: TrackedSend) -> None:
        """Take back what `_update_open` added."""
        if (before := send.record) is not None and before.cost:
            session = before.runtime, before.session_id
            self._spending[session].discard(send)
            if not self._spending[session]:
                del self._spending[session]
        if (spent := send.spent) is not None:
            send.spent = None
            for block in send.scope.block_budgets:
                block.cost -= block.held(spent)

    def _close(self, send: TrackedSend, record: Record) -> None:
        scope, send_id = send.scope, send.started.id
        send.record, send.closed = record, True
        self.open.pop(send_id, None)
        is_confirmed = _end_spans(send, record)
        spent = send.with_all_requests(record)
        send.events = SendEvents()
        for phase in scope.phases:
            phase.open.discard(send_id)
            phase.add(record, innermost=phase is scope.phases[-1])
        for nested in scope.nested_sums:
            nested.open.discard(send_id)
            if not nested.closed:
                nested.costs[record.runtime, record.session_id] += record.cost or 0
        for block in scope.block_budgets:
            block.add(spent)
        if send.nested is not None:
            send.nested.close(record)
        if self.writer.is_open:
            ledger = self.writer.ledger
            if budgets := send.budgets():
                send.output.counters.watch_budgets(shared_budgets.after(ledger, budgets))
            if ledger.waiting(send.ledger_id):
                self._late.put(send.ledger_id, send)
        for other in self._spending.get(send.session, ()):  # its baseline has moved
            if not other.ended:
                self._changed[other] = None
        self.outbox.written(send)
        if not is_confirmed:
            self.outbox.expect_no_answer(send)

    def _start_over(self, send: TrackedSend) -> None:
        """Record the rest as a new send, since another process closed it while this one was paused.

        A send that was adopted, or found by a watcher, is just left to the other process.
        """
        self.outbox.forget(send.ledger_id)
        if send.inherited is not None or is_watched(send.ledger_id):
            self.open.pop(send.started.id, None)
            return
        send.ledger_id, send.record, send.counted = new_id(), None, Amounts()
        send.unwritten = dict(send.events.charges)
        send.started = send.started._replace(unprompted=True)
        send.start_span()
        self.changed(send)

    def _note_nested(self, send: TrackedSend) -> None:
        """Tell an adapter's send, and those inside it, what the sends inside each have cost."""
        so_far: dict[TrackedSend, int] = {}
        for inner in sorted(self._open_inside(send), key=lambda it: len(self._open_inside(it))):
            self._add_nested(inner, so_far)  # the innermost come first
            so_far[inner] = self.writer.cost_so_far(inner)[1].cost or 0
        self._add_nested(send, so_far)

    def _open_inside(self, send: TrackedSend) -> list[TrackedSend]:
        """Return the open sends at any depth. A stream can end after the send around it."""
        return list(filter(None, map(self.open.get, send.nested.open))) if send.nested else []

    def _add_nested(self, send: TrackedSend, so_far: dict[TrackedSend, int]) -> None:
        if (nested := send.nested) is None:
            return
        costs = nested.costs.copy()
        for inner in self._open_inside(send):
            session = inner.session if send.ended else ("", None)  # only closing moves a baseline
            costs[session] += so_far.get(inner, 0)
        if costs.total():
            in_session = costs[send.session] if send.info.session_id else 0
            send.add(Nested(in_session, costs.total() - in_session, nested.certain))

    def _shown_by_others(self, send: TrackedSend) -> int:
        own = send.record.cost or 0 if send.record else 0
        return max(0, self._open_cost(send) - own)

    def _open_cost(self, send: TrackedSend) -> int:
        spending = self._spending.get(send.session, ()) if send.info.session_id else ()
        return sum(other.record.cost or 0 for other in spending if other.record)


def _end_spans(send: TrackedSend, record: Record) -> bool:
    """End a send's spans. Return True if an exporter will report their delivery."""
    if send.request_spans is not None:
        attempt(send.request_spans.update, send, record, ended=True)
    span, end = send.span, send.output.end_span
    send.span, send.request_spans = trace.NonRecordingSpan(span.get_span_context()), None
    return bool(attempt(end, send.ledger_id, span, send.started, record, send.own_charges()))
