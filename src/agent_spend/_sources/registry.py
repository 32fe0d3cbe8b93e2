"""All the runtimes in one form: ours, and those that other packages add by an entry point.

`agent-spend run` loads this before its child starts, so the engine loads only when it is needed.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from agent_spend._base.forks import between_forks
from agent_spend._contract.decoder import BuiltIn
from agent_spend._contract.runtime import Hook, Launch, Plan, Reader, Runtime, Sdk
from agent_spend._contract.wrapped import own_command

if TYPE_CHECKING:
    from agent_spend._contract.files import Folder
    from agent_spend._model.events import Event

BUILT_IN = ("claude", "codex", "copilot", "opencode", "acp")
"""The folders under `_runtimes`."""

_HELP = r"--version|-[vV]$|(\w[\w-]* )?(--help|-h)"


def runtimes() -> Iterator[Runtime]:
    """Ours come first, so a search that finds one of them never pays for the entry points."""
    for name in BUILT_IN:
        yield _as_runtime(_built_in(name))

    from importlib.metadata import entry_points

    from agent_spend._base.guard import warn_once

    for entry in entry_points(group="agent_spend.runtimes"):
        try:
            runtime = entry.load()
            if not isinstance(runtime, Runtime):
                raise TypeError(f"{entry.value} is not an agent_spend.plugin.Runtime")
        except Exception as error:
            warn_once(("plugin", entry.name), "the runtime %r did not load: %r", entry.name, error)
        else:
            yield runtime


@between_forks()
def recover(runtime: str, trail: Mapping[str, Any]) -> Iterable["Event"]:
    """What the session files have of a send whose process died."""
    read = _built_in(runtime).recover if runtime in BUILT_IN else None
    return read(trail) if read else ()


def folders(env: Mapping[str, str]) -> Iterator[tuple[str, "Folder"]]:
    """The folders of session files, each with its runtime."""
    for name in BUILT_IN:
        find = _built_in(name).folders
        yield from ((name, folder) for folder in (find(env) if find else ()))


def is_idle(runtime: str, args: Sequence[str]) -> bool:
    """Whether a command surely makes no request, so that it is no send and no budget refuses it."""
    if runtime not in BUILT_IN or (idle := _built_in(runtime).idle) is None:
        return False
    own = own_command(args, runtime)
    if own is None or own != list(args[-len(own) :]):  # a script can run more than this
        return False
    words = " ".join(takewhile(lambda arg: len(arg.split()) == 1, own[1:3]))  # no prompt
    return bool(re.match(rf"({idle}|{_HELP})( |$)", words))


def _built_in(name: str) -> BuiltIn:
    found: BuiltIn = import_module(f"agent_spend._runtimes.{name}").RUNTIME
    return found


def _as_runtime(built_in: BuiltIn) -> Runtime:
    def hooks() -> Sequence[Hook]:
        from agent_spend._sources.channels import connect

        return built_in.hooks(connect)

    def plan(launch: Launch) -> Plan:
        assert built_in.plan is not None
        command = built_in.plan(launch)

        def reader() -> Reader:
            from agent_spend._sources.channels import DecodedLines

            return DecodedLines(built_in.name, command, launch)

        reads_input = command.is_prompt is not None
        return Plan(reader, reads_input, command.session_id, command.hint, command.reads_output)

    sdk = Sdk(built_in.distribution, built_in.module, hooks)
    return Runtime(built_in.name, sdk, built_in.commands, plan if built_in.plan else None)
