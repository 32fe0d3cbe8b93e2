"""Codex: `codex exec --json`, and the app-server that the `openai-codex` SDK speaks to."""

from collections.abc import Sequence

from agent_spend._runtimes.contract import Hook, Launch, Plan, Runtime, Sdk


def _hooks() -> Sequence[Hook]:
    from agent_spend._runtimes.codex.hooks import HOOKS

    return HOOKS


def _plan(launch: Launch) -> Plan:
    from agent_spend._runtimes.codex.command import plan

    return plan(launch)


RUNTIME = Runtime("codex", Sdk("openai-codex", "openai_codex", _hooks), ("codex",), _plan)
