"""Claude Code: the Claude Agent SDK, and `claude -p`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agent_spend._contract.decoder import BuiltIn, Command, Connect
from agent_spend._contract.runtime import Hook, Launch

if TYPE_CHECKING:
    from agent_spend._contract.files import Folder
    from agent_spend._model.events import Event


def _hooks(connect: Connect) -> Sequence[Hook]:
    from agent_spend._runtimes.claude.hooks import hooks

    return hooks(connect)


def _plan(launch: Launch) -> Command:
    from agent_spend._runtimes.claude.plan import plan

    return plan(launch)


def _recover(trail: Mapping[str, Any]) -> Iterable["Event"]:
    from agent_spend._runtimes.claude.follower import recover

    return recover(trail)


def _folders(env: Mapping[str, str]) -> Sequence["Folder"]:
    from agent_spend._runtimes.claude.folders import folders

    return folders(env)


_IDLE = (
    "accept-program|auth|auto-mode (config|defaults|reset)|doctor|import|install|kill|logs"
    "|mcp(?! serve)|plugins?(?! eval| test)|purge|rm|setup-token|stop|update|upgrade"
)

RUNTIME = BuiltIn(
    "claude",
    "claude-agent-sdk",
    "claude_agent_sdk",
    _hooks,
    ("claude",),
    _plan,
    _recover,
    _IDLE,
    _folders,
)
