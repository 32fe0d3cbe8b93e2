"""Writes a session's tree as a table, Markdown, JSON or CSV."""

import json
from collections.abc import Iterator

from agent_spend._cli import grid
from agent_spend._cli.report import data, table
from agent_spend._cli.report.session import Node
from agent_spend._cli.report.totals import Total
from agent_spend._cli.terminal import encodable

_BRANCHES = "├─ ", "└─ ", "│  ", "   "
_PLAIN_BRANCHES = "|- ", "`- ", "|  ", "   "
_FIELDS = ("kind", "name", "time", "cost_usd", "lower_bound", *data.TOKENS)


def as_table(session: Node, screen: int | None, *, tokens: bool) -> str:
    drawable = encodable("".join(_BRANCHES)) == "".join(_BRANCHES)
    names, totals = _columns(session, _BRANCHES if drawable else _PLAIN_BRANCHES)
    figures = table.with_tokens(names, [table.cost_column(totals)], totals, screen, asked=tokens)
    lines = grid.align(names, figures, screen)
    lines.insert(-1, "-" * len(lines[0]))
    return grid.page(_title(session), lines, _notes(session), screen)


def as_markdown(session: Node, *, tokens: bool) -> str:
    # Plain spaces would be dropped.
    names, totals = _columns(session, tuple(it.replace(" ", "\u00a0") for it in _BRANCHES))
    figures = table.with_tokens(names, [table.cost_column(totals)], totals, None, asked=tokens)
    return grid.markdown(_title(session), names, figures, _notes(session))


def as_json(session: Node) -> str:
    def described(node: Node) -> dict[str, object]:
        fields = dict(zip(_FIELDS, (node.kind, node.name, *_figures(node)), strict=True))
        return fields | {"remark": node.remark, "children": list(map(described, node.children))}

    return json.dumps(described(session)) + "\n"


def as_csv(session: Node) -> str:
    """Writes only the nodes with nothing below them, so that a column can be summed."""

    def leaves(node: Node, send: str | None, agent: str | None) -> Iterator[tuple[object, ...]]:
        agent = node.name if node.kind == "agent" else agent
        if not node.children:
            yield *map(data.cell, (send, agent, node.kind, node.name)), *_figures(node)
        for child in node.children:
            yield from leaves(child, send, agent)

    rows = (row for send in session.children for row in leaves(send, send.name, None))
    return data.csv_of(("send", "agent", *_FIELDS), rows)


def _figures(node: Node) -> tuple[object, ...]:
    total, at = node.total, node.at and node.at.isoformat()
    return at, data.usd(total.cost), total.lower_bound, *data.token_figures(total)


def _title(session: Node) -> str:
    return f"Session {session.name} ({session.remark}), {grid.counted(session.total.sends, 'send')}"


def _notes(session: Node) -> list[str]:
    at_least = ["+ means at least."] if session.total.lower_bound and session.total.known else []
    return [*at_least, *[table.GUESSED] * session.total.approximate, table.describe_zone()]


def _columns(session: Node, branches: tuple[str, ...]) -> tuple[list[grid.Column], list[Total]]:
    lines = [line for send in session.children for line in _lines(send, "", "", branches)]
    names = grid.shown(["send, agent, request", *(name for name, _ in lines), "total"])
    return [names], [*(total for _, total in lines), session.total]


def _lines(
    node: Node, first: str, others: str, branches: tuple[str, ...]
) -> Iterator[tuple[str, Total]]:
    """`first` goes before the node's own line, and `others` before those of its children."""
    yield first + _name(node), node.total
    for number, child in enumerate(node.children, start=1):
        last = number == len(node.children)
        yield from _lines(child, others + branches[last], others + branches[2 + last], branches)


def _name(node: Node) -> str:
    match node.kind:
        case "send":
            return f"{node.at:%Y-%m-%d %H:%M:%S} {node.remark}"
        case "request":
            return f"{node.at:%H:%M:%S} {node.name or 'request'}"
        case "unexplained":
            return "(not explained by requests)"
    return node.name or ""
