"""OpenCode: the PyPI client of `opencode serve`, `opencode run`, and its database."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agent_spend._contract.decoder import BuiltIn, Command, Connect, Host, LineDecoder
from agent_spend._contract.runtime import Hook, Launch
from agent_spend._runtimes.opencode.command import CommandLine

if TYPE_CHECKING:
    from agent_spend._contract.files import Folder
    from agent_spend._model.events import Event


def _hooks(connect: Connect) -> Sequence[Hook]:
    from agent_spend._runtimes.opencode.hooks import hooks

    return hooks(connect)


def _plan(launch: Launch) -> Command:
    line = CommandLine(launch)

    def decoder(host: Host) -> LineDecoder:
        from agent_spend._runtimes.opencode.cli import Run

        return Run(host, line)

    agent = line.launch.value("--agent")
    return Command(decoder, line.session_id, line.hint, agent, reads_output=not line.is_plain)


def _recover(trail: Mapping[str, Any]) -> Iterable["Event"]:
    from agent_spend._runtimes.opencode.recovery import recover

    return recover(trail)


def _folders(env: Mapping[str, str]) -> Sequence["Folder"]:
    from agent_spend._runtimes.opencode.folders import folders

    return folders(env)


_IDLE = (
    "--completions|agent list|auth|completion|db|debug(?! agent)|export|import|mcp|models|pair|plug"
    "|plugin|providers|reload|service|session|stats|uninstall|update|upgrade"
)

RUNTIME = BuiltIn(
    "opencode",
    "opencode-ai",
    "opencode_ai",
    _hooks,
    ("opencode",),
    _plan,
    _recover,
    _IDLE,
    _folders,
)
