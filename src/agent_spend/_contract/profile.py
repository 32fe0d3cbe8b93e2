"""Lets a runtime describe its agent to a protocol client, which can talk to many kinds of agent."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from agent_spend._contract.decoder import Decoder, Host, OpenSend

if TYPE_CHECKING:
    from agent_spend._model.events import Ended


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
    """Says how an agent differs from what a protocol promises. By default it does not."""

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
