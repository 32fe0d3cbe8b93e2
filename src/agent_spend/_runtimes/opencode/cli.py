"""Meters `opencode run`.

Its JSON output has the main session's steps but neither their model nor any subagent's steps. Those
come from OpenCode's database, so a printed step is charged only after a look there. Without JSON,
the database is all that there is.
"""

import signal

from agent_spend._base.guard import warn_once
from agent_spend._base.wire import Json, obj, text
from agent_spend._contract.decoder import Exit, Host, LineDecoder, Send
from agent_spend._model.events import Ended, SendInfo, SessionTotal, Unmetered
from agent_spend._model.record import Outcome, Reason
from agent_spend._runtimes.opencode.charges import charge
from agent_spend._runtimes.opencode.command import CommandLine
from agent_spend._runtimes.opencode.history import History, Reach
from agent_spend._runtimes.opencode.plain import matches
from agent_spend._runtimes.opencode.recovery import trail
from agent_spend._runtimes.opencode.saved_state import Mark, book_late
from agent_spend._runtimes.opencode.steps import ABORTED, Step, error_name, is_answer, millis
from agent_spend._runtimes.opencode.storage import are_known, read_stored

_MAX_PARTS = 50_000
_SHELL_SIGNALS = 128  # a wrapper reports its child's signal as this plus the number


class Run(LineDecoder):
    _send: Send

    def __init__(self, host: Host, line: CommandLine) -> None:
        self._host, self._line = host, line
        self._launch = launch = line.launch
        self._started = launch.started_ns // 10**6
        self._attached = launch.has("--attach")
        self._provider, self._model = text(line.provider), text(line.model)
        self._must_search = line.is_plain and line.session_id is None
        self._hides_steps = launch.has("--standalone", "--server")
        """It is OpenCode 2, which does not print a compaction."""
        self._mark, self._reach = Mark(), Reach(self._started)
        self._printed: dict[str, Step] = {}
        self._fresh: dict[str, Step] = {}
        """Those printed since the last poll."""
        self._parts: set[str] = set()
        self._children: set[str | None] = set()
        self._last_line = 0
        self._error: str | None = None
        self._answered = self._gaps = False

    def prompted(self, send: Send, message: Json | None, at_ns: int) -> None:
        self._send = send
        send.report(SendInfo(covered_later=False))
        self._enter(send.about.session_id, None)
        if not self._line.prints_json and send.about.session_id is None:
            send.warn_cannot_stop("without `--format json`, OpenCode does not name its session")

    def received(self, message: Json, at_ns: int) -> None:
        kind, part = message.get("type"), obj(message.get("part"))
        first, printed_at = not self._last_line, millis(message.get("timestamp"))
        self._last_line = printed_at or self._last_line
        session_id = text(message.get("sessionID"))
        if first or session_id != self._send.about.session_id:
            self._enter(session_id, printed_at)
        if len(self._parts) + len(self._children) >= _MAX_PARTS:
            self._gaps = True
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
        self._gaps = True

    async def poll(self) -> None:
        if self._must_search and self._send.about.session_id is None:
            await self._search(None)
        if self._send.ended or self._send.about.session_id is None or self._is_saved:
            return
        history = await self._read(self._reach)
        if self._fresh and not history.whole:
            self._send.warn_cannot_stop("without OpenCode's database, its subagents cannot be seen")
        stored = self._mark.due(history.since(self._started))
        charge(self._send, _merged(self._fresh, stored))
        self._fresh, self._reach = {}, history.onward(self._reach)

    async def stop(self, send: Send, attempt: int) -> None:
        if self._attached and send.about.session_id is not None:
            from agent_spend._runtimes.opencode.attach import abort

            sessions = list({send.about.session_id: 0, **self._reach.running})
            await self._host.in_thread(abort, self._launch, sessions)

    async def close(self, how: Exit) -> None:
        if self._send.ended:
            return
        code = how.code
        signalled = how.is_ours or (code is not None and not 0 <= code <= _SHELL_SIGNALS)
        until = self._last_line if self._is_saved else how.at_ns // 10**6
        if self._must_search:
            await self._search(how)
        await self._settle(until, code, signalled=signalled)
        if not how.is_ours:
            outcome = self._outcome(code, signalled)
            self._send.report(
                Ended(outcome, self._error if outcome == "failed" else None, how.at_ns)
            )

    @property
    def _is_saved(self) -> bool:
        """The output was saved, and is read afterwards."""
        return 0 < self._last_line < self._started

    def _enter(self, session_id: str | None, printed_at: int | None) -> None:
        if session_id is not None:
            self._send.report(SendInfo(session_id))
            now = max(self._started, self._last_line)
            mark = self._mark = Mark.recall(self._host, self._send).checked(now)
            if self._attached:
                mark = mark._replace(owed=mark.reach(self._started))
            self._send.report(trail(self._launch.env, session_id, self._started, printed_at, mark))

    async def _search(self, how: Exit | None) -> None:
        """While it runs, a session is taken only once no twin is to be expected."""
        send, found = self._send, await self._host.in_thread(matches, self._line) or []
        # With no message to compare, a command that failed at once would get another's session.
        is_sure = bool(self._line.message) or (how is not None and how.code == 0)
        if len(found) == 1 and is_sure and (how is not None or found[0].is_settled):
            if send.about.session_id is None:
                self._enter(found[0].session_id, found[0].prompted)
        elif how is not None:
            send.report(Unmetered("no_usage" if how.code == 0 else "no_result"))

    def _add_part(self, part: Json, printed_at: int | None) -> None:
        part_id, message_id = text(part.get("id")), text(part.get("messageID"))
        session_id = self._send.about.session_id
        if part_id is None or message_id is None or session_id is None:
            self._gaps = True
        elif part_id not in self._parts:
            self._parts.add(part_id)
            blank = Step(message_id, session_id, self._model, self._provider, stored=False)
            step = self._fresh[message_id] = self._printed.setdefault(message_id, blank)
            step.add_part(part)
            step.created = printed_at or 0
            self._answered = is_answer(part.get("reason"))
            if self._answered:
                self._error = None  # OpenCode got past it, as it does after an overflow

    def _outcome(self, exit_code: int | None, signalled: bool) -> Outcome:
        if exit_code in (-signal.SIGINT, _SHELL_SIGNALS + signal.SIGINT) or self._error == ABORTED:
            return "cancelled"
        if signalled:
            return "died"
        if exit_code or self._error:
            return "failed"
        return "passed" if exit_code == 0 or self._answered else "died"

    async def _read(self, reach: Reach) -> History:
        if (session_id := self._send.about.session_id) is None:
            return History("")
        found = await self._host.in_thread(read_stored, self._launch.env, session_id, reach)
        return found or History(session_id)

    async def _settle(self, until: int, code: int | None, *, signalled: bool) -> None:
        send, mark, printed = self._send, self._mark, self._printed
        history = await self._read(Reach(mark.reach(self._started)))
        if history.sessions and not printed.keys() <= {step.id for step in history.steps}:
            history = await self._read(Reach(0))  # it began before we did
        known = [step for step in history.steps if step.id in printed]
        since = max(min([self._started, *(step.created for step in known)]), history.created)
        unprinted = [step for step in mark.due(history.since(since)) if step.created <= until]
        steps = _merged(printed, [*known, *unprinted])
        late = mark.late((step for step in history.steps if step.id not in printed), since)
        book_late(self._host, send, late)

        if self._line.is_plain:
            self._read_ending(history, steps, code)
        stopped = signalled or (bool(code) and not self._error)
        if not history.sessions and self._printed:
            self._gaps |= not await self._host.in_thread(are_known, self._launch.env)

        charge(send, [*steps, *history.title(since)], last_word=True)
        if reason := self._doubt(history, stopped=stopped):
            send.report(Unmetered(reason))
        if history.total is not None:
            send.report(SessionTotal(history.total, baseline_only=True))
        # The work may be done by a server, which outlives this process.
        served = self._attached or history.is_served
        owing = served and (stopped or any(step.detaches for step in steps))
        if owing:
            send.report(Unmetered("no_result"))
        mark = mark.after([*late, *steps], since if owing else 0)
        if not history.whole:
            mark = mark._replace(booked=max(mark.booked, self._last_line))
        send.report(mark.fact)

    def _read_ending(self, history: History, steps: list[Step], code: int | None) -> None:
        """What the JSON output would have said."""
        if own := [step for step in steps if step.session_id == history.session_id]:
            self._error, self._answered = own[-1].error, own[-1].is_last
        elif code == 0:
            message = "this run's session cannot be told from OpenCode's database; add %s"
            warn_once("opencode plain", message, "`--format json`")

    def _doubt(self, history: History, *, stopped: bool) -> Reason | None:
        if stopped and not (self._answered and history.whole):
            return "no_result"
        if history.whole:
            has_all = self._printed.keys() <= {step.id for step in history.steps}
            return None if has_all and self._children - {None} <= history.sessions else "no_usage"
        if history.damaged or self._gaps or self._children or (self._hides_steps and self._printed):
            return "no_usage"
        return "no_result" if self._printed and not (self._answered or self._error) else None


def _merged(printed: dict[str, Step], stored: list[Step]) -> list[Step]:
    """The printed steps come first, since the send's model is that of its first step."""
    steps = dict(printed)
    for step in stored:
        if step.id in printed and len(step.requests) < len(printed[step.id].requests):
            step.requests = printed[step.id].requests
        steps[step.id] = step
    return list(steps.values())
