"""`agent-spend watch`: meters the sessions that people type into, from the agents' own files."""

import argparse
import logging
import os
import signal
import sys
import threading
import time
from datetime import datetime

from agent_spend._base.labels import parse_options
from agent_spend._cli import ledger_reading
from agent_spend._cli.options import Once
from agent_spend._cli.report import dates
from agent_spend._cli.terminal import printable
from agent_spend._cli.watch import labels, progress
from agent_spend._engine import lifecycle
from agent_spend._engine.scope import root_scope
from agent_spend._export.commands import Export
from agent_spend._ledger import open_store
from agent_spend._ledger.store import StoreError
from agent_spend._pricing import price_file
from agent_spend._sources import registry
from agent_spend._sources.channels import engine
from agent_spend._sources.orphans import recover_in_background, recover_now
from agent_spend._sources.watch.watcher import Watcher
from agent_spend._sources.watch.writer import TurnWriter


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        asked, since_ns = parse_options(args.label), _since_ns(args.since)
        labels.check(asked)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    logging.basicConfig(format="%(message)s")
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    export = Export()
    price_file.configured()  # says now if the file is broken
    try:
        failed = _watch(asked, since_ns, stop, once=args.once)
    except StoreError as error:
        problem = f"the ledger cannot be used: {printable(str(error))}"
        remedy = ledger_reading.remedy(open_store(), error)
        print(f"{parser.prog}: {problem}\n{remedy}", file=sys.stderr)
        return 1
    finally:
        lifecycle.end_open()
        export.finish(time.monotonic())
    for problem in failed:
        print(f"{parser.prog}: {printable(problem)}", file=sys.stderr)
    return 1 if failed else 0


def _watch(asked: dict[str, str], since_ns: int, stop: threading.Event, *, once: bool) -> list[str]:
    """Return the sessions that could not be read."""
    scope = root_scope()
    # A person's session is never stopped, but counts towards the budgets that stop others.
    scope = scope._replace(rules=tuple(rule._replace(stop=False) for rule in scope.rules))
    writer = TurnWriter(engine(), lambda turn: scope.with_labels(labels.filled_in(asked, turn)))
    recover_now(seconds=2, tries=1)  # first, since a turn waits while a hook's send is open
    watcher = Watcher(list(registry.session_files(os.environ)), writer, since_ns, stop)
    with progress.shown(watcher, writer) as show:
        watcher.catch_up(show)
        if once:
            watcher.finish()
    if not once:
        recover_in_background()
        watcher.follow()
    return [
        f"the {it.runtime} session {name} could not be read, so its spend is missing;"
        " it is read again on the next run"
        for it in watcher.folders
        for name in sorted(it.failed)
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agent-spend watch",
        usage="%(prog)s [--once] [--since WHEN] [--label NAME=VALUE]",
        description="Meter Claude Code, Codex, Copilot and OpenCode from their session files, and"
        " export by the OTEL_* variables. What predates the first watch goes only into the ledger.",
        epilog=f"Write WHEN like {dates.EXAMPLES}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--once", action="store_true", help="catch up, and exit")
    add("--since", action=Once, nargs="+", metavar="WHEN", help="leave out earlier turns")
    add(
        "--label",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="may be repeated; the value may hold {project}, {branch} or {user}",
    )
    return parser


def _since_ns(typed: list[str] | None) -> int:
    """Returns the time that `--since` names. Without it, all history is read."""
    if not typed:
        return 0
    start = dates.parse(" ".join(typed), datetime.now().astimezone()).start
    return max(0, int(start.timestamp())) * 10**9
