"""Runs the subcommand that the command line names, and imports only that one."""

import sys
from importlib import import_module

from agent_spend._cli import CommandError, settings_file
from agent_spend._version import __version__

_COMMANDS = {
    "run": "run an agent's CLI and record what it spends",
    "watch": "record spend from the agents' session files",
    "report": "show spend from the ledger",
    "reconcile": "compare the ledger with a provider's bill",
    "status": "show what is running, and what is left of each budget",
    "setup": "install the budget hooks, or the background watcher",
    "statusline": "print the session's cost, today's spend and the nearest budget",
    "flush": "export the spend that has not reached the collector yet",
    "doctor": "check the setup, and suggest fixes",
}
_HIDDEN = ("hook", "background_watch")


def main(argv: list[str] | None = None) -> int:
    args = sys.argv[1:] if argv is None else argv
    command = args[0] if args and args[0] in (*_COMMANDS, *_HIDDEN) else _choose(args)
    for mistake in settings_file.load():
        if command != "doctor" and sys.stderr is not None:  # `doctor` lists them itself
            print(f"agent-spend: {mistake}", file=sys.stderr)
    try:
        return int(import_module(f"agent_spend._cli.{command}").main(args[1:]))
    except CommandError as error:
        print(f"{' '.join(['agent-spend', *args[:1]])}: {error}", file=sys.stderr)
        return 1


def _choose(args: list[str]) -> str:
    """Choose the command if the first argument is not one. This may print the help or an error."""
    if not args:
        return "overview"
    import argparse

    parser = argparse.ArgumentParser(
        prog="agent-spend",
        description="Shows what your AI agents cost. With no command, it reads the agents' new"
        " session files, and shows recent spend and the budgets.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return str(parser.parse_args(args[:1]).command)
