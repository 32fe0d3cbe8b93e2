"""The calls that make OpenCode's server work on one session, and which steps belong to each.

The server merges prompts that overlap into one turn. Its steps go to the earliest call still open.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from agent_spend._base.wire import Json, items, obj
from agent_spend._contract.decoder import Decoder, Exit, Host, Send
from agent_spend._model.events import FREE, Ended, SendInfo, SessionTotal, Unmetered
from agent_spend._runtimes.opencode.charges import charge
from agent_spend._runtimes.opencode.history import History, Reach
from agent_spend._runtimes.opencode.recovery import trail
from agent_spend._runtimes.opencode.saved_state import Mark, book_late
from agent_spend._runtimes.opencode.server import CLOCK_SLACK, Server
from agent_spend._runtimes.opencode.steps import ABORTED, Step, read_step
from agent_spend._runtimes.opencode.storage import read_stored

_SERVER_SECONDS = 3.0
_HURRIED_SECONDS = 0.5  # for the server, when the program is being stopped
_ROUNDING = 1000  # nanodollars by which two of OpenCode's sums of the same steps may differ


class Ending(NamedTuple):
    """How a call ended for its caller."""

    ended: Ended
    left: bool = False
    """The server may still be working."""
    refused: bool = False
    """The server never began."""
    reply: Json | None = None
    """The turn's last message."""
    least_total: int = 0
    """What OpenCode has said of the session's total by another way."""

    @property
    def is_exit(self) -> bool:
        return self.ended.error_type == "process_exit"


@dataclass(slots=True)
class _Turn:
    """Times are in milliseconds: `started` by our clock, and the others by the server's."""

    started: int
    mark: Mark
    reach: Reach | None = None
    """Where to read on. None until the turn has been seen under way."""
    remote: bool = False
    """It was seen on the server, and not in a database."""
    since: int = 0
    seen: int = 0
    """When the latest step that has been charged was completed."""

    def window(self, skew: int) -> Reach:
        return Reach(self.started + skew - CLOCK_SLACK)


class Turns(Decoder):
    def __init__(self, host: Host, session_id: str) -> None:
        self._host, self._session_id = host, session_id
        self._calls: dict[Send, Server | None] = {}
        self._turn = _Turn(0, Mark())
        self._left_by: Send | None = None

    def began(self, send: Send, server: Server | None) -> None:
        """Without a `server`, only the database is read."""
        if not self._calls:
            self._turn = _Turn(send.started.started_ns // 10**6, Mark.recall(self._host, send))
        self._calls[send] = server
        send.report(SendInfo(covered_later=False))
        self._leave_trail(send, self._turn.started, None)

    async def poll(self) -> None:
        if not self._calls:
            return
        turn, (send, server) = self._turn, next(iter(self._calls.items()))
        history = await self._read_on(server) if turn.reach else await self._find(server)
        if history is None or turn.reach is None:
            return
        steps = turn.mark.due(history.since(turn.since))
        charge(send, steps)
        turn.seen = max([turn.seen, *(step.completed or 0 for step in steps)])
        turn.reach = history.onward(turn.reach)
        for prompted in history.prompt_times[-1:]:  # the client may have posted it again
            self._leave_trail(send, turn.since, prompted)
        if send.refusal is not None and turn.reach.running:  # the abort came before the prompt
            await self.stop(send, 0)

    async def stop(self, send: Send, attempt: int) -> None:
        """There is no force to use on a server that others share, so each attempt is an abort."""
        if (server := self._calls.get(send)) is not None:
            running = self._turn.reach.running if self._turn.reach else {}
            await self._host.in_thread(server.abort, list({self._session_id: 0, **running}))

    async def ended(self, send: Send, ending: Ending) -> None:
        if send not in self._calls:
            return
        try:
            if ending.refused:
                send.report(FREE, ending.ended)
            else:
                given = ending.reply or {}
                reply = read_step(
                    self._session_id, obj(given.get("info")), items(given.get("parts"))
                )
                history = await self._read_back(self._calls[send], ending, reply)
                self._settle(send, ending, reply, history)
        except Exception:
            send.report(Unmetered("invalid"), ending.ended)
            raise
        finally:
            del self._calls[send]

    async def close(self, how: Exit) -> None:
        for send in list(self._calls):
            await self.ended(send, Ending(Ended(how.outcome, how.error_type, how.at_ns), left=True))

    def _leave_trail(self, send: Send, since: int, prompted: int | None) -> None:
        mark = self._turn.mark._replace(owed=self._turn.mark.reach(since))
        send.report(trail(os.environ, self._session_id, since, prompted, mark))

    async def _stored(self, reach: Reach) -> History | None:
        return await self._host.in_thread(read_stored, os.environ, self._session_id, reach)

    async def _served(
        self, server: Server, reach: Callable[[int], Reach], seconds: float = _SERVER_SECONDS
    ) -> History | None:
        return await self._host.in_thread(server.read, self._session_id, reach, seconds)

    async def _find(self, server: Server | None) -> History | None:
        """Look for the turn under way. Until then, the latest steps are those of the one before."""
        turn = self._turn
        history = await self._stored(turn.window(0))
        if not self._shows_turn(history) and server is not None:
            history = await self._served(server, turn.window)
            turn.remote = self._shows_turn(history)
        if history is not None and self._shows_turn(history):
            turn.since = max(turn.started + history.skew, history.prompt_times[-1])
            turn.mark = turn.mark.checked(turn.since)
            turn.reach = Reach(turn.since)
        return history

    def _shows_turn(self, history: History | None) -> bool:
        if history is None or not history.busy:
            return False
        return max(history.prompt_times, default=0) >= self._turn.window(history.skew).since

    async def _read_on(self, server: Server | None) -> History | None:
        reach = self._turn.reach or Reach(0)
        if self._turn.remote and server is not None:
            return await self._served(server, lambda _: reach)
        return await self._stored(reach)

    async def _read_back(
        self, server: Server | None, ending: Ending, reply: Step | None
    ) -> History:
        """The whole turn, and what is owed. If the server does not tell all, its database may."""
        turn, history = self._turn, None

        def reach(skew: int) -> Reach:
            return Reach(turn.mark.reach(turn.window(skew).since))

        if server is not None:
            hurried = ending.ended.outcome == "cancelled" or ending.is_exit
            seconds = _HURRIED_SECONDS if hurried else _SERVER_SECONDS
            history = await self._served(server, reach, seconds)
        if history is None or not history.whole:
            stored = await self._stored(reach(0))
            if stored is not None and not _is_stale(stored, reply, ending.least_total):
                return stored
        return history or History(self._session_id)

    def _settle(self, send: Send, ending: Ending, reply: Step | None, history: History) -> None:
        turn, now = self._turn, ending.ended.at_ns // 10**6
        # The reply corrects a wrong guess at the server's clock, in either direction.
        skew, since = history.skew, turn.started + history.skew
        if reply is not None:
            skew = skew if reply.completed is None else max(skew, reply.completed - now)
            prompted = history.prompted(obj(obj(ending.reply).get("info")).get("parentID"))
            since = min(turn.started + skew, prompted or turn.started + skew)
        since, mark = max(since, history.created), turn.mark.checked(now + skew)

        own = history.since(since)
        if reply is not None and all(step.id != reply.id for step in own):
            own.append(reply)
        late = mark.late((s for s in history.steps if reply is None or s.id != reply.id), since)
        book_late(self._host, send, late, self._left_by)

        left = ending.left or any(step.completed is None or step.detaches for step in own)
        if left and send.refusal is None and not ending.is_exit:
            send.warn_cannot_stop("OpenCode's server goes on working after the call has ended")
        due, first = mark.due(own), next(iter(self._calls))
        if left or not history.whole:
            send.report(Unmetered("no_result" if left else "no_usage"))
        elif first is not send or not due:
            send.report(FREE)
        finished = [step for step in due if step.completed is not None or step.requests]
        charge(first, [*finished, *history.title(since)], last_word=True)
        if history.total is not None:
            send.report(SessionTotal(history.total, baseline_only=True))

        owing = left or not (history.whole or finished)
        mark = mark._replace(booked=max(mark.booked, turn.seen))
        turn.mark = mark.after([*late, *finished], mark.reach(since) if owing else 0)
        self._left_by = send if owing else None
        last = reply or next((s for s in reversed(own) if s.session_id == self._session_id), None)
        send.report(turn.mark.fact, _judge(ending.ended, last))


def _is_stale(stored: History, reply: Step | None, least_total: int) -> bool:
    """This machine may hold only an old copy of a session that runs elsewhere."""
    if reply is not None and all(step.id != reply.id for step in stored.steps):
        return True
    return (stored.total or 0) + _ROUNDING < least_total


def _judge(ended: Ended, last: Step | None) -> Ended:
    """A model error or an abort comes back as HTTP 200."""
    if ended.outcome != "passed" or last is None or last.error is None:
        return ended
    if last.error == ABORTED:
        return ended._replace(outcome="cancelled")
    return ended._replace(outcome="failed", error_type=last.error)
