"""Connects the worker to the sends, and does the timed work: polling, stopping and exit."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from agent_spend._base.guard import attempt, guarded
from agent_spend._base.notices import Notice
from agent_spend._contract.decoder import Exit
from agent_spend._engine.limits import Limits
from agent_spend._engine.output import Output
from agent_spend._engine.recorder import Recorder
from agent_spend._engine.scope import PhaseSums
from agent_spend._engine.send import TrackedSend
from agent_spend._engine.worker import MAX_WAIT_SECONDS, JobQueue, Worker
from agent_spend._model.budgets import BudgetExceeded

T = TypeVar("T")

_EXIT = Exit("died", "process_exit")
_ESCALATE_SECONDS = 5.0
_ATTEMPTS = 3
_UPKEEP_SECONDS = 0.2
_IDLE_SECONDS = 3600.0
_FLUSH_SECONDS = 2.0
_CONFIRM_SECONDS = 5.0
_CHANNELS_AT_ONCE = 200


class ActiveChannel(Protocol):
    """A channel that has sends open, or that may be spending without one."""

    @property
    def is_idle(self) -> bool: ...

    def poll(self, now: float) -> None: ...

    def stop(self, send: TrackedSend, refusal: BudgetExceeded, attempt: int) -> bool: ...

    def close(self, how: Exit) -> None: ...


class _Stop(NamedTuple):
    budget: str
    refusal: BudgetExceeded
    attempt: int = 0
    due: float = 0


class Engine:
    """Holds all that one process meters, and the worker that changes it."""

    def __init__(self, output: Callable[[], Output]) -> None:
        self.output = output
        """Gives what new sends export to."""
        self.recorder = Recorder(output)
        self.writer, self.outbox = self.recorder.writer, self.recorder.outbox
        self.limits = Limits(self.recorder)
        self.channels: dict[ActiveChannel, None] = {}
        self.stoppable: dict[TrackedSend, ActiveChannel] = {}
        self.notices: dict[TrackedSend, Notice] = {}
        """Each keeps watchers away from a send until the ledger shows it with its session."""
        self.phases: dict[PhaseSums, Callable[[], None]] = {}
        """The open phases, each with what ends it when the process exits."""
        self.scheduled: tuple[float, Callable[[], object]] | None = None
        """A job to be done once, and when."""
        self.at_exit: Callable[[], object] | None = None
        """A job to be done before a normal exit."""
        self._stopping: dict[TrackedSend, _Stop] = {}
        self._closing: list[ActiveChannel] = []
        self.worker = Worker(self._end_batch, self._tick)

    # For any thread

    def call(self, job: Callable[[], T], seconds: float = MAX_WAIT_SECONDS) -> T | None:
        """Run a job on the worker, and return its result. Return None if the time runs out."""
        results: list[T] = []
        self.worker.run(lambda: results.append(job()), seconds)
        return results[0] if results else None

    def record_delivery(self, job: Callable[[], T], seconds: float = MAX_WAIT_SECONDS) -> T | None:
        """Call a job that records what has arrived. During exit, wait until the ledger's deadline.

        If the process ended before that was written, another would deliver those dollars again.
        """
        return self.call(job, max(seconds, (self.outbox.close_by or 0) - time.monotonic()))

    def catch_up(self) -> None:
        """Wait for all that has been posted, also in queues that are reading files."""
        self.worker.run(lambda: self.worker.after(self.worker.paused))

    def flush_exports(self, deadline: float | None = None, *, last: bool = False) -> int:
        """Export everything now. Return the number of sends that have not arrived.

        After the `last` flush they are left to the next process, and the ledger is closed.
        """

        def count_left() -> int:
            left = self.outbox.undelivered()
            if last:
                self.outbox.close()
            return left

        deadline = deadline or time.monotonic() + _FLUSH_SECONDS
        recovered = self.call(self._recovered_outputs, max(0, deadline - time.monotonic()))
        self.output().flush(recovered or (), deadline, last=last)
        left = self.record_delivery(count_left, _CONFIRM_SECONDS)
        return self.outbox.undelivered() if left is None else left

    def end_open(self, hurry_at: float, deadline: float) -> None:
        """End every send and phase. The times are on the monotonic clock.

        The ledger closes once the exporters have answered. From `hurry_at` on, sends end without
        what session files and servers could have added.
        """
        self.worker.post(queue := JobQueue(), self._end_open, deadline)
        if not self.worker.wait_fully(queue, max(0, hurry_at - time.monotonic())):
            self.worker.hurry()
            self.worker.wait_fully(queue, max(0, deadline - time.monotonic()))
            self.worker.post(queue, self.worker.hurry, False)

    # For the worker

    async def after_sends(self, send_ids: set[str]) -> None:
        """Wait until those of these sends that are ending have ended."""
        queues = {send.queue for send in map(self.recorder.open.get, send_ids) if send}
        await self.worker.after({queue for queue in queues if queue.paused})

    def enforce(self) -> None:
        """Stop the sends that have reached a limit, and try harder with those that go on."""
        self.recorder.write_all()
        if not self.stoppable:
            return
        self.stoppable = {send: by for send, by in self.stoppable.items() if not send.ended}
        self._stopping = {send: due for send, due in self._stopping.items() if not send.ended}
        running = [send for send in self.stoppable if send not in self._stopping]
        for send, name, refusal in self.limits.over_limit(running):
            self._stopping[send] = _Stop(name, refusal)
        now = time.monotonic()
        for send, stop in self._stopping.items():
            budget, refusal, attempt, due = stop
            if (
                now >= due
                and attempt < _ATTEMPTS
                and self.stoppable[send].stop(send, refusal, attempt)
            ):
                send.stopped_by, send.refusal = budget, refusal
                self._stopping[send] = _Stop(budget, refusal, attempt + 1, now + _ESCALATE_SECONDS)

    def _end_batch(self) -> None:
        attempt(self.recorder.write_ended)
        self.limits.answer()

    def _tick(self) -> float | None:
        """Do the timed work. Return how long the worker may sleep, or None for the usual time."""
        now, recorder = time.monotonic(), self.recorder
        for channel in list(self.channels):
            if channel.is_idle:
                del self.channels[channel]
            elif not self._closing:
                channel.poll(now)
        self.enforce()
        recorder.webhook.upkeep()
        self.outbox.upkeep()
        if self.outbox.is_busy:
            self.output().retry(self._recovered_outputs())
        if self.writer.is_open:
            recorder.take_late(self.writer.ledger.upkeep())
            if self.notices and not self.writer.ledger.is_behind:
                self._withdraw_notices()
        if self.scheduled is not None and now >= self.scheduled[0]:
            job, self.scheduled = self.scheduled[1], None
            self.worker.post(JobQueue(), job)
        if self.channels or recorder.open or recorder.webhook.is_busy:
            return None
        if self.outbox.is_busy or self.notices or (self.writer.is_open and self.writer.ledger.busy):
            return _UPKEEP_SECONDS
        return max(_UPKEEP_SECONDS, self.scheduled[0] - now) if self.scheduled else _IDLE_SECONDS

    def _withdraw_notices(self) -> None:
        for send, notice in self.notices.items():
            if send.closed or (send.record is not None and send.record.session_id):
                notice.withdraw()
        self.notices = {send: notice for send, notice in self.notices.items() if notice.is_posted}

    async def _close_channels(self, deadline: float) -> None:
        """Close the channels in batches, so that no send is half done when the time runs out.

        The newest go first, since a send is newer than the one that it is inside.
        """
        self._closing = list(self.channels)
        while batch := self._closing[-_CHANNELS_AT_ONCE:]:
            del self._closing[-_CHANNELS_AT_ONCE:]
            for channel in batch:
                channel.close(_EXIT)
            await self.worker.after([channel for channel in batch if isinstance(channel, JobQueue)])
            self.recorder.write_ended()
            if time.monotonic() > deadline:  # the rest stay open in the ledger, as after a kill
                return
        await self.worker.after(self.worker.paused)

    async def _end_open(self, deadline: float) -> None:
        self.scheduled, recorder = None, self.recorder
        await self._close_channels(deadline)
        recorder.write_all()
        for phase in sorted(self.phases, key=lambda phase: -phase.depth):
            guarded(self.phases[phase])()
        if self.writer.is_open:
            recorder.take_late(self.writer.drain(deadline))
        self._withdraw_notices()
        recorder.webhook.finish(deadline)
        is_stuck = self.writer.is_open and self.writer.ledger.is_behind
        self.outbox.finish(0 if is_stuck else deadline)
        self.output().retry(self._recovered_outputs())

    def _recovered_outputs(self) -> list[Output]:
        return [it for it in self.outbox.unconfirmed_outputs() if it.is_recovered]
