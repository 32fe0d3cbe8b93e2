"""Any agent that a program talks to through PyPI's `agent-client-protocol`."""

from collections.abc import Sequence

from agent_spend._runtimes.contract import Hook, Runtime, Sdk


def _hooks() -> Sequence[Hook]:
    from agent_spend._runtimes.acp.sdk import HOOKS

    return HOOKS


RUNTIME = Runtime("acp", Sdk("agent-client-protocol", "acp", _hooks))
