"""Writes a report for a person to read, in a terminal or as Markdown."""

from collections.abc import Sequence
from datetime import datetime, time, timedelta

from agent_spend._base.wire import NANOS_PER_USD
from agent_spend._cli import grid
from agent_spend._cli.grid import GAP, Column, counted, money
from agent_spend._cli.report.totals import Query, Report, Total, combine
from agent_spend._cli.terminal import columns, encodable

GUESSED = "~ includes guessed prices, so it may be above or below the bill."
_SCREEN_ROWS = 40
_LONGEST_BAR = 30
_SHORTEST_BAR = 5
_EIGHTHS = "▏▎▍▌▋▊▉█"


def as_table(report: Report, screen: int | None, *, tokens: bool) -> str:
    """`screen` is the terminal's width. Without one, no row is left out and no name is cut."""
    too_long = len(report.groups) > _SCREEN_ROWS + 1 and not report.query.by.periods
    if screen and too_long and not report.left_out:
        report = report.top(_SCREEN_ROWS)
    names, figures, totals = _columns(report)
    figures = with_tokens(names, figures, totals, screen, asked=tokens)
    lines = grid.align(names, figures, screen and screen - len(GAP) - _SHORTEST_BAR)
    full = columns(lines[0])
    room = min(_LONGEST_BAR, screen - full - len(GAP)) if screen else _LONGEST_BAR
    # The row of those left out has no bar: its sum would dwarf those that it is compared with.
    for index, bar in enumerate(_bars([total.known for _, total in report.groups], room), start=1):
        lines[index] += bar
    lines.insert(-1, "-" * full)
    return grid.page(_title(report.query), lines, _notes(report), screen)


def as_markdown(report: Report, *, tokens: bool) -> str:
    names, figures, totals = _columns(report)
    figures = with_tokens(names, figures, totals, None, asked=tokens)
    return grid.markdown(_title(report.query), names, figures, _notes(report))


def with_tokens(
    names: list[Column],
    figures: list[Column],
    totals: Sequence[Total],
    screen: int | None,
    *,
    asked: bool,
) -> list[Column]:
    """Unless they are asked for, tokens are shown only if there are any and they cut no name."""
    if not asked and not any(total.input or total.output for total in totals):
        return figures
    shares = (total.cache_share for total in totals)
    wider = [
        *figures,
        ["input", *(_count(total.input) for total in totals)],
        ["cached", *("-" if share is None else f"{share:.0%}" for share in shares)],
        ["output", *(_count(total.output) for total in totals)],
    ]
    fits = not screen or grid.width(names + wider) + len(GAP) + _SHORTEST_BAR <= screen
    return wider if asked or fits else figures


def cost_column(totals: Sequence[Total]) -> Column:
    decimals = _decimals(totals)
    return ["cost ", *(_cost(total, decimals) for total in totals)]


def describe(query: Query) -> str:
    """Describes the period and the filters."""
    where = f", where {' and '.join(map(str, query.where))}" if query.where else ""
    return describe_range(query.since, query.until) + where


def describe_range(since: datetime | None, until: datetime | None) -> str:
    parts = [f"from {_moment(since)}"] if since else []
    if until and until.time() == time.min:
        parts.append(f"through {until.date() - timedelta(1)}")
    elif until:
        parts.append(f"until {_moment(until)}")
    return " ".join(parts) or "all that the ledger holds"


def describe_pruning(until: datetime) -> str:
    return f"The ledger has pruned sends up to {until:%Y-%m-%d %H:%M}."


def describe_zone() -> str:
    now = datetime.now().astimezone()
    zone = f"UTC{now.isoformat()[-6:]}" if now.utcoffset() else "UTC"
    named = zone if now.tzname() == zone else f"{now.tzname()}, {zone}"
    return f"Days and times are local ({named})."


def caveats(report: Report, decimals: int = 2) -> list[str]:
    """Returns the notes on what makes the total inexact, besides unmetered sends."""
    notes, under_way = [], report.under_way
    if report.total.approximate:
        notes.append(GUESSED)
    if under_way.incomplete:
        sends, so_far = counted(under_way.sends, "send"), money(under_way.known, decimals)
        notes.append(f"The total includes {sends} still open, with {so_far} so far.")
    if report.pruned_until:
        notes.append(f"{describe_pruning(report.pruned_until)} The total is a lower bound.")
    return notes


def _title(query: Query) -> str:
    *others, last = (name.removeprefix("label:") for name in query.by.names)
    return f"Spend by {', '.join(others)}{' and ' if others else ''}{last}, {describe(query)}"


def _moment(moment: datetime) -> str:
    return f"{moment.date()} {moment:%H:%M}".removesuffix(" 00:00")


def _columns(report: Report) -> tuple[list[Column], list[Column], list[Total]]:
    fields = report.query.by.fields
    rows, blank = list(report.groups), [" "] * (len(fields) - 1)
    if report.left_out:
        rows.append(((f"({len(report.left_out):,} more)", *blank), combine(report.left_out)))
    rows.append((("total", *blank), report.total))
    totals = [total for _, total in rows]
    names = [
        grid.shown([field.title, *(key[index] for key, _ in rows)])
        for index, field in enumerate(fields)
    ]
    figures = [
        cost_column(totals),
        ["sends", *(f"{total.sends:,}" for total in totals)],
        ["unmetered", *(f"{total.unmetered:,}" for total in totals)],
    ]
    return names, figures, totals


def _decimals(totals: Sequence[Total]) -> int:
    smallest = min((abs(total.known) for total in totals if total.known), default=NANOS_PER_USD)
    return 2 if smallest >= NANOS_PER_USD // 10 else 4


def _cost(total: Total, decimals: int) -> str:
    if total.cost is None:
        return "unknown "
    return money(total.known, decimals) + total.sign


def _count(tokens: int) -> str:
    for unit, size in ("B", 10**9), ("M", 10**6), ("k", 10**3):
        if tokens >= size:
            return f"{tokens / size:.1f}{unit}"
    return str(tokens or "-")


def _bars(amounts: list[int], room: int) -> list[str]:
    """Draws a bar for each amount. Any amount above zero gets a visible one."""
    blocks = _EIGHTHS if encodable(_EIGHTHS) == _EIGHTHS else "#"
    by_length = [""]
    for whole in range(room):
        by_length += [GAP + blocks[-1] * whole + part for part in blocks]
    steps, highest = len(by_length) - 1, max(amounts) or 1
    return [by_length[-(-amount * steps // highest)] for amount in amounts]


def _notes(report: Report) -> list[str]:
    total, notes, by = report.total, [], report.query.by
    totals = [it for _, it in report.groups]
    decimals = _decimals(totals)
    if any(it.lower_bound and it.known for it in (total, *totals)):
        why = ": some of that spend is unmetered" if report.incomplete else ""
        notes.append(f"+ means at least{why}.")
    notes += caveats(report, decimals)
    if total.estimated:
        notes.append(f"{money(total.estimated, decimals)} of the total is estimated from tokens.")
    if sum(it.sends for it in (*totals, *report.left_out)) > total.sends:
        each = "under each model that it used" if by.names == ("model",) else "in each of its rows"
        notes.append(f"A send counts {each}, and once in the total.")
    for index, field in enumerate(by.fields):
        missing = (key[index] is None for key, _ in report.groups)
        if field.name.startswith("label:") and not report.left_out and all(missing):
            which = "this label" if len(by.fields) == 1 else f"the label {field.title!r}"
            notes.append(f"No send has {which}; --by label shows the labels in use.")
        elif field.name == "agent" and any(missing):
            notes.append(f"The agent is {grid.NONE} where no request explains the spend.")
    return [*notes, describe_zone()]
