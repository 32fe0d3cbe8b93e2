"""Lists the runtimes, ours and those from entry points, and finds the one for a command.

`agent-spend run` loads this before its child starts, so the engine loads only when it is needed.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from itertools import takewhile
from typing import TYPE_CHECKING

from agent_spend._base.forks import between_forks
from agent_spend._contract.runtime import Launch, Plan, Runtime, own_command

if TYPE_CHECKING:
    from agent_spend._contract.files import SessionFiles
    from agent_spend._model.events import SendInfo
    from agent_spend._model.usage import Report

BUILT_IN = ("claude", "codex", "copilot", "gemini", "opencode", "acp", "clients")
"""The folders under `_runtimes`."""

_HELP = r"--version|-[vV]$|(\w[\w-]* )?(--help|-h)"


def runtimes() -> Iterator[Runtime]:
    """Yield ours first, so that a search which finds one never pays for the entry points."""
    for name in BUILT_IN:
        yield import_module(f"agent_spend._runtimes.{name}").RUNTIME

    from importlib.metadata import entry_points

    from agent_spend._base.guard import warn_once
    from agent_spend._base.labels import check_name

    for entry in entry_points(group="agent_spend.runtimes"):
        try:
            runtime = entry.load()
            if not isinstance(runtime, Runtime):
                raise TypeError(f"{entry.value} is not an agent_spend.plugin.Runtime")
            check_name("its name", runtime.name)
        except Exception as error:
            warn_once(("plugin", entry.name), "the runtime %r did not load: %r", entry.name, error)
        else:
            yield runtime


def named(name: str) -> Runtime | None:
    return next((runtime for runtime in runtimes() if runtime.name == name), None)


@between_forks()
def recover(runtime: str, info: "SendInfo") -> Iterable["Report"]:
    """Return what the session files have of a send whose process died."""
    if info.location is None:
        return ()
    from agent_spend._model.events import Location

    location = Location(*info.location)
    owner = named(location.runtime or runtime)
    files = owner.files(location.env) if owner and owner.files else ()
    found = next((it for it in files if it.paths_of(location.group, location.since_ns)), None)
    return found.recover(location) if found else ()


def session_files(env: Mapping[str, str]) -> Iterator[tuple[str, "SessionFiles"]]:
    """Yield the folders of session files, each with the name of its runtime."""
    for runtime in runtimes():
        yield from ((runtime.name, it) for it in (runtime.files(env) if runtime.files else ()))


def is_idle(runtime: str, args: Sequence[str]) -> bool:
    """Return whether a command surely makes no request, so that no budget refuses it."""
    if (found := named(runtime)) is None or found.idle is None:
        return False
    own = own_command(args, runtime)
    if own is None or own != list(args[-len(own) :]):  # a script can run more than this
        return False
    words = " ".join(takewhile(lambda arg: len(arg.split()) == 1, own[1:3]))  # no prompt
    return bool(re.match(rf"({found.idle}|{_HELP})( |$)", words))


MAX_LINE = 16 << 20
"""The longest line of a CLI's that is read, in bytes."""


def find_runtime(command: Sequence[str], name: str | None, option: str) -> Runtime:
    """Return the runtime `name`, or else the command's. `option` is how the user names one."""
    program = os.path.basename(command[0])  # noqa: PTH119 - pathlib is slow to import
    known = []
    for runtime in runtimes():
        if runtime.plan is not None:
            if name == runtime.name or (name is None and is_own_program(runtime, program)):
                return runtime
            known.append(runtime.name)
    choices = ", ".join(known)
    if name is None:
        raise ValueError(
            f"{program!r} is no known agent; if it starts one, give {option}: {choices}"
        )
    raise ValueError(f"there is no runtime {name!r} with a CLI; choose from {choices}")


def is_own_program(runtime: Runtime, program: str) -> bool:
    """Return whether a program is the agent itself, and not a wrapper such as `sh` or `docker`."""
    name = os.path.basename(program)  # noqa: PTH119
    stem = name.lower().removesuffix(".exe").removesuffix(".cmd")
    return name in runtime.commands or stem in runtime.commands


def make_plan(runtime: Runtime, launch: Launch) -> Plan | None:
    """Return the runtime's plan, or None if it raised an error, which is logged."""
    try:
        return runtime.plan(launch) if runtime.plan else None
    except Exception:
        from agent_spend._base.guard import logger

        logger().exception("agent-spend: internal error; the agent runs, but is not metered")
        return None
