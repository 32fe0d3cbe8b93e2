"""Shows one session as a tree: its sends, each send's agents, and each agent's requests."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from agent_spend._cli.report import data, table
from agent_spend._cli.report.totals import Total, combine, open_rows
from agent_spend._cli.tables import Table, counted, money
from agent_spend._cli.terminal import encodable, printable
from agent_spend._ledger.entries import Row
from agent_spend._ledger.store import Store
from agent_spend._model.events import Charge, Numbered
from agent_spend._model.parts import MAIN_AGENT, Part, whole
from agent_spend._model.record import Tokens
from agent_spend._model.tally import ROUNDING
from agent_spend._pricing import prices

_CANDIDATES = 10
_USES = "input", "cache read", "cache write", "output"
_DOLLARS = tuple(f"{use.replace(' ', '_')}_usd" for use in (*_USES, "other"))
_FIELDS = ("kind", "name", "time", "cost_usd", "lower_bound", *data.TOKENS, *_DOLLARS)


class Node(NamedTuple):
    """One line of the tree. The costs of its children, if it has any, add up to its own."""

    kind: Literal["session", "send", "agent", "request", "unexplained"]
    name: str | None
    """An id, an agent's name, or a request's model."""
    total: Total
    by_use: Sequence[int] = (0,) * len(_USES)
    """The cost of each kind of token."""
    at: datetime | None = None
    remark: str | None = None
    children: Sequence["Node"] = ()

    @property
    def costs(self) -> tuple[int, ...]:
        """Returns `by_use`, and then the rest of the cost, such as that of web searches."""
        rest = self.total.known - sum(self.by_use)
        return *self.by_use, rest if abs(rest) > ROUNDING else 0


class NotOneSession(Exception):
    """The id fits no session, or several. The message is for the person who typed it."""


def read(store: Store, prefix: str) -> Node:
    """Returns the session whose id begins so. Raises `NotOneSession` and `StoreError`."""
    closed = [it for it in store.history() if (it.session_id or "").startswith(prefix)]
    still_open = [it for it in open_rows(store) if (it.session_id or "").startswith(prefix)]
    session_id = _only_match(prefix, {row.session_id or "" for row in closed + still_open})
    rows = [row for row in closed + still_open if row.session_id == session_id]
    rows.sort(key=lambda row: row.ended_ns)
    charges = store.charges_of([row.send_id for row in rows if row.send_id])
    logging.disable(logging.WARNING)  # a missing price was reported when the send was recorded
    try:
        sends = [_send(it, charges.get(it.send_id or "", []), it in still_open) for it in rows]
    finally:
        logging.disable(logging.NOTSET)
    about = dict.fromkeys(it for row in rows for it in (row.runtime, row.project, row.branch) if it)
    total, by_use = combine([it.total for it in sends]), _added(it.by_use for it in sends)
    return Node("session", session_id, total, by_use, None, ", ".join(about), sends)


def as_table(session: Node, *, tokens: bool, markdown: bool) -> Table:
    branches = "├─ ", "└─ ", "│  ", "   "
    if markdown:  # it drops plain spaces
        branches = "├─\u00a0", "└─\u00a0", "│\u00a0\u00a0", "\u00a0" * 3
    elif encodable("├└│─") != "├└│─":
        branches = "|- ", "`- ", "|  ", "   "
    lines = [line for send in session.children for line in _lines(send, "", "", branches)]
    names, nodes = zip(*lines, ("total", session), strict=True)
    totals, total = [node.total for node in nodes], session.total
    places, uses = table.decimals(totals), [*_USES, "other"][: len(_USES) + bool(session.costs[-1])]
    by_use = [
        [
            f"{use.removeprefix('cache ')} $",
            *(money(it.costs[at], places) if it.costs[at] else "-" for it in nodes),
        ]
        for at, use in enumerate(uses if any(session.by_use) else ())
    ]
    summary = ", ".join(
        f"{use} {it[-1]}" for use, it in zip(uses, by_use, strict=False) if it[-1] != "-"
    )
    notes = [f"The total is made of: {summary}."] if by_use else []
    notes += ["+ means at least."] if total.lower_bound and total.known else []
    notes += [*[table.GUESSED] * total.approximate, *table.price_note(total), table.describe_zone()]
    title = f"Session {session.name} ({session.remark}), {counted(total.sends, 'send')}"
    figures = [table.cost_column(totals), *(table.token_columns(totals, asked=True) * tokens)]
    return Table(title, [["send, agent, request", *names]], figures, notes, True, [by_use])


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
    figures = data.usd(total.cost), total.lower_bound, *data.token_figures(total)
    return at, *figures, *(None if total.cost is None else data.usd(it) for it in node.costs)


def _lines(node: Node, own: str, below: str, branches: Sequence[str]) -> Iterator[tuple[str, Node]]:
    """Yields the lines of a subtree. `own` goes before its first line, and `below` the others."""
    name = "(not explained by requests)" if node.kind == "unexplained" else node.name or ""
    if node.kind == "send":
        name = f"{node.at:%Y-%m-%d %H:%M:%S} {node.remark}"
    elif node.kind == "request":
        name = f"{node.at:%H:%M:%S} {name or 'request'}"
    yield own + name, node
    for number, child in enumerate(node.children, start=1):
        last = number == len(node.children)
        yield from _lines(child, below + branches[last], below + branches[2 + last], branches)


def _only_match(prefix: str, ids: set[str]) -> str:
    if prefix in ids or len(ids) == 1:
        return min(ids)
    if not ids:
        raise NotOneSession(f"no session begins with {prefix!r:.60}; --by session lists them")
    some = "".join(f"\n  {printable(it)}" for it in sorted(ids)[:_CANDIDATES])
    raise NotOneSession(f"{len(ids):,} sessions begin with {prefix!r:.60}; give more of one:{some}")


def _send(row: Row, charges: Iterable[Numbered], is_open: bool) -> Node:
    parts, requests = defaultdict[str | None, list[Part]](list), defaultdict(list)
    for part in row.parts or whole(row.cost or 0, row.weights):
        parts[part.agent].append(part)
    for _, charge in charges:
        if isinstance(charge, Charge):
            requests[charge.agent or MAIN_AGENT].append(charge)
    agents = [_agent(row, name, some, requests[name or ""]) for name, some in parts.items()]
    total = combine([it.total for it in agents])
    total.incomplete = bool(is_open or row.reason or row.cost is None)
    total.approximate = row.reason == "guessed_price"
    total.sends, total.estimated = int(not row.unprompted), total.known * row.estimated
    children = [it for it in agents if it.name or it.total.known]
    children.sort(key=lambda it: (not it.name, -it.total.known))
    remarks = (
        "open" if is_open else row.outcome,
        row.unprompted and "unprompted",
        row.reason and f"unmetered: {row.reason}",
        row.billing == "subscription" and row.billing,
        row.phase and f"phase {row.phase}",
    )
    remark = ", ".join(it for it in remarks if isinstance(it, str))
    by_use, ended = _added(it.by_use for it in agents), _moment(row.ended_ns)
    return Node("send", row.send_id, total, by_use, ended, remark, children)


def _agent(row: Row, name: str | None, parts: list[Part], requests: list[Charge]) -> Node:
    """Returns an agent's node. Its total comes from the send's parts, as in any report."""
    sums = [_request(row, _as_charge(row, part)) for part in parts]
    total = combine([it.total for it in sums])
    children = [_request(row, it) for it in sorted(requests, key=lambda it: it.at_ns)]
    by_use = _added(it.by_use for it in children or sums)
    rest = total.known - sum(child.total.known for child in children)
    if children and abs(rest) > ROUNDING:  # the total is lower than they are
        children.append(Node("unexplained", None, Total(rest)))
    return Node("agent" if name else "unexplained", name, total, by_use, children=children)


def _as_charge(row: Row, part: Part) -> Charge:
    _, model, _, cost, uncached, read, write, output = part
    tokens = Tokens(uncached + read + write, output, read, write)
    return Charge(None, row.ended_ns - part.before_ns, model, tokens, cost, summed=True)


def _request(row: Row, charge: Charge) -> Node:
    it, cost = charge.tokens or Tokens(), charge.cost or 0
    total = Total(cost, uncached=it.uncached, cache_read=it.cache_read, cache_write=it.cache_write)
    total.output, total.approximate = it.output, charge.basis == "guessed"
    total.incomplete = charge.cost is None or charge.unpriced
    priced = charge._replace(model=charge.model or max(row.weights, key=row.weights.__getitem__))
    by_use = (prices.split(priced, row.provider) if cost and any(it) else None) or _added([])
    return Node("request", charge.model, total, by_use[: len(_USES)], _moment(charge.at_ns))


def _added(costs: Iterable[Sequence[int]]) -> Sequence[int]:
    return [sum(column) for column in zip([0] * len(_USES), *costs, strict=True)]


def _moment(at_ns: int) -> datetime:
    return datetime.fromtimestamp(at_ns // 10**9).astimezone()
