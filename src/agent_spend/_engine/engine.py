"""Ties the worker to the books, and does what time calls for: following files, stopping, exit."""

import math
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
        self.books = Books()
        self.limits = Limits(self.books)
        self.followed: dict[Followed, None] = {}
        self.stoppable: dict[Send, Followed] = {}
        self.notices: dict[Send, Notice] = {}
        """Each keeps watchers away from a send until the ledger shows it with its session."""
        self.phases: dict[PhaseSums, Callable[[], None]] = {}
        """The open phases, each with what ends it when the process exits."""
        self.chore: tuple[float, Callable[[], object]] | None = None
        """A job to be done once, and when."""
        self._stopping: dict[Send, _Stop] = {}
        self._closing: list[Followed] = []
        self.worker = Worker(self.books.write_ended, self._tick)

    # For any thread

    def collect(self, shares: list[Share] | None = None) -> list[shared_budgets.Use]:
        """Metrics are being collected: bring the counters up to date, and read these budgets."""
        uses: list[shared_budgets.Use] = []

        def job() -> None:
            self.books.write_all()
            self.books.counters.show()
            # The last collection comes after the ledger has closed, and must not open it again.
            if shares and self.books.journal.is_open:
                uses.extend(shared_budgets.read(self.books.journal.ledger, shares))

        self.worker.post(lane := Lane(), job)
        self.worker.wait_fully(lane, _COLLECTION_SECONDS)
        return list(uses)

    def catch_up(self) -> None:
        """Wait for all that has been posted, also in lanes that are looking something up."""
        self.worker.post(lane := Lane(), lambda: self.worker.behind(self.worker.paused))
        self.worker.wait_fully(lane)

    def flush_exports(self) -> None:
        """For whoever ends many sends at once, and could overfill the SDK's queue of spans."""
        for provider in self.outlet().providers():
            getattr(provider, "force_flush", bool)()

    def end_open(self, hurry_at: float, deadline: float) -> None:
        """End every send and phase, and close the ledger. The times are on the monotonic clock.

        From `hurry_at` on, sends end without what session files and servers could have added.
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
        """Stop the sends that have reached a limit, and press those that were slow to stop."""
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
        books.counters.upkeep()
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
            books.counters.busy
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

    async def _close_channels(self) -> None:
        """In waves, so that when time runs out some sends have ended, instead of all being half
        done. The newest go first, since a send is newer than the one that it is inside."""
        self._closing = list(self.followed)
        while wave := self._closing[-_WAVE:]:
            del self._closing[-_WAVE:]
            for channel in wave:
                channel.close(_EXIT)
            await self.worker.behind([channel for channel in wave if isinstance(channel, Lane)])
            self.books.write_ended()
        await self.worker.behind(self.worker.paused)

    async def _end_open(self, deadline: float) -> None:
        self.chore, books = None, self.books
        await self._close_channels()
        books.write_ended()
        for phase in sorted(self.phases, key=lambda phase: -phase.depth):
            guarded(self.phases[phase])()
        books.counters.show()
        books.counters.release(math.inf)
        if late := books.journal.close(deadline):
            books.take_late(late)
            books.counters.show()
            books.counters.release(math.inf)
            books.journal.close(deadline)
        self._withdraw_notices()
