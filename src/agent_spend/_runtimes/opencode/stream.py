"""Meters the `opencode` command.

The JSON output of `opencode run` has the main session's steps, but neither their model nor any
subagent's steps. So a printed step is reported only after the database has been read. Without
JSON, and for the UI, the database is all there is.
"""

import re
import signal
import time

from agent_spend._runtimes.opencode import database, server
from agent_spend._runtimes.opencode.command import CommandLine
from agent_spend._runtimes.opencode.files import session_files
from agent_spend._runtimes.opencode.history import History
from agent_spend._runtimes.opencode.messages import (
    ABORTED,
    NS_PER_MS,
    Step,
    ended_by,
    error_name,
    is_answer,
    millis,
)
from agent_spend._runtimes.opencode.progress import RecordedSteps, report_steps, report_total
from agent_spend.plugin import (
    Ended,
    Exit,
    FileDecoder,
    Host,
    LineDecoder,
    OpenSend,
    Reason,
    SendInfo,
    Unmetered,
)
from agent_spend.plugin.tools import Json, obj, text, warn_once

_MAX_PARTS = 50_000
_SHELL_SIGNALS = 128  # a wrapper reports its child's signal as this plus the number
_SLOW_START = 120_000
"""Milliseconds in which a command has surely stored its prompt."""
_TWIN_WAIT = 15_000
"""Milliseconds in which the same command, launched at the same time, may store the same prompt."""


class UiDecoder(FileDecoder):
    """Meters the sessions that are prompted in the UI's folder while it is open."""

    def __init__(self, host: Host, line: CommandLine, session_id: str | None) -> None:
        files = session_files(line.launch.env)
        super().__init__(host, line.launch, files, settings=database.SETTINGS, interactive=True)
        self._folder, self._groups = line.folder, [session_id] if session_id else []

    def find_groups(self, pid: int | None) -> list[str]:
        prompts = database.stored_prompts(self.launch.env, self.launch.started_ns // NS_PER_MS)
        here = [it.session_id for it in prompts if it.folder == self._folder]
        self._groups += [key for key in here if key not in self._groups][:1]  # one at a time
        return self._groups


class RunDecoder(LineDecoder):
    """Meters `opencode run`. Times are in milliseconds."""

    _send: OpenSend

    def __init__(self, host: Host, line: CommandLine, resumed: str | None) -> None:
        self._host, self._line, self._resumed = host, line, resumed
        self._launch = launch = line.launch
        self._started = launch.started_ns // NS_PER_MS
        self._session_id: str | None = None
        self._hides_steps = launch.has("--standalone", "--server")
        """It is OpenCode 2, which does not print a compaction."""
        self._progress, self._polled = RecordedSteps(), History("")
        self._printed: dict[str, Step] = {}
        self._fresh: dict[str, Step] = {}
        """The steps that were printed since the last poll."""
        self._parts: set[str] = set()
        self._children: set[str | None] = set()
        self._last_line = 0
        self._error: str | None = None
        self._answered = self._has_gaps = False

    def prompted(self, send: OpenSend, message: Json | None, at_ns: int) -> None:
        self._send = send
        send.report(SendInfo(covered_later=False, project=self._line.folder))
        self._enter(self._line.session_id, None)

    def received(self, message: Json, at_ns: int) -> None:
        kind, part = message.get("type"), obj(message.get("part"))
        is_first, printed_at = not self._last_line, millis(message.get("timestamp"))
        self._last_line = printed_at or self._last_line
        session_id = text(message.get("sessionID"))
        if is_first or session_id != self._session_id:
            self._enter(session_id, printed_at)
        if len(self._parts) + len(self._children) >= _MAX_PARTS:
            self._has_gaps = True
        elif kind in ("step_start", "step_finish"):
            self._add_part(part, printed_at)
        elif kind == "tool_use":
            self._hides_steps |= "partID" in part
            said = obj(obj(part.get("state")).get("metadata"))
            child = text(said.get("sessionId") or obj(said.get("metadata")).get("sessionID"))
            if child or part.get("tool") in ("task", "subagent"):
                self._children.add(child)
        elif kind == "error":
            self._error = error_name(obj(message.get("error")))

    def skipped(self) -> None:
        self._has_gaps = True

    async def poll(self) -> None:
        if self._line.is_plain and self._session_id is None:
            await self._search(None)
        if self._send.ended or self._session_id is None or self._is_replayed:
            return
        history = await self._update(self._polled)
        if self._fresh and not history.is_whole:
            self._send.warn_cannot_stop("without OpenCode's database, its subagents cannot be seen")
        stored = history.take_new(self._progress.due(history.steps()))
        report_steps(self._send, _merged(self._fresh, stored))
        self._fresh = {}

    async def stop(self, send: OpenSend, attempt: int) -> None:
        if self._launch.has("--attach") and self._session_id is not None:
            await self._host.in_thread(server.abort_attached, self._launch, self._polled)

    async def close(self, how: Exit) -> None:
        if self._send.ended:
            return
        code = how.code
        signalled = how.is_ours or (code is not None and not 0 <= code <= _SHELL_SIGNALS)
        if self._line.is_plain and self._line.session_id is None:
            await self._search(how)
        until = self._last_line if self._is_replayed else how.at_ns // NS_PER_MS
        await self._report_all(until, code, signalled=signalled)
        if how.is_ours:
            return
        if code in (-signal.SIGINT, _SHELL_SIGNALS + signal.SIGINT) or self._error == ABORTED:
            self._send.report(ended_by(ABORTED, how.at_ns))
        elif signalled or (code is None and not (self._answered or self._error)):
            self._send.report(Ended("died", None, how.at_ns))
        else:
            has_failed = code or self._error
            self._send.report(Ended("failed" if has_failed else "passed", self._error, how.at_ns))

    @property
    def _is_replayed(self) -> bool:
        """Whether the output was saved, and is read afterwards."""
        return 0 < self._last_line < self._started

    def _enter(self, session_id: str | None, prompted: int | None) -> None:
        if session_id is None:
            return
        self._session_id, send = session_id, self._send
        self._polled = History(session_id, self._started)
        send.report(SendInfo(session_id))
        now = max(self._started, self._last_line)
        progress = self._progress = RecordedSteps.load(self._host, send).checked(now)
        if self._launch.has("--attach"):
            progress = progress.owing(self._started)
        send.report(progress.location(self._launch.env, session_id, self._started, prompted))

    async def _search(self, how: Exit | None) -> None:
        """Find a plain run's session: it got the message, in the folder, after the launch."""
        prompts = await self._host.in_thread(
            database.stored_prompts, self._launch.env, self._started
        )
        # A command's template, or a message on stdin, leaves only the folder and the time.
        message = "" if self._launch.has("--command") else _bare("".join(self._line.message))
        found: dict[str, int] = {}
        for it in prompts or ():
            is_late = found and it.created > self._started + _SLOW_START
            if not is_late and it.folder == self._line.folder and message in _bare(it.text):
                found.setdefault(it.session_id, it.created)
        if self._resumed in found:
            found = {key: at for key, at in found.items() if key == self._resumed}
        # With nothing to compare, a command that failed at once would get another's session.
        is_sure = self._line.message or self._resumed in found or (how and how.code == 0)
        if len(found) == 1 and is_sure:
            [(session_id, prompted)] = found.items()
            # A limit cannot wait to see whether the same command ran twice.
            has_waited = time.time_ns() // NS_PER_MS > prompted + _TWIN_WAIT
            if not self._session_id and (how or has_waited or self._send.can_be_stopped):
                self._enter(session_id, prompted)
        elif how is not None:
            self._send.report(Unmetered("no_usage" if how.code == 0 else "no_result"))

    def _add_part(self, part: Json, printed_at: int | None) -> None:
        part_id, message_id = text(part.get("id")), text(part.get("messageID"))
        if part_id is None or message_id is None or self._session_id is None:
            self._has_gaps = True
        elif part_id not in self._parts:
            self._parts.add(part_id)
            model, provider = text(self._line.model), text(self._line.provider)
            blank = Step(message_id, self._session_id, 0, None, model, provider, stored=False)
            step = self._fresh[message_id] = self._printed.setdefault(message_id, blank)
            step.add_part(part)
            step.created = printed_at or 0
            self._answered = is_answer(part.get("reason"))
            if self._answered:
                self._error = None  # OpenCode got past it, as it does after an overflow

    async def _update(self, history: History) -> History:
        if not history.session_id:
            return history
        found = await self._host.in_thread(database.update, self._launch.env, history)
        return found or History(history.session_id)

    async def _report_all(self, until: int, code: int | None, *, signalled: bool) -> None:
        send, progress, printed = self._send, self._progress, self._printed
        history = await self._update(History(self._session_id or "", self._started, progress.owed))
        if history.is_read and not printed.keys() <= history.messages.keys():
            history = await self._update(History(history.session_id))  # it began before we did
        known = [step for step in history.steps() if step.id in printed]
        since = max(min([self._started, *(step.created for step in known)]), history.created)
        unprinted = [step for step in progress.due(history.steps(since)) if step.created <= until]
        steps = _merged(printed, [*known, *unprinted])
        progress = progress.report_late(self._host, send, history, since, None).after(steps)

        own = [step for step in steps if step.session_id == history.session_id]
        if self._line.is_plain and own:
            self._error, self._answered = own[-1].error, own[-1].is_last
        elif self._line.is_plain and code == 0:
            message = "this run's session was not found in OpenCode's database; add `--format json`"
            warn_once("opencode plain", message)
        stopped = signalled or (bool(code) and not self._error)
        if printed and not history.is_read:
            databases = database.read_each(self._launch.env, lambda it: it.is_known)
            self._has_gaps |= not await self._host.in_thread(all, databases)

        report_steps(send, [*steps, *history.title(since)], are_over=True)
        if reason := self._why_incomplete(history, stopped=stopped):
            send.report(Unmetered(reason))
        report_total(send, history)
        recorded = max(progress.recorded, 0 if history.is_whole else self._last_line)
        # A server may be doing the work, and go on after this process has exited.
        served = self._launch.has("--attach") or history.is_served
        if goes_on := served and (stopped or any(step.detaches for step in steps)):
            send.report(Unmetered("no_result"))
        send.report(RecordedSteps(recorded, since if goes_on else 0).info)

    def _why_incomplete(self, history: History, *, stopped: bool) -> Reason | None:
        if stopped and not (self._answered and history.is_whole):
            return "no_result"
        if history.is_whole:
            has_all = self._printed.keys() <= history.messages.keys()
            return None if has_all and self._children - {None} <= history.sessions else "no_usage"
        hidden = self._children or (self._hides_steps and self._printed)
        if history.is_read or self._has_gaps or hidden:  # if it was read, a row is damaged
            return "no_usage"
        return "no_result" if self._printed and not (self._answered or self._error) else None


def _merged(printed: dict[str, Step], stored: list[Step]) -> list[Step]:
    """Join both views of the steps. The printed ones come first, as the first names the model."""
    steps = dict(printed)
    for step in stored:
        if step.id in printed and len(step.requests) < len(printed[step.id].requests):
            step.requests = printed[step.id].requests
        steps[step.id] = step
    return list(steps.values())


def _bare(message: str) -> str:
    """Remove what OpenCode changes when it joins the arguments, and quotes those with a space."""
    return re.sub(r'[\s"\\]', "", message)
