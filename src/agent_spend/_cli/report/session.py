"""Shows one session as a tree: its sends, each send's agents, and each agent's requests."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from agent_spend._base.values import ROUNDING, Json, dollars
from agent_spend._cli.report import data, table
from agent_spend._cli.report.totals import Total, combine, open_rows
from agent_spend._cli.tables import Table, counted, money
from agent_spend._cli.terminal import encodable, printable
from agent_spend._ledger.entries import Row
from agent_spend._ledger.store import Store
from agent_spend._model.events import Charge, Numbered
from agent_spend._model.record import Tokens
from agent_spend._model.tally import MAIN_AGENT, Part, whole
from agent_spend._pricing import prices

_CANDIDATES = 10
_USES = "input", "cache read", "cache write", "output"
_NO_COSTS = (0,) * len(_USES)


class Node(NamedTuple):
    """One line of the tree. The costs of its children, if it has any, add up to its own."""

    kind: Literal["session", "send", "agent", "request", "unexplained"]
    name: str | None
    """An id, an agent's name, or a request's model."""
    total: Total
    by_use: Sequence[int] = _NO_COSTS
    """The cost of each kind of token."""
    at: datetime | None = None
    remark: str | None = None
    children: Sequence["Node"] = ()

    @property
    def costs(self) -> dict[str, int]:
        """Name `by_use`, and add the rest of the cost, such as that of web searches."""
        rest = self.total.cost - sum(self.by_use)
        return dict(zip(_USES, self.by_use, strict=True), other=rest if abs(rest) > ROUNDING else 0)


class NotOneSession(Exception):
    """The id fits no session, or several. The message is for the person who typed it."""


def read(store: Store, prefix: str) -> Node:
    """Return the session whose id begins so. Raise `NotOneSession` and `StoreError`."""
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
    return Node("session", session_id, _total(sends), _by_use(sends), None, ", ".join(about), sends)


def as_table(session: Node, *, tokens: bool, markdown: bool) -> Table:
    branches = "├─ ", "└─ ", "│  ", "   "
    if markdown:  # it drops plain spaces
        branches = "├─\u00a0", "└─\u00a0", "│\u00a0\u00a0", "\u00a0" * 3
    elif encodable("├└│─") != "├└│─":
        branches = "|- ", "`- ", "|  ", "   "
    lines = [line for send in session.children for line in _lines(send, "", "", branches)]
    names, nodes = zip(*lines, ("total", session), strict=True)
    totals, total = [node.total for node in nodes], session.total
    checkpoints, by_use, notes = table.decimals(totals), [], []
    if any(session.by_use):
        for use in (*_USES, "other") if session.costs["other"] else _USES:
            cells = (money(it.costs[use], checkpoints) if it.costs[use] else "-" for it in nodes)
            by_use.append([f"{use.removeprefix('cache ')} $", *cells])
        parts = (f"{use} {money(cost, checkpoints)}" for use, cost in session.costs.items() if cost)
        notes.append(f"The total is made of: {', '.join(parts)}.")
    notes += ["+ means at least."] if total.lower_bound and total.cost else []
    notes += [*table.guess_note(total), *table.price_note(total), table.describe_zone()]
    title = f"Session {session.name} ({session.remark}), {counted(total.sends, 'send')}"
    figures = [table.cost_column(totals), *(table.token_columns(totals, asked=True) * tokens)]
    return Table(title, [["send, agent, request", *names]], figures, notes, True, [by_use])


def as_json(session: Node) -> str:
    def tree(node: Node) -> Json:
        return _fields(node) | {"remark": node.remark, "children": list(map(tree, node.children))}

    return json.dumps(tree(session)) + "\n"


def as_csv(session: Node) -> str:
    """Write only the nodes with nothing below them, so that a column can be summed."""

    def leaves(node: Node, above: Json) -> Iterator[Json]:
        above = above | {node.kind: node.name} if node.kind in above else above
        if not node.children:
            yield above | _fields(node)
        for child in node.children:
            yield from leaves(child, above)

    above = dict.fromkeys(["send", "agent"])
    return data.csv_of(above | _fields(session), leaves(session, above))


def _fields(node: Node) -> Json:
    def usd(nanos: int) -> float | None:
        return None if node.total.is_unknown else dollars(nanos)

    return {
        "kind": node.kind,
        "name": node.name,
        "time": node.at and node.at.isoformat(),
        "cost_usd": usd(node.total.cost),
        "lower_bound": node.total.lower_bound,
        **data.token_figures(node.total),
        **{f"{use.replace(' ', '_')}_usd": usd(cost) for use, cost in node.costs.items()},
    }


def _lines(node: Node, own: str, below: str, branches: Sequence[str]) -> Iterator[tuple[str, Node]]:
    """Yield the lines of a subtree. `own` goes before its first line, and `below` the others."""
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
    parts = row.parts or whole(row.cost or 0, row.weights)
    requests = [it for _, it in charges if isinstance(it, Charge)]
    agents = [_agent(row, it, parts, requests) for it in dict.fromkeys(it.agent for it in parts)]
    total = _total(agents)._replace(
        sends=int(not row.unprompted),
        estimated=_total(agents).cost * row.estimated,
        incomplete_parts=bool(is_open or row.reason or row.cost is None),
        guessed_parts=row.reason == "guessed_price",
    )
    children = [it for it in agents if it.name or it.total.cost]
    children.sort(key=lambda it: (not it.name, -it.total.cost))
    remarks = (
        "open" if is_open else row.outcome,
        row.unprompted and "unprompted",
        row.reason and f"unmetered: {row.reason}",
        row.billing == "subscription" and row.billing,
        row.phase and f"phase {row.phase}",
    )
    remark = ", ".join(it for it in remarks if isinstance(it, str))
    return Node("send", row.send_id, total, _by_use(agents), _time(row.ended_ns), remark, children)


def _agent(row: Row, name: str | None, parts: Iterable[Part], requests: list[Charge]) -> Node:
    """Return an agent's node. Its total comes from the send's parts, as in any report."""
    sums = [_request(row, _as_charge(row, part)) for part in parts if part.agent == name]
    own = [it for it in requests if (it.agent or MAIN_AGENT) == name]
    children = [_request(row, it) for it in sorted(own, key=lambda it: it.at_ns)]
    total, by_use = _total(sums), _by_use(children or sums)
    rest = total.cost - _total(children).cost
    if children and abs(rest) > ROUNDING:  # the total is lower than they are
        children.append(Node("unexplained", None, Total(rest)))
    return Node("agent" if name else "unexplained", name, total, by_use, children=children)


def _as_charge(row: Row, part: Part) -> Charge:
    _, model, _, cost, uncached, read, write, output = part
    tokens = Tokens(uncached + read + write, output, read, write)
    return Charge(None, row.ended_ns - part.before_ns, model, tokens, cost, summed=True)


def _request(row: Row, charge: Charge) -> Node:
    tokens = charge.tokens or Tokens()
    total = Total(
        charge.cost or 0,
        incomplete_parts=charge.cost is None or charge.unpriced,
        guessed_parts=charge.basis == "guessed",
        **{it: getattr(tokens, it) for it in ("uncached", "cache_read", "cache_write", "output")},
    )
    priced = charge._replace(model=charge.model or max(row.weights, key=row.weights.__getitem__))
    by_use = (total.cost and any(tokens) and prices.split(priced, row.provider)) or _NO_COSTS
    return Node("request", charge.model, total, by_use[: len(_USES)], _time(charge.at_ns))


def _total(nodes: Iterable[Node]) -> Total:
    return combine(node.total for node in nodes)


def _by_use(nodes: Iterable[Node]) -> list[int]:
    return list(map(sum, zip(_NO_COSTS, *(node.by_use for node in nodes), strict=True)))


def _time(at_ns: int) -> datetime:
    return datetime.fromtimestamp(at_ns // 10**9).astimezone()
