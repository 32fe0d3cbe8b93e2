"""Gives each event of an SDK session to the send that it belongs to.

A send begins at its `user.message` and lasts until the next one or `session.idle`, and until its
subagents are done. Idle alone will not do, because queued sends share one.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agent_spend._runtimes.copilot.command import home_of
from agent_spend._runtimes.copilot.cost import CALL_EVENTS, NO_CREDITS, Cost
from agent_spend._runtimes.copilot.messages import (
    OPENINGS,
    Checkpoint,
    Event,
    RequestIds,
    request_in,
)
from agent_spend.plugin import (
    FREE,
    Decoder,
    Ended,
    Exit,
    Host,
    Location,
    OpenSend,
    Outcome,
    SendInfo,
    Unmetered,
)
from agent_spend.plugin.tools import Json, Recent, obj, text

_MAX_NAMES = 1000
_WORK = CALL_EVENTS | {"session.compaction_start", "session.compaction_complete"}
EVENTS = _WORK | {
    *OPENINGS, "user.message", "abort", "assistant.idle", "session.idle", "session.error",
    "subagent.started", "subagent.completed", "subagent.failed",
    "session.usage_checkpoint", "session.autopilot_stopped", "session.shutdown",
}  # fmt: skip


@dataclass(eq=False)
class _Prompt:
    """Holds one send's prompt, and the state of the work that it sets off."""

    send: OpenSend
    cost: Cost
    text_hash: int | None = None
    messages_due: int = 0
    """The `user.message` events still to come. A batch has several."""
    wake_sender: Callable[[], None] | None = None
    """For when a budget has stopped it. The SDK can miss that, and wait for its timeout."""
    message_ids: list[str] = field(default_factory=list)
    """As the runtime answered the send. Events can arrive first."""
    queued_at: int | None = None
    """The session's step count when the runtime took the prompt."""
    steering: list["_Prompt"] = field(default_factory=list)
    """The prompts that joined this one while it ran."""
    working: bool = False
    """The main agent is working on it."""
    compacting: bool = False
    outcome: Outcome = "passed"
    error_type: str | None = None


class SessionDecoder(Decoder):
    """Follows one SDK session's prompts, from the queue to their end."""

    def __init__(self, host: Host, session_id: str | None, stop: Callable[[int], None]) -> None:
        self._host, self._session_id, self._stop = host, session_id, stop
        self._queued: list[_Prompt] = []
        self._begun: list[_Prompt] = []
        self._current: _Prompt | None = None
        self._subagents: dict[str, _Prompt] = {}
        self._aborted: set[str] = set()
        """Subagents on their way out. They can still announce a call, but never make it."""
        self._names: Recent[str, str | None] = Recent(_MAX_NAMES)
        self._steps = 0
        self._last_send: OpenSend | None = None
        self._is_new = self._baseline_is_current = self._aborting = False
        self._home = home_of(os.environ)
        self._run_id: str | None = None
        self._folder: str | None = None
        self._ids: RequestIds | None = None
        self._event_ns = self._seen_ns = 0
        """The time of the current event, by the runtime's clock and by ours."""

    # From the sender

    def prompt(self, send: OpenSend, hashes: Sequence[int], wake: Callable[[], None]) -> None:
        """Queue a prompt that is about to be sent. `hashes` are of the texts of its messages."""
        send.report(SendInfo(resumed=True))
        turn, self._last_send = _Prompt(send, Cost(send.report), hashes[0], len(hashes), wake), send
        self._queued.append(turn)

    def taken(self, send: OpenSend, message_ids: list[str]) -> None:
        """Note that the runtime has the prompt, or may have."""
        if (turn := self._turn_of(send)) is None:
            return
        turn.message_ids = turn.message_ids or message_ids
        if turn.queued_at is None:
            turn.queued_at = self._steps
        if turn in self._queued and message_ids:
            self._locate(send, turn_ids=(f"{self._run_id}/{message_ids[0]}",))

    def refused(self, send: OpenSend, error_type: str) -> None:
        """Note that the sender got an error."""
        if (turn := self._turn_of(send)) is None:
            return
        if turn in self._queued and turn.queued_at is None:
            certain = error_type == "JsonRpcError"  # from the runtime, not from the transport
            turn.outcome, turn.error_type = "failed" if certain else "died", error_type
            self._end(turn, whole=certain)
        elif turn is self._current and turn.outcome == "failed":
            self._leave_current()  # now, because idle comes after the sender has left its phase

    def dropped(self, send: OpenSend) -> None:
        """End a prompt that an abort took off the queue, unless it had begun."""
        if (turn := self._turn_of(send)) is not None and turn in self._queued:
            turn.outcome = "cancelled"
            self._end(turn, whole=True)

    def answered(self, send: OpenSend) -> None:
        """Note that the sender's wait is over, whether or not we saw why."""
        if (turn := self._turn_of(send)) is None:
            return
        if turn in self._queued or (turn is self._current and turn.working):
            self._end(turn, whole=False)
        elif turn is self._current:
            self._leave_current()

    # From the engine

    def stop(self, send: OpenSend, attempt: int) -> None:
        if send.ended or self._waits_behind_another(send):
            return
        # One abort is enough for all the session's sends. A second could hit the send after them.
        if attempt or not self._aborting:
            self._aborting = True
            self._stop(attempt)

    def close(self, how: Exit) -> None:
        # A prompt that waits behind another has cost nothing. At exit, events may be unread.
        blocked = bool(self._current and self._current.working) and not how.is_ours
        for turn in [*self._begun, *self._queued]:
            if turn.compacting:
                turn.send.report(Unmetered("cut_request"))
            queued = turn in self._queued
            busy = queued or turn.working or turn in self._subagents.values()
            if busy and turn.outcome == "passed":
                turn.outcome, turn.error_type = how.outcome, how.error_type
            self._end(turn, whole=not busy or (queued and blocked), at_ns=how.at_ns)

    # From the runtime

    def event(self, message: Json, workspace: object, at_ns: int) -> None:
        """Take an event. `workspace` is the folder `session-state/ID`, if the runtime has said."""
        kind, data, _, agent, self._event_ns = event = Event.of(message)
        self._seen_ns = at_ns
        if kind in ("user.message", "session.compaction_start") and isinstance(workspace, str):
            self._home = Path(workspace).parent.parent
        if kind in _WORK:
            self._work(event)
        elif agent is None:
            self._main_agent_event(event)
        elif kind == "subagent.started":
            self._aborted.discard(agent)
            self._names.put(agent, text(data.get("agentName")))
            if self._current is not None:
                self._subagents.setdefault(agent, self._current)
        elif kind in ("subagent.completed", "subagent.failed"):
            self._aborted.discard(agent)
            self._end_if_done(self._subagents.pop(agent, None))
        self._seen_ns = 0

    def _main_agent_event(self, event: Event) -> None:
        kind, data = event.type, event.data
        if kind in OPENINGS:
            self._is_new = self._baseline_is_current = kind == "session.start"
            self._folder = text(obj(data.get("context")).get("cwd"))
            if event.id is not None and event.id != self._run_id:
                self._run_id, self._ids = event.id, RequestIds(event.id)
        elif kind == "user.message":
            self._user_message(data)
        elif kind == "session.idle":
            self._idle(data)
        elif kind == "session.shutdown":
            self.close(Exit("died" if data.get("shutdownType") == "error" else "cancelled"))
        elif kind == "abort":
            self._steps += 1
        if self._current is not None:
            self._current_turn_event(self._current, event)

    def _current_turn_event(self, turn: _Prompt, event: Event) -> None:
        if (kind := event.type) == "session.usage_checkpoint":
            # With another send open it would count that one's spend too. A later one will do.
            if (found := Checkpoint.of(event.data)) and self._begun == [turn]:
                turn.send.report(SendInfo(resumed=not self._is_new))
                is_current = self._baseline_is_current
                turn.cost.add_total(self._host, turn.send, found, baseline_is_current=is_current)
                self._baseline_is_current = True
        elif kind == "session.error":
            turn.outcome, turn.error_type = "failed", event.error_type
        elif kind == "abort":
            turn.outcome, turn.error_type = "cancelled", None
            turn.cost.calls.abort()
        elif kind == "assistant.idle":
            turn.working = False
        elif kind == "session.autopilot_stopped":
            self._leave_current()

    def _user_message(self, data: Json) -> None:
        current = self._current
        if current is not None and current.messages_due > 0:
            current.messages_due -= 1
            return
        if data.get("isAutopilotContinuation") is True:
            return
        turn = self._sender_of(data)
        joins = current is not None and data.get("delivery") == "steering"
        if turn is None:
            if not joins and not data.get("source"):  # from another client of this session
                self._leave_current()
            return
        self._queued.remove(turn)
        if joins and current is not None and not current.send.started.unprompted:
            current.steering.append(turn)
            return
        self._leave_current()
        turn.messages_due -= 1
        turn.working = True
        self._begin(turn)

    def _sender_of(self, data: Json) -> _Prompt | None:
        """Match by id. CLI 1.0.80 and a wait give none: then match by text, or else in order."""
        message_id = text(data.get("messageId"))
        for turn in self._queued:
            if message_id in turn.message_ids:
                return turn
        possible = [turn for turn in self._queued if not (message_id and turn.message_ids)]
        wanted = hash(str(data.get("content")))
        first = possible[0] if possible and not data.get("source") else None
        return next((turn for turn in possible if turn.text_hash == wanted), first)

    def _work(self, event: Event) -> None:
        kind, agent, usage = event.type, event.agent, request_in(event)
        if agent in self._aborted and usage is None:
            return
        turn = self._subagents.get(agent or "") or self._current
        if turn is None:
            if usage is None and kind not in ("model.call_start", "session.compaction_start"):
                return
            turn = self._unprompted()
        if kind == "model.call_start" and agent is None:
            self._step(turn, event.data)
        if kind in CALL_EVENTS:
            turn.cost.calls.see(event)
        else:
            turn.compacting = kind == "session.compaction_start"
        if usage is not None:
            self._ids = self._ids or RequestIds(turn.send.started.id)
            turn.cost.add(self._ids.named(usage.replace(subagent=self._names.get(agent or ""))))
            if turn.cost.awaits_credits:
                turn.send.warn_cannot_stop(NO_CREDITS)
        at_rest = not (turn.working or turn.compacting or turn.cost.calls.cut)
        if turn.send.started.unprompted and turn is self._current and at_rest:
            self._leave_current()  # a lone request, such as a compaction, is followed by no idle

    def _step(self, turn: _Prompt, data: Json) -> None:
        self._steps += 1
        turn.working = True
        turn.messages_due = 0
        turn.send.report(SendInfo(model=turn.send.about.model or text(data.get("model"))))
        if turn.outcome == "failed":  # the runtime goes on after the error
            turn.outcome, turn.error_type = "passed", None

    def _idle(self, data: Json) -> None:
        aborted, self._aborting = data.get("aborted") is True, False
        if self._current is not None:
            self._current.working = False
        if data.get("mode") == "autopilot" and not aborted:
            return
        self._aborted = set(self._subagents) if aborted else set()
        for turn in list(self._begun):
            if aborted and turn.compacting:
                turn.send.report(Unmetered("cut_request"))
            self._end(turn, whole=True)
        # An abort drops the queue. A prompt taken since the last step may be yet to begin.
        for turn in [turn for turn in self._queued if self._steps_since(turn) > 0]:
            self.dropped(turn.send)

    def _steps_since(self, turn: _Prompt) -> int:
        return 0 if turn.queued_at is None else self._steps - turn.queued_at

    def _waits_behind_another(self, send: OpenSend) -> bool:
        """Say whether an abort would also end an earlier send, which no budget has stopped."""
        queued = any(turn.send is send for turn in self._queued)
        return queued and any(turn.send.refusal is None for turn in self._begun)

    def _turn_of(self, send: OpenSend) -> _Prompt | None:
        return next((turn for turn in (*self._begun, *self._queued) if turn.send is send), None)

    def _unprompted(self) -> _Prompt:
        """Open a send for spend between sends. It has the labels of the last one."""
        send = self._host.unprompted(
            "copilot", self._session_id, after=self._last_send, started_ns=self._seen_ns
        )
        self._begin(turn := _Prompt(send, Cost(send.report)))
        return turn

    def _begin(self, turn: _Prompt) -> None:
        self._current, self._aborting = turn, False
        self._begun.append(turn)
        turn.send.report(SendInfo(resumed=not self._is_new, project=self._folder))
        self._locate(turn.send, since_ns=self._event_ns, prompted_ns=self._event_ns)
        if turn.send.refusal is not None:  # it was stopped while it waited
            self.stop(turn.send, 0)

    def _locate(self, send: OpenSend, since_ns: int = 0, **where: Any) -> None:
        """Prepare for recovery. Without the run's opening, our ids would not be the journal's."""
        if self._run_id is not None and self._session_id is not None:
            env = {"COPILOT_HOME": str(self._home)}
            send.report(SendInfo(location=Location(env, self._session_id, since_ns, **where)))

    def _leave_current(self) -> None:
        turn, self._current = self._current, None
        if turn is not None:
            turn.working = False
        self._end_if_done(turn)

    def _end_if_done(self, turn: _Prompt | None) -> None:
        if turn is not None and turn is not self._current and turn not in self._subagents.values():
            self._end(turn, whole=True)

    def _end(self, turn: _Prompt, *, whole: bool, at_ns: int = 0) -> None:
        (self._queued if turn in self._queued else self._begun).remove(turn)
        if turn is self._current:
            self._current = None
        self._subagents = {agent: own for agent, own in self._subagents.items() if own is not turn}
        turn.send.report(SendInfo(resumed=not self._is_new))
        self._is_new = False
        ended = Ended(turn.outcome, turn.error_type, at_ns or self._seen_ns)
        turn.cost.end(ended, whole=whole)
        for joined in turn.steering:
            joined.send.report(FREE, ended)
        for it in (turn, *turn.steering):
            if it.send.refusal is not None and it.wake_sender is not None:
                it.wake_sender()
