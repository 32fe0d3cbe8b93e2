"""Shows one session as a tree: its sends, each send's agents, and each agent's requests."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from agent_spend._base.values import ROUNDING, Json, dollars
from agent_spend._cli.printing import counted, encodable, money, printable
from agent_spend._cli.report import formats, layout
from agent_spend._cli.report.totals import SpendTotal, combine, open_rows
from agent_spend._cli.tables import Table
from agent_spend._ledger.entries import Row
from agent_spend._ledger.store import Store
from agent_spend._model.events import Charge, Numbered
from agent_spend._model.record import Tokens
from agent_spend._model.tally import MAIN_AGENT, Part, whole

_MAX_IDS_SHOWN = 10
_TOKEN_KINDS = "input", "cache read", "cache write", "output"
_NO_COSTS = (0,) * len(_TOKEN_KINDS)


class Node(NamedTuple):
    """One line of the tree. The costs of its children, if it has any, add up to its own."""

    kind: Literal["session", "send", "agent", "request", "unexplained"]
    name: str | None
    """An id, an agent's name, or a request's model."""
    total: SpendTotal
    token_costs: Sequence[int] = _NO_COSTS
    """The cost of each kind of token."""
    at: datetime | None = None
    remark: str | None = None
    children: Sequence["Node"] = ()

    @property
    def costs(self) -> dict[str, int]:
        """Return the cost of each kind of token, and as `other` the rest, such as web searches."""
        rest = self.total.cost - sum(self.token_costs)
        other = rest if abs(rest) > ROUNDING else 0
        return dict(zip(_TOKEN_KINDS, self.token_costs, strict=True), other=other)


class SessionIdError(Exception):
    """The id matches no session, or several. The message is shown to the user."""


def read(store: Store, prefix: str) -> Node:
    """Return the session whose id begins with `prefix`, or raise `SessionIdError`."""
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
    remark = ", ".join(about)
    return Node("session", session_id, _total(sends), _token_costs(sends), None, remark, sends)


def as_table(session: Node, *, tokens: bool, markdown: bool) -> Table:
    branches = "├─ ", "└─ ", "│  ", "   "
    if markdown:  # it drops plain spaces
        branches = "├─\u00a0", "└─\u00a0", "│\u00a0\u00a0", "\u00a0" * 3
    elif encodable("├└│─") != "├└│─":
        branches = "|- ", "`- ", "|  ", "   "
    lines = [line for send in session.children for line in _lines(send, "", "", branches)]
    names, nodes = zip(*lines, ("total", session), strict=True)
    totals, total = [node.total for node in nodes], session.total
    places, columns, notes = layout.decimal_places(totals), [], []
    if any(session.token_costs):
        for kind in (*_TOKEN_KINDS, "other") if session.costs["other"] else _TOKEN_KINDS:
            cells = (money(it.costs[kind], places) if it.costs[kind] else "-" for it in nodes)
            columns.append([f"{kind.removeprefix('cache ')} $", *cells])
        parts = (f"{kind} {money(cost, places)}" for kind, cost in session.costs.items() if cost)
        notes.append(f"The total is made of: {', '.join(parts)}.")
    notes += ["+ means at least."] if total.lower_bound and total.cost else []
    notes += [*layout.guess_note(total), *layout.price_note(total), layout.describe_zone()]
    title = f"Session {session.name} ({session.remark}), {counted(total.sends, 'send')}"
    token_columns = layout.token_columns(totals, asked=True) if tokens else []
    figures = [layout.cost_column(totals), *token_columns]
    return Table(title, [["send, agent, request", *names]], figures, notes, True, [columns])


def as_json(session: Node) -> str:
    def tree(node: Node) -> Json:
        return _fields(node) | {"remark": node.remark, "children": list(map(tree, node.children))}

    return json.dumps(tree(session)) + "\n"


def as_csv(session: Node) -> str:
    """Return CSV with only the leaves of the tree, so that a column can be summed."""

    def leaves(node: Node, above: Json) -> Iterator[Json]:
        above = above | {node.kind: node.name} if node.kind in above else above
        if not node.children:
            yield above | _fields(node)
        for child in node.children:
            yield from leaves(child, above)

    above = dict.fromkeys(["send", "agent"])
    return formats.to_csv(above | _fields(session), leaves(session, above))


def _fields(node: Node) -> Json:
    def usd(nanos: int) -> float | None:
        return None if node.total.is_unknown else dollars(nanos)

    return {
        "kind": node.kind,
        "name": node.name,
        "time": node.at and node.at.isoformat(),
        "cost_usd": usd(node.total.cost),
        "lower_bound": node.total.lower_bound,
        **formats.token_figures(node.total),
        **{f"{kind.replace(' ', '_')}_usd": usd(cost) for kind, cost in node.costs.items()},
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
        raise SessionIdError(f"no session begins with {prefix!r:.60}; --by session lists them")
    some = "".join(f"\n  {printable(it)}" for it in sorted(ids)[:_MAX_IDS_SHOWN])
    raise SessionIdError(
        f"{len(ids):,} sessions begin with {prefix!r:.60}; give more of one:{some}"
    )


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
    ended = _time(row.ended_ns)
    return Node("send", row.send_id, total, _token_costs(agents), ended, remark, children)


def _agent(row: Row, name: str | None, parts: Iterable[Part], requests: list[Charge]) -> Node:
    """Return an agent's node. Its total comes from the send's parts, as in any report."""
    sums = [_request(row, _as_charge(row, part)) for part in parts if part.agent == name]
    own = [it for it in requests if (it.agent or MAIN_AGENT) == name]
    children = [_request(row, it) for it in sorted(own, key=lambda it: it.at_ns)]
    total, token_costs = _total(sums), _token_costs(children or sums)
    rest = total.cost - _total(children).cost
    if children and abs(rest) > ROUNDING:  # the requests do not add up to the agent's total
        children.append(Node("unexplained", None, SpendTotal(rest)))
    return Node("agent" if name else "unexplained", name, total, token_costs, children=children)


def _as_charge(row: Row, part: Part) -> Charge:
    _, model, _, cost, uncached, read, write, output = part
    tokens = Tokens(uncached + read + write, output, read, write)
    return Charge(None, row.ended_ns - part.before_ns, model, tokens, cost, summed=True)


def _request(row: Row, charge: Charge) -> Node:
    from agent_spend._pricing import prices  # it is slow to load, and other reports do not need it

    tokens = charge.tokens or Tokens()
    total = SpendTotal(
        charge.cost or 0,
        incomplete_parts=charge.cost is None or charge.unpriced,
        guessed_parts=charge.basis == "guessed",
        **{it: getattr(tokens, it) for it in ("uncached", "cache_read", "cache_write", "output")},
    )
    priced = charge._replace(model=charge.model or max(row.weights, key=row.weights.__getitem__))
    costs = (total.cost and any(tokens) and prices.split(priced, row.provider)) or _NO_COSTS
    return Node("request", charge.model, total, costs[: len(_TOKEN_KINDS)], _time(charge.at_ns))


def _total(nodes: Iterable[Node]) -> SpendTotal:
    return combine(node.total for node in nodes)


def _token_costs(nodes: Iterable[Node]) -> list[int]:
    return list(map(sum, zip(_NO_COSTS, *(node.token_costs for node in nodes), strict=True)))


def _time(at_ns: int) -> datetime:
    return datetime.fromtimestamp(at_ns // 10**9).astimezone()
