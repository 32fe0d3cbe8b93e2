"""Finishes the work of dead processes: closes their sends, and exports what they had not."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from opentelemetry.context import Context

from agent_spend._base.guard import attempt, warn_once
from agent_spend._engine.engine import Engine
from agent_spend._engine.output import Output
from agent_spend._engine.scope import Scope, with_scope
from agent_spend._engine.send import TrackedSend
from agent_spend._engine.worker import JobQueue
from agent_spend._export.telemetry import engine
from agent_spend._ledger.entries import Exported, Orphan
from agent_spend._model.counting import DeliveryProgress
from agent_spend._model.events import Charge, Ended, Unmetered
from agent_spend._model.send_events import read_notes
from agent_spend._sources.registry import recover

_EVERY_SECONDS = 30.0
_AT_FIRST = 20
"""Few are taken until an export has arrived, so that a short run in an outage stays quick."""
_AT_ONCE = 500
"""Well below the 2,048 spans that a batch span processor holds."""
_ROUND_SECONDS = 600.0
_RETRY_SECONDS = 1.0


class Recovery:
    """Adopts dead processes' sends, in rounds. Only the worker calls it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._limit = _AT_FIRST
        self.adopted: list[TrackedSend] = []
        self.failure: Exception | None = None
        """Both are of the last round."""

    def start_after(self, seconds: float) -> None:
        self._again_in(seconds)
        self._engine.at_exit = self._before_early_exit

    async def _before_early_exit(self) -> None:
        """Do the first round now, or a program that always ends quickly would never do one."""
        if self._engine.writer.is_open and self._engine.output().can_confirm:
            await self.in_background()

    async def in_background(self) -> None:
        """Do a round, and then one now and then: a lease can run out at any time."""
        engine, writer = self._engine, self._engine.writer
        is_delivering, was_open = engine.outbox.has_recovered_sends(), writer.is_open
        self._again_in(1 if is_delivering else _EVERY_SECONDS)
        engine.at_exit = None
        if is_delivering or not (was_open or engine.output().destination.endpoint):
            return
        limit = self._limit
        await self.round()
        if len(self.adopted) >= limit and engine.scheduled is not None:
            self._again_in(1)
        elif not (was_open or self.adopted):
            writer.close(time.monotonic())

    def _again_in(self, seconds: float) -> None:
        self._engine.scheduled = time.monotonic() + seconds, self.in_background

    async def round(self) -> None:
        recorder, own = self._engine.recorder, self._engine.output()
        recorder.writer.destination, self.adopted = own.destination, []
        by_process = defaultdict(list)
        for pending in recorder.writer.ledger.adopt(self._limit):
            by_process[pending.destination].append(pending)
        self.failure = recorder.writer.ledger.failure
        self._limit = _AT_ONCE if by_process else _AT_FIRST
        for orphans in by_process.values():
            output = attempt(own.for_orphans, orphans) or own
            for pending in orphans:
                # It is written only once it is complete, so its changes are not passed on.
                if send := rebuild_send(self._engine, pending, lambda _: None, Scope(), output):
                    send.inherited = pending.accounts
                    if not send.ended:
                        await self._complete(send, pending.row.ended_ns)
                    self.adopted.append(send)
                    recorder.changed(send)
        recorder.write_ended()
        if self.adopted:
            recorder.outbox.count()

    async def _complete(self, send: TrackedSend, last_seen_ns: int) -> None:
        if send.info.location:
            runtime, info = send.started.runtime, send.info
            found = await self._engine.worker.in_thread(lambda: list(recover(runtime, info)))
            send.report(*(event for event in found or () if not isinstance(event, Ended)))
        paid = (event.at_ns for event in send.events.in_order() if isinstance(event, Charge))
        ended_ns = min(max([last_seen_ns, *paid]), time.time_ns())
        send.report(Unmetered("no_result"), Ended("died", "process_killed", ended_ns))


def rebuild_send(
    engine: Engine,
    pending: Orphan,
    on_change: Callable[[TrackedSend], None],
    scope: Scope,
    output: Output | None = None,
) -> TrackedSend | None:
    """Rebuild an adopted send as its process left it."""
    try:
        (started, events), progress = (
            read_notes(pending.notes),
            DeliveryProgress.loads(pending.progress),
        )
    except (ValueError, TypeError, LookupError):
        warn_once("notes", "a dead process's send is damaged in the ledger, and is left out")
        engine.writer.ledger.post([Exported(pending.send_id)])
        return None
    parent = with_scope(Context(), scope._replace(labels=started.labels, origin=started.origin))
    send = TrackedSend(started, parent, output or engine.output(), on_change, JobQueue())
    send.ledger_id = pending.send_id
    engine.outbox.adopt(send, progress)
    send.take_over([*events, *pending.charges])
    if not progress.span:
        send.restart_span()
    return send


class Recovered(NamedTuple):
    sends: int
    cost: int
    failure: Exception | None


def recover_in_background(after_seconds: float = 0) -> None:
    """Have this process finish the sends of dead ones on its ledger, then and from then on."""
    worker, recovery = engine().worker, Recovery(engine())
    if after_seconds:
        worker.post(JobQueue(), recovery.start_after, after_seconds)
    else:
        worker.post(JobQueue(), recovery.in_background)


def recover_now(seconds: float, tries: int) -> Recovered:
    """Finish and export the sends of dead processes, until none is left or the exports fail.

    Each try at an export gets `seconds`. One that delivers something is not counted.
    """
    running, sends, cost = engine(), 0, 0
    recovery = Recovery(running)
    while True:
        running.worker.run(recovery.round, _ROUND_SECONDS)
        sends += len(recovery.adopted)
        cost += sum(send.record.cost or 0 for send in recovery.adopted if send.record)
        left, failed = len(recovery.adopted), 0
        while left and failed < tries:
            time.sleep(_RETRY_SECONDS * failed)
            before, left = left, running.flush_exports(time.monotonic() + seconds)
            failed += left >= before
        if left or not recovery.adopted:
            return Recovered(sends, cost, recovery.failure)
