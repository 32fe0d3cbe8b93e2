"""`agent-spend setup`: installs the budget hooks or the background watcher, or removes them."""

import argparse
import os
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from agent_spend._base.labels import unquoted
from agent_spend._cli import settings_file
from agent_spend._cli.main import main as command
from agent_spend._cli.setup import hooks, watcher
from agent_spend._cli.setup.files import SetupError, replace
from agent_spend._cli.terminal import printable, write
from agent_spend._model.settings import BUDGETS_SETTING, read_budgets


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        if args.what == "hooks":
            steps = hooks.set_up(args.agents, remove=args.remove)
        else:
            steps = watcher.set_up(remove=args.remove)
        for line in steps if args.remove else chain(_save_variables(), steps):
            write(f"{printable(line)}\n")
    except (SetupError, OSError) as error:
        print(f"{parser.prog}: {printable(str(error))}", file=sys.stderr)
        return 1
    if args.what == "hooks" and not args.remove:
        command(["watch", "--once"])  # so that the first hook knows of earlier spend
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
    from agent_spend._engine import webhook  # `status` loads this package, and needs no engine

    if mistakes := read_budgets(os.environ.get(BUDGETS_SETTING, ""))[1]:
        raise SetupError(f"{BUDGETS_SETTING} cannot be read: {'; '.join(mistakes)}")
    if mistake := webhook.url_mistake(webhook.configured_url()):
        raise SetupError(f"{webhook.SETTING} cannot be used: {mistake}")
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
        raise SetupError(f"{path} cannot be read: {error}") from None
    lines = [line for line in lines if (settings_file.parse(line) or [None])[0] not in new]
    for name, value in new.items():
        value = ",".join(value.splitlines())
        lines.append(f"{name}='{value}'" if " #" in value else f"{name}={value}")
    replace(path, "".join(f"{line}\n" for line in lines).encode())
    yield f"Saved {', '.join(new)} in {path}"
