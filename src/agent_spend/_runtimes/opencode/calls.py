"""Meters the calls that make OpenCode work on one session, from its client or over a protocol.

OpenCode merges prompts that overlap into one turn. Its steps go to the earliest call still open.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from agent_spend._runtimes.opencode import database
from agent_spend._runtimes.opencode.history import (
    CLOCK_SLACK,
    History,
    Progress,
    Window,
    report_steps,
)
from agent_spend._runtimes.opencode.messages import NS_PER_MS, Step, ended_by, read_step_1
from agent_spend._runtimes.opencode.server import Server
from agent_spend.plugin import (
    FREE,
    AgentProfile,
    Ended,
    Exit,
    Host,
    OpenSend,
    SendInfo,
    SessionMeter,
    SessionTotal,
    Unmetered,
)
from agent_spend.plugin.tools import Json, items, obj

_SERVER_SECONDS = 3.0
_HURRIED_SECONDS = 0.5  # when the program is being stopped
_ROUNDING = 1000  # nanodollars by which two of OpenCode's sums of the same steps may differ


class Profile(AgentProfile):
    """Describes OpenCode to a protocol client.

    Its one total for a prompt has no tokens, leaves out subagents and is lost in a kill. So where
    its database is on this machine, its prompts are metered from there.
    """

    total_restarts = False  # OpenCode 1's falls after a revert
    cannot_stop = "without its database, OpenCode reports only at a prompt's end"

    def fork_start(self) -> Literal["parent", "zero", "unknown"]:
        major = (self.version or "1").partition(".")[0]
        return "parent" if major in ("0", "1") else "zero" if major == "2" else "unknown"

    def model(self, name: str) -> str:
        return name.partition("/")[2] or name

    def is_outside_total(self, update: Json) -> bool:
        return "subagent_type" in obj(update.get("rawInput")) or update.get("name") == "subagent"

    def find_meter(self, session_id: str) -> Callable[[Host, str], SessionMeter] | None:
        return (
            CallMeter
            if any(database.read_each(os.environ, lambda it: it.has(session_id)))
            else None
        )


class Ending(NamedTuple):
    """Says how a call ended for its caller."""

    ended: Ended
    goes_on: bool = False
    """The server may still be working."""
    refused: bool = False
    """The server never began."""
    reply: Json | None = None
    """The turn's last message."""
    least_total: int = 0
    """What OpenCode has said of the session's total in another way."""


@dataclass(slots=True)
class _Turn:
    """Times are in milliseconds: `started` by our clock, and the others by the server's."""

    started: int
    progress: Progress
    window: Window | None = None
    """What to read next. It is None until the turn has been seen running."""
    is_remote: bool = False
    """It was seen on the server, and not in a database."""
    since: int = 0
    seen: int = 0
    """When the latest step that has been reported was completed."""

    def first_window(self, skew: int) -> Window:
        return Window(self.started + skew - CLOCK_SLACK)

    def last_window(self, skew: int) -> Window:
        return Window(self.progress.start(self.first_window(skew).since))

    def is_running_in(self, history: History | None) -> bool:
        if history is None or all(step.completed for step in history.own_steps[-1:]):
            return False
        return max(history.prompt_times, default=0) >= self.first_window(history.skew).since


class CallMeter(SessionMeter):
    """Puts one session's steps on the calls that are open for it."""

    def __init__(self, host: Host, session_id: str) -> None:
        self._host, self._session_id = host, session_id
        self._calls: dict[OpenSend, Server | None] = {}
        self._turn = _Turn(0, Progress())
        self._left_by: OpenSend | None = None

    def began(self, send: OpenSend, server: Server | None = None) -> None:
        """Take a new send. Without a `server`, only the database is read."""
        if not self._calls:
            started = send.started.started_ns // NS_PER_MS
            self._turn = _Turn(started, Progress.load(self._host, send))
        self._calls[send] = server
        send.report(SendInfo(covered_later=False))
        self._report_location(send, self._turn.started, None)

    async def poll(self) -> None:
        if not self._calls:
            return
        turn, (send, server) = self._turn, next(iter(self._calls.items()))
        if (window := turn.window) is None:
            history = await self._find_turn(server)
        else:
            history = await self._read(server if turn.is_remote else None, lambda _: window)
        if history is None or turn.window is None:
            return
        steps = turn.progress.due(history.since(turn.since))
        report_steps(send, steps)
        turn.seen = max([turn.seen, *(step.completed or 0 for step in steps)])
        turn.window = history.next_window(turn.window)
        for prompted in history.prompt_times[-1:]:  # the client may have posted it again
            self._report_location(send, turn.since, prompted)
        if send.refusal is not None and turn.window.running:  # the abort came before the prompt
            await self.stop(send, 0)

    async def stop(self, send: OpenSend, attempt: int) -> None:
        """Abort the session at each attempt. A server that others share is never killed."""
        if (server := self._calls.get(send)) is not None:
            running = self._turn.window.running if self._turn.window else {}
            await self._host.in_thread(server.abort, list({self._session_id: 0, **running}))

    async def ended(self, send: OpenSend, ended: Ended, goes_on: bool, total: int) -> None:
        await self.returned(send, Ending(ended, goes_on, least_total=total))

    async def returned(self, send: OpenSend, ending: Ending) -> None:
        if send not in self._calls:
            return
        try:
            if ending.refused:
                send.report(FREE, ending.ended)
            else:
                info, parts = map((ending.reply or {}).get, ("info", "parts"))
                reply = read_step_1(self._session_id, obj(info), items(parts))
                history = await self._read_all(self._calls[send], ending, reply)
                self._report_all(send, ending, reply, history)
        except Exception:
            send.report(Unmetered("invalid"), ending.ended)
            raise
        finally:
            del self._calls[send]

    async def close(self, how: Exit) -> None:
        for send in list(self._calls):
            await self.ended(send, Ended(how.outcome, how.error_type, how.at_ns), True, 0)

    def _report_location(self, send: OpenSend, since: int, prompted: int | None) -> None:
        progress = self._turn.progress._replace(owed=self._turn.progress.start(since))
        send.report(progress.location(os.environ, self._session_id, since, prompted))

    async def _read(
        self, server: Server | None, window: Callable[[int], Window], limit: float = _SERVER_SECONDS
    ) -> History | None:
        """Read from the server, or else from the database. `window` is given the clock's skew."""
        in_thread, session_id = self._host.in_thread, self._session_id
        if server is not None:
            return await in_thread(server.read, session_id, window, limit)
        return await in_thread(database.stored_history, os.environ, session_id, window(0))

    async def _find_turn(self, server: Server | None) -> History | None:
        """Look for the running turn. Until it shows, the latest steps are an earlier turn's."""
        turn = self._turn
        history = await self._read(None, turn.first_window)
        if not turn.is_running_in(history) and server is not None:
            history = await self._read(server, turn.first_window)
            turn.is_remote = turn.is_running_in(history)
        if history is not None and turn.is_running_in(history):
            turn.since = max(turn.started + history.skew, history.prompt_times[-1])
            turn.progress, turn.window = turn.progress.checked(turn.since), Window(turn.since)
        return history

    async def _read_all(self, server: Server | None, ending: Ending, reply: Step | None) -> History:
        """Read the whole turn, and what is owed: from the server, or else from the database."""
        hurried = ending.ended.outcome == "cancelled" or ending.ended.error_type == "process_exit"
        seconds, window = _HURRIED_SECONDS if hurried else _SERVER_SECONDS, self._turn.last_window
        history = await self._read(server, window, seconds) if server else None
        if not (history and history.whole) and (stored := await self._read(None, window)):
            # This machine may hold only an old copy of a session that runs elsewhere.
            has_reply = reply is None or any(step.id == reply.id for step in stored.steps)
            if has_reply and (stored.total or 0) + _ROUNDING >= ending.least_total:
                return stored
        return history or History(self._session_id)

    def _start_of(self, ending: Ending, reply: Step | None, history: History) -> tuple[int, int]:
        """Return the turn's start and the clock's skew. The reply corrects a wrong guess."""
        skew, now = history.skew, ending.ended.at_ns // NS_PER_MS
        skew = max(skew, reply.completed - now) if reply and reply.completed else skew
        parent = obj(obj(ending.reply).get("info")).get("parentID")
        until = next((it.created for it in history.prompts if reply and it.id == parent), 0)
        prompted = [at for at in history.prompt_times if at <= until][-1:]
        return max(min([self._turn.started + skew, *prompted]), history.created), skew

    def _report_all(
        self, send: OpenSend, ending: Ending, reply: Step | None, history: History
    ) -> None:
        turn, ended = self._turn, ending.ended
        since, skew = self._start_of(ending, reply, history)
        send.report(SendInfo(project=history.directory))
        progress = turn.progress.checked(ended.at_ns // NS_PER_MS + skew)
        own = history.since(since)
        if reply is not None and all(step.id != reply.id for step in own):
            own.append(reply)
        others = (step for step in history.steps if reply is None or step.id != reply.id)
        late = progress.report_late(self._host, send, others, since, self._left_by)

        goes_on = ending.goes_on or any(step.completed is None or step.detaches for step in own)
        if goes_on and send.refusal is None and ended.error_type != "process_exit":
            send.warn_cannot_stop("OpenCode's server goes on working after the call has ended")
        due, first = progress.due(own), next(iter(self._calls))
        if goes_on or not history.whole:
            send.report(Unmetered("no_result" if goes_on else "no_usage"))
        elif first is not send or not due:
            send.report(FREE)
        finished = [step for step in due if step.completed is not None or step.requests]
        report_steps(first, [*finished, *history.title(since)], are_over=True)
        if history.total is not None:
            send.report(SessionTotal(history.total, baseline_only=True))

        owes = goes_on or not (history.whole or finished)
        progress = progress._replace(recorded=max(progress.recorded, turn.seen))
        turn.progress = progress.after([*late, *finished], progress.start(since) if owes else 0)
        self._left_by = send if owes else None
        last = reply or next((s for s in reversed(own) if s.session_id == self._session_id), None)
        if last and ended.outcome == "passed":  # a model's error, or an abort, comes as HTTP 200
            ended = ended_by(last.error, ended.at_ns)
        send.report(turn.progress.info, ended)
