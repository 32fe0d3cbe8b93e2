"""Adds the budget hooks to the agents' own settings, takes them out, and says what they enforce."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from agent_spend._base.labels import read_labels
from agent_spend._base.ledger_location import locate
from agent_spend._base.values import Json
from agent_spend._cli import settings_file
from agent_spend._cli.setup.files import SetupError, delete, replace
from agent_spend._contract.agent_settings import AgentSettings, HookCommand, HookCommands
from agent_spend._model.budgets import Rule, mismatches
from agent_spend._model.settings import BUDGETS_SETTING, read_budgets
from agent_spend._sources import registry

_OUR_COMMAND = re.compile(r".* -P -m agent_spend (hook \S+ \w+|statusline); exit 0")


class Agent(NamedTuple):
    name: str
    settings: AgentSettings
    files: dict[Path, str | Json]
    is_installed: bool

    def why_not_enforced(self) -> str | None:
        if locate().kind == "memory":
            return "the ledger is in memory; unset AGENT_SPEND_LEDGER"
        try:
            if not all(_is_current(path, ours) for path, ours in self.files.items()):
                return "its hooks are missing or out of date; run `agent-spend setup hooks`"
        except (SetupError, OSError) as error:
            return str(error)
        return self.settings.why_hooks_are_off()


def agents() -> Iterator[Agent]:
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
            yield Agent(runtime.name, settings, files, is_installed)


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
    """Yield the most that these budgets do in each installed agent, unless all only warn."""
    rules = [rule for rule in rules if not rule.warn_only]
    for agent in (it for it in (agents() if rules else ()) if it.is_installed):
        stops = agent.settings.stops_turns and any(rule.stop for rule in rules)
        why = agent.why_not_enforced()
        yield Enforcement(agent.name, "nothing" if why else "stop" if stops else "refuse", why)


def set_up(names: Sequence[str], *, remove: bool) -> Iterator[str]:
    """Yield a line for each change. A file that cannot be changed holds up no other agent."""
    known = {agent.name: agent for agent in agents()}
    chosen = list(names) or [name for name, agent in known.items() if agent.is_installed or remove]
    if not chosen or set(chosen) - known.keys():
        problem = "there are no hooks for that agent" if chosen else "no agent was found"
        raise SetupError(f"{problem}; name any of {', '.join(known)}")
    failures = []
    for name in chosen:
        try:
            changes = list(_remove(known[name]) if remove else _install(known[name]))
            yield from (f"{name}: {line}" for line in changes or ["has no hooks of ours"])
        except (SetupError, OSError) as error:
            failures.append(f"{name}: {error}")
    if not remove:
        budgets = os.environ.get(BUDGETS_SETTING)
        missing = (
            f"No budget is set. Add {BUDGETS_SETTING}=total=20/day stop to {settings_file.path()}"
        )
        yield f"From each agent's next start, the budgets are: {budgets}" if budgets else missing
        # An agent hides a hook's warnings, so this is where a person can see them.
        labels = read_labels(os.environ.get("AGENT_SPEND_LABELS", ""))[0]
        for miss in mismatches(read_budgets(budgets or "")[0], labels):
            yield f"Warning: {miss}"
            yield "Your sessions have only the labels in AGENT_SPEND_LABELS."
    if failures:
        raise SetupError("; ".join(failures))


def _install(agent: Agent) -> Iterator[str]:
    for path, ours in agent.files.items():
        if _is_current(path, ours):
            yield f"{path} is up to date"
        elif isinstance(ours, str):
            replace(path, ours.encode())
            yield f"wrote {path}"
        else:
            theirs = _without_ours(_load(path))
            kept = [key for key in ours if key in theirs and _is_ours(ours[key])]
            _save(path, _merged(theirs, ours, path))
            yield f"added {' and '.join(key for key in ours if key not in kept)} to {path}"
            yield from (f"kept your own {key}" for key in kept)
    if not agent.settings.stops_turns:
        yield "its hooks can refuse the next prompt, but cannot stop a running turn"
    if reason := agent.settings.why_hooks_are_off():
        yield f"nothing is enforced yet: {reason}"


def _remove(agent: Agent) -> Iterator[str]:
    for path, ours in agent.files.items():
        rest: Json = {}
        if not isinstance(ours, str):
            if not (path.exists() and b"agent_spend" in path.read_bytes()):
                continue
            if (rest := _without_ours(_load(path))) == _load(path):
                continue
        if rest or path.is_symlink():
            _save(path, rest)
            yield f"took our entries out of {path}"
        elif delete(path, agent.settings.folder):
            yield f"deleted {path}"


def _is_current(path: Path, ours: str | Json) -> bool:
    """Say whether a file has exactly our entries, wherever the person has moved them."""
    if isinstance(ours, str):
        return path.is_file() and path.read_bytes() == ours.encode()
    found = _load(path)
    wanted = _merged(_without_ours(found), ours, path)
    return sorted(_our_entries(found)) == sorted(_our_entries(wanted))


def _load(path: Path) -> Json:
    data = path.read_bytes() if path.exists() else b""
    try:
        found = json.loads(data if data.strip() else b"{}")
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not plain JSON, so it was left alone: {error}") from None
    if not isinstance(found, dict):
        raise SetupError(f"{path} does not hold a JSON object, so it was left alone")
    return found


def _save(path: Path, document: Json) -> None:
    text = json.dumps(document, indent=2, ensure_ascii=False)
    replace(path, f"{text}\n".encode(errors="backslashreplace"))


def _is_ours(value: object) -> bool:
    """Say whether a value is an entry that runs one of our commands."""
    fields = value.values() if isinstance(value, dict) else ()
    return any(isinstance(it, str) and _OUR_COMMAND.fullmatch(it) for it in fields)


def _our_entries(value: object) -> Iterator[str]:
    if _is_ours(value):
        yield json.dumps(value, sort_keys=True)
    elif isinstance(value, dict | list):
        for it in value.values() if isinstance(value, dict) else value:
            yield from _our_entries(it)


def _without_ours(value: Any) -> Any:
    """Leave out our entries, and the lists and objects that held nothing else."""
    if not any(_our_entries(value)):
        return value
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    rest = ((key, it, _without_ours(it)) for key, it in pairs if not _is_ours(it))
    kept = {key: after for key, before, after in rest if after or after is before}
    return kept if isinstance(value, dict) else list(kept.values())


def _merged(theirs: Any, ours: Any, path: Path) -> Any:
    """Add ours to theirs. Where there is room for only one entry, theirs stays."""
    if theirs is None or _is_ours(ours):
        return theirs or ours
    if isinstance(theirs, list) and isinstance(ours, list):
        return theirs + ours
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs | {key: _merged(theirs.get(key), it, path) for key, it in ours.items()}
    raise SetupError(f"the hooks in {path} have an unknown form, so it was left alone")
