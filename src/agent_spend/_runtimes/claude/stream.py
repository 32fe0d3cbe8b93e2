"""Meters one CLI process from its messages: when its sends begin and end, and how they stop.

A send lasts from its prompt to the result that answers it. What is spent while no prompt waits,
as by a background subagent, goes on an unprompted send.
"""

from typing import Protocol

from agent_spend import plugin
from agent_spend._runtimes.claude.spend import ProcessSpend, report_baseline
from agent_spend._runtimes.claude.start import StartOptions
from agent_spend._runtimes.claude.totals import Result
from agent_spend.plugin import FREE, Done, Ended, Exit, Host, OpenSend, Report, Unmetered
from agent_spend.plugin.tools import Json, items, obj, text, time_ns, warn_once

_CUT_OFF = "Your response above was cut off"  # the CLI's own prompt after a dropped connection
_ABORTED = ("aborted_streaming", "aborted_tools")

# Under a budget that stops sends, there are about five polls a second.
_POLLS_TO_START = 75
_POLLS_TO_WRITE = 10
_NOT_FOUND = (
    "the session's transcript was not found; check CLAUDE_CONFIG_DIR, and give a command either "
    "--session-id or --output-format stream-json"
)
_NEEDS_JSON = (
    "this command prints nothing to meter, and its transcript is missing, incomplete or "
    "too much like another; add --output-format json"
)


class _Prompt:
    """A prompt that has no result yet.

    The CLI names a prompt that was sent with a `uuid`. For the others we copy its rules: a prompt
    starts a turn if there is none, joins the running turn at its next tool result, and otherwise
    waits, to be merged with all that waited. Slash commands always run alone.
    """

    def __init__(self, send: OpenSend, line: Json, sent_ns: int) -> None:
        content = obj(line.get("message")).get("content")
        if isinstance(content, list) and content:
            content = obj(content[-1]).get("text")
        self.send, self.sent_ns = send, sent_ns
        self.uuid, self.origin = text(line.get("uuid")), _origin(line)
        self.is_command = isinstance(content, str) and content.startswith("/")
        self.is_named = False
        """The CLI reports on it by its uuid, so there is no need to guess."""
        self.is_running = False
        self.is_merged = False
        """It is part of the next turn that a prompt starts."""


class Stopper(Protocol):
    """Stops the SDK's process. A command has none: the engine signals its process."""

    def interrupt(self) -> None: ...
    def force(self, attempt: int) -> None: ...
    def refuse(self, refusal: plugin.BudgetExceeded, *, unprompted: bool) -> None: ...


class StreamDecoder(plugin.LineDecoder):
    """Meters a process that the SDK runs, or a command that opens no UI."""

    def __init__(self, host: Host, start: StartOptions, sdk: Stopper | None = None) -> None:
        self._host, self._sdk = host, sdk
        self._process = ProcessSpend(host, start)
        self._prompts: list[_Prompt] = []
        self._interrupted: list[_Prompt] = []  # our interrupt drops those that are not running
        self._latest: OpenSend | None = None
        self._unprompted: OpenSend | None = None
        self._agents: set[str] = set()  # subagents at work
        self._last_result: object = None
        self._held: tuple[Result, int] | None = None  # a result that is ahead of the transcript
        self._expects_text = start.plain
        self._saw_output = self._in_turn = self._some_waited = False
        self._active = False  # something may have been spent since the last result
        self._cut = False  # and a reply was cut off
        self._interrupt_sent = self._interrupt_answered = False
        self._waited = 0.0  # for the transcript, as a part of the time that is allowed

    def launched(self, start: StartOptions) -> None:
        """Take the options with which the SDK started the process. It may have rewritten them."""
        self._process = ProcessSpend(self._host, start)

    # Sends

    def prompted(self, send: OpenSend, message: Json | None, at_ns: int) -> None:
        self._latest = send
        self._prompts.append(_Prompt(send, message or {}, at_ns))
        self._process.describe(send, project=self._process.start.cwd)

    def finish(self, send: OpenSend, *reports: Report) -> None:
        """Give a send its last reports. The hooks call this if its prompt was never written."""
        self._prompts = [prompt for prompt in self._prompts if prompt.send is not send]
        send.report(*reports)

    def _end(self, send: OpenSend, *reports: Report) -> None:
        self._process.describe(send)
        self.finish(send, *reports)
        if send is self._unprompted:
            self._unprompted = None
        if send.refusal is not None and self._sdk is not None:
            self._sdk.refuse(send.refusal, unprompted=send.started.unprompted)

    @property
    def _running(self) -> OpenSend | None:
        return self._prompts[0].send if self._prompts else self._unprompted

    def _open_unprompted(self) -> OpenSend:
        if self._unprompted is None:
            session_id, start = self._process.session.id, self._process.start
            self._unprompted = self._host.unprompted(
                "claude", session_id, after=self._latest, agent_name=start.agent_name
            )
            self._process.describe(self._unprompted, project=start.cwd)
        return self._unprompted

    def _unnamed_before(self, timestamp: object, *, past_first: bool = False) -> list[_Prompt]:
        """Return the unnamed prompts that were sent before the CLI wrote a line."""
        limit, found = time_ns(timestamp), []
        for prompt in (prompt for prompt in self._prompts if not prompt.is_named):
            if prompt.is_command and not past_first:
                break
            past_first = False  # a command that runs tools is joined like any turn
            if not limit or prompt.sent_ns < limit + 10**6:
                found.append(prompt)
        return found

    def _answered_by(self, result: Json) -> list[OpenSend]:
        """Return the sends that a result ends, oldest first. A turn that the CLI began has none."""
        listed, origin, sends = items(result.get("user_message_uuids")), _origin(result), []
        for prompt in self._prompts:
            first = self._prompts[0]
            is_next = (prompt.is_merged or prompt is first) and origin in (None, first.origin)
            is_answered = prompt.is_running or is_next
            if prompt.uuid and listed:
                is_answered = prompt.uuid in listed
            if is_answered:
                sends.append(prompt.send)
        return sends

    # The stream

    def received(self, message: Json, at_ns: int) -> Done:
        if self._expects_text:
            return self._on_text(message, at_ns)
        match message.get("type"):
            case "assistant":
                self._active = True
                self._process.printed.append(message)
            case "user":
                self._on_user(message)
            case "stream_event" if obj(message.get("event")).get("type") == "message_delta":
                self._process.printed.append(message)
            case "system":
                self._on_system(message, at_ns)
            case "result":
                return self._on_result(message, at_ns)
            case "command_lifecycle":
                self._on_lifecycle(text(message.get("command_uuid")), message.get("state"), at_ns)
            case "conversation_reset":
                self._process.totals.clear()
            case "control_response":  # such as a generated title
                self._active = True
        return None

    async def _on_text(self, message: Json, at_ns: int) -> None:
        """Skip JSON that an answer quotes from another run. A wrapper may have asked for JSON."""
        if message.get("type") in ("system", "result"):
            session = self._process.session
            await session.search(self._latest.pid if self._latest else None)
            if (session.id or session.listed) in (None, message.get("session_id")):
                self._expects_text = False
                if (done := self.received(message, at_ns)) is not None:
                    await done

    def skipped(self) -> None:
        """Lose nothing, since a later total or the session files cover the line."""
        self._active = True

    def _on_lifecycle(self, uuid: str | None, state: object, at_ns: int) -> None:
        for prompt in (prompt for prompt in self._prompts if uuid and prompt.uuid == uuid):
            prompt.is_named = True
            prompt.is_running |= state == "started"
            if state in ("cancelled", "discarded") and not prompt.is_running:
                self._end(prompt.send, FREE, Ended("cancelled", None, at_ns))
                return

    def _on_system(self, message: Json, at_ns: int) -> None:
        subtype = message.get("subtype")
        if subtype == "init":
            self._saw_output = self._in_turn = self._active = True
            self._process.turn_started(message, at_ns)
            for prompt in self._unnamed_before(message.get("written_at")):
                prompt.is_merged |= self._some_waited
            if self._running is not None:
                self._process.describe(self._running, location=self._process.location)
            self._interrupt_if_due()
        elif subtype == "task_started" and message.get("task_type") == "local_agent":
            self._agents.add(text(message.get("task_id")) or "")
        elif subtype == "task_notification" and text(message.get("task_id")) in self._agents:
            self._agents.discard(message["task_id"])
            self._cut |= message.get("status") == "stopped"
            self._active = True

    def _on_user(self, message: Json) -> None:
        block = obj(next(iter(items(obj(message.get("message")).get("content"))), None))
        if block.get("type") == "tool_result":
            self._process.printed.append(message)
            is_waiting = self._prompts and not self._prompts[-1].is_running
            if is_waiting and message.get("parent_tool_use_id") is None:
                for prompt in self._unnamed_before(message.get("timestamp"), past_first=True):
                    prompt.is_running = True
        elif message.get("isSynthetic"):
            self._cut |= str(block.get("text")).startswith(_CUT_OFF)

    async def _on_result(self, message: Json, at_ns: int) -> None:
        if (uuid := message.get("uuid")) is not None and uuid == self._last_result:
            return
        await self._charge_held()
        process, is_whole_output = self._process, not self._saw_output and self._sdk is None
        self._last_result, self._saw_output = uuid, True
        process.result_came(result := Result(message))
        await process.read_requests()
        if is_whole_output and process.transcript and process.unseen(result).input > 0:
            self._held = result, at_ns  # the process writes its last reply before it exits
        else:
            await self._charge(result, at_ns)

    async def _charge_held(self) -> None:
        if (held := self._held) is not None:
            self._held = None
            await self._process.read_requests()
            await self._charge(*held)

    async def _charge(self, result: Result, at_ns: int) -> None:
        process = self._process
        await process.totals.find_spend(result, process.session.id or "")
        sends, ended = self._answered_by(result.line), _ending(result.line, at_ns)
        are_left = len(self._prompts) > len(sends)
        self._some_waited = are_left and (bool(sends) or self._some_waited)
        stopped = any(send.refusal for send in sends or filter(None, [self._unprompted]))
        # After SIGINT the subagents end with the process, and no line says so.
        cut = self._cut or (stopped and bool(self._agents))
        cut |= result.line.get("terminal_reason") == "aborted_streaming"
        process.close_turn(result, 0 if are_left or self._agents else at_ns, cut=cut)
        if not sends and (self._unprompted or not process.is_free(result)):
            sends = [self._open_unprompted()]
        for send in sends[:1]:
            if cut:
                send.report(Unmetered("cut_request"))
            process.charge(send, result)
            self._end(send, ended)
        for merged in sends[1:]:
            report_baseline(merged, result)
            self._end(merged, FREE, ended)
        if self._unprompted is not None:  # a prompt's result has covered its requests
            self._end(self._unprompted, Ended("passed", None, at_ns))
        if ended.outcome == "cancelled" or self._interrupt_answered:
            self._drop_interrupted(at_ns)
        self._in_turn = self._cut = self._interrupt_sent = self._interrupt_answered = False
        self._active = stopped and bool(self._agents)
        if stopped:
            self._agents.clear()
        process.next_turn()

    # The transcripts

    @property
    def spending(self) -> bool:
        return bool((self._active or self._agents) and self._process.session.id)

    async def poll(self) -> None:
        await self._charge_held()
        if not (self._running or self._in_turn or self._agents):
            return
        process = self._process
        await process.session.search(self._latest.pid if self._latest else None)
        await process.read_requests()
        if self._running or process.unreported:
            send = self._running or self._open_unprompted()
            process.describe(send, location=process.location)
            process.report_requests(send)
            allowed_polls = _POLLS_TO_WRITE if process.seen else _POLLS_TO_START
            self._waited = 0 if process.transcript else self._waited + 1 / allowed_polls
            if self._waited >= 1:
                send.warn_cannot_stop(_NOT_FOUND)

    # Stopping

    def stop(self, send: OpenSend, attempt: int) -> None:
        if self._sdk is None:
            self.interrupting()
        elif attempt == 0:
            self._interrupt_if_due()
        elif send in (self._running, self._unprompted):
            self._sdk.force(attempt)

    def _interrupt_if_due(self) -> None:
        """Interrupt a prompt once its turn has begun. Until then, no result would follow."""
        sends = self._unprompted, self._running if self._in_turn else None
        if self._sdk and not self._interrupt_sent and any(it and it.refusal for it in sends):
            self._interrupt_sent = True
            self._sdk.interrupt()

    def interrupting(self) -> None:
        """Note that our interrupt is on its way, behind the prompts so far."""
        self._interrupted = list(self._prompts)

    async def interrupted(self, at_ns: int) -> None:
        """Take the CLI's answer. Between turns it ends the subagents, and no result comes."""
        if self._in_turn:
            self._interrupt_answered = True
            return
        if (send := self._unprompted) is not None and send.refusal is not None:
            await self._process.read_requests()
            self._process.report_requests(send)
            if self._cut:
                send.report(Unmetered("cut_request"))
            self._end(send, Ended("cancelled", None, at_ns))
            self._cut = self._interrupt_sent = False
        self._drop_interrupted(at_ns)

    def _drop_interrupted(self, at_ns: int) -> None:
        """End the prompts that our interrupt dropped. Without a uuid, no line says so."""
        for prompt in [prompt for prompt in self._prompts if prompt in self._interrupted]:
            self._end(prompt.send, FREE, Ended("cancelled", None, at_ns))

    # The end

    async def close(self, how: Exit) -> None:
        """End the sends that got no result. What was spent since the last one goes on the first."""
        await self._charge_held()
        if not (self._running or self.spending):
            return
        if await self._process.session.confirm(how.code):
            await self._charge_rest(how)
        elif self._running is not None:
            self._running.report_total(())
        error_type = how.error_type or ("no_result" if self._sdk is None else None)
        while self._prompts:
            if how.code == 0 and not self._saw_output:
                self._end_without_output(how, "no_usage")
            else:
                ended = Ended(how.outcome, error_type, how.at_ns)
                self._end(self._prompts[0].send, Unmetered("no_result"), ended)
        self._agents.clear()
        self._active = self._in_turn = self._some_waited = False

    async def _charge_rest(self, how: Exit) -> None:
        process = self._process
        result = await process.read_saved_total(how.code)
        spent = process.unreported if result.spend is None else not process.is_free(result)
        if self._running or self._agents or spent:
            process.charge_rest(self._running or self._open_unprompted(), result, how.code)
        if (late := self._unprompted) is not None:
            if result.spend is not None and not self._agents:
                self._end(late, Ended("passed", None, how.at_ns))
            else:
                self._end(late, Unmetered("no_result"), Ended("cancelled", None, how.at_ns))
        if self._prompts and not self._saw_output and process.ended_by_itself(how.code):
            self._end_without_output(how, process.why_unmetered(result))
        if result.spend is not None:
            process.close_turn(result, how.at_ns, cut=True)
            process.next_turn()

    def _end_without_output(self, how: Exit, reason: plugin.Reason | None) -> None:
        """End a command that printed plain text, which has no result line."""
        if reason == "no_usage" and self._expects_text:
            warn_once(("hint", "claude"), _NEEDS_JSON)
        ended = Ended("failed" if how.code else "passed", None, how.at_ns)
        self._end(self._prompts[0].send, *([Unmetered(reason)] if reason else []), ended)


def _origin(line: Json) -> object:
    kind = obj(line.get("origin")).get("kind")
    return None if kind == "human" else kind


def _ending(result: Json, at_ns: int) -> Ended:
    reason = result.get("terminal_reason")
    if reason in _ABORTED:
        return Ended("cancelled", None, at_ns)
    if result.get("is_error"):
        subtype = text(result.get("subtype"))
        return Ended("failed", text(reason) if subtype == "success" else subtype, at_ns)
    return Ended("passed", None, at_ns)
