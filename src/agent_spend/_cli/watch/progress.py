"""Shows a person at a terminal what the watcher is doing. A service or a pipe gets no output."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime

from agent_spend._cli import CommandError, ledger_reading, status, tables
from agent_spend._cli.report import dates, table
from agent_spend._cli.report.dimensions import grouping
from agent_spend._cli.report.totals import Query, add_up
from agent_spend._cli.tables import Table, counted, money
from agent_spend._cli.terminal import printable, screen_width
from agent_spend._ledger.store import Store
from agent_spend._model.record import Origin
from agent_spend._sources.watch.watcher import Watcher
from agent_spend._sources.watch.writer import TurnWriter

_BUDGET_ROWS = 10
_WHEN: dict[Origin, str] = {
    "history": "from before the first watch, which is not exported",
    "watch": "since the last watch",
}


@contextmanager
def shown(watcher: Watcher, writer: TurnWriter) -> Iterator[Callable[[float], object]]:
    """Yield a function that shows how much has been read, and then prints what was recorded."""
    if not sys.stderr.isatty():
        yield bool
        return
    last = ""

    def show(share: float) -> None:
        nonlocal last
        if last != (last := f"Reading session files: {share:.0%}"):
            print(f"\r{last}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        print(f"\r{' ' * len(last)}\r", end="", file=sys.stderr)
    print(*_summary(watcher, writer), "", sep="\n", file=sys.stderr)


def live_view() -> AbstractContextManager[object]:
    """Redraw today's spend, the open sends and the budgets every second, during the block."""
    if not _has_terminal():
        return nullcontext()
    from rich.console import RenderableType
    from rich.live import Live

    def draw() -> RenderableType:
        try:
            found = ledger_reading.read(_tables)
        except CommandError as error:
            found = [Table(notes=str(error).splitlines())]
        return tables.drawn(found, screen_width() or 80)

    shared = sys.stderr.isatty()
    return Live(
        get_renderable=draw, refresh_per_second=1, redirect_stdout=False, redirect_stderr=shared
    )


def _has_terminal() -> bool:
    """Return whether output goes to a terminal, and the process is not a background job of it."""
    with suppress(OSError, AttributeError):  # Windows has no background jobs
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    return sys.stdout.isatty()


def _tables(store: Store) -> list[Table]:
    midnight = dates.parse("today", datetime.now()).start
    today = add_up(store, Query(grouping([]), since=midnight)).total
    cost = table.cost_column([today])[1].strip()
    return [
        Table(f"Today: {cost} in {counted(today.sends, 'send')}"),
        status.sends_table(store),
        *status.budget_tables(store, _BUDGET_ROWS),
        Table(notes=["Watching. Press Ctrl+C to stop."]),
    ]


def _summary(watcher: Watcher, writer: TurnWriter) -> list[str]:
    folders = watcher.folders
    if not any(it.files.known for it in folders):
        checkpoints = (f"  {it.runtime}: {printable(str(it.source.roots[0]))}" for it in folders)
        return ["No session files yet in:", *checkpoints]
    lines = [
        f"Recorded {counted(writer.sends[origin], 'send')} of {money(writer.cost[origin])} {when}."
        for origin, when in _WHEN.items()
        if origin in writer.sends
    ]
    if any(it.files.changed for it in folders):
        lines.append("Stopped before all the session files were read.")
    return lines or ["Nothing new in the session files."]
