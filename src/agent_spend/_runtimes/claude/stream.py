"""Meters one CLI process from its messages: when its sends begin and end, and how they stop.

A send lasts from its prompt to the result that answers it. What is spent while no prompt waits,
as by a background subagent, goes on an unprompted send.
"""

from dataclasses import dataclass
from typing import Protocol

from agent_spend._runtimes.claude.account import Account, report_baseline
from agent_spend._runtimes.claude.start import Start
from agent_spend._runtimes.claude.totals import Result
from agent_spend.plugin import (
    FREE,
    BudgetExceeded,
    Done,
    Ended,
    Exit,
    Host,
    LineDecoder,
    OpenSend,
    Report,
    Unmetered,
)  # fmt: skip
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


@dataclass(slots=True)
class _Prompt:
    send: OpenSend
    sent_ns: int = 0
    uuid: str | None = None
    origin: object = None
    is_command: bool = False
    named: bool = False
    """The CLI reports on it by its uuid, so there is no need to guess."""
    running: bool = False
    merged: bool = False
    """It is part of the next turn that a prompt starts."""
    interrupted: bool = False
    """It was written before our interrupt, which drops it unless it is running."""

    @classmethod
    def of(cls, send: OpenSend, line: Json, sent_ns: int) -> "_Prompt":
        content = obj(line.get("message")).get("content")
        if isinstance(content, list) and content:
            content = obj(content[-1]).get("text")
        is_command = isinstance(content, str) and content.startswith("/")
        return cls(send, sent_ns, text(line.get("uuid")), _origin(line), is_command)


def _origin(line: Json) -> object:
    kind = obj(line.get("origin")).get("kind")
    return None if kind == "human" else kind


class _Prompts:
    """Works out which prompts a result answers.

    The CLI names a prompt that was sent with a `uuid`. For the others we copy its rules: a prompt
    starts a turn if there is none, joins the running turn at its next tool result, and otherwise
    waits, to be merged with all that waited. Slash commands always run alone.
    """

    def __init__(self) -> None:
        self.open: list[_Prompt] = []
        self._some_waited = False

    def take_interrupted(self) -> list[OpenSend]:
        """Remove the prompts that our interrupt dropped. Without a uuid, no line says so."""
        dropped = [prompt.send for prompt in self.open if prompt.interrupted]
        self.open = [prompt for prompt in self.open if not prompt.interrupted]
        return dropped

    def lifecycle(self, line: Json) -> _Prompt | None:
        """Take a `command_lifecycle` line, and return a prompt that was dropped before it ran."""
        uuid, state = line.get("command_uuid"), line.get("state")
        for prompt in self.open:
            if prompt.uuid is not None and prompt.uuid == uuid:
                prompt.named = True
                if state == "started":
                    prompt.running = True
                elif state in ("cancelled", "discarded") and not prompt.running:
                    self.open.remove(prompt)
                    return prompt
        return None

    def turn_started(self, init: Json) -> None:
        if self._some_waited:
            for prompt in self._unnamed_before(init.get("written_at")):
                prompt.merged = True

    def tool_result(self, line: Json) -> None:
        for prompt in self._unnamed_before(line.get("timestamp"), past_first=True):
            prompt.running = True

    def _unnamed_before(self, timestamp: object, *, past_first: bool = False) -> list[_Prompt]:
        """Return the unnamed prompts that were sent before the CLI wrote a line."""
        limit, found = time_ns(timestamp), []
        for prompt in self.open:
            if prompt.named:
                continue
            if prompt.is_command and not past_first:
                break
            past_first = False  # a command that runs tools is joined like any turn
            if not limit or prompt.sent_ns < limit + 10**6:
                found.append(prompt)
        return found

    def answered_by(self, result: Json) -> list[OpenSend]:
        """Remove and return the sends, oldest first. A turn that the CLI began answers none."""
        if not self.open:
            return []
        first = self.open[0]
        prompted = "origin" not in result or _origin(result) in (None, first.origin)
        answered: list[OpenSend] = []
        left: list[_Prompt] = []
        for prompt in self.open:
            if prompt.uuid is not None and (listed := items(result.get("user_message_uuids"))):
                mine = prompt.uuid in listed
            else:
                mine = prompt.running or (prompted and (prompt.merged or prompt is first))
            if mine:
                answered.append(prompt.send)
            else:
                left.append(prompt)
        self.open = left
        self._some_waited = bool(left) and (bool(answered) or self._some_waited)
        return answered


class Stopper(Protocol):
    """Stops the SDK's process. A command has none: the engine signals its process."""

    def interrupt(self) -> None: ...

    def force(self, attempt: int) -> None: ...

    def refuse(self, refusal: BudgetExceeded, *, unprompted: bool) -> None:
        """Make the program's stream raise, as a stopped send has ended."""


class StreamDecoder(LineDecoder):
    """Meters a process that the SDK runs, or a command that opens no UI."""

    def __init__(self, host: Host, start: Start, stopper: Stopper | None = None) -> None:
        self._host, self._stopper = host, stopper
        self._account = Account(host, start)
        self._prompts = _Prompts()
        self._latest: OpenSend | None = None
        self._unprompted: OpenSend | None = None
        self._agents: set[str] = set()  # subagents at work
        self._last_result: object = None
        self._held: tuple[Result, int] | None = None  # a result that is ahead of the transcript
        self._expects_text = start.plain
        self._saw_output = self._in_turn = False
        self._active = False  # something may have been spent since the last result
        self._cut = False  # and a reply was cut off
        self._interrupt_sent = self._interrupt_answered = False
        self._waited = 0.0  # for the transcript, as a part of the time that is allowed

    def launched(self, start: Start) -> None:
        """Take the options with which the SDK started the process. It may have rewritten them."""
        self._account = Account(self._host, start)

    # Prompts

    def prompted(self, send: OpenSend, message: Json | None, at_ns: int) -> None:
        self._latest = send
        self._prompts.open.append(_Prompt.of(send, message or {}, at_ns))
        self._account.describe(send)

    def withdrawn(self, send: OpenSend, *reports: Report) -> None:
        """End a send whose prompt could not be written."""
        self._prompts.open = [prompt for prompt in self._prompts.open if prompt.send is not send]
        send.report(*reports)

    @property
    def _running(self) -> OpenSend | None:
        return self._prompts.open[0].send if self._prompts.open else self._unprompted

    def _payer(self) -> OpenSend:
        return self._running or self._open_unprompted()

    def _open_unprompted(self) -> OpenSend:
        session_id, name = self._account.session.id, self._account.start.agent_name
        self._unprompted = self._unprompted or self._host.unprompted(
            "claude", session_id, after=self._latest, agent_name=name
        )
        return self._unprompted

    def _end(self, send: OpenSend, *reports: Report) -> None:
        self._account.describe(send)
        send.report(*reports)
        if send is self._unprompted:
            self._unprompted = None
        if send.refusal is not None and self._stopper is not None:
            self._stopper.refuse(send.refusal, unprompted=send.started.unprompted)

    # The stream

    def received(self, message: Json, at_ns: int) -> Done:
        if self._expects_text:
            return self._on_text(message, at_ns)
        match message.get("type"):
            case "assistant":
                self._active = True
                self._account.replied(message)
            case "user":
                self._on_user(message)
            case "stream_event" if obj(message.get("event")).get("type") == "message_delta":
                self._account.reply_ended(message, message["event"].get("usage"))
            case "system":
                self._on_system(message, at_ns)
            case "result":
                return self._on_result(message, at_ns)
            case "command_lifecycle" if dropped := self._prompts.lifecycle(message):
                self._end(dropped.send, FREE, Ended("cancelled", None, at_ns))
            case "conversation_reset":
                self._account.totals.clear()
            case "control_response":  # such as a generated title
                self._active = True
        return None

    async def _on_text(self, message: Json, at_ns: int) -> None:
        """Skip JSON that an answer quotes from another run. A wrapper may have asked for JSON."""
        if message.get("type") in ("system", "result"):
            await self._account.session.guess(self._latest.pid if self._latest else None)
            if self._account.session.may_be(message.get("session_id")):
                self._expects_text = False
                if (done := self.received(message, at_ns)) is not None:
                    await done

    def skipped(self) -> None:
        """Lose nothing, since a later total or the session files cover the line."""
        self._active = True

    def _on_system(self, message: Json, at_ns: int) -> None:
        subtype = message.get("subtype")
        if subtype == "init":
            self._saw_output = self._in_turn = self._active = True
            self._account.turn_started(message, at_ns)
            self._prompts.turn_started(message)
            if self._running is not None:
                self._account.describe(self._running, for_recovery=True)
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
            self._account.reply_ended(message)
            waiting = self._prompts.open and not self._prompts.open[-1].running
            if waiting and message.get("parent_tool_use_id") is None:
                self._prompts.tool_result(message)
        elif message.get("isSynthetic"):
            self._cut |= str(block.get("text")).startswith(_CUT_OFF)

    async def _on_result(self, message: Json, at_ns: int) -> None:
        if (uuid := message.get("uuid")) is not None and uuid == self._last_result:
            return
        await self._release()
        is_whole_output = not self._saw_output and self._stopper is None
        self._last_result, self._saw_output = uuid, True
        await self._account.read_requests(result := Result.of(message))
        if is_whole_output and self._account.lacks_last_reply(result):
            self._held = result, at_ns  # the process writes that reply before it exits
        else:
            await self._charge(result, at_ns)

    async def _release(self) -> None:
        if (held := self._held) is not None:
            self._held = None
            await self._account.read_transcripts()
            await self._charge(*held)

    async def _charge(self, result: Result, at_ns: int) -> None:
        account = self._account
        growth = await account.totals.at_result(result, account.session.id or "")
        sends, ended = self._prompts.answered_by(result.line), _ending(result.line, at_ns)
        stopped = any(send.refusal for send in sends or filter(None, [self._unprompted]))
        # After SIGINT the subagents end with the process, and no line says so.
        cut = self._cut or (stopped and bool(self._agents))
        cut |= result.line.get("terminal_reason") == "aborted_streaming"
        account.close_turn(result, 0 if self._prompts.open or self._agents else at_ns, cut=cut)
        if not sends and (self._unprompted or not account.is_free(growth)):
            sends = [self._open_unprompted()]
        for send in sends[:1]:
            if cut:
                send.report(Unmetered("cut_request"))
            account.charge(send, growth, result)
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
        account.next_turn()

    # The transcripts

    @property
    def spending(self) -> bool:
        return bool((self._active or self._agents) and self._account.session.id)

    async def poll(self) -> None:
        await self._release()
        if not (self._running or self._in_turn or self._agents):
            return
        await self._account.session.guess(self._latest.pid if self._latest else None)
        found = await self._account.read_transcripts()
        if (send := self._payer() if self._account.unreported else self._running) is None:
            return
        self._account.describe(send, for_recovery=True)
        self._account.report_requests(send)
        patience = _POLLS_TO_WRITE if self._account.seen else _POLLS_TO_START
        self._waited = 0 if found else self._waited + 1 / patience
        if self._waited >= 1:
            send.warn_cannot_stop(_NOT_FOUND)

    # Stopping

    def stop(self, send: OpenSend, attempt: int) -> None:
        if self._stopper is None:
            self.interrupting()
        elif attempt == 0:
            self._interrupt_if_due()
        elif send in (self._running, self._unprompted):
            self._stopper.force(attempt)

    def _interrupt_if_due(self) -> None:
        """Interrupt a prompt once its turn has begun. Until then, no result would follow."""
        sends = self._unprompted, self._running if self._in_turn else None
        if self._stopper and not self._interrupt_sent and any(s and s.refusal for s in sends):
            self._interrupt_sent = True
            self._stopper.interrupt()

    def interrupting(self) -> None:
        """Note that our interrupt is on its way, behind the prompts so far."""
        for prompt in self._prompts.open:
            prompt.interrupted = True

    async def interrupted(self, at_ns: int) -> None:
        """Take the CLI's answer. Between turns it ends the subagents, and no result comes."""
        if self._in_turn:
            self._interrupt_answered = True
            return
        if (send := self._unprompted) is not None and send.refusal is not None:
            await self._account.read_transcripts()
            self._account.report_requests(send)
            if self._cut:
                send.report(Unmetered("cut_request"))
            self._end(send, Ended("cancelled", None, at_ns))
            self._cut = self._interrupt_sent = False
        self._drop_interrupted(at_ns)

    def _drop_interrupted(self, at_ns: int) -> None:
        for send in self._prompts.take_interrupted():
            self._end(send, FREE, Ended("cancelled", None, at_ns))

    # The end

    async def close(self, how: Exit) -> None:
        """End the sends that got no result. What was spent since the last one goes on the first."""
        await self._release()
        if not (self._running or self.spending):
            return
        account = self._account
        if await account.session.confirm(how.code):
            await self._charge_rest(how)
        elif self._running is not None:
            self._running.report_total(())
        for prompt in self._prompts.open:
            self._end(prompt.send, *self._without_result(how))
        self._prompts, self._agents = _Prompts(), set()
        self._active = self._in_turn = False

    async def _charge_rest(self, how: Exit) -> None:
        account = self._account
        growth = await account.read_saved_total(how.code)
        spent = account.unreported if growth.spend is None else not account.is_free(growth)
        if self._running or self._agents or spent:
            account.charge_rest(self._payer(), growth, how.code)
        if (late := self._unprompted) is not None:
            if growth.spend is not None and not self._agents:
                self._end(late, Ended("passed", None, how.at_ns))
            else:
                self._end(late, Unmetered("no_result"), Ended("cancelled", None, how.at_ns))
        if (
            self._prompts.open
            and not self._saw_output
            and account.session.ended_by_itself(how.code)
        ):
            send, doubt = self._prompts.open.pop(0).send, account.doubt(growth)
            if doubt is not None:
                send.report(Unmetered(doubt))
            if doubt == "no_usage":
                self._hint()
            self._end(send, Ended("failed" if how.code else "passed", None, how.at_ns))
        if growth.spend is not None:
            account.close_turn(Result({}), how.at_ns, cut=True)
            account.next_turn()

    def _hint(self) -> None:
        if self._expects_text:
            warn_once(("hint", "claude"), _NEEDS_JSON)

    def _without_result(self, how: Exit) -> tuple[Unmetered, Ended]:
        if how.code == 0 and not self._saw_output:  # plain text, which has no result line
            self._hint()
            return Unmetered("no_usage"), Ended("passed", None, how.at_ns)
        error_type = how.error_type or ("no_result" if self._stopper is None else None)
        return Unmetered("no_result"), Ended(how.outcome, error_type, how.at_ns)


def _ending(result: Json, at_ns: int) -> Ended:
    reason = result.get("terminal_reason")
    if reason in _ABORTED:
        return Ended("cancelled", None, at_ns)
    if result.get("is_error"):
        subtype = text(result.get("subtype"))
        return Ended("failed", text(reason) if subtype == "success" else subtype, at_ns)
    return Ended("passed", None, at_ns)
