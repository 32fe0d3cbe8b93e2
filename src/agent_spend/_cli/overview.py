"""`agent-spend` with no arguments: reads new session files and shows recent spend."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from agent_spend._cli import CommandError, ledger_reading, status, tables, watch
from agent_spend._cli.printing import write
from agent_spend._cli.report import dates, layout
from agent_spend._cli.report.dimensions import filters, grouping
from agent_spend._cli.report.totals import Query, SpendTotal, add_up, combine
from agent_spend._cli.tables import Table
from agent_spend._ledger.store import Store
from agent_spend._sources import registry

_ROWS = 5
_MORE = "See more with `agent-spend report --html spend.html`, and all commands with --help."


def main(argv: list[str]) -> int:
    exit_status = watch.main(["--once", *argv])
    try:
        write(ledger_reading.read(_overview))
    except CommandError:
        if not exit_status:  # otherwise `watch` has printed the error
            raise
    return exit_status


def _overview(store: Store) -> str:
    now = datetime.now().astimezone()
    starts = {it: dates.parse(it, now).start for it in ("today", "this week", "this month")}
    recent = {it: add_up(store, Query(grouping([]), since=at)) for it, at in starts.items()}
    # Early in a month, or after a break, the lists would be empty.
    period, main = "this month", recent["this month"]
    if not main.groups:
        period, main = "of all time", add_up(store, Query(grouping([])))
    if not main.groups:
        return f"{layout.why_empty(store, main)}\n"
    rows = {it: report.total for it, report in recent.items()} | dict(_windows(store, now))
    totals = list(rows.values())
    optional = [layout.count_columns(totals), layout.token_columns(totals)]
    found = [Table("", [["spend", *rows]], [layout.cost_column(totals)], optional=optional)]
    for name in "project", "model", "session":
        report = add_up(store, main.query._replace(by=grouping([name])))
        top = layout.to_table(report.top(_ROWS), on_screen=True)
        names = [it[:-1] for it in top.names if it[0] != "runtime"]
        names[0][0] = f"{name}s {period}"
        found.append(Table("", names, [top.figures[0][:-1]], bars=top.bars))
    notes = Table(notes=[*layout.cost_notes(main), _MORE])
    return tables.as_text(*found, *status.budget_tables(store, 2 * _ROWS), notes)


def _windows(store: Store, now: datetime) -> Iterator[tuple[str, SpendTotal]]:
    """Yield the current usage window of each runtime whose subscription has such windows."""
    for runtime in registry.runtimes():
        if not (hours := runtime.window_hours):
            continue
        where = filters([f"runtime={runtime.name}", "billing=subscription", "billing=unknown"])
        since = now.astimezone(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(7)
        end, totals = since, list[SpendTotal]()
        report = add_up(store, Query(grouping(["hour"]), where, since, None, UTC))
        for (hour,), total in report.groups.items():
            if (start := datetime.fromisoformat(f"{hour}Z")) >= end:
                end, totals = start + timedelta(hours=hours), []
            totals.append(total)
        if now < end:
            yield f"{runtime.name}'s {hours} hours to {end.astimezone():%H:%M}", combine(totals)
