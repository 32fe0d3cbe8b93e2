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
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from datetime import datetime

from agent_spend._base import labels
from agent_spend._base.guard import warn_once
from agent_spend._base.projects import checkout_of
from agent_spend._cli import CommandError, background_watch, export, ledger_reading, status, tables
from agent_spend._cli.options import StoreOnce
from agent_spend._cli.printing import counted, money, printable, screen_width
from agent_spend._cli.report import dates, layout
from agent_spend._cli.report.dimensions import grouping
from agent_spend._cli.report.totals import Query, add_up
from agent_spend._cli.tables import Table
from agent_spend._contract.files import Turn
from agent_spend._engine import lifecycle
from agent_spend._engine.scope import Scope, root_scope
from agent_spend._export.telemetry import engine
from agent_spend._ledger import open_store
from agent_spend._ledger.store import Store, StoreError
from agent_spend._model.record import Origin
from agent_spend._pricing import price_file
from agent_spend._sources import registry
from agent_spend._sources.recovery import recover_in_background, recover_now
from agent_spend._sources.watch.reader import ParserProcess
from agent_spend._sources.watch.watcher import Watcher
from agent_spend._sources.watch.writer import TurnWriter

_BUDGET_ROWS = 10
_WHEN: dict[Origin, str] = {
    "history": "from before the first watch, which is not exported",
    "watch": "since the last watch",
}


def main(argv: list[str], *, export_first: bool = True) -> int:
    """Run the command.

    With `export_first=False`, old undelivered spend is not exported before the files are read, so
    a collector that does not answer cannot delay the recording.
    """
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        option_labels, since_ns = _labels(args.label), _since_ns(args.since)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    # This handler looks up `sys.stderr` each time, so rich can put a warning above the live view.
    logging.basicConfig(format="%(message)s", handlers=filter(None, [logging.lastResort]))
    gc.set_threshold(10_000)  # by default, garbage collection adds 10% to a long history
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    reader = ParserProcess()
    if not export_first:  # a hook has seen something new, and may be waiting
        reader.start()
    export.set_up({})
    price_file.configured()  # warns at once if the file is broken
    try:
        if not (args.once or _wait_for_server(stop)):
            return 0
        # Close dead processes' sends first: a turn is not recorded while an open send may cover it.
        recover_now(seconds=2, tries=int(export_first))
        writer = TurnWriter(engine(), lambda turn: _scope_of(turn, option_labels))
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
    """Record the session files, and return a message for each session that could not be read."""
    with _progress(watcher, writer) as show:
        watcher.catch_up(show)
        if once:
            watcher.finish()
    if not once:
        recover_in_background()
        with _live_view():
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


def _scope_of(turn: Turn, option_labels: dict[str, str]) -> Scope:
    """Return the labels and budgets under which a turn is recorded."""
    branch = turn.branch or checkout_of(turn.cwd, turn.started_ns).branch or labels.UNKNOWN
    own, _ = labels.read_labels(background_watch.labels_setting(turn.session_id), turn.cwd, branch)
    # The watcher cannot stop a session. The agent's own hooks do that.
    rules = tuple(rule._replace(stop=False) for rule in root_scope().rules)
    scope = root_scope()._replace(labels=(), rules=rules)
    return scope.with_labels(own | labels.filled_in(option_labels, turn.cwd, branch))


def _labels(options: list[str]) -> dict[str, str]:
    """Parse `--label`, or raise `ValueError`."""
    option_labels = labels.parse_options(options)
    for name, value in option_labels.items():
        if unknown := [it for it in re.findall(r"\{[^{}]*\}", value) if it not in labels.FIELDS]:
            known = ", ".join(labels.FIELDS)
            raise ValueError(f"the label {name!r} has {unknown[0]!r}; use {known}")
    return option_labels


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
    add("--since", action=StoreOnce, nargs="+", metavar="WHEN", help="leave out earlier turns")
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


@contextmanager
def _progress(watcher: Watcher, writer: TurnWriter) -> Iterator[Callable[[float], object]]:
    """Yield a function that shows progress at a terminal. Afterwards, print what was recorded."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    last = ""

    def show(share: float) -> None:
        nonlocal last
        if (line := f"Reading session files: {share:.0%}") != last:
            last = line
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        print(f"\r{' ' * len(last)}\r", end="", file=sys.stderr)
    print(*_describe_recorded(watcher, writer), "", sep="\n", file=sys.stderr)


def _live_view() -> AbstractContextManager[object]:
    """Redraw today's spend, the open sends and the budgets every second, during the block."""
    if not _has_terminal():
        return nullcontext()
    from rich.console import RenderableType
    from rich.live import Live

    def draw() -> RenderableType:
        try:
            found = ledger_reading.read(_live_tables)
        except CommandError as error:
            found = [Table(notes=str(error).splitlines())]
        return tables.as_renderable(found, screen_width() or 80)

    shared = sys.stderr.isatty()
    return Live(
        get_renderable=draw, refresh_per_second=1, redirect_stdout=False, redirect_stderr=shared
    )


def _has_terminal() -> bool:
    """Return whether output goes to a terminal, and the process is not a background job of it."""
    with suppress(OSError, AttributeError):  # Windows has no background jobs
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    return sys.stdout.isatty()


def _live_tables(store: Store) -> list[Table]:
    midnight = dates.parse("today", datetime.now()).start
    today = add_up(store, Query(grouping([]), since=midnight)).total
    cost = layout.cost_column([today])[1].strip()
    return [
        Table(f"Today: {cost} in {counted(today.sends, 'send')}"),
        status.sends_table(store),
        *status.budget_tables(store, _BUDGET_ROWS),
        Table(notes=["Watching. Press Ctrl+C to stop."]),
    ]


def _describe_recorded(watcher: Watcher, writer: TurnWriter) -> list[str]:
    folders = watcher.folders
    if not any(it.files.known for it in folders):
        roots = (f"  {it.runtime}: {printable(str(it.source.roots[0]))}" for it in folders)
        return ["No session files yet in:", *roots]
    lines = [
        f"Recorded {counted(writer.sends[origin], 'send')} of {money(writer.cost[origin])} {when}."
        for origin, when in _WHEN.items()
        if origin in writer.sends
    ]
    if any(it.files.changed for it in folders):
        lines.append("Stopped before all the session files were read.")
    return lines or ["Nothing new in the session files."]
