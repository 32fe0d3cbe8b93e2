"""Lays out tables for a terminal, for a pipe or in Markdown, and escapes the names in them."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from agent_spend._cli.printing import encodable, escape_markdown, printable, screen_width

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.text import Text

Column = list[str]
"""Its heading, and then its cells."""

_GAP = 2
_MAX_RICH_ROWS = 400
_MAX_PADDING = 60
_SHORTEST_BAR, _LONGEST_BAR = 5, 30
_EIGHTHS = "▏▎▍▌▋▊▉█"
_BOX = "    \n    \n----\n" * 2 + "    \n" * 2
"""The borders in rich's format: only a line below the headings, and one above the total."""


class Table(NamedTuple):
    """Holds a table as plain text. Any part may be empty."""

    title: str = ""
    names: Sequence[Column] = ()
    """The columns on the left. A narrow terminal cuts them."""
    figures: Sequence[Column] = ()
    """The columns on the right, which are never cut."""
    notes: Sequence[str] = ()
    has_total: bool = False
    """The last row is the total."""
    optional: Sequence[Sequence[Column]] = ()
    """Groups of further figures. A terminal shows as many as fit without cutting a name."""
    bars: Sequence[int] = ()
    """The amounts to draw beside the first rows."""

    @property
    def all_figures(self) -> list[Column]:
        return [*self.figures, *(column for group in self.optional for column in group)]


def from_rows(names: int, *rows: Sequence[str], notes: Sequence[str] = ()) -> Table:
    """Make a table from its headings and rows. `names` says how many columns hold names."""
    columns = [list(cells) for cells in zip(*rows, strict=True)]
    return Table("", columns[:names], columns[names:], notes)


def as_text(*tables: Table) -> str:
    """Lay out tables for standard output. A pipe or a file gets full names and no colour."""
    width = screen_width()
    if width is None or any(it.names and len(it.names[0]) > _MAX_RICH_ROWS for it in tables):
        parts = (part for it in tables for part in ([it.title], _plain_lines(it), it.notes))
        return "\n\n".join(filter(None, ("\n".join(map(_safe, it)) for it in parts))) + "\n"
    from rich.console import Console

    console = Console(width=width, height=25)
    if console.legacy_windows:  # it would print the codes for colour as text
        console = Console(width=width, height=25, color_system=None)
    with console.capture() as captured:
        console.print(as_renderable(tables, console.width))
    text = captured.get() if encodable("…") == "…" else captured.get().replace("…", ">")
    return "".join(f"{line.rstrip()}\n" for line in text.splitlines())


def as_renderable(tables: Iterable[Table], width: int) -> "RenderableType":
    """Return the tables for rich to print, with a blank line between their parts."""
    from rich.console import Group

    parts: list[RenderableType] = []
    for table in tables:
        parts += [_text([table.title], "bold", wrap=True), ""] if table.title else []
        parts += [_grid(table, width), ""] if table.names else []
        parts += [_text(table.notes, wrap=True), ""] if table.notes else []
    return Group(*parts[:-1])


def as_markdown(table: Table) -> str:
    figures = table.all_figures
    cells = [list(map(escape_markdown, column)) for column in table.names] + figures
    head, *rows = (f"| {' | '.join(map(str.strip, row))} |" for row in zip(*cells, strict=True))
    rule = "|" + "---|" * len(table.names) + "---:|" * len(figures)
    notes = ["- " + re.sub(r"^\+", r"\\+", escape_markdown(note)) for note in table.notes]
    lines = [f"**{escape_markdown(table.title)}**", "", head, rule, *rows, "", *notes]
    return "\n".join(lines) + "\n" * bool(notes)


def _grid(table: Table, width: int) -> "RenderableType":
    from rich import box
    from rich.table import Table as Grid

    def room_after(columns: Iterable[Column]) -> int:
        return width - sum(max(map(_width, map(_safe, it))) + _GAP for it in columns)

    figures = list(table.figures)
    for group in table.optional:
        if room_after([*table.names, *figures, *group]) < -_GAP:
            break
        figures += group
    # They are aligned here, because rich would drop the trailing space of a cost with no `+`.
    heading, *rows = zip(*table.names, *map(_right_aligned, figures), strict=True)
    total = rows.pop() if table.has_total else [""] * len(heading)
    lines = box.Box(_BOX.replace("-", "─") if encodable("─") == "─" else _BOX, ascii=True)
    grid = Grid(box=lines, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    grid.show_footer, grid.border_style = table.has_total, "dim"
    for index, (top, bottom) in enumerate(zip(heading, total, strict=True)):
        grid.add_column(_text([top]), _text([bottom]), no_wrap=index >= len(table.names))
    for row in rows:
        grid.add_row(*(_text([cell]) for cell in row))
    room = min(_LONGEST_BAR, room_after([*table.names, *figures]))
    if not any(table.bars) or room < _SHORTEST_BAR:
        return grid
    both = Grid.grid(padding=(0, _GAP, 0, 0))
    both.add_row(grid, _text(["", "", *_bars(table.bars, room)], "cyan"))
    return both


def _plain_lines(table: Table) -> list[str]:
    """Lay out a table without rich, which takes milliseconds for each row."""
    columns = []
    for cells in ([*map(_safe, column)] for column in table.names):
        room = min(_MAX_PADDING, max(map(_width, cells)))
        columns.append([cell + " " * (room - _width(cell)) for cell in cells])
    rows = zip(*columns, *map(_right_aligned, table.all_figures), strict=True)
    lines = list(map((" " * _GAP).join, rows))
    for index, bar in enumerate(_bars(table.bars, _LONGEST_BAR), start=1):
        lines[index] += " " * _GAP + bar
    if table.has_total:
        lines.insert(-1, "-" * _width(lines[0]))
    return [line.rstrip() for line in lines]


def _right_aligned(column: Column) -> Column:
    room = max(map(len, column))
    return [cell.rjust(room) for cell in column]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _bars(amounts: Sequence[int], room: int) -> list[str]:
    """Draw a bar for each amount. Any amount above zero gets a visible one."""
    blocks = _EIGHTHS if encodable(_EIGHTHS) == _EIGHTHS else "#"
    by_length = ["", *(blocks[-1] * whole + part for whole in range(room) for part in blocks)]
    steps, highest = len(by_length) - 1, max([*amounts, 1])
    return [by_length[-(-max(0, amount) * steps // highest)] for amount in amounts]


def _text(lines: Iterable[str], style: str = "", *, wrap: bool = False) -> "Text":
    """Wrap lines in rich's `Text`, in which nothing is read as markup."""
    from rich.text import Text

    text = "\n".join(map(_safe, lines))
    return Text(text, style, no_wrap=not wrap, overflow="fold" if wrap else "ellipsis")


def _safe(text: str) -> str:
    return text if text.isascii() and text.isprintable() else encodable(printable(text))
