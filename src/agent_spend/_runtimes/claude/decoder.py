"""Meters one Claude Code process: when its sends begin and end, and how they are stopped.

A send lasts from its prompt to the result that answers it. What is spent while no prompt waits,
as by a background subagent, goes on an unprompted send.
"""

from typing import Protocol

from agent_spend._base.guard import warn_once
from agent_spend._base.wire import Json, items, obj, text
from agent_spend._contract.decoder import Done, Exit, Host, LineDecoder, Send
from agent_spend._model.events import FREE, Ended, Event, SendTotal, Unmetered
from agent_spend._model.refusal import BudgetExceeded
from agent_spend._runtimes.claude.account import Account
from agent_spend._runtimes.claude.prompts import Prompt, Prompts
from agent_spend._runtimes.claude.start import Start

_CUT_OFF = "Your response above was cut off"  # the CLI's own prompt after a dropped connection
_ABORTED = ("aborted_streaming", "aborted_tools")

# Under a budget that stops sends, there are about five polls a second.
_POLLS_TO_START = 75
_POLLS_TO_WRITE = 10
_OUT_OF_SIGHT = (
    "the session's transcript was not found; check CLAUDE_CONFIG_DIR, and give a command either "
    "--session-id or --output-format stream-json"
)
_NEEDS_JSON = (
    "this command prints nothing to meter, and its transcript is out of reach, incomplete, or "
    "not to be told from another's; add --output-format json"
)


class Brake(Protocol):
    """Stops the SDK's process. A command has none: the engine signals its process."""

    def interrupt(self) -> None: ...

    def force(self, attempt: int) -> None: ...

    def refuse(self, refusal: BudgetExceeded, *, unprompted: bool) -> None:
        """A stopped send has ended, so the program's stream is to raise."""


class ClaudeDecoder(LineDecoder):
    def __init__(self, host: Host, start: Start, brake: Brake | None = None) -> None:
        self._host, self._brake = host, brake
        self._account = Account(host, start)
        self._prompts = Prompts()
        self._latest: Send | None = None
        self._unprompted: Send | None = None
        self._agents: set[str] = set()  # subagents at work
        self._last_result: object = None
        self._held: tuple[Json, int] | None = None  # a result that is ahead of the transcript
        self._expects_text = start.plain
        self._saw_output = self._in_turn = False
        self._active = False  # something may have been spent since the last result
        self._cut = False  # and a reply was cut off
        self._interrupt_sent = self._interrupt_answered = False
        self._blind_polls = 0.0

    def launched(self, start: Start) -> None:
        """The SDK has started the process, with options that it may have rewritten."""
        self._account = Account(self._host, start)

    # Prompts

    def prompted(self, send: Send, message: Json | None, at_ns: int) -> None:
        self._latest = send
        self._prompts.open.append(Prompt.of(send, message or {}, at_ns))
        self._account.describe(send)

    def unsent(self, send: Send, ended: Ended) -> None:
        """The prompt never reached the CLI, so it is known to have cost nothing."""
        self.withdrawn(send, FREE, ended)

    def withdrawn(self, send: Send, *facts: Event) -> None:
        self._prompts.withdraw(send)
        send.report(*facts)

    @property
    def _running(self) -> Send | None:
        return self._prompts.open[0].send if self._prompts.open else self._unprompted

    def _payer(self) -> Send:
        return self._running or self._open_unprompted()

    def _open_unprompted(self) -> Send:
        session_id, name = self._account.session.id, self._account.start.agent_name
        self._unprompted = self._unprompted or self._host.unprompted(
            "claude", session_id, after=self._latest, agent_name=name
        )
        return self._unprompted

    def _end(self, send: Send, *facts: Event) -> None:
        self._account.describe(send)
        send.report(*facts)
        if send is self._unprompted:
            self._unprompted = None
        if send.refusal is not None and self._brake is not None:
            self._brake.refuse(send.refusal, unprompted=send.started.unprompted)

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
        """An answer can quote another run's JSON. But a wrapper may have asked for this one's."""
        if message.get("type") in ("system", "result"):
            await self._account.session.guess(self._latest.pid if self._latest else None)
            if self._account.session.may_be(message.get("session_id")):
                self._expects_text = False
                if (done := self.received(message, at_ns)) is not None:
                    await done

    def skipped(self) -> None:
        """Nothing is lost for good: a later total, or the session files, cover the line."""
        self._active = True

    def _on_system(self, message: Json, at_ns: int) -> None:
        subtype = message.get("subtype")
        if subtype == "init":
            self._saw_output = self._in_turn = self._active = True
            self._account.turn_started(message, at_ns)
            self._prompts.turn_started(message)
            if self._running is not None:
                self._account.leave_trail(self._running)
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

    async def _on_result(self, result: Json, at_ns: int) -> None:
        if (uuid := result.get("uuid")) is not None and uuid == self._last_result:
            return
        await self._release()
        is_whole_output = not self._saw_output and self._brake is None
        self._last_result, self._saw_output = uuid, True
        if await self._account.read_requests(result) or not is_whole_output:
            await self._book(result, at_ns)
        else:  # only the transcript has its requests, and the process writes it before it exits
            self._held = result, at_ns

    async def _release(self) -> None:
        if (held := self._held) is not None:
            self._held = None
            await self._account.read_transcripts()
            await self._book(*held)

    async def _book(self, result: Json, at_ns: int) -> None:
        account = self._account
        growth = await account.totals.at_result(result, account.session.id or "")
        sends, ended = self._prompts.answered_by(result), _ending(result, at_ns)
        stopped = any(send.refusal for send in sends or filter(None, [self._unprompted]))
        # After SIGINT the subagents end with the process, and no line says so.
        cut = self._cut or (stopped and bool(self._agents))
        cut |= result.get("terminal_reason") == "aborted_streaming"
        account.close_turn(result, 0 if self._prompts.open or self._agents else at_ns, cut=cut)
        if not sends and (self._unprompted or not account.is_free(growth)):
            sends = [self._open_unprompted()]
        for send in sends[:1]:
            if cut:
                send.report(Unmetered("cut_request"))
            account.charge(send, growth, result)
            self._end(send, ended)
        for merged in sends[1:]:
            account.anchor(merged, result)
            self._end(merged, FREE, ended)
        if self._unprompted is not None:  # a prompt's result has covered its requests
            self._end(self._unprompted, Ended("passed", None, at_ns))
        if ended.outcome == "cancelled" or self._interrupt_answered:
            self._drop_interrupted(at_ns)
        self._in_turn = self._cut = self._interrupt_sent = self._interrupt_answered = False
        self._active = stopped and bool(self._agents)
        if stopped:
            self._agents.clear()
        account.turn_over()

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
        requests = self._account.requests
        if (send := self._payer() if requests.untold else self._running) is None:
            return
        self._account.leave_trail(send)
        requests.report(send)
        patience = _POLLS_TO_WRITE if requests.seen else _POLLS_TO_START
        self._blind_polls = 0 if found else self._blind_polls + 1 / patience
        if self._blind_polls >= 1:
            send.warn_cannot_stop(_OUT_OF_SIGHT)

    # Stopping

    def stop(self, send: Send, attempt: int) -> None:
        if self._brake is None:
            self.interrupting()
        elif attempt == 0:
            self._interrupt_if_due()
        elif send in (self._running, self._unprompted):
            self._brake.force(attempt)

    def _interrupt_if_due(self) -> None:
        """A prompt is interrupted once its turn has begun: until then, no result would follow."""
        sends = self._unprompted, self._running if self._in_turn else None
        if self._brake and not self._interrupt_sent and any(s and s.refusal for s in sends):
            self._interrupt_sent = True
            self._brake.interrupt()

    def interrupting(self) -> None:
        """Our interrupt is on its way, behind the prompts so far."""
        for prompt in self._prompts.open:
            prompt.interrupted = True

    async def interrupted(self, at_ns: int) -> None:
        """The CLI has answered it. Between turns the subagents have ended, and no result comes."""
        if self._in_turn:
            self._interrupt_answered = True
            return
        if (send := self._unprompted) is not None and send.refusal is not None:
            await self._account.read_transcripts()
            self._account.requests.report(send)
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
            self._running.report(SendTotal(()))
        for prompt in self._prompts.open:
            self._end(prompt.send, *self._without_result(how))
        self._prompts, self._agents = Prompts(), set()
        self._active = self._in_turn = False

    async def _charge_rest(self, how: Exit) -> None:
        account = self._account
        await account.read_transcripts()
        growth = await account.read_saved_total(how.code)
        spent = account.requests.untold if growth.spend is None else not account.is_free(growth)
        if self._running or self._agents or spent:
            account.charge_rest(self._payer(), growth, how.code)
        if (late := self._unprompted) is not None:
            if growth.spend is not None and not self._agents:
                self._end(late, Ended("passed", None, how.at_ns))
            else:
                self._end(late, Unmetered("no_result"), Ended("cancelled", None, how.at_ns))
        if self._prompts.open and not self._saw_output and account.session.came_to_rest(how.code):
            send, doubt = self._prompts.open.pop(0).send, account.doubt(growth)
            if doubt is not None:
                send.report(Unmetered(doubt))
            if doubt == "no_usage":
                self._hint()
            self._end(send, Ended("failed" if how.code else "passed", None, how.at_ns))
        if growth.spend is not None:
            account.close_turn({}, how.at_ns, cut=True)
            account.turn_over()

    def _hint(self) -> None:
        if self._expects_text:
            warn_once(("hint", "claude"), _NEEDS_JSON)

    def _without_result(self, how: Exit) -> tuple[Unmetered, Ended]:
        if how.code == 0 and not self._saw_output:  # plain text, which has no result line
            self._hint()
            return Unmetered("no_usage"), Ended("passed", None, how.at_ns)
        error_type = how.error_type or ("no_result" if self._brake is None else None)
        return Unmetered("no_result"), Ended(how.outcome, error_type, how.at_ns)


def _ending(result: Json, at_ns: int) -> Ended:
    reason = result.get("terminal_reason")
    if reason in _ABORTED:
        return Ended("cancelled", None, at_ns)
    if result.get("is_error"):
        subtype = text(result.get("subtype"))
        return Ended("failed", text(reason) if subtype == "success" else subtype, at_ns)
    return Ended("passed", None, at_ns)
