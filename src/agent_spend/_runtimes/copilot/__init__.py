"""GitHub Copilot: the `github-copilot-sdk` package, `copilot -p`, and their session files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agent_spend._contract.decoder import BuiltIn, Command, Connect, Host, LineDecoder
from agent_spend._contract.runtime import Hook, Launch

if TYPE_CHECKING:
    from agent_spend._contract.files import Folder
    from agent_spend._model.events import Event

_HINT = "use -p PROMPT, or add --output-format json"
_DISTRIBUTION = "github-copilot-sdk"
_IDLE = (
    "app|completion|config|help|instruction|login|lsp|mcp|memories|plugins?|sandbox|sessions|skill"
    "|update|version"
)


def _hooks(connect: Connect) -> Sequence[Hook]:
    from agent_spend._runtimes.copilot.hooks import SdkHooks

    return SdkHooks(connect, _DISTRIBUTION).all()


def _plan(launch: Launch) -> Command:
    from agent_spend._runtimes.copilot.flags import flags_of

    flags = flags_of(launch.args)

    def decoder(host: Host) -> LineDecoder:
        from agent_spend._runtimes.copilot.cli import CliDecoder
        from agent_spend._runtimes.copilot.plain import PlainDecoder

        return (CliDecoder if flags.prints_events else PlainDecoder)(host, launch, flags)

    hint = None if flags.prints_events or flags.prompt else _HINT
    return Command(decoder, flags.session_id, hint, reads_output=flags.prints_events)


def _recover(trail: Mapping[str, Any]) -> Iterable["Event"]:
    from agent_spend._runtimes.copilot.recovery import recover

    return recover(trail)


def _folders(env: Mapping[str, str]) -> Sequence["Folder"]:
    from agent_spend._runtimes.copilot.folders import folders

    return folders(env)


RUNTIME = BuiltIn(
    "copilot", _DISTRIBUTION, "copilot", _hooks, ("copilot",), _plan, _recover, _IDLE, _folders
)
