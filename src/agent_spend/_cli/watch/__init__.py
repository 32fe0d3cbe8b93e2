"""`agent-spend watch`: meters the sessions that people type into, from the agents' own files."""

import argparse
import gc
import logging
import os
import re
import signal
import sys
import threading
import time
from contextlib import closing
from datetime import datetime

from agent_spend._base import labels
from agent_spend._base.guard import warn_once
from agent_spend._base.projects import checkout_of
from agent_spend._cli import ledger_reading, recorder
from agent_spend._cli.export import Export
from agent_spend._cli.options import Once
from agent_spend._cli.report import dates
from agent_spend._cli.terminal import printable
from agent_spend._cli.watch import progress
from agent_spend._contract.files import Turn
from agent_spend._engine import lifecycle
from agent_spend._engine.scope import Scope, root_scope
from agent_spend._export.telemetry import engine
from agent_spend._ledger import open_store
from agent_spend._ledger.store import StoreError
from agent_spend._pricing import price_file
from agent_spend._sources import registry
from agent_spend._sources.recovery import recover_in_background, recover_now
from agent_spend._sources.watch.reader import ParserProcess
from agent_spend._sources.watch.watcher import Watcher
from agent_spend._sources.watch.writer import TurnWriter


def main(argv: list[str], *, export_first: bool = True) -> int:
    """Without `export_first`, a collector that does not answer cannot delay the recording."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        asked, since_ns = _labels(args.label), _since_ns(args.since)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    # This handler looks up stderr each time, so a warning goes above the live view.
    logging.basicConfig(format="%(message)s", handlers=filter(None, [logging.lastResort]))
    gc.set_threshold(10_000)  # at the default, collecting takes a tenth of a long history's time
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    reader = ParserProcess()
    if not export_first:  # a hook has seen something new, and may be waiting
        reader.start()
    export = Export()
    price_file.configured()  # says now if the file is broken
    try:
        if not (args.once or _wait_for_server(stop)):
            return 0
        # This comes first, since a turn waits while a hook's send is open.
        recover_now(seconds=2, tries=int(export_first))
        writer = TurnWriter(engine(), lambda turn: _scope_of(turn, asked))
        watcher = Watcher(list(registry.session_files(os.environ)), reader, writer, since_ns, stop)
        failed = _watch(watcher, writer, once=args.once)
    except StoreError as error:
        problem = f"the ledger cannot be used: {printable(str(error))}"
        remedy = ledger_reading.remedy(open_store(), error)
        print(f"{parser.prog}: {problem}\n{remedy}", file=sys.stderr)
        return 1
    except ChildProcessError as error:
        failed = [] if stop.is_set() else [str(error)]  # a service manager signals both processes
    finally:
        reader.close()
        lifecycle.end_open()
        export.finish(time.monotonic())
    for problem in failed:
        print(f"{parser.prog}: {printable(problem)}", file=sys.stderr)
    return 1 if failed else 0


def _watch(watcher: Watcher, writer: TurnWriter, *, once: bool) -> list[str]:
    """Return the sessions that could not be read."""
    with progress.shown(watcher, writer) as show:
        watcher.catch_up(show)
        if once:
            watcher.finish()
    if not once:
        recover_in_background()
        with progress.live_view():
            watcher.follow()
    return [
        f"the {it.runtime} session {name} could not be read, so its spend is missing;"
        " it is read again on the next run"
        for it in watcher.folders
        for name in sorted(it.failed)
    ]


def _wait_for_server(stop: threading.Event) -> bool:
    """Wait for a shared ledger, since a laptop can start offline. Return False if stopped."""
    with closing(open_store()) as store:
        while store.remote:
            try:
                store.touch()
                break
            except StoreError as error:
                warn_once("watch", "the ledger cannot be used (%s); waiting for it", str(error))
                if stop.wait(2):
                    return False
    return True


def _scope_of(turn: Turn, asked: dict[str, str]) -> Scope:
    branch = turn.branch or checkout_of(turn.cwd, turn.started_ns).branch or labels.UNKNOWN
    own, _ = labels.read_labels(recorder.labels_setting(turn.session_id), turn.cwd, branch)
    # The watcher cannot stop a session. The agent's own hooks do that.
    rules = tuple(rule._replace(stop=False) for rule in root_scope().rules)
    scope = root_scope()._replace(labels=(), rules=rules)
    return scope.with_labels(own | labels.filled_in(asked, turn.cwd, branch))


def _labels(options: list[str]) -> dict[str, str]:
    asked = labels.parse_options(options)
    for name, value in asked.items():
        if unknown := [it for it in re.findall(r"\{[^{}]*\}", value) if it not in labels.FIELDS]:
            known = ", ".join(labels.FIELDS)
            raise ValueError(f"the label {name!r} has {unknown[0]!r}; use {known}")
    return asked


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agent-spend watch",
        usage="%(prog)s [--once] [--since WHEN] [--label NAME=VALUE]",
        description="Record spend from the agents' session files, and export it as the OTEL_*"
        " variables say. Spend from before the first watch goes only into the ledger.",
        epilog=f"Write WHEN like {dates.EXAMPLES}.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--once", action="store_true", help="read what is new, and exit")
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
    """Return the time that `--since` names. Without it, all history is read."""
    if not typed:
        return 0
    start = dates.parse(" ".join(typed), datetime.now().astimezone()).start
    return max(0, int(start.timestamp())) * 10**9
