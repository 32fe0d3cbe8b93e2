"""Connects the worker to the sends, and does the timed work: following, stopping and exit."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from agent_spend._base.guard import guarded
from agent_spend._base.notices import Notice
from agent_spend._contract.decoder import Exit
from agent_spend._engine import shared_budgets
from agent_spend._engine.books import Books
from agent_spend._engine.groups import PhaseSums
from agent_spend._engine.limits import Limits
from agent_spend._engine.outlet import Outlet
from agent_spend._engine.send import Send
from agent_spend._engine.worker import Lane, Worker
from agent_spend._model.budgets import Share
from agent_spend._model.refusal import BudgetExceeded

_EXIT = Exit("died", "process_exit")
_ESCALATE_SECONDS = 5.0
_ATTEMPTS = 3
_UPKEEP_SECONDS = 0.2
_IDLE_SECONDS = 3600.0
_COLLECTION_SECONDS = 2.0
_CONFIRM_SECONDS = 5.0
_WAVE = 200


class Followed(Protocol):
    """A channel that has sends open, or that may be spending without one."""

    @property
    def at_rest(self) -> bool: ...

    def follow(self, now: float) -> None: ...

    def stop(self, send: Send, refusal: BudgetExceeded, attempt: int) -> bool: ...

    def close(self, how: Exit) -> None: ...


class _Stop(NamedTuple):
    budget: str
    refusal: BudgetExceeded
    attempt: int = 0
    due: float = 0


class Engine:
    def __init__(self, outlet: Callable[[], Outlet]) -> None:
        self.outlet = outlet
        """Gives what new sends export to."""
        self.books = Books(outlet)
        self.limits = Limits(self.books)
        self.followed: dict[Followed, None] = {}
        self.stoppable: dict[Send, Followed] = {}
        self.notices: dict[Send, Notice] = {}
        """Each keeps watchers away from a send until the ledger shows it with its session."""
        self.phases: dict[PhaseSums, Callable[[], None]] = {}
        """The open phases, each with what ends it when the process exits."""
        self.chore: tuple[float, Callable[[], object]] | None = None
        """A job to be done once, and when."""
        self.at_exit: Callable[[], object] | None = None
        """A job to be done before a normal exit."""
        self._stopping: dict[Send, _Stop] = {}
        self._closing: list[Followed] = []
        self.worker = Worker(self.books.write_ended, self._tick)

    # For any thread

    def collect(self) -> int:
        """Bring the counters up to date. Return the number of the latest complete collection."""

        def job() -> None:
            self.books.write_all()
            self.books.outbox.count()

        self.worker.post(lane := Lane(), job)
        self.worker.wait_fully(lane, _COLLECTION_SECONDS)
        return self.books.outbox.collection

    def read_budgets(self, shares: list[Share]) -> list[shared_budgets.Use]:
        uses: list[shared_budgets.Use] = []

        def job() -> None:
            # The last collection can come after the ledger has closed, and must not open it again.
            if self.books.journal.is_open:
                uses.extend(shared_budgets.read(self.books.journal.ledger, shares))

        self.worker.post(lane := Lane(), job)
        self.worker.wait_fully(lane, _COLLECTION_SECONDS)
        return list(uses)

    def catch_up(self) -> None:
        """Wait for all that has been posted, also in lanes that are looking something up."""
        self.worker.post(lane := Lane(), lambda: self.worker.behind(self.worker.paused))
        self.worker.wait_fully(lane)

    def flush_exports(self, deadline: float | None = None, *, last: bool = False) -> int:
        """Export everything now. Return the number of sends that have not arrived.

        After the `last` flush they are left to the next process, and the ledger is closed.
        """
        outbox, recovered, left = self.books.outbox, [], []

        def before() -> None:
            recovered.extend(self._recovered_outlets())

        def after() -> None:
            left.append(outbox.undelivered())
            if last:
                outbox.close()

        deadline = deadline or time.monotonic() + _COLLECTION_SECONDS
        self.worker.post(lane := Lane(), before)
        self.worker.wait_fully(lane, max(0, deadline - time.monotonic()))
        self.outlet().flush(recovered, deadline, last=last)
        self.worker.post(lane, after)
        self.worker.wait_fully(lane, _CONFIRM_SECONDS)
        return left[0] if left else outbox.undelivered()

    def end_open(self, hurry_at: float, deadline: float) -> None:
        """End every send and phase. The times are on the monotonic clock.

        The ledger closes once the exporters have answered. From `hurry_at` on, sends end without
        what session files and servers could have added.
        """
        self.worker.post(lane := Lane(), self._end_open, deadline)
        if not self.worker.wait_fully(lane, max(0, hurry_at - time.monotonic())):
            self.worker.hurry()
            self.worker.wait_fully(lane, max(0, deadline - time.monotonic()))
            self.worker.post(lane, self.worker.hurry, False)

    # For the worker

    async def behind(self, send_ids: set[str]) -> None:
        """Until those of these sends that are ending have ended."""
        lanes = {send.lane for send in map(self.books.open.get, send_ids) if send}
        await self.worker.behind({lane for lane in lanes if lane.paused})

    def enforce(self) -> None:
        """Stop the sends that have reached a limit, and try harder with those that go on."""
        self.books.write_all()
        self.stoppable = {send: by for send, by in self.stoppable.items() if not send.ended}
        self._stopping = {send: due for send, due in self._stopping.items() if not send.ended}
        running = [send for send in self.stoppable if send not in self._stopping]
        for send, name, refusal in self.limits.overdrawn(running):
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

    def _tick(self) -> float | None:
        now, books = time.monotonic(), self.books
        for channel in list(self.followed):
            if channel.at_rest:
                del self.followed[channel]
            elif not self._closing:
                channel.follow(now)
        self.enforce()
        books.outbox.upkeep()
        if books.outbox.is_busy:
            self.outlet().retry(self._recovered_outlets())
        if books.journal.is_open:
            books.take_late(books.journal.ledger.upkeep())
            if self.notices and not books.journal.ledger.is_behind:
                self._withdraw_notices()
        if self.chore is not None and now >= self.chore[0]:
            job, self.chore = self.chore[1], None
            self.worker.post(Lane(), job)
        if self.followed or books.open:
            return None
        if (
            books.outbox.is_busy
            or self.notices
            or (books.journal.is_open and books.journal.ledger.busy)
        ):
            return _UPKEEP_SECONDS
        return max(_UPKEEP_SECONDS, self.chore[0] - now) if self.chore else _IDLE_SECONDS

    def _withdraw_notices(self) -> None:
        for send, notice in self.notices.items():
            if send.closed or (send.record is not None and send.record.session_id):
                notice.withdraw()
        self.notices = {send: notice for send, notice in self.notices.items() if notice.is_posted}

    async def _close_channels(self, deadline: float) -> None:
        """Close them in waves, so that when time runs out some sends have ended and none is half
        done. The newest go first, since a send is newer than the one that it is inside."""
        self._closing = list(self.followed)
        while wave := self._closing[-_WAVE:]:
            del self._closing[-_WAVE:]
            for channel in wave:
                channel.close(_EXIT)
            await self.worker.behind([channel for channel in wave if isinstance(channel, Lane)])
            self.books.write_ended()
            if time.monotonic() > deadline:  # the rest stay open in the ledger, as after a kill
                return
        await self.worker.behind(self.worker.paused)

    async def _end_open(self, deadline: float) -> None:
        self.chore, books = None, self.books
        await self._close_channels(deadline)
        books.write_all()
        for phase in sorted(self.phases, key=lambda phase: -phase.depth):
            guarded(self.phases[phase])()
        if books.journal.is_open:
            books.take_late(books.journal.drain(deadline))
        self._withdraw_notices()
        is_stuck = books.journal.is_open and books.journal.ledger.is_behind
        books.outbox.finish(0 if is_stuck else deadline)
        self.outlet().retry(self._recovered_outlets())

    def _recovered_outlets(self) -> list[Outlet]:
        return [it for it in self.books.outbox.unconfirmed_outlets() if it.is_recovered]
