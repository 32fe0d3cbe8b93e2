"""Claude Code: the Claude Agent SDK, and `claude -p`."""

from collections.abc import Sequence

from agent_spend._runtimes.contract import Hook, Launch, Plan, Runtime, Sdk


def _hooks() -> Sequence[Hook]:
    from agent_spend._runtimes.claude.hooks import HOOKS

    return HOOKS


def _plan(launch: Launch) -> Plan:
    from agent_spend._runtimes.claude.plan import plan

    return plan(launch)


RUNTIME = Runtime("claude", Sdk("claude-agent-sdk", "claude_agent_sdk", _hooks), ("claude",), _plan)
