"""What a runtime supplies. `agent-spend run` loads this before its child starts: keep it light."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class Launch(NamedTuple):
    """How a runtime's process was started."""

    args: Sequence[str]
    """The whole command, which may begin with a wrapper such as `docker run`."""
    env: Mapping[str, str]
    cwd: str
    started_ns: int

    def has(self, *flags: str) -> bool:
        return any(arg.partition("=")[0] in flags for arg in self.args)

    def value(self, *flags: str) -> str | None:
        """The last value given as `--flag value` or `--flag=value`."""
        found = None
        for arg, following in zip(self.args, [*self.args[1:], "-"], strict=False):
            name, equals, attached = arg.partition("=")
            if name in flags:
                found = attached if equals else None if following.startswith("-") else following
        return found


class Reader(Protocol):
    """Meters one CLI process. Calls come one at a time, in the context of its sends."""

    def sent(self, message: dict[str, Any], at_ns: int) -> None:
        """A JSON line went to the process. `BudgetExceeded` from here means: do not pass it on."""

    def received(self, message: dict[str, Any], at_ns: int) -> None:
        """The process printed a JSON line."""

    def skipped(self) -> None:
        """The process printed a line that was too long or too damaged to read."""

    def close(self, exit_code: int | None, at_ns: int) -> None:
        """The process is gone: end every send. A signal is a negative code; None is unknown."""


class Plan(NamedTuple):
    """How to meter one launch."""

    reader: Callable[[], Reader]
    """Called once the process is running. It may import what is heavy."""
    reads_input: bool = False
    """The prompts arrive as JSON lines on stdin. Otherwise the launch itself is one send."""
    session_id: str | None = None
    """The session that the command resumes, if it says."""
    hint: str | None = None
    """If the output will have nothing to meter: what to add to the command."""
    reads_output: bool = True
    """False if it is metered from session files alone, so that the process keeps its stdout."""


class Hook(NamedTuple):
    """A wrapt wrapper for one function of an SDK."""

    module: str
    name: str
    """`function` or `Class.method`."""
    wrapper: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class Sdk(NamedTuple):
    distribution: str
    module: str
    """The top-level package. Its hooks go in when the program imports it."""
    hooks: Callable[[], Sequence[Hook]]


class Runtime(NamedTuple):
    name: str
    sdk: Sdk | None = None
    commands: tuple[str, ...] = ()
    """The names of its executables."""
    plan: Callable[[Launch], Plan] | None = None
    """Called just before the process starts, so it must be quick and import nothing heavy."""
