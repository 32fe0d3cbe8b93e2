"""GitHub Copilot: the `github-copilot-sdk` package and `copilot -p --output-format json`."""

import re
from collections.abc import Sequence

from agent_spend._runtimes.contract import Hook, Launch, Plan, Reader, Runtime, Sdk

_HINT = "add --output-format json"


def _hooks() -> Sequence[Hook]:
    from agent_spend._runtimes.copilot.hooks import HOOKS

    return HOOKS


def _plan(launch: Launch) -> Plan:
    named = launch.value("--session-id", "--resume", "-r") or ""
    # `--resume` also takes a session's name or the start of its id.
    session_id = (
        named if re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", named) else None
    )
    prints_events = launch.value("--output-format") == "json"

    def reader() -> Reader:
        from agent_spend._runtimes.copilot.cli import CliReader

        return CliReader(launch, session_id, prints_events=prints_events)

    return Plan(reader, session_id=session_id, hint=None if prints_events else _HINT)


SDK = Sdk("github-copilot-sdk", "copilot", _hooks)
RUNTIME = Runtime("copilot", SDK, ("copilot",), _plan)
