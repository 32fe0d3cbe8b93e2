"""What a session's files tell, without any of their text."""

from typing import NamedTuple

from agent_spend._model.events import Charge, Ended
from agent_spend._model.record import Billing
from agent_spend._runtimes.claude.wire import Spend


class Queued(NamedTuple):
    """The CLI was given a prompt. The terminal UI queues only those that must wait."""

    at_ns: int


class Prompted(NamedTuple):
    at_ns: int
    id: str
    prompt_id: str | None = None
    """What its subagents' lines carry."""
    typed: bool = False
    unprompted: bool = False
    """The CLI began the turn itself."""
    sure: bool = True
    """False for a command, which may make no request."""
    cwd: str | None = None
    branch: str | None = None


class Paid(NamedTuple):
    at_ns: int
    request: Charge
    prompt_id: str | None = None
    """Set for a subagent's request."""
    billing: Billing | None = None
    """Known only for the main loop's."""


class Cut(NamedTuple):
    """A request was cut off. The CLI's total may count what it had announced."""

    at_ns: int
    request: Charge | None
    prompt_id: str | None = None


class Stopped(NamedTuple):
    """The main loop has come to rest."""

    at_ns: int
    how: Ended


class Launched(NamedTuple):
    """A subagent goes on in the background."""

    at_ns: int
    agent_id: str


class Finished(NamedTuple):
    at_ns: int
    agent_id: str
    is_stranger: bool
    """It is a subagent that this session did not launch."""


class Compacted(NamedTuple):
    at_ns: int
    command: Prompted | None
    """Set if it was asked for."""


class Saved(NamedTuple):
    """The process has left the session, and saved its running total."""

    at_ns: int
    """The line has no time. This one is never later than the true one."""
    total: Spend | None


LogEvent = Queued | Prompted | Paid | Cut | Stopped | Launched | Finished | Compacted | Saved
