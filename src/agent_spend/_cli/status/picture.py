"""Reads what `status` shows. The field names are those of its JSON."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from agent_spend._base.values import dollars
from agent_spend._engine.shared_budgets import use_in, wanted_for
from agent_spend._ledger.entries import Open, Waiting, is_watched
from agent_spend._ledger.store import OPEN, Store
from agent_spend._ledger.totals import label_scope
from agent_spend._model.billing import is_exempt
from agent_spend._model.budget_matching import shares
from agent_spend._model.budgets import Rule, Share


class OpenSend(NamedTuple):
    runtime: str
    session: str | None
    phase: str | None
    labels: dict[str, str]
    started: str
    age_seconds: float
    cost_usd: float | None
    process_alive: bool


class BudgetUse(NamedTuple):
    budget: str
    subject: str | None
    """The label's value or the session, where the budget is for each of them."""
    limit_usd: float
    used_usd: float | None
    left_usd: float | None
    """Both are None while no send falls under it."""
    resets: str | None
    action: str


class Undelivered(NamedTuple):
    """What an endpoint has not received."""

    endpoint: str
    sends: int
    cost_usd: float
    given_up_sends: int
    given_up_usd: float


@dataclass
class Picture:
    open_sends: list[OpenSend]
    budgets: list[BudgetUse]
    undelivered: list[Undelivered]


def take_picture(store: Store, rules: Sequence[Rule]) -> Picture:
    """Reads the ledger, and writes nothing to it."""
    # A watched turn outlives the watcher that recorded it, and the next one goes on with it.
    dead = {send_id for send_id in store.orphans([OPEN]) if not is_watched(send_id)}
    sends, uses = store.open_sends(), []
    for rule in rules:
        if rule.kind == "send":  # the most expensive is the nearest to it
            rows = (it.row for it in sends if not is_exempt(it.row.billing, rule.charged_only))
            uses.append(_use(Share(rule), max((row.cost or 0 for row in rows), default=None)))
        elif found := _shares(store, rule, rules, sends):
            page = store.read(wanted_for(found))
            spent = [(share, use_in(page, share, certain=True).spent) for share in found]
            uses += [_use(*use) for use in sorted(spent, key=lambda use: -use[1])]
        else:
            uses.append(_use(Share(rule), None))
    return Picture(
        [_described(send, alive=send.send_id not in dead) for send in sends],
        uses,
        [_undelivered(it) for it in store.outbox() if it.sends or it.given_up_sends],
    )


def _undelivered(it: Waiting) -> Undelivered:
    given_up = it.given_up_sends, dollars(it.given_up_cost)
    return Undelivered(it.name, it.sends, dollars(it.cost), *given_up)


def _described(send: Open, *, alive: bool) -> OpenSend:
    row, started = send.row, send.started_ns / 1e9
    return OpenSend(
        runtime=row.runtime,
        session=row.session_id,
        phase=row.phase,
        labels=dict(row.labels),
        started=_moment(started),
        age_seconds=round(max(0, time.time() - started), 1),
        cost_usd=None if row.cost is None else dollars(row.cost),
        process_alive=alive,
    )


def _shares(store: Store, rule: Rule, rules: Sequence[Rule], sends: list[Open]) -> list[Share]:
    """Narrows a rule to the sessions under way, or to the label values that spent in its period."""
    if rule.kind == "session":
        sessions = {(send.row.runtime, send.row.session_id): None for send in sends}
        return [share for session in sessions for share in shares([rule], *session, ())]
    if rule.kind != "label" or rule.value is not None:
        return [Share(rule, rule.value or "")]
    cells = label_scope(rule.key, "").cells(rule.per, Share(rule).period()[0], None)
    buckets = store.buckets([bucket for bucket, _ in cells])
    closed = store.series({series for rows in buckets for series, _ in rows}).values()
    in_use = {series.labels for series in closed} | {send.row.labels for send in sends}
    values = {value for labels in in_use for name, value in labels if name == rule.key}
    own_limit = {r.value for r in rules if (r.key, r.per) == (rule.key, rule.per)}
    return [Share(rule, value) for value in sorted(values) if value not in own_limit]


def _use(share: Share, spent: int | None) -> BudgetUse:
    rule = share.rule
    return BudgetUse(
        budget=rule.as_setting(),
        subject=share.subject or None,
        limit_usd=dollars(rule.limit),
        used_usd=None if spent is None else dollars(spent),
        left_usd=None if spent is None else dollars(max(0, rule.limit - spent)),
        resets=_moment(share.period()[1]) if rule.per else None,
        action="warn" if rule.warn_only else "stop" if rule.stop else "refuse",
    )


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
