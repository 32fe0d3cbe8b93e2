"""Finds our budget hooks in the agents' settings, and says what they enforce.

`agent-spend setup` writes the files, with the functions here that merge the entries.
"""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from agent_spend._base.ledger_location import locate
from agent_spend._base.values import Json
from agent_spend._cli import CommandError
from agent_spend._contract.agent_settings import AgentSettings, HookCommand, HookCommands
from agent_spend._model.budgets import Rule
from agent_spend._sources import registry

_OUR_COMMAND = re.compile(r".* -P -m agent_spend (hook \S+ \w+|statusline); exit 0")


class AgentHooks(NamedTuple):
    """Describes the hooks that we install for one agent."""

    name: str
    settings: AgentSettings
    files: dict[Path, str | Json]
    """The whole text of each file, or the entries to merge into a JSON file."""
    is_installed: bool

    def why_not_enforced(self) -> str | None:
        if locate().kind == "memory":
            return "the ledger is in memory; unset AGENT_SPEND_LEDGER"
        try:
            if not all(is_current(path, ours) for path, ours in self.files.items()):
                return "its hooks are missing or out of date; run `agent-spend setup hooks`"
        except (CommandError, OSError) as error:
            return str(error)
        return self.settings.why_hooks_are_off()


def agents() -> Iterator[AgentHooks]:
    """Yield the agents that have hooks."""
    # Without -P, a module in the agent's working folder could replace one of ours.
    start = Path(sys.executable).as_posix(), "-P", "-m", "agent_spend"
    for runtime in registry.runtimes():
        if runtime.settings is None:
            continue
        settings = runtime.settings(os.environ)
        hooks = (HookCommand((*start, "hook", runtime.name, it)) for it in HookCommands._fields[:3])
        commands = HookCommands._make([*hooks, HookCommand((*start, "statusline"))])
        if files := {settings.folder / k: v for k, v in settings.hook_files(commands).items()}:
            is_installed = settings.folder.is_dir() or any(map(shutil.which, runtime.commands))
            yield AgentHooks(runtime.name, settings, files, is_installed)


class Enforcement(NamedTuple):
    """Says what a budget that is used up does to a person's own sessions in one agent."""

    runtime: str
    enforces: Literal["stop", "refuse", "nothing"]
    why_not: str | None

    @property
    def effect(self) -> str:
        if self.why_not:
            return f"nothing is enforced: {self.why_not}"
        return "the next prompt is refused, and a running turn " + (
            "is stopped" if self.enforces == "stop" else "goes on"
        )


def enforcement(rules: Sequence[Rule]) -> Iterator[Enforcement]:
    """Yield the budgets' strongest effect in each installed agent, or nothing if all only warn."""
    rules = [rule for rule in rules if not rule.warn_only]
    if not rules:
        return
    for agent in (it for it in agents() if it.is_installed):
        stops = agent.settings.stops_turns and any(rule.stop for rule in rules)
        why = agent.why_not_enforced()
        yield Enforcement(agent.name, "nothing" if why else "stop" if stops else "refuse", why)


def is_current(path: Path, ours: str | Json) -> bool:
    """Return whether a file has exactly our entries, wherever the person has moved them."""
    if isinstance(ours, str):
        return path.is_file() and path.read_bytes() == ours.encode()
    found = load_json(path)
    wanted = merged(without_ours(found), ours, path)
    return sorted(_our_entries(found)) == sorted(_our_entries(wanted))


def load_json(path: Path) -> Json:
    data = path.read_bytes() if path.exists() else b""
    try:
        found = json.loads(data if data.strip() else b"{}")
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not plain JSON, so it was left alone: {error}") from None
    if not isinstance(found, dict):
        raise CommandError(f"{path} does not hold a JSON object, so it was left alone")
    return found


def is_ours(value: object) -> bool:
    """Return whether a value is an entry that runs one of our commands."""
    fields = value.values() if isinstance(value, dict) else ()
    return any(isinstance(it, str) and _OUR_COMMAND.fullmatch(it) for it in fields)


def _our_entries(value: object) -> Iterator[str]:
    if is_ours(value):
        yield json.dumps(value, sort_keys=True)
    elif isinstance(value, dict | list):
        for it in value.values() if isinstance(value, dict) else value:
            yield from _our_entries(it)


def without_ours(value: Any) -> Any:
    """Return the value without our entries, or the lists and objects that held nothing else."""
    if not any(_our_entries(value)):
        return value
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    rest = ((key, it, without_ours(it)) for key, it in pairs if not is_ours(it))
    kept = {key: after for key, before, after in rest if after or after is before}
    return kept if isinstance(value, dict) else list(kept.values())


def merged(theirs: Any, ours: Any, path: Path) -> Any:
    """Add our entries to the user's. Where only one entry is allowed, keep the user's."""
    if theirs is None or is_ours(ours):
        return theirs or ours
    if isinstance(theirs, list) and isinstance(ours, list):
        return theirs + ours
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs | {key: merged(theirs.get(key), it, path) for key, it in ours.items()}
    raise CommandError(f"the hooks in {path} have an unknown form, so it was left alone")
