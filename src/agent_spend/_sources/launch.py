"""Finds the runtime of a command, and asks it how to meter a launch. Loads nothing heavy."""

import os
from collections.abc import Sequence

from agent_spend._contract.runtime import Launch, Plan, Runtime
from agent_spend._sources.registry import runtimes

MAX_LINE = 16 << 20
"""The longest line of a CLI's that is read, in bytes."""


def find_runtime(command: Sequence[str], name: str | None, option: str) -> Runtime:
    """Return the runtime `name`, or else the command's. `option` is how the user names one."""
    program = os.path.basename(command[0])  # noqa: PTH119 - pathlib is slow to import
    stem = program.lower().removesuffix(".exe").removesuffix(".cmd")
    known = []
    for runtime in runtimes():
        if runtime.plan is not None:
            if name == runtime.name or (name is None and {program, stem} & {*runtime.commands}):
                return runtime
            known.append(runtime.name)
    choices = ", ".join(known)
    if name is None:
        raise ValueError(
            f"{program!r} is no known agent; if it starts one, give {option}: {choices}"
        )
    raise ValueError(f"there is no runtime {name!r} with a CLI; choose from {choices}")


def make_plan(runtime: Runtime, launch: Launch) -> Plan | None:
    """Return the runtime's plan, or None if it raised an error, which is logged."""
    try:
        return runtime.plan(launch) if runtime.plan else None
    except Exception:
        from agent_spend._base.guard import logger

        logger.exception("agent-spend: internal error; the agent runs, but is not metered")
        return None
