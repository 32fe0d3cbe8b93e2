"""Defines how a runtime turns its live messages into reports, away from the program's threads.

Hooks put messages on a `Channel`, and its `Decoder` reads them on the engine's one worker thread, a
call at a time. So a decoder needs no lock, and it reads files only through `Host.in_thread`.

`agent-spend run` loads this before its child starts, so it imports nothing heavy.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar, TypeVarTuple

if TYPE_CHECKING:
    from opentelemetry.context import Context

    from agent_spend._base.values import Json
    from agent_spend._model.budgets import BudgetExceeded
    from agent_spend._model.events import Ended, Event, SendInfo, Started
    from agent_spend._model.record import Outcome
    from agent_spend._model.totals import Session
    from agent_spend._model.usage import Report, Usage

T = TypeVar("T")
Args = TypeVarTuple("Args")
D_co = TypeVar("D_co", bound="Decoder", covariant=True)

Done = Awaitable[None] | None
"""A decoder's method may be `async`, but it may await only `Host.in_thread`."""


class OpenSend(Protocol):
    """A send as a decoder has it. Hooks may use only `refusal`, `can_be_stopped` and `current`."""

    started: Started
    info: SendInfo
    """All the `SendInfo` so far, with the model of the first request."""
    has_cost_report: bool
    """Something has been reported about its cost."""
    ended: bool
    refusal: BudgetExceeded | None
    """Set once a budget stops it. The hook raises this after the runtime has stopped."""

    @property
    def can_be_stopped(self) -> bool:
        """Whether it falls under a budget that stops sends."""

    @property
    def pid(self) -> int | None:
        """The id of the command's process, while it runs. An SDK's send has none."""

    def report(self, *reports: Report | Event) -> None:
        """Add reports. `Ended` comes last, and what follows it is ignored."""

    def report_total(self, parts: Iterable[Usage]) -> None:
        """Give the whole cost of this send. It replaces the cost of its requests."""

    def warn_cannot_stop(self, why: str) -> None:
        """Say that its cost shows only at its end. The user is warned if a budget is to stop it."""

    def current(self) -> AbstractContextManager[None]:
        """Make its span the current one."""


class Host(Protocol):
    """What a decoder may ask of the engine."""

    def unprompted(
        self,
        runtime: str,
        session_id: str | None,
        *,
        after: OpenSend | Context | None = None,
        agent_name: str | None = None,
        started_ns: int | None = None,
        as_child: bool = False,
    ) -> OpenSend:
        """Open a send for spend that no prompt caused.

        It has the labels, phase and budgets of the send or the context that it comes `after`. Its
        span is that send's sibling, or its child.
        """

    def stored_session(self, runtime: str, session_id: str | None) -> Session | None:
        """Return the ledger's `spent`, `total` and `saved_state` for a session."""

    def in_thread(self, read: Callable[[*Args], T], *args: *Args) -> Awaitable[T | None]:
        """Call `read` on another thread, while this decoder's messages wait.

        The result is None if it failed, or if the process is exiting and has no time left.
        """


class Exit(NamedTuple):
    """Says why no more messages will come. The sends that a decoder leaves open end like this."""

    outcome: Outcome
    error_type: str | None = None
    code: int | None = None
    """The exit code of the runtime's process, if known. A signal is negative."""
    at_ns: int = 0
    """The channel fills this in."""

    @property
    def is_ours(self) -> bool:
        """Whether it is this process that exits, so that the runtime may still be running."""
        return self.error_type == "process_exit"


class Decoder:
    """Turns the messages of one connection, or one process, into reports."""

    @property
    def spending(self) -> bool:
        """Whether money may be spent with no send open, so that `poll` and `close` are needed."""
        return False

    @property
    def ignores_sigint(self) -> bool:
        """Whether its CLI would go on spending after SIGINT, so that a stop begins with SIGTERM."""
        return False

    def poll(self) -> Done:
        """Report what is new in the session files. This is called each second, or more often."""
        return None

    def stop(self, send: OpenSend, attempt: int) -> Done:
        """Make the runtime end a send. The engine itself signals a CLI's process.

        Attempt 0 is the runtime's own interrupt. Later ones, five seconds apart, should use force.
        """
        return None

    def close(self, how: Exit) -> Done:
        """Report what is left. This can be called again, and messages can follow it."""
        return None


class LineDecoder(Decoder):
    """Decodes a CLI's JSON lines. Each `at_ns` is the time when the line passed."""

    def prompted(self, send: OpenSend, message: Json | None, at_ns: int) -> Done:
        """Take a send that has begun: by this line of input, or else by the launch itself."""
        raise NotImplementedError

    def received(self, message: Json, at_ns: int) -> Done:
        """Take a line that the process printed."""
        raise NotImplementedError

    def skipped(self) -> None:
        """Note that the process printed a line that was too long or too damaged to read."""


class Channel(Protocol[D_co]):
    """Carries calls from hooks, on any thread, to one decoder, in their order."""

    @property
    def decoder(self) -> D_co:
        """Use it only to name the methods to post. Its state belongs to the worker."""

    @property
    def session_id(self) -> str | None:
        """The session of its latest send, for a hook that must name the next one's to a budget."""

    def begin(
        self,
        runtime: str,
        session_id: str | None,
        *,
        agent_name: str | None = None,
        started_ns: int | None = None,
        refusable: bool = True,
    ) -> OpenSend:
        """Start a send in the current context, or raise `BudgetExceeded`."""

    async def begin_async(
        self, runtime: str, session_id: str | None, *, agent_name: str | None = None
    ) -> OpenSend:
        """Do `begin` on an event loop. It suspends only if there is a budget to check."""

    def post(self, job: Callable[[*Args], Done], *args: *Args) -> None:
        """Have the worker call `job`. Use it for what must not be lost, such as a send's end."""

    def offer(self, job: Callable[[*Args], Done], *args: *Args) -> None:
        """Post a message. If too many wait, it is dropped, and the sends are unmetered."""

    def close(self, how: Exit) -> None:
        """Post the decoder's `close`, and end the sends that it leaves open."""

    def wait(self) -> None:
        """Wait until what was posted is recorded. An event loop waits a few milliseconds."""

    async def wait_async(self) -> None:
        """Do `wait` on asyncio or trio. Do not call it in a task that is being cancelled."""


class SessionMeter(Decoder):
    """Meters one session's prompts from the agent's own records, in place of its running total."""

    def began(self, send: OpenSend) -> None:
        raise NotImplementedError

    async def poll(self) -> None:
        """Report what is new in the records."""

    async def ended(self, send: OpenSend, ended: Ended, goes_on: bool, total: int) -> None:
        """Report the rest, and end the send. With `goes_on`, the agent may still be working.

        `total` is the session's total that the agent gave during the prompt, or zero.
        """
        raise NotImplementedError


class AgentProfile:
    """Tells a protocol client, which can talk to many kinds of agent, how one kind differs from
    what the protocol promises. By default it does not."""

    total_restarts = True
    """A running total that falls began again at zero."""
    cannot_stop: str | None = None
    """If its total comes only at a prompt's end: the reason to give the user."""

    def __init__(self, version: str | None) -> None:
        self.version = version

    def fork_start(self) -> Literal["parent", "zero", "unknown"]:
        """Say where the running total of a forked session starts."""
        return "unknown"

    def model(self, name: str) -> str:
        """Return a model's own name, given the agent's name for it."""
        return name

    def is_outside_total(self, update: dict[str, Any]) -> bool:
        """Say whether a progress message shows work that the running total leaves out."""
        return False

    def find_meter(self, session_id: str) -> Callable[[Host, str], SessionMeter] | None:
        """Return what makes meters, if this session's records are here. It may read files."""
        return None
