"""Reads Copilot's live events, and gives each event of an SDK session to its send.

A send begins at its `user.message` and lasts until the next one or `session.idle`, and until its
subagents are done. Idle alone will not do, because queued sends share one.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from agent_spend import plugin
from agent_spend._runtimes.copilot import messages
from agent_spend._runtimes.copilot.command import home_of
from agent_spend._runtimes.copilot.cost import AFTER_GAP, NO_USAGE, SendMeter
from agent_spend._runtimes.copilot.messages import (
    OPENINGS,
    SUBAGENT_ENDS,
    CopilotEvent,
    CopilotUsage,
)
from agent_spend.plugin import Ended, Exit, Host, OpenSend, SendInfo, Unmetered, Usage
from agent_spend.plugin.tools import Json, Recent, obj, text

NO_CREDITS = "GitHub gives no credits for its requests, only a total"
_MAX_NAMES = 1000
_CALLS = {
    "assistant.turn_start", "model.call_start", "model.call_failure", "model.call_finished",
    "assistant.usage", "assistant.message",
}  # fmt: skip
_WORK = _CALLS | {"session.compaction_start", "session.compaction_complete"}
EVENTS = _WORK | {
    *OPENINGS, *SUBAGENT_ENDS, "subagent.started", "user.message", "abort", "assistant.idle",
    "session.idle", "session.error", "session.usage_checkpoint", "session.autopilot_stopped",
    "session.shutdown",
}  # fmt: skip


class LiveSend(SendMeter):
    """Meters one send from its live events, which are alike in the SDK and in JSON output."""

    def __init__(self, send: OpenSend) -> None:
        super().__init__(send.report)
        self.send = send

    @property
    def is_itemised(self) -> bool:
        """Whether each call has a request whose cost is final."""
        return bool(self.requests) and not self.uncredited and not self.missing_steps

    def see(self, event: CopilotEvent) -> None:
        if event.type in _CALLS:
            self.count_call(event)
        if event.agent is None:
            self.note_outcome(event)
            if event.type == "model.call_start" and not self.send.info.model:
                self.report(SendInfo(model=text(event.data.get("model"))))

    def add_all(self, requests: Iterable[CopilotUsage]) -> None:
        for request in requests:
            self.add(request)
        if self.awaits_credits:
            self.send.warn_cannot_stop(NO_CREDITS)

    def add_total(self, host: Host, checkpoint: CopilotEvent, *, baseline_is_current: bool) -> None:
        """Let the growth of the session's total, over the ledger's baseline, replace the requests.

        That baseline is stale if the session was used without us. So until it is known to be
        current, GitHub's credits for each request are better evidence.
        """
        if checkpoint.is_subtotal and self._is_incomplete:
            self.report(NO_USAGE)
        baseline_only = self.is_itemised and not baseline_is_current
        self._estimate_uncredited()
        self.report(SendInfo(restarts=False))
        self.report(plugin.SessionTotal(checkpoint.total or 0, baseline_only))
        if not (baseline_only or self._has_total):
            session = host.stored_session("copilot", self.send.info.session_id)
            if session is not None and session.saved_state == AFTER_GAP.saved_state:
                self.report(Usage(cost_usd=0, cost_source="estimated"))
        self.report(SendInfo(saved_state="level"))
        self._is_hosted = self._has_total = True
        self._steps = self.answered


class SdkSend(LiveSend):
    """Holds one send of the SDK, and the state of the work that its prompt sets off."""

    def __init__(
        self,
        send: OpenSend,
        text_hashes: Sequence[int] = (),
        wake: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(send)
        self.text_hashes = list(text_hashes)
        """One for each `user.message` that is still to come. A batch has several."""
        self.wake_sender = wake
        """For when a budget has stopped it. The SDK can miss that, and wait for its timeout."""
        self.message_ids: list[str] = []
        """As the runtime answered the send. Events can arrive first."""
        self.queued_at: int | None = None
        """The session's step count when the runtime took the prompt."""
        self.steering: list[SdkSend] = []
        """The sends that joined this one while it ran."""
        self.subagents: set[str] = set()
        self.is_working = self.is_compacting = False
        """Both are of the main agent."""


class SessionDecoder(plugin.Decoder):
    """Follows one SDK session's sends, from the queue to their end."""

    def __init__(self, host: Host, session_id: str | None, stop: Callable[[int], None]) -> None:
        self._host, self._session_id, self._stop = host, session_id, stop
        self._queued: list[SdkSend] = []
        self._begun: list[SdkSend] = []
        self._current: SdkSend | None = None
        self._aborted: set[str] = set()
        """Subagents on their way out. They can still announce a call, but never make it."""
        self._names: Recent[str | None, str | None] = Recent(_MAX_NAMES)
        self._steps = 0
        self._last_send: OpenSend | None = None
        self._is_new = self._baseline_is_current = self._aborting = False
        self._home = home_of(os.environ)
        self._run_id: str | None = None
        self._folder: str | None = None
        self._ids: messages.RequestIds | None = None
        self._event_ns = self._seen_ns = 0
        """The time of the current event, by the runtime's clock and by ours."""

    # From the sender

    def queue(self, turn: SdkSend) -> None:
        """Note a prompt that is about to be sent."""
        turn.report(SendInfo(resumed=True))
        self._queued.append(turn)
        self._last_send = turn.send

    def taken(self, turn: SdkSend, message_ids: list[str]) -> None:
        """Note that the runtime has the prompt, or may have."""
        turn.message_ids = turn.message_ids or message_ids
        if turn.queued_at is None:
            turn.queued_at = self._steps
        if turn in self._queued and message_ids:
            self._locate(turn, turn_ids=(f"{self._run_id}/{message_ids[0]}",))

    def refused(self, turn: SdkSend, error_type: str) -> None:
        """Note that the sender got an error."""
        if turn in self._queued and turn.queued_at is None:
            is_certain = error_type == "JsonRpcError"  # from the runtime, not from the transport
            turn.ending = Ended("failed" if is_certain else "died", error_type)
            self._end(turn, whole=is_certain)
        elif turn is self._current and turn.ending.outcome == "failed":
            self._leave_current()  # now, because idle comes after the sender has left its phase

    def dropped(self, turn: SdkSend) -> None:
        """End a send that an abort took off the queue, unless it had begun."""
        if turn in self._queued:
            turn.ending = Ended("cancelled")
            self._end(turn)

    def answered(self, turn: SdkSend) -> None:
        """Note that the sender's wait is over, whether or not we saw why."""
        if turn in self._queued or (turn is self._current and turn.is_working):
            self._end(turn, whole=False)
        elif turn is self._current:
            self._leave_current()

    # From the engine

    def stop(self, send: OpenSend, attempt: int) -> None:
        is_queued = any(turn.send is send for turn in self._queued)
        if send.ended or (is_queued and any(turn.send.refusal is None for turn in self._begun)):
            return  # an abort would also end an earlier send, which no budget has stopped
        # One abort is enough for all the session's sends. A second could hit the send after them.
        if attempt or not self._aborting:
            self._aborting = True
            self._stop(attempt)

    def close(self, how: Exit) -> None:
        # A prompt that waits behind another has cost nothing. At exit, events may be unread.
        is_blocked = bool(self._current and self._current.is_working) and not how.is_ours
        for turn in [*self._begun, *self._queued]:
            if turn.is_compacting:
                turn.report(Unmetered("cut_request"))
            is_queued = turn in self._queued
            is_busy = is_queued or turn.is_working or turn.subagents
            if is_busy and turn.ending.outcome == "passed":
                turn.ending = Ended(how.outcome, how.error_type)
            self._end(turn, whole=not is_busy or (is_queued and is_blocked), at_ns=how.at_ns)

    # From the runtime

    def event(self, message: Json, workspace: object, at_ns: int) -> None:
        """Take an event. `workspace` is the folder `session-state/ID`, if the runtime has said."""
        kind, data, _, agent, self._event_ns = event = CopilotEvent.of(message)
        self._seen_ns = at_ns
        if kind in ("user.message", "session.compaction_start") and isinstance(workspace, str):
            self._home = Path(workspace).parent.parent
        owner = next((turn for turn in self._begun if agent in turn.subagents), self._current)
        if kind in _WORK:
            self._see_work(event, owner)
        elif agent is None:
            self._see_session(event)
            if self._current is not None:
                self._see_main_agent(event, self._current)
        elif kind == "subagent.started":
            self._aborted.discard(agent)
            self._names.put(agent, text(data.get("agentName")))
            if owner is not None:
                owner.subagents.add(agent)
        elif kind in SUBAGENT_ENDS:
            self._aborted.discard(agent)
            if owner is not None:
                owner.subagents.discard(agent)
                if owner is not self._current and not owner.subagents:
                    self._end(owner)
        self._seen_ns = 0

    def _see_session(self, event: CopilotEvent) -> None:
        kind, data = event.type, event.data
        if kind in OPENINGS:
            self._is_new = self._baseline_is_current = kind == "session.start"
            self._folder = text(obj(data.get("context")).get("cwd"))
            if event.id is not None and event.id != self._run_id:
                self._run_id, self._ids = event.id, messages.RequestIds(event.id)
        elif kind == "user.message":
            self._see_message(data)
        elif kind == "session.idle":
            self._see_idle(data)
        elif kind == "session.shutdown":
            self.close(Exit("died" if data.get("shutdownType") == "error" else "cancelled"))
        elif kind == "session.autopilot_stopped":
            self._leave_current()
        elif kind == "abort":
            self._steps += 1

    def _see_main_agent(self, event: CopilotEvent, turn: SdkSend) -> None:
        turn.see(event)
        if event.type == "assistant.idle":
            turn.is_working = False
        # With another send open, a checkpoint has that one's spend too. A later one will do.
        elif event.is_checkpoint and self._begun == [turn]:
            turn.report(SendInfo(resumed=not self._is_new))
            turn.add_total(self._host, event, baseline_is_current=self._baseline_is_current)
            self._baseline_is_current = True

    def _see_message(self, data: Json) -> None:
        current = self._current
        if current is not None and current.text_hashes:
            current.text_hashes.pop()
            return
        if data.get("isAutopilotContinuation") is True:
            return
        joined = current if data.get("delivery") == "steering" else None
        if (turn := self._sender_of(data)) is None:
            if not joined and not data.get("source"):  # from another client of this session
                self._leave_current()
            return
        self._queued.remove(turn)
        if joined and not joined.send.started.unprompted:
            joined.steering.append(turn)
            return
        self._leave_current()
        turn.text_hashes.pop()
        turn.is_working = True
        self._begin(turn)

    def _sender_of(self, data: Json) -> SdkSend | None:
        """Match by id. CLI 1.0.80 and a wait give none: then match by text, or else in order."""
        message_id = text(data.get("messageId"))
        for turn in self._queued:
            if message_id in turn.message_ids:
                return turn
        possible = [turn for turn in self._queued if not (message_id and turn.message_ids)]
        wanted = hash(str(data.get("content")))
        first = possible[0] if possible and not data.get("source") else None
        return next((turn for turn in possible if turn.text_hashes[0] == wanted), first)

    def _see_work(self, event: CopilotEvent, turn: SdkSend | None) -> None:
        kind, request = event.type, messages.request_in(event)
        starts = kind in ("model.call_start", "session.compaction_start")
        if request is None and (event.agent in self._aborted or not (turn or starts)):
            return
        if turn is None:  # spend between sends has the labels of the last one
            send = self._host.unprompted(
                "copilot", self._session_id, after=self._last_send, started_ns=self._seen_ns
            )
            self._begin(turn := SdkSend(send))
        turn.see(event)
        if kind == "model.call_start" and event.agent is None:
            self._steps += 1
            turn.is_working, turn.text_hashes = True, []
        elif kind not in _CALLS:
            turn.is_compacting = starts
        if request is not None:
            self._ids = self._ids or messages.RequestIds(turn.send.started.id)
            turn.add_all([self._ids.assign(request.with_name(self._names.get(event.agent)))])
        is_busy = turn.is_working or turn.is_compacting or turn.has_cut_call
        if turn.send.started.unprompted and turn is self._current and not is_busy:
            self._leave_current()  # a lone request, such as a compaction, is followed by no idle

    def _see_idle(self, data: Json) -> None:
        aborted, self._aborting = data.get("aborted") is True, False
        if self._current is not None:
            self._current.is_working = False
        if data.get("mode") == "autopilot" and not aborted:
            return
        self._aborted = {it for turn in self._begun for it in turn.subagents if aborted}
        for turn in list(self._begun):
            if aborted and turn.is_compacting:
                turn.report(Unmetered("cut_request"))
            self._end(turn)
        # An abort drops the queue. A prompt taken since the last step may be yet to begin.
        for turn in list(self._queued):
            if turn.queued_at is not None and turn.queued_at < self._steps:
                self.dropped(turn)

    def _begin(self, turn: SdkSend) -> None:
        self._current, self._aborting = turn, False
        self._begun.append(turn)
        turn.report(SendInfo(resumed=not self._is_new, project=self._folder))
        self._locate(turn, self._event_ns, prompted_ns=self._event_ns)
        if turn.send.refusal is not None:  # it was stopped while it waited
            self.stop(turn.send, 0)

    def _locate(self, turn: SdkSend, since_ns: int = 0, **where: Any) -> None:
        """Prepare for recovery. Without the run's opening, our ids would not be the journal's."""
        if self._run_id is not None and self._session_id is not None:
            env = {"COPILOT_HOME": str(self._home)}
            location = plugin.Location(env, self._session_id, since_ns, **where)
            turn.report(SendInfo(location=location))

    def _leave_current(self) -> None:
        turn, self._current = self._current, None
        if turn is not None:
            turn.is_working = False
            if not turn.subagents:
                self._end(turn)

    def _end(self, turn: SdkSend, *, whole: bool = True, at_ns: int = 0) -> None:
        (self._queued if turn in self._queued else self._begun).remove(turn)
        if turn is self._current:
            self._current = None
        turn.report(SendInfo(resumed=not self._is_new))
        self._is_new = False
        ended = turn.ending._replace(at_ns=at_ns or self._seen_ns)
        turn.end(ended, whole=whole)
        for joined in turn.steering:
            joined.send.report(plugin.FREE, ended)
        for it in (turn, *turn.steering):
            if it.send.refusal is not None and it.wake_sender is not None:
                it.wake_sender()
