"""Defines what a runtime supplies. `agent-spend run` loads this before its child starts."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from itertools import takewhile
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from agent_spend._contract.agent_settings import AgentSettings
    from agent_spend._contract.decoder import AgentProfile
    from agent_spend._contract.files import FindFiles

_SHELL_OPERATOR = re.compile(r"[|&;()<>]+")


class Launch(NamedTuple):
    """Describes how a runtime's process was started, and reads its command line."""

    args: Sequence[str]
    """The whole command, which may begin with a wrapper such as `docker run`."""
    env: Mapping[str, str]
    cwd: str
    started_ns: int
    at_terminal: bool = False
    """Its output goes to a terminal, unless the plan reads it. So it may open a UI."""

    def has(self, *flags: str) -> bool:
        """Return whether one of the flags, or words, is given."""
        return any(arg.partition("=")[0] in flags for arg in self.args)

    def value(self, *flags: str) -> str | None:
        """Return the last value given as `--flag value` or `--flag=value`."""
        return (self.values(*flags) or [None])[-1]

    def values(self, *flags: str) -> list[str | None]:
        """Return the value at each use of the flags, with None where a flag has no value."""
        found = []
        for arg, following in zip(self.args, [*self.args[1:], "-"], strict=False):
            name, equals, attached = arg.partition("=")
            if name in flags:
                found.append(attached if equals else None if following[:1] == "-" else following)
        return found

    def unwrapped(self, program: str) -> "Launch | None":
        """Return the launch from the agent's program on, or None if no argument names it.

        A wrapper's flags must not be taken for the agent's. A script can still add unseen ones.
        """
        own = own_command(self.args, program)
        return None if own is None else self._replace(args=own)

    def flags(self, switches: str = "", with_value: str = "") -> "Launch":
        """Return the launch without what follows `--`, and with short flags written one by one.

        With the letters `switches="p"` and `with_value="r"`, `-prID` becomes `-p -r=ID`.
        """
        joined = re.compile(rf"-([{switches}\0]*)(?:([{with_value}\0])=?(.*))?", re.DOTALL)
        args = []
        for arg in takewhile("--".__ne__, self.args):
            if arg == "-" or (short := joined.fullmatch(arg)) is None:
                args.append(arg)
                continue
            args += [f"-{letter}" for letter in short[1]]
            if short[2]:
                args.append(f"-{short[2]}={short[3]}" if short[3] else f"-{short[2]}")
        return self._replace(args=args)

    def operands(self, *flags_with_value: str) -> Iterator[str]:
        """Yield the arguments after the program that are neither a flag nor a flag's value."""
        words = iter(self.args[1:])
        for word in words:
            if word == "--":
                yield from words
            elif word in flags_with_value:
                next(words, None)
            elif not word.startswith("-"):
                yield word


class Reader(Protocol):
    """Meters one CLI process. Calls come one at a time, in the context of its sends."""

    def sent(self, message: dict[str, Any], at_ns: int) -> None:
        """Take a JSON line that goes to the process. Raise `BudgetExceeded` to hold it back."""

    def received(self, message: dict[str, Any], at_ns: int) -> None:
        """Take a JSON line that the process printed."""

    def skipped(self) -> None:
        """Note that the process printed a line that was too long or too damaged to read."""

    def close(self, exit_code: int | None, at_ns: int) -> None:
        """End every send, as the process is gone. A signal is a negative code; None is unknown."""


class Plan(NamedTuple):
    """Says how to meter one launch."""

    reader: Callable[[], Reader]
    """Called once the process is running. It may import what is heavy."""
    reads_input: bool = False
    """The prompts arrive as JSON lines on stdin. Otherwise the launch itself is one send."""
    session_id: str | None = None
    """The session that the command resumes, so that its budget can be checked first."""
    hint: str | None = None
    """If nothing can be metered: what to add to the command."""
    reads_output: bool = True
    """False if it is metered from session files alone, so that the process keeps its stdout."""
    interactive: bool = False
    """The command opens a UI when it runs at a terminal, so it must keep the terminal."""
    cannot_stop: str | None = None
    """If its cost will show only at its end: why, and what to change. A limit cannot stop it."""
    stop_args: Sequence[str] = ()
    """Arguments that it needs in order to be stopped. Under a limit, they follow the program."""


class Hook(NamedTuple):
    """Names one function of an SDK, with the wrapt wrapper to put around it."""

    module: str
    name: str
    """`function` or `Class.method`."""
    wrapper: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class Sdk(NamedTuple):
    """Names a Python library, with the hooks that meter it."""

    distribution: str
    module: str
    """The package, or one module of it. Its hooks go in when the program imports it."""
    hooks: Callable[[], Sequence[Hook]]


class Library(NamedTuple):
    """Names a library that `doctor` lists in place of the SDKs, which users may not know."""

    distribution: str
    sdks: tuple[str, ...] = ()
    """The distributions whose hooks meter it."""
    gap: str | None = None
    """Why it is not metered, if it is not."""


class Runtime(NamedTuple):
    """Describes one kind of agent. Every part but the name may be left out."""

    name: str
    sdk: Sdk | list[Sdk] | None = None
    commands: tuple[str, ...] = ()
    """The names of its executables."""
    plan: Callable[[Launch], Plan] | None = None
    """Called just before the process starts, so it must be quick and import nothing heavy."""
    files: "FindFiles | None" = None
    """Given the environment, returns the folders of its session files."""
    idle: str | None = None
    """A pattern for the subcommands that make no request, matched at the start of the arguments."""
    libraries: tuple[Library, ...] = ()
    window_hours: int | None = None
    """How long a usage window of its subscription lasts, from the hour of its first request."""
    default_provider: str | None = None
    """Who bills a send that names no provider, unless it used the person's own key."""
    profiles: "Mapping[str, Callable[[str | None], AgentProfile]]" = MappingProxyType({})
    """For protocol clients, by the name that the agent gives itself. Each is given its version."""
    settings: "Callable[[Mapping[str, str]], AgentSettings] | None" = None
    """Given the environment, describes the agent's own settings, for `setup hooks` and `doctor`."""

    @property
    def sdks(self) -> list[Sdk]:
        return [self.sdk] if isinstance(self.sdk, Sdk) else self.sdk or []


def lazy(module: str, name: str) -> Callable[..., Any]:
    """Stand in for a function or a class, whose module is imported at the first call."""
    return lambda *args, **kwargs: getattr(import_module(module), name)(*args, **kwargs)


def own_command(args: Sequence[str], name: str) -> list[str] | None:
    """Return the arguments from the agent's program on, or None if none names it.

    `docker run -p 80:80 -c 2 image claude` neither prints nor continues, and nor does `sh -c`.
    """
    if _is_agent(args[0], name):
        return list(args)
    # An earlier mention is the name of a user, a container or an image; a final one can be a value.
    named = [at for at, arg in enumerate(args) if _is_agent(arg, name)]
    for at, arg in enumerate(args[: named[-1]] if named else args):
        if in_script := _in_script(arg, args[at + 2 :], name):
            return in_script
    return (
        list(args[([at for at in named if at < len(args) - 1] or named)[-1] :]) if named else None
    )


def _is_agent(word: str, name: str) -> bool:
    """Return whether a word names the agent's program, npm package or image."""
    return bool(
        re.fullmatch(rf"(?i)(\S*[/\\])?{name}(-code|-ai)?([@:]\S*|\.exe|\.cmd|\.js)?", word)
    )


def _in_script(script: str, parameters: Sequence[str], name: str) -> list[str] | None:
    """Find the agent's command in a script, which `sh -c` and `ssh` take as one argument."""
    if name not in script or not re.search(r"\s", script):
        return None
    import shlex

    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # an open quote: it is a prompt, and no script
        return None
    calls = [
        list(takewhile(lambda word: not _SHELL_OPERATOR.fullmatch(word), words[at:]))
        for at, word in enumerate(words)
        if _is_agent(word, name)
    ]
    # A script may ask for the version first, and a prompt may mention the agent.
    call = max(calls, key=len, default=[])
    call = [arg for word in call for arg in (parameters if word == "$@" else [word])]
    return call if any(arg.startswith("-") for arg in call) else None
