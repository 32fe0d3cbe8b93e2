"""A report for a person to read."""

import textwrap
from datetime import datetime, time, timedelta

from agent_spend._cli.report.totals import Key, Report, Total, combine
from agent_spend._cli.terminal import columns, encodable, printable, shorten
from agent_spend._wire import NANOS_PER_USD, dollars

_SCREEN_ROWS = 40
_LONGEST_BAR = 30
_SHORTEST_BAR = 5
_SHORTEST_NAME = 12
_WIDEST_PADDING = 60
_EIGHTHS = "▏▎▍▌▋▊▉█"
_GAP = "  "


def as_table(report: Report, screen: int | None) -> str:
    """`screen` is the terminal's width. Without one, no row is left out and no name is cut."""
    groups = _fold(report) if screen and report.by.name != "day" else report.groups
    blank = [""] * (len(report.by.fields) - 1)
    smallest = min((total.known for _, total in groups if total.known), default=NANOS_PER_USD)
    decimals = 2 if smallest >= NANOS_PER_USD // 10 else 4
    heading = [_name(report.by.title), *report.by.fields[1:], "cost ", "sends", "unmetered"]
    cells = [
        heading,
        *([*map(_name, key), *_figures(total, decimals)] for key, total in groups),
        ["total", *blank, *_figures(report.total, decimals)],
    ]
    lines = _align(cells, len(report.by.fields), screen)
    full = columns(lines[0])
    room = min(_LONGEST_BAR, screen - full - len(_GAP)) if screen else _LONGEST_BAR
    # The row of folded groups has no bar: its sum would dwarf those that it is compared with.
    barred = groups if len(groups) == len(report.groups) else groups[:-1]
    dearest = max(total.known for _, total in barred)
    blocks = _EIGHTHS if encodable(_EIGHTHS) == _EIGHTHS else "#"
    for index, (_, total) in enumerate(barred, start=1):
        if total.known and room > 0:
            lines[index] += _GAP + _bar(total.known / dearest * room, blocks)
    lines.insert(-1, "-" * full)
    title = f"Spend by {_name(report.by.title)}, {describe_range(report.since, report.until)}"
    notes = _notes(report, decimals)
    return "\n".join([*_wrap([title], screen), "", *lines, "", *_wrap(notes, screen), ""])


def describe_range(since: datetime | None, until: datetime | None) -> str:
    parts = [f"from {_moment(since)}"] if since else []
    if until and until.time() == time.min:
        parts.append(f"through {until.date() - timedelta(1)}")
    elif until:
        parts.append(f"until {_moment(until)}")
    return " ".join(parts) or "all that the ledger holds"


def _moment(moment: datetime) -> str:
    return f"{moment.date()} {moment:%H:%M}".removesuffix(" 00:00")


def _fold(report: Report) -> list[tuple[Key, Total]]:
    """Keeps the dearest groups on the screen."""
    if len(report.groups) <= _SCREEN_ROWS + 1:
        return report.groups
    rest = [total for _, total in report.groups[_SCREEN_ROWS:]]
    key = (f"({len(rest):,} more)", *[" "] * (len(report.by.fields) - 1))
    return [*report.groups[:_SCREEN_ROWS], (key, combine(rest))]


def _name(value: str | None) -> str:
    if value is None:
        return "(none)"
    return encodable(printable(value)) or '""'


def _figures(total: Total, decimals: int) -> tuple[str, str, str]:
    if total.cost is None:
        cost = "unknown "
    else:
        cost = _money(total.cost, decimals) + ("+" if total.lower_bound else " ")
    return cost, f"{total.sends:,}", f"{total.unmetered:,}"


def _money(nanos: int, decimals: int) -> str:
    while 0 < nanos * 10**decimals < NANOS_PER_USD:  # never round spend down to nothing
        decimals += 1
    return f"${dollars(nanos):,.{decimals}f}"


def _align(cells: list[list[str]], names: int, screen: int | None) -> list[str]:
    """The first `names` columns go to the left, and the figures to the right."""
    widths = [max(map(columns, column)) for column in zip(*cells, strict=True)]
    if screen:
        for _ in range(names):
            excess = sum(widths) + len(_GAP) * len(widths) + _SHORTEST_BAR - screen
            widest = max(range(names), key=widths.__getitem__)
            widths[widest] = min(widths[widest], max(_SHORTEST_NAME, widths[widest] - excess))
        cells = [[*map(shorten, row[:names], widths), *row[names:]] for row in cells]
    else:
        widths = [min(width, _WIDEST_PADDING) for width in widths]
    layout = _GAP.join(["{}"] * names + [f"{{:>{width}}}" for width in widths[names:]])
    return [layout.format(*map(_pad, row[:names], widths), *row[names:]) for row in cells]


def _pad(text: str, width: int) -> str:
    return text + " " * (width - columns(text))


def _bar(length: float, blocks: str) -> str:
    whole, part = divmod(max(1, round(length * len(blocks))), len(blocks))
    return blocks[-1] * whole + (blocks[part - 1] if part else "")


def _notes(report: Report, decimals: int) -> list[str]:
    total, notes = report.total, []
    if total.lower_bound and total.known:
        notes.append("+ means at least: some of that spend is unmetered.")
    if total.estimated:
        notes.append(f"{_money(total.estimated, decimals)} of the total is estimated from tokens.")
    if sum(group.sends for _, group in report.groups) > total.sends:
        notes.append("A send counts under each model that it used, and once in the total.")
    if report.by.name.startswith("label:") and [key for key, _ in report.groups] == [(None,)]:
        notes.append("No send has this label; --by label shows the labels in use.")
    now = datetime.now().astimezone()
    zone = f"UTC{now.isoformat()[-6:]}" if now.utcoffset() else "UTC"
    named = zone if now.tzname() == zone else f"{now.tzname()}, {zone}"
    return [*notes, f"Days and times are local ({named})."]


def _wrap(paragraphs: list[str], screen: int | None) -> list[str]:
    if not screen:
        return paragraphs
    wrapper = textwrap.TextWrapper(screen, break_on_hyphens=False)
    return [line for paragraph in paragraphs for line in wrapper.wrap(paragraph)]
