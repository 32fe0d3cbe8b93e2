"""Keeps each send pending in the ledger until its span and its dollars have been delivered.

Spend is added to the counters when metrics are collected. Once an exporter confirms that
collection, the ledger records how much of each send has arrived. Counters are cumulative, so a
live process catches up with its next export. What a dead one leaves is delivered by `recovery`.
"""

import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from agent_spend._base.guard import attempt, warn_once
from agent_spend._engine.output import Output
from agent_spend._engine.scope import PhaseSums
from agent_spend._engine.send import TrackedSend
from agent_spend._engine.writer import LedgerWriter
from agent_spend._ledger.entries import Counted, Exported
from agent_spend._model.counting import Amounts, DeliveryProgress, increase
from agent_spend._model.record import Record

MAX_PENDING = 100_000
_MAX_UNCOUNTED = 10_000
_MAX_UNCOUNTED_SECONDS = 600.0  # a program may never collect its metrics
_HOLD_SECONDS = 60.0
_DELIVERY_SECONDS = 5.0
_CLOSE_SECONDS = 2.0
_NOTHING, _WHOLE = Amounts(), Amounts(whole=True)


@dataclass(eq=False, slots=True)
class _Pending:
    """Holds what is still to be delivered of one send. A long outage makes many, so it is small."""

    id: str
    output: Output
    phase: PhaseSums | None
    progress: DeliveryProgress = field(default_factory=DeliveryProgress)
    is_open: bool = False
    counted: Amounts = _NOTHING
    stored: Record | None = None
    """The send as the ledger last accepted it."""
    held: Amounts | None = None
    """What is kept off the counters while the ledger does not answer."""

    def entry(self) -> Counted | Exported:
        if self.progress.is_complete:
            return Exported(self.id)
        if self.phase is not None and self.phase.outcome is not None:
            self.progress = self.progress._replace(phase_outcome=self.phase.outcome)
        return Counted(self.id, self.progress.dumps())


CountedSends = dict[_Pending, Amounts]
"""How much of each send one collection of the metrics holds."""


class Outbox:
    """Tracks what has been delivered of each send. Only the worker calls it."""

    def __init__(self, writer: LedgerWriter, open_cost: Callable[[TrackedSend], int]) -> None:
        """`open_cost` gives what the open sends of a send's session have cost so far."""
        self._writer, self._open_cost = writer, open_cost
        self._pending: dict[str, _Pending] = {}
        self._uncounted: dict[TrackedSend, None] = {}
        self._uncounted_since = 0.0
        self._unconfirmed: defaultdict[object, dict[_Pending, None]] = defaultdict(dict)
        """The sends with dollars that are counted and have not arrived, by `Output.counters`."""
        self._unsaved: dict[_Pending, None] = {}
        self._span_timers: deque[tuple[float, str]] = deque()
        self._ledger_answered_at = math.inf
        self._has_counted = False
        self.close_by: float | None = None
        """Set from `finish` until the ledger is closed: its deadline, on the monotonic clock."""

    @property
    def is_busy(self) -> bool:
        return bool(self._uncounted or self._pending)

    @property
    def is_closing(self) -> bool:
        return self.close_by is not None

    def unconfirmed_outputs(self) -> list[Output]:
        return [next(iter(sends)).output for sends in self._unconfirmed.values() if sends]

    def has_recovered_sends(self) -> bool:
        return any(it.output.is_recovered for it in self._pending.values())

    def undelivered(self) -> int:
        """Return the number of sends that have something to deliver. An open one may have none.

        Any thread may call it.
        """
        unconfirmed = {it for sends in [*self._unconfirmed.values()] for it in [*sends]}
        return sum(not it.is_open or it in unconfirmed for it in [*self._pending.values()])

    # What happens to a send

    def adopt(self, send: TrackedSend, progress: DeliveryProgress) -> None:
        send.counted = progress.counted
        self._pending[send.ledger_id] = _Pending(send.ledger_id, send.output, None, progress)

    def written(self, send: TrackedSend) -> None:
        """Note that a send's record has changed."""
        if (pending := self._pending.get(send.ledger_id)) is None:
            if send.output.destination.endpoint:
                phase = send.scope.phases[-1] if send.scope.phases else None
                pending = _Pending(send.ledger_id, send.output, phase)
                self._add(pending)
        elif send.closed and not send.output.destination.endpoint:
            self.forget(send.ledger_id)
        if pending is not None:
            pending.is_open = not send.closed
            if self._writer.is_open and not self._writer.ledger.is_behind:
                pending.stored, pending.held = send.record, None
        record = send.record
        if send.closed or (record and (record.cost or record.tokens)) or send.counted != _NOTHING:
            if not self._uncounted:
                self._uncounted_since = time.monotonic()
            self._uncounted.pop(send, None)  # the session gauge needs them in order
            self._uncounted[send] = None
            if len(self._uncounted) % _MAX_UNCOUNTED == 0:
                self.count()

    def expect_no_answer(self, send: TrackedSend) -> None:
        """Count a span as delivered after a while, since no exporter will confirm it."""
        if not send.span.get_span_context().trace_flags.sampled:  # it is not exported at all
            self.spans_arrived([send.ledger_id])
        elif (pending := self._pending.get(send.ledger_id)) and not pending.progress.span:
            due = time.monotonic() + span_delay() + _DELIVERY_SECONDS
            self._span_timers.append((due, send.ledger_id))

    def forget(self, send_id: str) -> None:
        if (pending := self._pending.pop(send_id, None)) is not None:
            self._unconfirmed.get(pending.output.counters, {}).pop(pending, None)
            self._unsaved.pop(pending, None)

    def _add(self, pending: _Pending) -> None:
        if len(self._pending) >= MAX_PENDING:
            message = "%s sends wait for %s; the oldest are given up, but stay in the reports"
            warn_once("outbox", message, f"{MAX_PENDING:,}", pending.output.destination.name)
            oldest = list(self._pending.values())[: MAX_PENDING // 100]
            for given_up in oldest:
                if given_up.counted.whole:  # the counters have it, so nobody else may add it
                    given_up.progress = DeliveryProgress(_WHOLE, span=True)
            self._save(oldest)
        self._pending[pending.id] = pending

    # Counting

    def count(self) -> None:
        """Add to the counters what the sends have spent since the last collection."""
        sends, self._uncounted = self._uncounted, {}
        known = [it for send in sends if (it := self._pending.get(send.ledger_id))]
        first = next((it for it in known if not it.output.is_recovered), None)
        if first is not None and not self._has_counted:
            self._has_counted = True
            first.progress = first.progress._replace(first=first.output.confirms_counters)
        # Writing shows whether the ledger answers, and whether each send is still ours.
        lost = self._save(known) if known else set()
        if self.close_by:  # there is no later collection, so wait for a ledger that is only busy
            self._writer.drain(self.close_by)
        hold = bool(known) and self._must_hold()
        for send in sends:
            if send.record is not None and send.ledger_id not in lost:
                self._count(send, send.record, hold=hold)
        for output in self.unconfirmed_outputs():
            if not output.confirms_counters:
                self.counters_arrived(output.counters, self.counted_sends(output.counters))

    def counted_sends(self, counters: object) -> CountedSends:
        """Return what to give `counters_arrived` if the counters are exported as they are now."""
        return {pending: pending.counted for pending in self._unconfirmed.get(counters, ())}

    def _must_hold(self) -> bool:
        """Say whether to keep off the counters what the ledger has as undelivered.

        If this process ends before the ledger answers again, another will deliver those dollars.
        """
        now = time.monotonic()
        if not self._writer.ledger.is_behind:
            self._ledger_answered_at = math.inf
            return False
        self._ledger_answered_at = min(self._ledger_answered_at, now)
        return now < self._ledger_answered_at + _HOLD_SECONDS

    def _count(self, send: TrackedSend, record: Record, *, hold: bool) -> None:
        pending, output = self._pending.get(send.ledger_id), send.output
        if hold and pending is not None and pending.stored is not None:
            self._uncounted[send] = None
            pending.held = pending.held or increase(send.counted, pending.stored, ended=False)
            more = increase(send.counted.plus(pending.held), record, ended=False)
            if send.info.location:  # recovery finds the rest in the files
                more = _NOTHING
        else:
            more = increase(send.counted, record, ended=send.closed)
        if send.inherited is not None and record.phase and more.whole and record.cost:
            outcome = pending and pending.progress.phase_outcome
            output.counters.count_phase(
                record.phase, outcome or "died", record.labels, record.cost, 0
            )
        send.counted = send.counted.plus(more)
        attempt(output.counters.count, record, more, send.span.get_span_context())
        if record.session_cost is not None:
            output.counters.count_session(record, record.session_cost + self._open_cost(send))
        elif record.session_id is None and record.cost:
            output.counters.count_session(record, record.cost)
        if pending is not None:
            pending.counted = send.counted
            if send.counted.whole:
                pending.counted, pending.stored = _WHOLE, None
            self._unconfirmed[output.counters][pending] = None

    # What the exporters report

    def counters_arrived(self, counters: object, counted_sends: CountedSends) -> None:
        for pending in self._unconfirmed.pop(counters, {}):
            if (arrived := counted_sends.get(pending)) is not None:
                pending.progress = pending.progress._replace(counted=arrived, first=False)
                self._unsaved[pending] = None
            if arrived != pending.counted:  # more has been counted since that collection
                self._unconfirmed[counters][pending] = None
        self._save()
        self.close_if_done()

    def spans_arrived(self, send_ids: Iterable[str]) -> None:
        """Note spans as delivered. Only what completes a send is written at once."""
        is_urgent = self.is_closing
        for pending in filter(None, map(self._pending.get, send_ids)):
            pending.progress = pending.progress._replace(span=True)
            self._unsaved[pending] = None
            is_urgent = is_urgent or pending.progress.is_complete
        if is_urgent:
            self._save()
            self.close_if_done()

    def _save(self, also: Iterable[_Pending] = ()) -> set[str]:
        """Write the changed progress. Return the sends that another process has taken over."""
        changed, self._unsaved = [*{**self._unsaved, **dict.fromkeys(also)}], {}
        receipts = self._writer.ledger.post([it.entry() for it in changed]) if changed else []
        for pending, receipt in zip(changed, receipts, strict=True):
            if receipt.lost or pending.progress.is_complete:
                self.forget(pending.id)
        return {it.id for it, receipt in zip(changed, receipts, strict=True) if receipt.lost}

    # Time and exit

    def upkeep(self) -> None:
        now = time.monotonic()
        if self._uncounted and now > self._uncounted_since + _MAX_UNCOUNTED_SECONDS:
            self._uncounted_since = now
            self.count()
        self._run_timers(now)

    def _run_timers(self, until: float) -> None:
        due = []
        while self._span_timers and self._span_timers[0][0] <= until:
            due.append(self._span_timers.popleft()[1])
        if due:
            self.spans_arrived(due)

    def finish(self, deadline: float) -> None:
        """Count what is left, and close the ledger once no exporter can confirm any more."""
        self.close_by = None
        self.count()
        self._run_timers(math.inf)
        self.close_by = deadline
        self.close_if_done()

    def close_if_done(self) -> None:
        if self.is_closing and not any(it.output.can_confirm for it in self._pending.values()):
            self.close()

    def close(self) -> None:
        """Leave what has not arrived to the next process."""
        if self._writer.is_open:
            self._save(it for it in self._pending.values() if it.phase is not None)
            self._writer.close(max(self.close_by or 0, time.monotonic() + _CLOSE_SECONDS))
        for kept in self._pending, self._uncounted, self._unconfirmed, self._unsaved:
            kept.clear()
        self._ledger_answered_at, self.close_by = math.inf, None


def span_delay() -> float:
    """Return how long the SDK lets a span wait for its batch."""
    setting = os.environ.get("OTEL_BSP_SCHEDULE_DELAY", "").strip()
    return min(int(setting) / 1000, _MAX_UNCOUNTED_SECONDS) if setting.isdecimal() else 5.0
