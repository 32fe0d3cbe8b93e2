"""Reads one session as a tree: its sends, each send's agents, and each agent's requests.

An agent's figures come from the send's parts, as in any report.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from agent_spend._cli.report.totals import Total, combine, open_rows
from agent_spend._cli.terminal import printable
from agent_spend._ledger.entries import Row
from agent_spend._ledger.store import Store
from agent_spend._model.events import Charge, Numbered
from agent_spend._model.parts import MAIN_AGENT, Part, whole
from agent_spend._model.record import Tokens
from agent_spend._model.tally import ROUNDING

_CANDIDATES = 10


class Node(NamedTuple):
    """The costs of its children, if it has any, add up to its own."""

    kind: Literal["session", "send", "agent", "request", "unexplained"]
    name: str | None
    """An id, an agent's name, or a request's model."""
    total: Total
    at: datetime | None = None
    remark: str | None = None
    children: Sequence["Node"] = ()


class NotOneSession(Exception):
    """The message is for the person who typed the id."""


def read_session(store: Store, prefix: str) -> Node:
    """Raises `NotOneSession` and `StoreError`."""
    closed = [it for it in store.history() if (it.session_id or "").startswith(prefix)]
    under_way = [it for it in open_rows(store) if (it.session_id or "").startswith(prefix)]
    session_id = _the_one(prefix, {row.session_id or "" for row in closed + under_way})
    rows = [row for row in closed + under_way if row.session_id == session_id]
    charges = store.charges_of([row.send_id for row in rows if row.send_id])
    sends = [
        _send(row, charges.get(row.send_id or "", []), is_open=row in under_way)
        for row in sorted(rows, key=lambda row: row.ended_ns)
    ]
    runtimes = ", ".join(sorted({row.runtime for row in rows}))
    return Node("session", session_id, combine([it.total for it in sends]), None, runtimes, sends)


def _the_one(prefix: str, ids: set[str]) -> str:
    if prefix in ids or len(ids) == 1:
        return min(ids)
    if not ids:
        raise NotOneSession(f"no session begins with {prefix!r:.60}; --by session lists them")
    some = "".join(f"\n  {printable(it)}" for it in sorted(ids)[:_CANDIDATES])
    raise NotOneSession(f"{len(ids):,} sessions begin with {prefix!r:.60}; give more of one:{some}")


def _send(row: Row, charges: Iterable[Numbered], *, is_open: bool) -> Node:
    parts: defaultdict[str | None, list[Total]] = defaultdict(list)
    for part in row.parts or whole(row.cost or 0, row.weights):
        parts[part.agent].append(_of_part(part))
    requests: defaultdict[str, list[Charge]] = defaultdict(list)
    for _, charge in charges:
        if isinstance(charge, Charge):
            requests[charge.agent or MAIN_AGENT].append(charge)
    total = combine([part for some in parts.values() for part in some])
    total.incomplete = bool(is_open or row.reason or row.cost is None)
    total.approximate = row.reason == "guessed_price"
    total.sends = int(not row.unprompted)
    agents = [_agent(name, combine(some), requests[name]) for name, some in parts.items() if name]
    children = sorted(agents, key=lambda agent: -agent.total.known)
    if (rest := combine(parts[None])).known:
        children.append(Node("unexplained", None, rest))
    remarks = (
        "open" if is_open else row.outcome,
        row.unprompted and "unprompted",
        row.reason and f"unmetered: {row.reason}",
        row.estimated and "estimated",
        row.billing == "subscription" and row.billing,
        row.phase and f"phase {row.phase}",
    )
    remark = ", ".join(it for it in remarks if isinstance(it, str))
    return Node("send", row.send_id, total, _moment(row.ended_ns), remark, children)


def _agent(name: str, total: Total, requests: list[Charge]) -> Node:
    children = list(map(_request, sorted(requests, key=lambda request: request.at_ns)))
    rest = total.known - sum(child.total.known for child in children)
    if children and abs(rest) > ROUNDING:  # the total is lower than they are
        children.append(Node("unexplained", None, Total(rest)))
    return Node("agent", name, total, children=children)


def _request(charge: Charge) -> Node:
    it = charge.tokens or Tokens()
    counts = it.uncached, it.cache_read, it.cache_write, it.output
    total = _of_part(Part(0, "", None, charge.cost or 0, *counts))
    total.incomplete = charge.cost is None or charge.unpriced
    total.approximate = charge.basis == "guessed"
    return Node("request", charge.model, total, _moment(charge.at_ns))


def _of_part(part: Part) -> Total:
    return Total(
        known=part.cost,
        uncached=part.uncached,
        cache_read=part.cache_read,
        cache_write=part.cache_write,
        output=part.output,
    )


def _moment(at_ns: int) -> datetime:
    return datetime.fromtimestamp(at_ns // 10**9).astimezone()
