"""Shares a journal's events out among the turns of a watched session.

Nothing marks a turn's end. An agent is at rest after a step that asked for no tool, and a turn has
ended when all its agents are. What wakes one later, such as a background task, is unprompted.
"""

from collections.abc import Sequence

from agent_spend._base.wire import Json, obj, text
from agent_spend._contract.files import Turn
from agent_spend._model.events import Ended, Event, SendInfo
from agent_spend._model.record import Outcome
from agent_spend._runtimes.copilot import wire
from agent_spend._runtimes.copilot.calls import Calls
from agent_spend._runtimes.copilot.charges import Charges
from agent_spend._runtimes.copilot.wire import Usage

Agent = str | None
"""A subagent's id. None is the main agent."""
_LAST_WORDS = ("assistant.turn_start", "subagent.completed", "subagent.failed")


class _Open:
    """A turn that has not ended. It is the `Account` of its charges."""

    def __init__(self, turn: Turn) -> None:
        self.turn, self.last_ns = turn, turn.started_ns
        self.about, self.has_evidence = SendInfo(), False
        self.calls = Calls()
        self.charges = Charges(self, self.calls)
        self.working: set[Agent] = set()
        self.finishing: set[Agent] = set()
        """Those whose step is their last."""
        self.has_steps = self.in_step = self.on_autopilot = False
        self.outcome: Outcome = "passed"
        self.error_type: str | None = None

    def report(self, *facts: Event) -> None:
        for fact in facts:
            if not isinstance(fact, SendInfo):
                self.turn.events.append(fact)
                self.has_evidence = True
            elif (about := self.about.updated(fact)) != self.about:
                self.turn.events.append(fact)
                self.about = about

    def warn_cannot_stop(self, why: str) -> None:
        """A watched turn is never stopped."""

    def step(self, kind: str | None, data: Json, agent: Agent) -> None:
        self.calls.see_in_journal(kind, data, agent)
        if kind == "assistant.turn_start":
            self.working.add(agent)
            self.finishing.discard(agent)
            if agent is None:
                self.has_steps = self.in_step = True
                self.outcome, self.error_type = "passed", None
        elif kind == "assistant.message":
            goes_on = data.get("toolRequests") or (agent is None and self.on_autopilot)
            (self.finishing.discard if goes_on else self.finishing.add)(agent)
        elif kind == "assistant.turn_end":
            self.in_step &= agent is not None
            self.working -= self.finishing & {agent}
        elif kind in ("subagent.completed", "subagent.failed") and agent is not None:
            self.working.discard(agent)
        elif agent is None:
            self._main_agent_event(kind, data)

    def _main_agent_event(self, kind: str | None, data: Json) -> None:
        if kind == "session.task_complete":
            self.on_autopilot = False
            self.finishing.add(None)
            self.working -= set() if self.in_step else {None}
        elif kind == "session.error":
            self.outcome, self.error_type = "failed", wire.error_type(data)
            self.working.discard(None)
        elif kind == "abort":
            self.outcome, self.error_type = "cancelled", None
            self.working.clear()


class Story:
    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self.is_new = False
        """The session has spent nothing yet."""
        self._open: list[_Open] = []
        self._owners: dict[Agent, _Open] = {}
        self._names: dict[Agent, str | None] = {}
        self._aborted: set[Agent] = set()
        """Subagents on their way out. They can still announce a step, but never make it."""
        self._changed: dict[Turn, None] = {}
        self._context: Json = {}
        self._typed = False

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    @property
    def lacks_requests(self) -> bool:
        return any(turn.charges.lacks_requests for turn in self._open)

    def news(self) -> list[Turn]:
        changed, self._changed = self._changed, {}
        return sorted(changed, key=lambda turn: turn.started_ns)

    def see(self, event: Json, at_ns: int, usage: Usage | None) -> None:
        kind, data = text(event.get("type")), obj(event.get("data"))
        agent, event_id = text(event.get("agentId")), text(event.get("id")) or str(at_ns)
        if agent is None:
            self._session_event(kind, data, event_id, at_ns)
        elif agent in self._aborted and kind in _LAST_WORDS:
            self._aborted.remove(agent)
            return
        if kind == "subagent.started":
            self._names[agent] = text(data.get("agentName"))
        turn = self._owner(agent, text(data.get("parentId")))
        if turn is None and (usage or kind in ("assistant.turn_start", "subagent.started")):
            turn = self._begin(event_id, at_ns, agent, unprompted=True)
        if turn is None:
            return
        if kind in ("assistant.turn_start", "subagent.started"):
            self._owners[agent] = turn
            turn.working.add(agent)
        turn.step(kind, data, agent)
        if usage is not None:
            self._add(turn, usage)
        if usage is not None or not turn.working or (kind or "").startswith("assistant."):
            turn.last_ns = max(turn.last_ns, at_ns)
            self._changed[turn.turn] = None
        if not turn.working:
            self._end(turn, whole=True)

    def add_stored(self, usage: Usage) -> None:
        """One that is older than its turn was erased by a rewind, and may be booked already."""
        if (turn := self._owner(usage.agent)) is not None and turn.turn.started_ns <= usage.at_ns:
            self._add(turn, usage)

    def add_unprompted(self, found: Sequence[Usage]) -> None:
        if found:
            turn = self._begin(found[0].key, found[0].at_ns, None, unprompted=True)
            for usage in found:
                self._add(turn, usage)
            self._end(turn, whole=True)

    def _session_event(self, kind: str | None, data: Json, event_id: str, at_ns: int) -> None:
        if kind in wire.OPENINGS and data.get("sessionWasActive") is not True:
            for turn in list(self._open):
                self._cut_short(turn, "died")
            self.is_new, self._typed = kind == "session.start", False
            self._context = obj(data.get("context")) or self._context
        elif kind == "session.shutdown":
            for turn in list(self._open):
                if turn.in_step or turn.working - {None} or data.get("shutdownType") == "error":
                    self._cut_short(turn, "cancelled")
                else:
                    self._end(turn, whole=True)
        elif kind == "abort" and None in self._owners:
            self._aborted = self._owners[None].working - {None}
        elif kind == "session.context_changed":
            self._context = data
        elif kind == "session.model_change":
            self._typed |= data.get("source") == "startup"  # only the terminal UI writes it
        elif kind == "user.message" and wire.begins_a_send(data):
            self._prompt(data, event_id, at_ns)

    def _prompt(self, data: Json, event_id: str, at_ns: int) -> None:
        if (before := self._owners.get(None)) is not None:
            if not before.has_steps and not before.turn.unprompted:
                return  # several messages were sent as one
            before.working.discard(None)
            if before.in_step:
                self._cut_short(before, "died")
            elif not before.working:  # its last tool was refused, or it was on autopilot
                self._end(before, whole=True)
        turn = self._begin(event_id, at_ns, None, unprompted=False)
        turn.working.add(None)
        turn.on_autopilot = data.get("agentMode") == "autopilot"

    def _owner(self, agent: Agent, parent: Agent = None) -> _Open | None:
        return self._owners.get(agent) or self._owners.get(parent) or self._owners.get(None)

    def _begin(self, turn_id: str, at_ns: int, agent: Agent, *, unprompted: bool) -> _Open:
        made = Turn(turn_id, self._session_id, at_ns, unprompted=unprompted, typed=self._typed)
        made.cwd, made.branch = text(self._context.get("cwd")), text(self._context.get("branch"))
        turn = self._owners[agent] = _Open(made)
        turn.report(SendInfo(resumed=not self.is_new))
        self.is_new = False
        self._open.append(turn)
        self._changed[made] = None
        return turn

    def _add(self, turn: _Open, usage: Usage) -> None:
        turn.charges.add(usage._replace(agent_name=self._names.get(usage.agent)))
        turn.last_ns = max(turn.last_ns, usage.at_ns)
        self._changed[turn.turn] = None

    def _cut_short(self, turn: _Open, outcome: Outcome) -> None:
        turn.outcome, turn.error_type = outcome, None
        self._end(turn, whole=False)

    def _end(self, turn: _Open, *, whole: bool) -> None:
        turn.charges.end(Ended(turn.outcome, turn.error_type, turn.last_ns), whole=whole)
        self._open.remove(turn)
        self._owners = {agent: own for agent, own in self._owners.items() if own is not turn}
        self._changed[turn.turn] = None
