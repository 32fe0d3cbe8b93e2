"""`agent-spend statusline`: prints the session's cost, today's spend and the nearest budget."""

import os
import sys
import time
from contextlib import closing, suppress

from agent_spend._base.folders import modified_ns
from agent_spend._base.values import Json, text, usd
from agent_spend._cli.background_watch import BackgroundWatch
from agent_spend._cli.hook import budget_uses, read_event
from agent_spend._cli.printing import money, printable, write
from agent_spend._ledger import open_store
from agent_spend._ledger.posting import Selection
from agent_spend._ledger.store import StoreError
from agent_spend._ledger.totals import BILLINGS, BudgetScope
from agent_spend._model.settings import configured_rules
from agent_spend._sources import registry


def main(argv: list[str]) -> int:
    if argv:
        import argparse

        argparse.ArgumentParser(
            prog="agent-spend statusline",
            description="Print the session's cost, today's spend and the nearest budget on one"
            " line. An agent runs this for its status line, with the session as JSON on stdin.",
        ).parse_args(argv)
    event = {} if sys.stdin.isatty() else read_event()
    runtime, session_id, cost = _session(event)
    parts = [] if cost is None else [f"session {money(cost)}"]
    try:
        parts.append(f"today {money(_today())}")
        uses = budget_uses(runtime, session_id, event, configured_rules(), admitting=False)
        if use := min(uses, key=lambda use: use.budget.rule.limit - use.spent, default=None):
            left = use.budget.rule.limit - use.spent
            state = f"{money(left)} left" if left > 0 else "used up"
            parts.append(f"{use.budget.rule.as_setting()}: {state}")
    except StoreError:
        parts.append("the ledger cannot be read")
    write(printable(" | ".join(parts)) + "\n", "utf-8")
    return 0


def _session(event: Json) -> tuple[str, str | None, int | None]:
    """Return the runtime, session and cost. Start a background watch if its file has changed."""
    for runtime in registry.runtimes() if event else ():
        settings = runtime.settings and runtime.settings(os.environ)
        if settings and (line := settings.status_line(event)):
            watch = BackgroundWatch(settings.folder)
            session_id = text(settings.session_id(event))
            with suppress(OSError, ValueError):
                if modified_ns(str(line.transcript)) > watch.last_started_ns():
                    watch.start(session_id)
            return runtime.name, session_id, usd(line.cost_usd)
    return "", None, None


def _today() -> int:
    """Return the spend since local midnight, including that of open sends."""
    midnight = int(time.mktime((*time.localtime()[:3], 0, 0, 0, 0, 0, -1)))
    hours = range(midnight, int(time.time()) + 1, 3600)
    cells = [
        cell for at in hours for kind in BILLINGS for cell in BudgetScope().cells("hour", at, kind)
    ]
    with closing(open_store()) as store:
        totals = store.read(Selection(totals=tuple(cells))).totals
    return sum(row.cost + row.open for row in totals.values())
