"""OpenCode: the PyPI client of `opencode serve`, and `opencode run --format json`."""

from collections.abc import Sequence

from agent_spend._runtimes.contract import Hook, Launch, Plan, Reader, Runtime, Sdk


def _hooks() -> Sequence[Hook]:
    from agent_spend._runtimes.opencode.sdk import HOOKS

    return HOOKS


def _plan(launch: Launch) -> Plan:
    session_id = None if launch.has("--fork") else launch.value("--session", "-s")
    hint = None
    if "run" not in launch.args:
        hint = "use `opencode run --format json`"
    elif launch.value("--format") != "json":
        hint = "add `--format json`"

    def reader() -> Reader:
        from agent_spend._runtimes.opencode.cli import RunReader

        return RunReader(launch, session_id)

    return Plan(reader, session_id=session_id, hint=hint)


SDK = Sdk("opencode-ai", "opencode_ai", _hooks)
RUNTIME = Runtime("opencode", SDK, ("opencode",), _plan)
