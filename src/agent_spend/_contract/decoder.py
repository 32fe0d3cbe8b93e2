"""What a built-in runtime supplies, and what the engine lends it in return.

A runtime is knowledge, not machinery. Its hooks pass messages down a `Channel`, and its `Decoder`
turns them into facts. Decoders run on the engine's one worker, a call at a time, so they have no
lock, thread or clock, and they reach a file or a server only through `Host.in_thread`.

`agent-spend run` loads this before its child starts: keep it light.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, TypeVarTuple

if TYPE_CHECKING:
    from opentelemetry.context import Context

    from agent_spend._base.wire import Json
    from agent_spend._contract.files import Folder
    from agent_spend._contract.runtime import Hook, Launch
    from agent_spend._model.events import Event, SendInfo, Started
    from agent_spend._model.record import Outcome
    from agent_spend._model.refusal import BudgetExceeded
    from agent_spend._model.totals import Session

T = TypeVar("T")
Args = TypeVarTuple("Args")
D = TypeVar("D", bound="Decoder")
D_co = TypeVar("D_co", bound="Decoder", covariant=True)

Done = Awaitable[None] | None
"""A decoder's method is `async` if it looks something up. It may await nothing else."""


class Send(Protocol):
    """An open send. Hooks may use `refusal`, `can_be_stopped` and `current`; the rest is for
    decoders."""

    started: Started
    about: SendInfo
    """All the `SendInfo` facts so far, and the first model that was charged."""
    has_evidence: bool
    """Something has been said of its cost."""
    ended: bool
    refusal: BudgetExceeded | None
    """Set once a budget stops it. Its hook raises this when the runtime has come to rest."""

    @property
    def can_be_stopped(self) -> bool:
        """It falls under a budget that stops sends."""

    @property
    def pid(self) -> int | None:
        """That of the command that makes it, while it is known to run. An SDK's send has none."""

    def report(self, *events: Event) -> None:
        """Add facts. `Ended` comes last: what follows it is ignored."""

    def warn_cannot_stop(self, why: str) -> None:
        """Its requests show only at its end, so warn the user if a budget is to stop it."""

    def current(self) -> AbstractContextManager[None]:
        """Makes its span the current one."""


class Host(Protocol):
    """What a decoder may ask of the engine."""

    def unprompted(
        self,
        runtime: str,
        session_id: str | None,
        *,
        after: Send | Context | None = None,
        agent_name: str | None = None,
        started_ns: int | None = None,
        as_child: bool = False,
    ) -> Send:
        """Opens a send for spend that no prompt caused, with the labels, phase and budgets of the
        one that it comes `after`. Its span is that one's sibling, or its child. A call that is no
        send, but sets the runtime to work, is given as its context."""

    def stored_session(self, runtime: str, session_id: str | None) -> Session | None:
        """What the ledger knows of a session, all the sends that have ended included."""

    def in_thread(self, read: Callable[[*Args], T], *args: *Args) -> Awaitable[T | None]:
        """Runs `read` on another thread, while this decoder's messages wait.

        None if it failed, or if the process is ending and has no time left for it.
        """


class Exit(NamedTuple):
    """Why no more messages will come. The sends that a decoder leaves open end like this."""

    outcome: Outcome
    error_type: str | None = None
    code: int | None = None
    """The exit code of the runtime's process, if known. A signal is negative."""
    at_ns: int = 0
    """Filled in by the channel."""

    @property
    def is_ours(self) -> bool:
        """It is this process that ends, and the runtime may still be at work."""
        return self.error_type == "process_exit"


class Decoder:
    """Turns the messages of one connection, or one process, into facts."""

    @property
    def spending(self) -> bool:
        """Money may be spent with no send open, so `poll` and `close` are wanted all the same."""
        return False

    @property
    def ignores_sigint(self) -> bool:
        """Its CLI would go on spending after SIGINT, so a stop begins with SIGTERM."""
        return False

    def poll(self) -> Done:
        """Tell what is new in the session files. Called at least once a second during a send."""
        return None

    def stop(self, send: Send, attempt: int) -> Done:
        """Have the runtime end a send. Attempt 0 is its own interrupt; later ones, which come five
        seconds apart, should use force. The engine itself signals a CLI's process."""
        return None

    def close(self, how: Exit) -> Done:
        """Tell what is left to tell. It can be called again, and messages can follow it."""
        return None


class LineDecoder(Decoder):
    """Decodes a CLI's JSON lines. Times are when the line passed."""

    def prompted(self, send: Send, message: Json | None, at_ns: int) -> Done:
        """A send has begun: by this line of input, or else by the launch itself."""
        raise NotImplementedError

    def received(self, message: Json, at_ns: int) -> Done:
        raise NotImplementedError

    def skipped(self) -> None:
        """The process printed a line that was too long or too damaged to read."""


class Channel(Protocol[D_co]):
    """The way from hooks, on any thread, to one decoder. Calls reach it in their order."""

    @property
    def decoder(self) -> D_co:
        """Only to name the methods that are posted. Its state belongs to the worker."""

    @property
    def session_id(self) -> str | None:
        """That of its latest send, for a hook that must name the next one's to a budget."""

    def begin(
        self,
        runtime: str,
        session_id: str | None,
        *,
        agent_name: str | None = None,
        started_ns: int | None = None,
        refusable: bool = True,
    ) -> Send:
        """Starts a send in the current context. Raises `BudgetExceeded` if one is used up."""

    async def begin_async(
        self, runtime: str, session_id: str | None, *, agent_name: str | None = None
    ) -> Send:
        """`begin`, for an event loop. It suspends only if there is a budget to check."""

    def post(self, job: Callable[[*Args], Done], *args: *Args) -> None:
        """Have the worker call `job`. For what must not be lost, such as a send's start or end."""

    def offer(self, job: Callable[[*Args], Done], *args: *Args) -> None:
        """`post`, for a message. If too many wait it is dropped, and the sends are unmetered."""

    def close(self, how: Exit) -> None:
        """Post the decoder's `close`, and end the sends that it leaves open."""

    def wait(self) -> None:
        """Until what was posted is booked and exported. On an event loop, a few milliseconds."""

    async def settled(self) -> None:
        """`wait`, on asyncio or trio. Not for a task that is being cancelled."""


class Connect(Protocol):
    def __call__(self, make: Callable[[Host], D], /) -> Channel[D]:
        """A new channel. `make` is called here and now, so it must read no file."""


class Command(NamedTuple):
    """How to meter one launch of a CLI. See `Plan` for the fields that it shares."""

    decoder: Callable[[Host], LineDecoder]
    session_id: str | None = None
    hint: str | None = None
    agent_name: str | None = None
    is_prompt: Callable[[Json], bool] | None = None
    """Set if prompts arrive as JSON lines on stdin. Otherwise the launch itself is one send."""
    reads_output: bool = True


class BuiltIn(NamedTuple):
    """A runtime of ours. Each function imports what it needs when it is called."""

    name: str
    distribution: str
    module: str
    """The SDK's top-level package. Its hooks go in when the program imports it."""
    hooks: Callable[[Connect], Sequence[Hook]]
    commands: tuple[str, ...] = ()
    plan: Callable[[Launch], Command] | None = None
    """Called just before the process starts, so it must be quick and import nothing heavy."""
    recover: Callable[[Mapping[str, Any]], Iterable[Event]] | None = None
    """Reads, by its trail, the requests of a send whose process died. Their keys keep them
    from being booked twice, but it must leave out those of the session's later sends."""
    idle: str | None = None
    """A pattern for the subcommands that make no request, matched at the start of the arguments."""
    folders: Callable[[Mapping[str, str]], Sequence[Folder]] | None = None
    """Where `agent-spend watch` finds its session files, by the environment. None need exist."""
