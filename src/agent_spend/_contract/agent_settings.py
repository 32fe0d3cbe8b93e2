"""Describes an agent's own settings: how to add the budget hooks, and what `doctor` should know."""

import json
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from agent_spend._base.folders import home_folder
from agent_spend._base.values import Json, obj

Moment = Literal["prompt", "step", "end"]
"""When a hook runs: before a prompt is sent, between two requests, or after the turn."""

_MAX_BYTES = 1 << 20


class HookCommand(NamedTuple):
    """Holds a command for an agent to run. It takes the agent's JSON event on standard input.

    Its shell lines exit with 0 even if it cannot start, since some agents stop at any other status.
    """

    args: tuple[str, ...]

    @property
    def sh(self) -> str:
        return f"{shlex.join(self.args)}; exit 0"

    @property
    def powershell(self) -> str:
        program = re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", self.args[0])
        return f"& '{program}' {' '.join(self.args[1:])}; exit 0"

    @property
    def native(self) -> str:
        return self.powershell if sys.platform == "win32" else self.sh


class HookCommands(NamedTuple):
    prompt: HookCommand
    step: HookCommand
    end: HookCommand
    status_line: HookCommand


class StatusLine(NamedTuple):
    """Holds what an agent tells its status line. The values are checked later."""

    cost_usd: object
    """The session's cost so far."""
    transcript: object
    """The path of a file that changes when the session spends."""


class AgentSettings:
    """Knows one agent's settings. A runtime makes a subclass, in a module that loads quickly."""

    stops_turns = True
    """False if its hooks can refuse a prompt, but cannot end a turn that is running."""
    step_follows_prompt = False
    """True if the step hook also runs before a turn's first request."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env

    @property
    def folder(self) -> Path:
        """The folder of the person's settings. If it exists, the agent counts as installed."""
        raise NotImplementedError

    def hook_files(self, commands: HookCommands) -> Mapping[str, str | Json]:
        """Return the files that install the hooks, by their paths in `folder`.

        Text is a whole file of our own. JSON is merged into a file of the person's.
        """
        return {}

    def session_id(self, event: Json) -> object:
        """Return the session of a hook's event, as the runtime's session files name it."""
        return event.get("session_id")

    def refusal(self, moment: Moment, reason: str) -> Json:
        """Return what a hook prints to refuse a prompt, or to end the turn at a step."""
        raise NotImplementedError

    def status_line(self, event: Json) -> StatusLine | None:
        """Read the input of a status line, if this agent wrote it."""
        return None

    def why_hooks_are_off(self) -> str | None:
        """Say why the agent would skip hooks that are installed, and what to do."""
        return None

    def own_telemetry(self) -> Iterable[tuple[str, str]]:
        """Yield each way in which the agent's own telemetry doubles ours, with the remedy."""
        return ()

    def path(self, variable: str, default: str) -> Path:
        """Return the folder that a variable names, or else this one in the home folder."""
        folder = self.env.get(variable) or home_folder(self.env) / default
        return Path(folder).expanduser().absolute()

    @staticmethod
    def read(path: Path, parse: Callable[[str], object] = json.loads) -> Json:
        """Return a settings file's content, or nothing if it cannot be read."""
        try:
            with path.open(encoding="utf-8-sig") as file:
                return obj(parse(file.read(_MAX_BYTES)))
        except (OSError, ValueError, RecursionError):
            return {}

    @staticmethod
    def is_on(value: object) -> bool:
        return str(value).strip().lower() in ("1", "true", "yes", "on")
