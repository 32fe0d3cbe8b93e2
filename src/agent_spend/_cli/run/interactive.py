"""Leaves the terminal to a command that may open an agent's interactive UI.

A runtime's plan asks for the output whenever it might be JSON. To a file or a pipe that costs
nothing. But with our pipe in place of a terminal, a UI fails or runs as if headless.
"""

import os
import re
from collections.abc import Sequence

from agent_spend._contract.runtime import Launch, Plan, Runtime
from agent_spend._sources.launch import make_plan

# Without such an argument these open their UI on a terminal, even if they are asked for JSON.
_HEADLESS = {
    "claude": (r"--print|-[a-z]*p[a-z]*", "add -p and --output-format json"),
    "codex": (r"exec|e", "use `codex exec --json`"),
    "copilot": (r"--prompt(=.*)?|-[a-z]*p.*", "use -p PROMPT and --output-format json"),
}
_WRAPPED = (
    "it may be interactive, so it kept the terminal. If the wrapper asks the agent for JSON,"
    " send the output to a file or a pipe, as with `| cat`"
)


def sparing_terminal(runtime: Runtime, launch: Launch, plan: Plan | None) -> Plan | None:
    """The plan, with a hint in place of reading stdout if a UI may need it."""
    if plan is None or plan.hint or plan.reads_input or not plan.reads_output or not os.isatty(1):
        return plan
    if _is_agent(runtime, launch.args[0]):
        return plan._replace(hint=_opens_ui(runtime, launch.args))
    return plan if _asks_for_json(runtime, launch) else plan._replace(hint=_WRAPPED)


def _opens_ui(runtime: Runtime, args: Sequence[str]) -> str | None:
    """What to add to the agent's own command so that it does not."""
    if runtime.name not in _HEADLESS:
        return None
    if runtime.name == "copilot" and not os.isatty(0):  # it alone takes piped input for -p
        return None
    headless, hint = _HEADLESS[runtime.name]
    return None if any(re.fullmatch(headless, arg, re.DOTALL) for arg in args) else hint


def _asks_for_json(runtime: Runtime, launch: Launch) -> bool:
    """Whether a wrapper's arguments show a metered mode: they would as the agent's own."""
    words = [word for arg in launch.args for word in _words(runtime, arg)]
    if any(_is_agent(runtime, word) for word in words[1:]) and _opens_ui(runtime, words):
        return False
    bare = make_plan(runtime, launch._replace(args=[*runtime.commands[:1], *words]))
    return bare is not None and bare.reads_output and not bare.hint


def _words(runtime: Runtime, arg: str) -> list[str]:
    """`sh -c` and `ssh` take the agent's whole command as one argument."""
    words = [word.strip("\"';()") for word in arg.split()]
    return words if any(_is_agent(runtime, word) for word in words) else [arg]


def _is_agent(runtime: Runtime, word: str) -> bool:
    return word.rpartition("/")[2].lower() in runtime.commands
