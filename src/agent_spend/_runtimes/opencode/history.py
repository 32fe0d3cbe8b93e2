"""Holds the recent messages of a session and of its subagents, and splits them into turns.

The database and the server both fill a `History`. Times are in milliseconds, by OpenCode's clock.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from agent_spend._runtimes.opencode.messages import NS_PER_MS, Message, Step, StepUsage, ended_by
from agent_spend.plugin import Ended, Tokens

CLOCK_SLACK = 3000
"""Clocks that differ by less count as equal, because a server's Date header is coarse."""
_HANDOVER = 2000
"""How soon after a step OpenCode takes up a prompt that has been waiting."""
_CREATED = attrgetter("created")


@dataclass(slots=True)
class History:
    """Holds messages by id. A step changes while it runs, so a later reading replaces it."""

    session_id: str
    since: int = 0
    """How far back to read, by our clock."""
    owed: int = 0
    """If not zero, and earlier: how far back to read, by OpenCode's."""
    skew: int = 0
    """How far OpenCode's clock is ahead of ours."""
    messages: dict[str, Message] = field(default_factory=dict)
    sessions: set[str] = field(default_factory=set)
    is_read: bool = False
    created: int = 0
    """A fork's older steps are copies under new ids, so nothing from before this time counts."""
    total: int | None = None
    """OpenCode's own total, without subagents. OpenCode 1's includes copies, and can fall."""
    counted: tuple[StepUsage, int] | None = None
    """OpenCode 2's totals for the session, and the number of its own steps in them."""
    directory: str | None = None
    is_served: bool = False
    """It is OpenCode 2's, whose work is usually done by a service that outlives the CLI."""
    running: dict[str, int] = field(default_factory=dict)
    """By session: when its earliest unfinished step began."""
    latest: dict[str, int] = field(default_factory=dict)
    """By session: when its last step began."""
    _taken: set[str] = field(default_factory=set)

    @property
    def start(self) -> int:
        return max(min(self.since + self.skew, self.owed or 2**63), self.created)

    @property
    def is_whole(self) -> bool:
        return self.is_read and all(it.kind != "damaged" for it in self.in_order())

    @property
    def prompt_times(self) -> list[int]:
        prompts = (it for it in self.in_order() if it.kind == "prompt")
        return [it.created for it in prompts if it.session_id == self.session_id]

    def in_order(self) -> list[Message]:
        """Copy the messages, oldest first. At exit, a reading on another thread may still add."""
        return sorted(self.messages.values(), key=_CREATED)

    def start_of(self, session_id: str) -> int:
        """Return the time from which to read one session next."""
        return self.running.get(session_id) or self.latest.get(session_id) or self.start

    def add(self, message: Message) -> None:
        if isinstance(message, Step) and message.session_id == self.session_id:
            message.subagent = None
        if message.created >= self.created:
            self.messages[message.id] = message

    def mark_read(self) -> None:
        """Note that a reading has succeeded, so that the next one goes on from here."""
        steps, self.is_read = self.steps(self.start), True
        self.latest = {step.session_id: step.created for step in steps}
        self.running = {it.session_id: it.created for it in reversed(steps) if not it.completed}

    def steps(self, since: int = 0) -> list[Step]:
        """Return the steps that began from then on, oldest first."""
        steps = (it for it in self.in_order() if isinstance(it, Step) and it.kind != "damaged")
        return [step for step in steps if step.created >= since]

    def own_steps(self) -> list[Step]:
        return [step for step in self.steps() if step.session_id == self.session_id]

    def take_new(self, steps: Iterable[Step]) -> list[Step]:
        """Return these steps, without those that were already taken after they had finished."""
        new = [step for step in steps if step.id not in self._taken]
        self._taken.update(step.id for step in new if step.completed)
        return new

    def forget(self, ids: Container[str]) -> None:
        """Drop these messages, and all that are older than `since`."""
        recent = (it for it in self.messages.values() if it.created >= self.since)
        self.messages = {it.id: it for it in recent if it.id not in ids}
        self._taken &= self.messages.keys()

    def title(self, since: int = 0) -> list[Step]:
        """Return the request for the title, if the session's first step is from then on.

        It has no message and names no model. It is what OpenCode 2 has counted beyond the steps.
        """
        (cost, tokens), steps = self.counted or (StepUsage(None, None), 0)
        own = self.own_steps()
        if len(own) != steps or not own or own[0].created < since:
            return []
        if cost is None or tokens is None or not all(step.completed for step in own):
            return []
        for request in (request for step in own for request in step.requests):
            if request.cost is None or request.tokens is None:
                return []
            cost, tokens = cost - request.cost, tokens.minus(request.tokens)
        if tokens == Tokens() or not tokens.consistent:
            return []
        # With no price beyond rounding, it was no model of the catalogue, so the session's own.
        priced, at = cost > len(own), own[0].created
        model, requests = "unknown" if priced else own[0].model, [StepUsage(cost * priced, tokens)]
        return [Step("title", self.session_id, at, at, model, requests=requests, is_sum=True)]

    def turns(self, busy_until: float) -> list["StoredTurn"]:
        """Split the messages into turns. The main session was busy with earlier ones until then.

        A subagent's work joins the turn that started it, unless a person prompted the subagent.
        """
        by_session = defaultdict(list)
        for message in self.in_order():
            by_session[message.session_id].append(message)
        main, alone = _merge(_split(by_session.pop(self.session_id, [])), busy_until), []
        others = (turn for its in by_session.values() for turn in _merge(_split(its), 0))
        for other in sorted(others, key=_CREATED):
            if parent := next((turn for turn in main if turn.may_have_started(other)), None):
                parent.add_subagent(other)
            else:
                alone.append(other)
        return sorted([*main, *alone], key=_CREATED)


@dataclass(eq=False)
class StoredTurn:
    """Holds what was done for one prompt, or else from one step on."""

    first: Message
    created: int
    messages: list[Message] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    subagents: list["StoredTurn"] = field(default_factory=list)
    detaches: bool = False
    """It started a subagent in the background, which may run for longer than its own agent."""
    stopped: Ended | None = None
    """How its own agent finished."""
    until: float = math.inf
    """When its own agent was free again."""

    @property
    def ended(self) -> Ended | None:
        """How it ended, once its subagents have finished too."""
        if self.stopped is None or self.stopped.outcome == "died":
            return self.stopped
        unstopped = [other for other in self.subagents if not other.stopped]
        if self.detaches and (unstopped or not self.subagents):
            return None
        if not all(step.completed for other in unstopped for step in other.steps):
            return None
        ends = (turn.stopped.at_ns for turn in (self, *self.subagents) if turn.stopped)
        return self.stopped._replace(at_ns=max(ends))

    def may_have_started(self, other: "StoredTurn") -> bool:
        awaits_one = self.detaches and not (self.subagents or self.ended)
        return self.created <= other.created and (other.created <= self.until or awaits_one)

    def add_subagent(self, other: "StoredTurn") -> None:
        self.subagents.append(other)
        self.messages += other.messages
        self.steps += other.steps
        self.detaches |= other.detaches


def _split(messages: Iterable[Message]) -> list[StoredTurn]:
    """Give each message of one session to the latest prompt, or start a turn that has none."""
    turns, turn, compacting = [], None, False
    for message in messages:
        if message.kind in ("prompt", "automatic"):
            compacting = message.kind == "automatic"
        is_work = isinstance(message, Step) and message.has_begun
        if message.kind == "prompt" or (is_work and turn is None):
            turns.append(turn := StoredTurn(message, message.created))
        if turn is None:
            continue
        turn.messages.append(message)
        error, end = message.error, None
        if isinstance(message, Step):
            turn.steps.append(message)
            turn.detaches |= message.detaches
            goes_on = compacting and message.is_summary and error is None
            end = message.completed if message.is_last and not goes_on else None
        elif message.kind == "idle":
            error, end = error or (turn.steps[-1].error if turn.steps else None), message.created
        if end:
            turn.stopped, turn.until = ended_by(error, end * NS_PER_MS), end
            turn = None
    return turns


def _merge(turns: list[StoredTurn], busy_until: float) -> list[StoredTurn]:
    """End each turn that OpenCode left for a later one: it merged their prompts, or it died.

    The prompts that are still waiting are left out.
    """
    last = max((at for at, turn in enumerate(turns) if turn.steps or turn.stopped), default=0)
    for turn, later in pairwise(turns[: last + 1]):
        at = turn.steps[-1].paid_at if turn.steps else turn.created
        if turn.stopped is None:
            busy_until = max(busy_until, at)
            is_lost = any(step.cut and step.error is None for step in turn.steps[-1:])
            died = is_lost or later.created > busy_until + _HANDOVER
            turn.stopped = Ended("died" if died else "passed", None, at * NS_PER_MS)
            turn.until = max(busy_until, later.created)
        busy_until = max(busy_until, turn.until)
    return turns[: last + 2 if turns and turns[last].stopped else last + 1]
