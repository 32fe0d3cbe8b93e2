"""Holds what one reading of a session found, and shares those steps out between live sends.

Times are in milliseconds, by OpenCode's clock.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from agent_spend._runtimes.opencode import NAME
from agent_spend._runtimes.opencode.messages import Request, Step, millis, read_step_1, time_of
from agent_spend.plugin import Ended, Host, Location, OpenSend, SendInfo, Tokens
from agent_spend.plugin.tools import Json, obj, text

SETTINGS = ("HOME", "USERPROFILE", "XDG_DATA_HOME", "OPENCODE_DB")
"""The variables that say where the database is."""
SHELL_COMMAND = "The following tool was executed by the user"
"""The text of the message that OpenCode 1 stores for a person's `!command`."""
CLOCK_SLACK = 3000
"""Clocks that differ by less count as equal, because a server's Date header is coarse."""


class Window(NamedTuple):
    """Says how far back to read."""

    since: int
    running: Mapping[str, int] = {}
    """By session: the start of a step that had not finished at the last reading."""

    def of(self, session_id: str) -> int:
        return self.running.get(session_id, self.since)


class UserMessage(NamedTuple):
    id: str
    session_id: str
    created: int
    automatic: bool = False
    """Compaction puts messages of OpenCode's own between a prompt and its reply."""


class Idle(NamedTuple):
    """Says that a session of OpenCode 2 has finished its work."""

    id: str
    session_id: str
    created: int
    error: str | None


@dataclass(slots=True)
class History:
    """Holds the recent steps of a session and of its descendants."""

    session_id: str
    steps: list[Step] = field(default_factory=list)
    prompts: list[UserMessage] = field(default_factory=list)
    idles: list[Idle] = field(default_factory=list)
    damaged: list[int] = field(default_factory=list)
    """The times of the messages that could not be read."""
    sessions: set[str] = field(default_factory=set)
    whole: bool = False
    """Nothing that was asked for is missing."""
    created: int = 0
    """A fork's older steps are copies under new ids, so nothing from before this time counts."""
    total: int | None = None
    """OpenCode's own total, without subagents. OpenCode 1's includes copies, and can fall."""
    counted: tuple[Request, int] | None = None
    """OpenCode 2's totals for the session, and the number of its own steps in them."""
    directory: str | None = None
    is_served: bool = False
    """It is OpenCode 2's, whose work is usually done by a service that outlives the CLI."""
    skew: int = 0
    """How far OpenCode's clock is ahead of ours."""

    def add_message(
        self, session_id: str, info: Json, parts: Sequence[object], at: object = None
    ) -> None:
        """Add a message of OpenCode 1. `at` is its time, in case it cannot be read."""
        if (step := read_step_1(session_id, info, parts)) is not None:
            self.add_step(step)
        elif info.get("role") != "user":
            self.add_damaged(at)
        elif (created := time_of(info)) is not None:
            message_id, automatic = text(info.get("id")) or "", any(map(_is_automatic, parts))
            self.prompts.append(UserMessage(message_id, session_id, created, automatic))

    def add_step(self, step: Step) -> None:
        if step.session_id == self.session_id:
            step.subagent = None
        self.steps.append(step)

    def add_damaged(self, at: object) -> None:
        self.whole = False
        self.damaged += filter(None, [millis(at)])

    def since(self, start: int) -> list[Step]:
        """Return the steps that began from then on, oldest first."""
        start = max(start, self.created)
        return sorted((s for s in self.steps if s.created >= start), key=lambda s: s.created)

    @property
    def own_steps(self) -> list[Step]:
        return [step for step in self.since(0) if step.session_id == self.session_id]

    @property
    def prompt_times(self) -> list[int]:
        own = (prompt for prompt in self.prompts if prompt.session_id == self.session_id)
        return sorted(prompt.created for prompt in own if not prompt.automatic)

    def title(self, since: int) -> list[Step]:
        """Return the request for the title, if the session's first step is from then on.

        It has no message and names no model. It is what OpenCode 2 has counted beyond the steps.
        """
        own = self.own_steps
        if not own or own[0].created < since or self.counted is None:
            return []
        (cost, tokens), steps = self.counted
        if len(own) != steps or any(step.completed is None for step in own):
            return []
        for request in (request for step in own for request in step.requests):
            if cost is None or tokens is None or request.cost is None or request.tokens is None:
                return []
            cost, tokens = cost - request.cost, tokens.minus(request.tokens)
        if cost is None or tokens is None or tokens == Tokens() or not tokens.consistent:
            return []
        # With no price beyond rounding, it was no model of the catalogue, so the session's own.
        priced, at = cost > len(own), own[0].created
        model, requests = "unknown" if priced else own[0].model, [Request(cost * priced, tokens)]
        return [Step("title", self.session_id, model, None, at, at, requests=requests, is_sum=True)]

    def next_window(self, window: Window) -> Window:
        """Return where the next reading can start, if this one was of `window`."""
        if not self.whole:
            return window
        read = [step for step in self.since(0) if step.created >= window.of(step.session_id)]
        latest = {step.session_id: step for step in read}
        return Window(
            max([window.since, *(step.created for step in read)]),
            {key: step.created for key, step in latest.items() if step.completed is None},
        )


def _is_automatic(given: object) -> bool:
    part = obj(given)
    compacts = part.get("type") == "compaction" and part.get("auto")
    shell = part.get("synthetic") and part.get("text") == SHELL_COMMAND
    return bool(compacts or shell or obj(part.get("metadata")).get("compaction_continue"))


class Progress(NamedTuple):
    """Says how far a session's steps are recorded. The ledger keeps it between sends."""

    recorded: int = 0
    """Earlier sends have had the steps that were completed by then."""
    owed: int = 0
    """If not zero: the start of a send that ended while the server was still working on it."""

    @classmethod
    def load(cls, host: Host, send: OpenSend) -> Self:
        session = host.stored_session(send.started.runtime, send.about.session_id)
        done, _, owed = ((session and session.saved_state) or "").partition(" ")
        return cls(int(done), int(owed)) if done.isdecimal() and owed.isdecimal() else cls()

    @property
    def info(self) -> SendInfo:
        return SendInfo(saved_state=f"{self.recorded} {self.owed}")

    def location(
        self, env: Mapping[str, str], session_id: str, since: int, prompted: int | None
    ) -> SendInfo:
        """Describe a send for recovery. The prompts stored up to `prompted` are its own."""
        where = {name: env[name] for name in SETTINGS if name in env}
        options = {"since": since, "prompted": prompted, "progress": list(self)}
        return SendInfo(location=Location(where, session_id, 0, runtime=NAME, options=options))

    def checked(self, now: int) -> "Progress":
        """Drop a time in the future: the clock was set back, and it would hide new steps."""
        return self if self.recorded <= now + CLOCK_SLACK else Progress()

    def start(self, since: int) -> int:
        """Return how far back to read for a send that began at `since`."""
        return min(since, self.owed or since)

    def due(self, steps: Iterable[Step]) -> list[Step]:
        return [s for s in steps if s.completed is None or s.completed > self.recorded]

    def after(self, steps: Iterable[Step], owed: int = 0) -> "Progress":
        return Progress(max([self.recorded, *(step.completed or 0 for step in steps)]), owed)

    def report_late(
        self, host: Host, send: OpenSend, steps: Iterable[Step], since: int, owner: OpenSend | None
    ) -> list[Step]:
        """Put what the server finished for earlier sends on an unprompted one, and return it."""
        late = [s for s in self.due(steps) if s.completed and 0 < self.owed <= s.created < since]
        if any(step.requests for step in late):
            other = host.unprompted(send.started.runtime, send.about.session_id, after=owner)
            other.report(SendInfo(covered_later=False))
            report_steps(other, late, are_over=True)
            other.report(Ended("passed"))
        return late


def report_steps(send: OpenSend, steps: Iterable[Step], *, are_over: bool = False) -> None:
    """Put steps on a send. Its model and provider are those of the first."""
    for step in steps:
        known = SendInfo(model=send.about.model, provider=send.about.provider)
        send.report(step.info.updated(known), *step.usages())
        send.report(*(step.gaps() if are_over else ()))
