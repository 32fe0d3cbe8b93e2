"""Shares one SDK session's events out among its sends.

A send begins at its `user.message` and lasts until the next one or `session.idle`, and until its
subagents are done. Idle alone will not do: queued sends share one.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from agent_spend._base.recent import Recent
from agent_spend._base.wire import Json, obj, text
from agent_spend._contract.decoder import Decoder, Exit, Host, Send
from agent_spend._model.events import SendInfo, Unmetered
from agent_spend._runtimes.copilot import calls, wire
from agent_spend._runtimes.copilot.files import Trail
from agent_spend._runtimes.copilot.home import home_of
from agent_spend._runtimes.copilot.keys import Keys
from agent_spend._runtimes.copilot.remote import Remote
from agent_spend._runtimes.copilot.turn import Turn, fingerprint

_WORK = calls.EVENTS | {"session.compaction_start", "session.compaction_complete"}
_SUBAGENT = {"subagent.started", "subagent.completed", "subagent.failed"}
_MAX_NAMES = 1000
EVENTS = frozenset(
    {
        *_WORK,
        *_SUBAGENT,
        *wire.OPENINGS,
        "user.message",
        "session.usage_checkpoint",
        "session.error",
        "abort",
        "assistant.idle",
        "session.idle",
        "session.autopilot_stopped",
        "session.shutdown",
    }
)


class SessionDecoder(Decoder):
    def __init__(self, host: Host, session_id: str | None, remote: Remote) -> None:
        self._host, self._session_id, self._remote = host, session_id, remote
        self._queued: list[Turn] = []
        self._begun: list[Turn] = []
        self._current: Turn | None = None
        self._subagents: dict[str, Turn] = {}
        self._aborted: set[str] = set()
        """Subagents on their way out. They can still announce a call, but never make it."""
        self._names: Recent[str, str | None] = Recent(_MAX_NAMES)
        self._steps = 0
        self._last_send: Send | None = None
        self._is_new = self._baseline_is_current = self._aborting = False
        self._keys: Keys | None = None
        self._run = Trail(str(home_of(os.environ)), session_id, [], 0)
        """It leads nowhere until the run's opening is seen: our keys would not be the files'."""
        self._event_ns = self._seen_ns = 0
        """The time of the event in hand, by the runtime's clock and by ours."""

    # From the sender

    def prompt(
        self, send: Send, fingerprints: Sequence[int | None], wake_sender: Callable[[], None]
    ) -> None:
        """A prompt is about to be sent."""
        turn = self._open(send, fingerprints)
        turn.wake_sender, self._last_send = wake_sender, send
        self._queued.append(turn)

    def taken(self, send: Send, message_ids: list[str]) -> None:
        """The runtime has the prompt, or may have."""
        if (turn := self._turn_of(send)) is None:
            return
        turn.message_ids = turn.message_ids or message_ids
        if turn.queued_at is None:
            turn.queued_at = self._steps
        if turn in self._queued and message_ids:
            send.report(SendInfo(trail=self._run._replace(message_id=message_ids[-1])._asdict()))

    def refused(self, send: Send, error_type: str) -> None:
        """The sender got an error."""
        if (turn := self._turn_of(send)) is None:
            return
        if turn in self._queued and turn.queued_at is None:
            certain = error_type == "JsonRpcError"  # from the runtime, not from the transport
            turn.outcome, turn.error_type = "failed" if certain else "died", error_type
            self._end(turn, whole=certain)
        elif turn is self._current and turn.outcome == "failed":
            self._leave_current()  # now, because idle comes after the sender has left its phase

    def dropped(self, send: Send) -> None:
        """An abort took the prompt off the queue, unless it had begun."""
        if (turn := self._turn_of(send)) is not None and turn in self._queued:
            turn.outcome = "cancelled"
            self._end(turn, whole=True)

    def answered(self, send: Send) -> None:
        """The sender's wait is over, whether or not we saw why."""
        if (turn := self._turn_of(send)) is None:
            return
        if turn in self._queued or (turn is self._current and turn.working):
            self._end(turn, whole=False)
        elif turn is self._current:
            self._leave_current()

    # From the engine

    def stop(self, send: Send, attempt: int) -> None:
        if send.ended or self._waits_behind_another(send):
            return
        if attempt == 0:
            self._abort()
        elif attempt == 1:
            self._remote.disconnect()
        else:
            self._remote.kill()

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

    def event(self, event: Json, workspace: object, at_ns: int) -> None:
        """`workspace` is the session's folder, `session-state/<id>`, if the runtime has said."""
        kind, data = text(event.get("type")), obj(event.get("data"))
        agent = text(event.get("agentId"))
        self._event_ns, self._seen_ns = wire.timestamp(event.get("timestamp")), at_ns
        if kind in ("user.message", "session.compaction_start") and isinstance(workspace, str):
            self._run = self._run._replace(home=str(Path(workspace).parent.parent))
        if kind in _WORK:
            self._work(kind, data, agent, wire.usage_in(event))
        elif agent is None and kind in wire.OPENINGS:
            self._opened(text(event.get("id")), is_new=kind == "session.start")
        elif agent is None:
            self._main_agent_event(kind, data)
        elif kind == "subagent.started":
            self._aborted.discard(agent)
            self._names.put(agent, text(data.get("agentName")))
            if self._current is not None:
                self._subagents.setdefault(agent, self._current)
        elif kind in ("subagent.completed", "subagent.failed"):
            self._aborted.discard(agent)
            self._end_if_done(self._subagents.pop(agent, None))
        self._seen_ns = 0

    def _opened(self, run_id: str | None, *, is_new: bool) -> None:
        self._is_new = self._baseline_is_current = is_new
        if run_id is not None and run_id not in self._run.ids:
            self._keys = Keys(run_id)
            self._run = self._run._replace(ids=[run_id], since_ns=self._event_ns)

    def _main_agent_event(self, kind: str | None, data: Json) -> None:
        if kind == "user.message":
            self._user_message(data)
        elif kind == "session.idle":
            self._idle(data)
        elif kind == "session.shutdown":
            self.close(Exit("died" if data.get("shutdownType") == "error" else "cancelled"))
        elif kind == "abort":
            self._steps += 1
        if self._current is not None:
            self._current_turn_event(self._current, kind, data)

    def _current_turn_event(self, turn: Turn, kind: str | None, data: Json) -> None:
        if kind == "session.usage_checkpoint":
            # With another send open it would count that one's spend too. A later one will do.
            if (checkpoint := wire.checkpoint(data)) and self._begun == [turn]:
                turn.send.report(SendInfo(resumed=not self._is_new))
                turn.charges.checkpoint(
                    self._host, checkpoint, baseline_is_current=self._baseline_is_current
                )
                self._baseline_is_current = True
        elif kind == "session.error":
            turn.outcome, turn.error_type = "failed", wire.error_type(data)
        elif kind == "abort":
            turn.outcome, turn.error_type = "cancelled", None
            turn.calls.abort()
        elif kind == "assistant.idle":
            turn.working = False
        elif kind == "session.autopilot_stopped":
            self._leave_current()

    def _user_message(self, data: Json) -> None:
        current = self._current
        if current is not None and current.messages_due > 0:
            current.messages_due -= 1
            self._leave_trail(current)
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
            current.riders.append(turn)
            return
        self._leave_current()
        turn.messages_due -= 1
        turn.working = True
        self._begin(turn)

    def _sender_of(self, data: Json) -> Turn | None:
        """By id. CLI 1.0.80 gives none, and nor does a wait: then by text, and then in order."""
        message_id = text(data.get("messageId"))
        for turn in self._queued:
            if message_id in turn.message_ids:
                return turn
        possible = [turn for turn in self._queued if not (message_id and turn.message_ids)]
        wanted = fingerprint(data.get("content"))
        first = possible[0] if possible and not data.get("source") else None
        return next((turn for turn in possible if turn.fingerprint == wanted), first)

    def _work(self, kind: str, data: Json, agent: str | None, usage: wire.Usage | None) -> None:
        if agent in self._aborted and usage is None:
            return
        turn = self._subagents.get(agent or "") or self._current
        if turn is None:
            if usage is None and kind not in ("model.call_start", "session.compaction_start"):
                return
            turn = self._unprompted()
        if kind == "model.call_start" and agent is None:
            self._step(turn, data)
        if kind in calls.EVENTS:
            turn.calls.see(kind, data, agent)
        else:
            turn.compacting = kind == "session.compaction_start"
        if usage is not None:
            self._keys = self._keys or Keys(turn.send.started.id)
            name = self._names.get(agent or "")
            turn.charges.add(self._keys.named(usage._replace(agent_name=name)))
        at_rest = not (turn.working or turn.compacting or turn.calls.cut)
        if turn.send.started.unprompted and turn is self._current and at_rest:
            self._leave_current()  # a lone request, such as a compaction, is followed by no idle

    def _step(self, turn: Turn, data: Json) -> None:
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

    def _steps_since(self, turn: Turn) -> int:
        return 0 if turn.queued_at is None else self._steps - turn.queued_at

    def _waits_behind_another(self, send: Send) -> bool:
        """An abort would end that one too, which no budget has stopped. So it waits its turn."""
        queued = any(turn.send is send for turn in self._queued)
        return queued and any(turn.send.refusal is None for turn in self._begun)

    def _abort(self) -> None:
        """Once is enough for all the session's sends. A second could hit the send after them."""
        if not self._aborting:
            self._aborting = True
            self._remote.abort()

    def _turn_of(self, send: Send) -> Turn | None:
        return next((turn for turn in (*self._begun, *self._queued) if turn.send is send), None)

    def _open(self, send: Send, fingerprints: Sequence[int | None] = ()) -> Turn:
        send.report(SendInfo(resumed=True))
        return Turn(send, fingerprints)

    def _unprompted(self) -> Turn:
        """Spend between sends has the labels of the last one."""
        turn = self._open(
            self._host.unprompted(
                "copilot", self._session_id, after=self._last_send, started_ns=self._seen_ns
            )
        )
        self._begin(turn)
        return turn

    def _begin(self, turn: Turn) -> None:
        self._current, self._aborting = turn, False
        self._begun.append(turn)
        self._leave_trail(turn)
        if turn.send.refusal is not None:  # it was stopped while it waited
            self._abort()

    def _leave_trail(self, turn: Turn) -> None:
        trail = self._run._replace(prompted_ns=self._event_ns)
        turn.send.report(SendInfo(resumed=not self._is_new, trail=trail._asdict()))

    def _leave_current(self) -> None:
        turn, self._current = self._current, None
        if turn is not None:
            turn.working = False
        self._end_if_done(turn)

    def _end_if_done(self, turn: Turn | None) -> None:
        if turn is not None and turn is not self._current and turn not in self._subagents.values():
            self._end(turn, whole=True)

    def _end(self, turn: Turn, *, whole: bool, at_ns: int = 0) -> None:
        (self._queued if turn in self._queued else self._begun).remove(turn)
        if turn is self._current:
            self._current = None
        self._subagents = {agent: own for agent, own in self._subagents.items() if own is not turn}
        turn.send.report(SendInfo(resumed=not self._is_new))
        self._is_new = False
        turn.end(whole=whole, at_ns=at_ns or self._seen_ns)
