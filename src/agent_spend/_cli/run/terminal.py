"""Leaves the terminal to a command that may open an agent's interactive UI.

A runtime's plan asks for the output whenever it might be JSON. To a file or a pipe that costs
nothing. But with our pipe in place of a terminal, a UI fails or runs as if headless.
"""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from agent_spend._contract.runtime import Launch, Plan, Runtime
from agent_spend._sources.registry import make_plan

# Without such an argument these open their UI on a terminal, even if they are asked for JSON.
_HEADLESS = {
    "claude": (r"--print|-[a-z]*p[a-z]*", "add -p and --output-format json"),
}
_WRAPPED = (
    "it may be interactive, so it kept the terminal. If the wrapper asks the agent for JSON,"
    " send the output to a file or a pipe, as with `| cat`"
)


# Leaves the alternate screen, keeping the cursor's place if it was not in use. Then it turns off
# synchronized output, mouse and focus reports, bracketed paste and extended keys, shows the cursor,
# resets the colours, and frees the scrolling region.
_RESET = (
    b"\x1b7\x1b[?1049l\x1b[?2026l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l"
    b"\x1b[?2004l\x1b[<u\x1b[>4m\x1b[?25h\x1b[0m\x1b7\x1b[r\x1b8\r\n"
)


class Terminal:
    """Remembers the terminal's settings, because a UI that is killed cannot restore them."""

    def __init__(self) -> None:
        self._descriptor = os.dup(1)
        if sys.platform != "win32":  # its shells do this
            import termios

            self._settings = termios.tcgetattr(self._descriptor)

    def restore(self) -> None:
        if sys.platform != "win32":
            import termios

            with suppress(termios.error):  # the terminal has been closed
                termios.tcsetattr(self._descriptor, termios.TCSAFLUSH, self._settings)
        with suppress(OSError):
            os.write(self._descriptor, _RESET)


def leave_terminal_to_ui(runtime: Runtime, launch: Launch, plan: Plan | None) -> Plan | None:
    """Return the plan, with a hint in place of reading stdout if a UI may need it."""
    if plan is not None and plan.interactive and launch.at_terminal:
        return plan._replace(reads_output=False)
    if plan is None or plan.hint or plan.reads_input or not plan.reads_output or not os.isatty(1):
        return plan
    if _is_agent(runtime, launch.args[0]):
        return plan._replace(hint=_opens_ui(runtime, launch.args))
    return plan if _asks_for_json(runtime, launch) else plan._replace(hint=_WRAPPED)


def _opens_ui(runtime: Runtime, args: Sequence[str]) -> str | None:
    """If the command opens a UI, return what to add so that it does not."""
    if runtime.name not in _HEADLESS:
        return None
    headless, hint = _HEADLESS[runtime.name]
    return None if any(re.fullmatch(headless, arg, re.DOTALL) for arg in args) else hint


def _asks_for_json(runtime: Runtime, launch: Launch) -> bool:
    """Return whether a wrapper's arguments ask the agent for JSON output."""
    words = [word for arg in launch.args for word in _words(runtime, arg)]
    if any(_is_agent(runtime, word) for word in words[1:]) and _opens_ui(runtime, words):
        return False
    bare = make_plan(runtime, launch._replace(args=[*runtime.commands[:1], *words]))
    return bare is not None and bare.reads_output and not bare.hint


def _words(runtime: Runtime, arg: str) -> list[str]:
    """Split the arguments, since `sh -c` and `ssh` take a whole command as one."""
    words = [word.strip("\"';()") for word in arg.split()]
    return words if any(_is_agent(runtime, word) for word in words) else [arg]


def _is_agent(runtime: Runtime, word: str) -> bool:
    return word.rpartition("/")[2].lower() in runtime.commands
