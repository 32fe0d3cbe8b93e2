"""`agent-spend setup`: installs the budget hooks or the background watcher, or removes them."""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from agent_spend._base.labels import read_labels, unquoted
from agent_spend._base.values import Json
from agent_spend._cli import CommandError, agent_hooks, settings_file
from agent_spend._cli.agent_hooks import AgentHooks
from agent_spend._cli.printing import printable, write
from agent_spend._cli.setup import services
from agent_spend._engine import webhook
from agent_spend._model.budgets import mismatches
from agent_spend._model.settings import BUDGETS_SETTING, read_budgets


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    try:
        if args.what == "hooks":
            steps = _set_up_hooks(args.agents, remove=args.remove)
        else:
            steps = _set_up_watcher(remove=args.remove)
        for line in steps if args.remove else chain(_save_variables(), steps):
            write(f"{printable(line)}\n")
    except (CommandError, OSError) as error:
        raise CommandError(printable(str(error))) from error
    if args.what == "hooks" and not args.remove:
        from agent_spend._cli import watch  # it is slow to load

        watch.main(["--once"])  # so that the first hook knows of earlier spend
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agent-spend setup",
        description="Install the budget hooks or the background watcher. It is safe to repeat.",
        epilog="The AGENT_SPEND_* and OTEL_* variables that are set now are saved in"
        f" {settings_file.path().replace('%', '%%')}, where every command and hook reads them.",
    )
    kinds = parser.add_subparsers(dest="what", required=True)
    for_hooks = kinds.add_parser("hooks", help="let budgets refuse and stop your own sessions")
    for_hooks.add_argument(
        "agents", nargs="*", metavar="AGENT", help="by default, every agent that is installed"
    )
    for kind in for_hooks, kinds.add_parser("watcher", help="run `agent-spend watch` from login"):
        kind.add_argument("--remove", action="store_true", help="undo it")
    return parser


def _save_variables() -> Iterator[str]:
    """Copy this shell's settings into the settings file, since the watcher has no shell."""
    if mistakes := read_budgets(os.environ.get(BUDGETS_SETTING, ""))[1]:
        raise CommandError(f"{BUDGETS_SETTING} cannot be read: {'; '.join(mistakes)}")
    if mistake := webhook.url_mistake(webhook.configured_url()):
        raise CommandError(f"{webhook.SETTING} cannot be used: {mistake}")
    path, saved = Path(settings_file.path()), settings_file.read()[0]
    given = {
        name: settings_file.with_full_path(name, unquoted(value), str(Path.cwd()))
        for name, value in sorted(settings_file.given_environment().items())
        if name.startswith(settings_file.PREFIXES) and name != settings_file.SETTING
    }
    if not (new := {name: it for name, it in given.items() if it and it != saved.get(name)}):
        return
    try:
        lines = settings_file.lines() if path.exists() else []
    except ValueError as error:
        raise CommandError(f"{path} cannot be read: {error}") from None
    lines = [line for line in lines if (settings_file.parse(line) or [None])[0] not in new]
    for name, value in new.items():
        value = ",".join(value.splitlines())
        lines.append(f"{name}='{value}'" if " #" in value else f"{name}={value}")
    _replace_file(path, "".join(f"{line}\n" for line in lines).encode())
    yield f"Saved {', '.join(new)} in {path}"


def _set_up_hooks(names: Sequence[str], *, remove: bool) -> Iterator[str]:
    """Install or remove the hooks, and yield a line for each change.

    If one agent's file cannot be changed, the other agents are still set up.
    """
    known = {agent.name: agent for agent in agent_hooks.agents()}
    chosen = list(names) or [name for name, agent in known.items() if agent.is_installed or remove]
    if not chosen or set(chosen) - known.keys():
        problem = "there are no hooks for that agent" if chosen else "no agent was found"
        raise CommandError(f"{problem}; name any of {', '.join(known)}")
    failures = []
    for name in chosen:
        try:
            changes = list(_remove_hooks(known[name]) if remove else _install_hooks(known[name]))
            yield from (f"{name}: {line}" for line in changes or ["has no hooks of ours"])
        except (CommandError, OSError) as error:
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
        raise CommandError("; ".join(failures))


def _install_hooks(agent: AgentHooks) -> Iterator[str]:
    for path, ours in agent.files.items():
        if agent_hooks.is_current(path, ours):
            yield f"{path} is up to date"
        elif isinstance(ours, str):
            _replace_file(path, ours.encode())
            yield f"wrote {path}"
        else:
            theirs = agent_hooks.without_ours(agent_hooks.load_json(path))
            kept = [key for key in ours if key in theirs and agent_hooks.is_ours(ours[key])]
            _save_json(path, agent_hooks.merged(theirs, ours, path))
            yield f"added {' and '.join(key for key in ours if key not in kept)} to {path}"
            yield from (f"kept your own {key}" for key in kept)
    if not agent.settings.stops_turns:
        yield "its hooks can refuse the next prompt, but cannot stop a running turn"
    if reason := agent.settings.why_hooks_are_off():
        yield f"nothing is enforced yet: {reason}"


def _remove_hooks(agent: AgentHooks) -> Iterator[str]:
    for path, ours in agent.files.items():
        rest: Json = {}
        if not isinstance(ours, str):
            if not (path.exists() and b"agent_spend" in path.read_bytes()):
                continue
            found = agent_hooks.load_json(path)
            if (rest := agent_hooks.without_ours(found)) == found:
                continue
        if rest or path.is_symlink():
            _save_json(path, rest)
            yield f"took our entries out of {path}"
        elif _delete_file(path, agent.settings.folder):
            yield f"deleted {path}"


def _set_up_watcher(*, remove: bool) -> Iterator[str]:
    """Install and restart the watcher, or remove it. Yield a line for each change."""
    service = services.find_service()
    if remove and not service.path.exists():
        yield "The watcher is not installed."
        return
    _run(service.manager, service.stop, check=False)
    if remove:
        for args in service.unregister:
            _run(service.manager, args, check=False)
        _delete_file(service.path, service.path.parent)
        yield f"Stopped the watcher, and deleted {service.path}"
        return
    if _replace_file(service.path, service.data):
        yield f"Wrote {service.path}"
    for args in service.start:
        _run(service.manager, args)
    yield f"Started {services.NAME}. It starts at each login, and reads {settings_file.path()}"


def _run(manager: str, args: list[str], *, check: bool = True) -> None:
    done = subprocess.run(
        [manager, *args], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if check and done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise CommandError(f"`{manager} {' '.join(args)}` failed: {said}")


def _save_json(path: Path, document: Json) -> None:
    text = json.dumps(document, indent=2, ensure_ascii=False)
    _replace_file(path, f"{text}\n".encode(errors="backslashreplace"))


def _replace_file(path: Path, data: bytes) -> bool:
    """Write a file atomically, following any symbolic link. Return whether it changed.

    A file keeps its permissions. A new one is for its owner alone, since it may hold a secret.
    """
    path = path.resolve()
    if path.exists():
        if path.read_bytes() == data:
            return False
        path.open("ab").close()  # raises if the file is read-only
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        new = Path(folder, path.name)
        new.touch(0o600)
        new.write_bytes(data)
        if path.exists():
            shutil.copymode(path, new)
        new.replace(path)
    return True


def _delete_file(path: Path, top: Path) -> bool:
    """Delete a file, and the folders below `top` that become empty. Return whether it existed."""
    if not path.exists():
        return False
    path.unlink()
    with suppress(OSError):
        for folder in path.relative_to(top).parents[:-1]:
            (top / folder).rmdir()
    return True
