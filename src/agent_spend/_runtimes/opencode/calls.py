"""Meters the calls that make OpenCode work on one session, from its client or over a protocol.

OpenCode merges prompts that overlap into one turn. Its steps go to the earliest call still open.
"""

import os
from collections.abc import Callable
from typing import Literal, NamedTuple

from agent_spend._runtimes.opencode import database, server
from agent_spend._runtimes.opencode.history import CLOCK_SLACK, History
from agent_spend._runtimes.opencode.messages import NS_PER_MS, Step, ended_by, read_message_1
from agent_spend._runtimes.opencode.progress import RecordedSteps, report_steps, report_total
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
    Unmetered,
)
from agent_spend.plugin.tools import ROUNDING, Json, obj

_HURRIED_SECONDS = 0.5  # when the program is being stopped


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
        found = database.read_each(os.environ, lambda it: it.tables_with(session_id))
        return CallMeter if any(found) else None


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


class _Running(NamedTuple):
    """The turn that polls follow."""

    history: History
    remote: Server | None
    """The server on which it was seen, if it was not in a database."""
    since: int


class CallMeter(SessionMeter):
    """Puts one session's steps on the calls that are open for it. Times are in milliseconds."""

    def __init__(self, host: Host, session_id: str) -> None:
        self._host, self._session_id = host, session_id
        self._calls: dict[OpenSend, Server | None] = {}
        self._left_by: OpenSend | None = None
        """The call that ended while the server was still working on it."""

    def began(self, send: OpenSend, remote: Server | None = None) -> None:
        """Take a new send. Without its server, only the database is read."""
        if not self._calls:
            self._started = send.started.started_ns // NS_PER_MS
            self._progress = RecordedSteps.load(self._host, send)
            self._running: _Running | None = None
        self._calls[send] = remote
        send.report(SendInfo(covered_later=False))
        self._report_location(send, self._started, None)

    async def poll(self) -> None:
        if not self._calls:
            return
        send = next(iter(self._calls))
        if self._running:
            await self._update(self._running.history, self._running.remote)
        elif not await self._find_turn(None) and self._calls[send]:
            await self._find_turn(self._calls[send])
        if self._running:
            history, _, since = self._running
            report_steps(send, history.take_new(self._progress.due(history.steps(since))))
            # The client may have posted the prompt again.
            self._report_location(send, since, max(history.prompt_times, default=None))
            if send.refusal is not None and history.running:  # the abort came before the prompt
                await self.stop(send, 0)

    async def stop(self, send: OpenSend, attempt: int) -> None:
        """Abort the session at each attempt. A server that others share is never killed."""
        if (remote := self._calls.get(send)) is not None:
            history = self._running.history if self._running else History(self._session_id)
            await self._host.in_thread(server.abort, remote, history)

    async def ended(self, send: OpenSend, ended: Ended, goes_on: bool, total: int) -> None:
        await self.returned(send, Ending(ended, goes_on, least_total=total))

    async def returned(self, send: OpenSend, ending: Ending) -> None:
        if send not in self._calls:
            return
        try:
            if ending.refused:
                send.report(FREE, ending.ended)
            else:
                message = read_message_1(self._session_id, ending.reply or {})
                reply = message if isinstance(message, Step) else None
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
        progress = self._progress.owing(since)
        send.report(progress.location(os.environ, self._session_id, since, prompted))

    async def _update(
        self, history: History, remote: Server | None, seconds: float = server.SECONDS
    ) -> History:
        if remote is None:
            found = await self._host.in_thread(database.update, os.environ, history)
        else:
            found = await self._host.in_thread(server.update, remote, history, seconds)
        return found or History(self._session_id)

    async def _find_turn(self, remote: Server | None) -> bool:
        """Follow the turn, if it is running. Until then, the latest steps are an earlier turn's."""
        history = await self._update(History(self._session_id, self._started - CLOCK_SLACK), remote)
        prompted = max(history.prompt_times, default=0)
        is_running = not all(step.completed for step in history.own_steps()[-1:])
        if is_running and prompted >= history.start:
            since = max(self._started + history.skew, prompted)
            self._running = _Running(history, remote, since)
            self._progress = self._progress.checked(since)
        return self._running is not None

    async def _read_all(self, remote: Server | None, ending: Ending, reply: Step | None) -> History:
        """Read the whole turn, and what is owed: from the server, or else from the database."""
        hurried = ending.ended.outcome == "cancelled" or ending.ended.error_type == "process_exit"
        wanted = self._session_id, self._started - CLOCK_SLACK, self._progress.owed
        history, seconds = History(*wanted), _HURRIED_SECONDS if hurried else server.SECONDS
        if remote is not None:
            history = await self._update(history, remote, seconds)
        if not history.is_whole and (stored := await self._update(History(*wanted), None)).is_read:
            # This machine may hold only an old copy of a session that runs elsewhere.
            has_reply = reply is None or reply.id in stored.messages
            if has_reply and (stored.total or 0) + ROUNDING >= ending.least_total:
                return stored
        return history

    def _report_all(
        self, send: OpenSend, ending: Ending, reply: Step | None, history: History
    ) -> None:
        ended, skew = ending.ended, history.skew
        now, since = ended.at_ns // NS_PER_MS, self._started + skew
        if reply is not None:  # its times correct a wrong guess at the server's clock
            skew = max(skew, (reply.completed or 0) - now)
            prompted = [at for at in history.prompt_times if at <= reply.created][-1:]
            since = min(self._started + skew, reply.created, *prompted)
            if reply.id not in history.messages:
                history.add(reply)
        since = max(since, history.created)
        send.report(SendInfo(project=history.directory))
        progress, steps = self._progress.checked(now + skew), history.steps(since)
        due, first = progress.due(steps), next(iter(self._calls))
        progress = progress.report_late(self._host, send, history, since, self._left_by)

        goes_on = ending.goes_on or any(step.completed is None or step.detaches for step in steps)
        if goes_on and send.refusal is None and ended.error_type != "process_exit":
            send.warn_cannot_stop("OpenCode's server goes on working after the call has ended")
        if goes_on or not history.is_whole:
            send.report(Unmetered("no_result" if goes_on else "no_usage"))
        elif first is not send or not due:
            send.report(FREE)
        finished = [step for step in due if step.completed is not None or step.requests]
        report_steps(first, [*finished, *history.title(since)], are_over=True)
        report_total(send, history)

        polled = self._running.history.steps(self._running.since) if self._running else []
        progress = progress.after([*polled, *finished])
        owes = goes_on or not (history.is_whole or finished)
        self._progress = progress.owing(since) if owes else RecordedSteps(progress.recorded)
        self._left_by = send if owes else None
        own = [step for step in steps if step.session_id == self._session_id]
        if (last := reply or (own and own[-1])) and ended.outcome == "passed":
            ended = ended_by(last.error, ended.at_ns)  # a model's error comes as HTTP 200
        send.report(self._progress.info, ended)
