"""Turns a report into a table with a title and notes, for a person to read."""

import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time, timedelta
from itertools import groupby, pairwise

from agent_spend._base.values import NANOS_PER_USD
from agent_spend._cli.printing import NONE, counted, display_name, money, printable
from agent_spend._cli.report.totals import Key, Query, SpendReport, SpendTotal, combine
from agent_spend._cli.tables import Column, Table
from agent_spend._ledger.store import Store

_HOW_TO_START = """\
These commands record spend:

  agent-spend                              from your coding agents' session files
  agent-spend run -- COMMAND               from an agent's CLI
  opentelemetry-instrument python app.py   from a Python program

If you have used them, check AGENT_SPEND_LEDGER, or try `agent-spend doctor`."""

_MAX_SCREEN_ROWS = 40
_MAX_EMPTY_ROWS = 6
_SHORTEST_ID = 8


def to_table(report: SpendReport, *, tokens: bool = False, on_screen: bool = False) -> Table:
    """Return a report's table. On a screen, session ids are shortened and rows are limited."""
    fields, ids = report.query.by.fields, _short_ids(report) if on_screen else {}
    too_long = len(report.groups) > _MAX_SCREEN_ROWS + 1 and not report.query.by.periods
    if on_screen and too_long and not report.left_out:
        report = report.top(_MAX_SCREEN_ROWS)
    rows, blank = list(_with_empty_periods(report)), [" "] * (len(fields) - 1)
    bars = [total.cost for _, total in rows]
    if report.left_out:
        rows.append(((f"({len(report.left_out):,} more)", *blank), combine(report.left_out)))
    rows.append((("total", *blank), report.total))
    names = [
        [it.title, *(display_name(key[at]) for key, _ in rows)] for at, it in enumerate(fields)
    ]
    names = [[ids.get(cell, cell) for cell in it] if it[0] == "session" else it for it in names]
    totals = [total for _, total in rows]
    figures, counts = [cost_column(totals)], count_columns(totals)
    optional = [counts, token_columns(totals, asked=tokens)]
    if tokens:
        figures, optional = [*figures, *counts, *optional[1]], []
    return Table(title(report.query), names, figures, _notes(report), True, optional, bars)


def _short_ids(report: SpendReport) -> dict[str, str]:
    """Shorten session ids to a length that tells them apart, which `--session` accepts."""
    columns = [at for at, it in enumerate(report.query.by.fields) if it.name == "session"]
    ids = sorted({key[at] or "" for key in report.groups for at in columns})
    lengths = dict.fromkeys(ids, _SHORTEST_ID)
    for pair in pairwise(ids):
        needed = len(os.path.commonprefix(pair)) + 1  # noqa: RUF071 - these are not paths
        lengths |= {it: max(lengths[it], needed) for it in pair}
    return {it: it[:length] for it, length in lengths.items()}


def cost_column(totals: Sequence[SpendTotal]) -> Column:
    places = decimal_places(totals)
    cells = ("unknown " if it.is_unknown else money(it.cost, places) + it.sign for it in totals)
    return ["cost ", *cells]


def count_columns(totals: Sequence[SpendTotal]) -> list[Column]:
    return [[it, *(f"{getattr(one, it):,}" for one in totals)] for it in ("sends", "unmetered")]


def token_columns(totals: Sequence[SpendTotal], *, asked: bool = False) -> list[Column]:
    if not asked and not any(total.input or total.output for total in totals):
        return []
    return [
        ["input", *(_format_tokens(it.input) for it in totals)],
        ["cached", *("-" if it.cache_share is None else f"{it.cache_share:.0%}" for it in totals)],
        ["output", *(_format_tokens(it.output) for it in totals)],
    ]


def decimal_places(totals: Iterable[SpendTotal]) -> int:
    smallest = min((abs(total.cost) for total in totals if total.cost), default=NANOS_PER_USD)
    return 2 if smallest >= NANOS_PER_USD // 10 else 4


def title(query: Query) -> str:
    *others, last = (name.removeprefix("label:") for name in query.by.names)
    return f"Spend by {', '.join(others)}{' and ' if others else ''}{last}, {describe(query)}"


def describe(query: Query) -> str:
    """Describe the period and the filters."""
    since, until = query.since, query.until
    parts = [f"from {_format_time(since)}"] if since else []
    if until and until.time() == time.min:
        parts.append(f"through {until.date() - timedelta(1)}")
    elif until:
        parts.append(f"until {_format_time(until)}")
    where = f", where {' and '.join(map(str, query.where))}" if query.where else ""
    return (" ".join(parts) or "for all time") + where


def describe_zone() -> str:
    now = datetime.now().astimezone()
    zone = f"UTC{now.isoformat()[-6:]}" if now.utcoffset() else "UTC"
    named = zone if now.tzname() == zone else f"{now.tzname()}, {zone}"
    return f"Days and times are local ({named})."


def caveats(report: SpendReport, places: int = 2) -> list[str]:
    """Return the notes on what makes the total inexact, besides unmetered sends."""
    found, still_open = guess_note(report.total), report.still_open
    if still_open.incomplete_parts:
        sends, so_far = counted(still_open.sends, "send"), money(still_open.cost, places)
        found.append(f"The total includes {sends} still open, with {so_far} so far.")
    if until := report.pruned_until:
        pruned = f"The ledger has pruned sends up to {until:%Y-%m-%d %H:%M}."
        found.append(f"{pruned} The total is a lower bound.")
    return found


def cost_notes(report: SpendReport) -> list[str]:
    """Explain the signs beside the costs, and where the prices come from."""
    total, totals = report.total, report.groups.values()
    found, places = [], decimal_places(totals)
    if any(it.lower_bound and it.cost for it in (total, *totals)):
        why = ": some of that spend is unmetered" if report.incomplete else ""
        found.append(f"+ means at least{why}.")
    return found + caveats(report, places) + price_note(total, places)


def guess_note(total: SpendTotal) -> list[str]:
    note = "~ includes guessed prices, so it may be above or below the bill."
    return [note] if total.guessed_parts else []


def price_note(total: SpendTotal, places: int = 2, name: str = "total") -> list[str]:
    """Return the note on how much of the total was priced from tokens, if any was."""
    if not total.estimated:
        return []
    part = "The" if total.estimated == total.cost else f"{money(total.estimated, places)} of the"
    own = ", or by your price file" if os.environ.get("AGENT_SPEND_PRICES") else ""
    return [f"{part} {name} is priced from tokens at list price{own}."]


def _notes(report: SpendReport) -> list[str]:
    found, by = cost_notes(report), report.query.by
    if sum(it.sends for it in (*report.groups.values(), *report.left_out)) > report.total.sends:
        each = "under each model that it used" if by.names == ("model",) else "in each of its rows"
        found.append(f"A send counts {each}, and once in the total.")
    for index, field in enumerate(by.fields):
        missing = (key[index] is None for key in report.groups)
        if field.name.startswith("label:") and not report.left_out and all(missing):
            which = "this label" if len(by.fields) == 1 else f"the label {field.title!r}"
            found.append(f"No send has {which}; --by label shows the labels in use.")
        elif field.name == "agent" and any(missing):
            found.append(f"The agent is {NONE} where no request explains the spend.")
    return [*found, describe_zone()]


def why_empty(store: Store, report: SpendReport) -> str:
    """Explain why a report has no rows, and what to do about it."""
    query, has_others = report.query, store.quarters()
    if store.in_memory:
        return "AGENT_SPEND_LEDGER is `memory`, so nothing is kept. Unset it, or name a file."
    if query.where and has_others:
        by = " ".join(f"--by {it.field.name}" for it in query.where)
        return printable(f"No sends match: {describe(query)}. {by} shows the values in use.")
    if until := report.pruned_until:
        pruned = f"The ledger has pruned sends up to {until:%Y-%m-%d %H:%M}."
        return f"No sends {describe(query)} are left. {pruned}"
    if (query.since or query.until) and has_others:
        others = "The ledger has others: leave out --since and --until to see them."
        return f"No sends {describe(query)}. {others}"
    return f"No sends yet in {printable(str(store.path or 'the ledger'))}.\n{_HOW_TO_START}"


def _with_empty_periods(report: SpendReport) -> Iterator[tuple[Key, SpendTotal]]:
    """Add the days, or other periods, without spend. A long run of them becomes one row."""
    (period, *others), totals = report.query.by.fields, report.groups
    is_cut = report.left_out or report.pruned_until
    if others or not period.is_period or is_cut or any(f.is_period for f, _ in report.query.where):
        yield from totals.items()
        return
    keys: list[Key] = [(name,) for name in report.periods(period)]
    for has_spend, same in groupby(keys, totals.__contains__):
        if len(run := list(same)) > _MAX_EMPTY_ROWS and not has_spend:
            run = [(f"({counted(len(run), period.name)})",)]
        yield from ((key, totals.get(key, SpendTotal())) for key in run)


def _format_time(moment: datetime) -> str:
    return f"{moment.date()} {moment:%H:%M}".removesuffix(" 00:00")


def _format_tokens(tokens: int) -> str:
    for unit, size in ("B", 10**9), ("M", 10**6), ("k", 10**3):
        if tokens >= size:
            return f"{tokens / size:.1f}{unit}"
    return str(tokens or "-")
