"""Applies each entry to the ledger. This is the only copy of the rule, and it does no I/O.

A store reads a snapshot of what a batch of entries needs, the rule changes it, and the store writes
the changes.
"""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from agent_spend._ledger.entries import (
    Account,
    Closing,
    Counted,
    Destination,
    Entry,
    Open,
    Receipt,
    Row,
    is_watched,
)
from agent_spend._ledger.totals import (
    Additions,
    BudgetScope,
    Cell,
    Sums,
    account_scope,
    accounts_of,
    scopes_of,
)
from agent_spend._model.events import Charge
from agent_spend._model.totals import Session, SessionKey, Settlement, settle

_CLOCK_SLACK_NS = 600 * 10**9
_LEFT_TO_WATCHERS_NS = 86_400 * 10**9
_MAX_UNPRICED = 20


class StoredSend(NamedTuple):
    """What the ledger has of a send. Only its owner and row remain once it is not pending."""

    owner: str
    row: Row
    pending: bool = False
    started_ns: int = 0
    notes: str = ""
    accounts: tuple[Account, ...] = ()
    progress: str | None = None
    settlement: Settlement | None = None
    destination: Destination | None = None
    adopted: bool = False

    @property
    def is_open(self) -> bool:
        return self.pending and self.settlement is None


class Unpriced(NamedTuple):
    """A model whose requests had no price, and so are missing from budgets."""

    model: str
    provider: str | None
    tier: str | None
    on_subscription: bool
    hour: int
    """When the last hour began in which it was used, in Unix seconds."""


class Selection(NamedTuple):
    """What a store must read for a snapshot."""

    sends: tuple[str, ...] = ()
    sessions: tuple[SessionKey, ...] = ()
    keys: tuple[str, ...] = ()
    totals: tuple[Cell, ...] = ()
    unpriced: tuple[BudgetScope, ...] = ()


@dataclass
class _Records:
    sends: dict[str, StoredSend] = field(default_factory=dict)
    sessions: dict[SessionKey, Session] = field(default_factory=dict)
    holders: dict[str, str] = field(default_factory=dict)
    """For each key, the id of the send that has it."""
    unpriced: dict[BudgetScope, list[Unpriced]] = field(default_factory=dict)


@dataclass
class Changes(_Records):
    charges: dict[tuple[str, int], Charge] = field(default_factory=dict)  # by send and place
    totals: Additions = field(default_factory=Additions)


@dataclass
class Snapshot(_Records):
    """Holds what a store has read. What was wanted and is not here does not exist."""

    totals: Sums = field(default_factory=Sums)
    changes: Changes = field(default_factory=Changes)


def hooked_key(session_id: str) -> str:
    """Return the key which shows that a session was metered from a running total, as it ran.

    It outlasts the session's sends, so that a watcher does not count their requests again.
    """
    return f"hooked-session/{session_id}"


class Posting:
    """Applies one owner's entries to a snapshot.

    The `restored` sessions are those that the store had lost, and that came from memory. Each
    stays in that set until its next send is closed.
    """

    def __init__(
        self, snapshot: Snapshot, owner: str, restored: Collection[SessionKey] = ()
    ) -> None:
        self._page, self._owner = snapshot, owner
        self.restored = set(restored)
        self._refused: set[object] = set()  # sends and sessions whose entries must stay in order

    def post(self, entry: Entry) -> Receipt:
        send = self._page.sends.get(entry.send_id)
        if send is not None and send.owner != self._owner:
            return Receipt(lost=True)
        if isinstance(entry, Open | Closing):
            if send is None and entry.send_id in self._page.holders:
                return Receipt(lost=True)  # a watched turn that was recorded, and then pruned
            return self._write(entry, send) if send is None or send.is_open else self._repeat(send)
        if send is not None and send.pending:
            if isinstance(entry, Counted):
                self._store(entry.send_id, send._replace(progress=entry.progress))
            else:
                self.finish(entry.send_id)
        return Receipt()

    def adopt(self, send_id: str, dead_owner: str, *, as_watcher: bool) -> StoredSend | None:
        """Take over a send. Return None if another adopter came first, or it is finished.

        A watched turn goes on without its watcher, so for a day it is left to the next watcher.
        That one exports it as its own.
        """
        send = self._page.sends.get(send_id)
        if send is None or not send.pending or send.owner not in (dead_owner, self._owner):
            return None
        is_recent = send.row.ended_ns > time.time_ns() - _LEFT_TO_WATCHERS_NS
        if send.is_open and is_watched(send_id) and is_recent and not as_watcher:
            return None
        self._store(send_id, send._replace(owner=self._owner, adopted=not as_watcher))
        return send

    def finish(self, send_id: str) -> None:
        """End a send's time as a pending one. If it is open, it is closed with its cost so far."""
        send = self._page.sends[send_id]
        if send.is_open:
            self._page.changes.totals.add_open(send.row, send.accounts, -1)
            self._page.changes.totals.add_closed(send.row, send.accounts)
        self._store(send_id, StoredSend(send.owner, send.row))

    def _write(self, entry: Open | Closing, before: StoredSend | None) -> Receipt:
        snapshot, key = self._page, entry.row.session
        keys = _shared_keys(entry)
        taken = frozenset(
            it for it in keys if snapshot.holders.get(it, entry.send_id) != entry.send_id
        )
        if not entry.late and (taken or (key or entry.send_id) in self._refused):
            self._refused.add(key or entry.send_id)
            watched = frozenset(it for it in taken if is_watched(snapshot.holders[it]))
            return Receipt(again=True, taken=taken, watched=watched)
        for new in (it for it in keys if it not in snapshot.holders):
            snapshot.holders[new] = snapshot.changes.holders[new] = entry.send_id
        for charge_key, place, charge in _charges_in(entry):
            if charge_key not in taken:
                snapshot.changes.charges[entry.send_id, place] = charge
        send = StoredSend(self._owner, entry.row, True, 0, entry.notes, entry.accounts)
        send = send._replace(destination=entry.destination)
        if before is not None:
            snapshot.changes.totals.add_open(before.row, before.accounts, -1)
            destination = before.destination if before.adopted else entry.destination
            send = send._replace(
                progress=before.progress, adopted=before.adopted, destination=destination
            )
        if isinstance(entry, Closing):
            return Receipt(settlement=self._close(entry, send))
        snapshot.changes.totals.add_open(entry.row, entry.accounts)
        self._store(entry.send_id, send._replace(started_ns=entry.started_ns))
        return Receipt(session=self._session(key))

    def _close(self, entry: Closing, send: StoredSend) -> Settlement:
        snapshot, key = self._page, entry.row.session
        settlement = settle(self._session(key), entry.unsettled, entry.at_us, entry.late)
        if key in self.restored and entry.unsettled.first is not None:
            # Another process may have moved the baseline before the store lost it.
            settlement = settlement._replace(estimated=True)
        row = entry.row.settled(settlement)
        if key is not None:
            self.restored.discard(key)
            session = settlement.session
            if row.billing == "subscription":
                session = session._replace(subscription=session.subscription + (row.cost or 0))
            snapshot.sessions[key] = snapshot.changes.sessions[key] = session
            if entry.unsettled.last is not None and not is_watched(entry.send_id):
                snapshot.changes.holders[hooked_key(key[1])] = ""
        snapshot.changes.totals.add_closed(row, entry.accounts)
        if entry.unpriced:
            self._note_unpriced(entry)
        closed = send._replace(row=row, settlement=settlement)
        is_exported = send.destination is None or send.destination.endpoint
        self._store(entry.send_id, closed if is_exported else StoredSend(send.owner, row))
        return settlement

    def _repeat(self, send: StoredSend) -> Receipt:
        """Answer an entry for a send that is closed already."""
        row = send.row
        session = self._session(row.session)
        no_baseline = row.reason == "no_baseline"
        settlement = Settlement(session or Session(), row.cost, no_baseline, row.estimated)
        return Receipt(session=session, settlement=send.settlement or settlement)

    def _note_unpriced(self, entry: Closing) -> None:
        row, snapshot = entry.row, self._page
        hour, on_subscription = row.ended_ns // (3600 * 10**9) * 3600, row.billing == "subscription"
        new = [Unpriced(m, row.provider, tier, on_subscription, hour) for m, tier in entry.unpriced]
        for scope in _budget_scopes(entry):
            known = snapshot.unpriced.get(scope, [])
            latest = {it[:-1]: it for it in sorted([*known, *new], key=lambda it: it.hour)}
            if set(latest.values()) != set(known):
                newest = sorted(latest.values(), key=lambda it: it.hour)[-_MAX_UNPRICED:]
                snapshot.unpriced[scope] = snapshot.changes.unpriced[scope] = newest

    def _session(self, key: SessionKey | None) -> Session | None:
        return without_future_time(self._page.sessions.get(key)) if key else None

    def _store(self, send_id: str, send: StoredSend) -> None:
        self._page.sends[send_id] = self._page.changes.sends[send_id] = send


def wanted_by(entries: Iterable[Entry]) -> Selection:
    """Return what must be read before these entries can be applied."""
    sends, sessions, keys, unpriced = set(), set[SessionKey](), set[str](), set[BudgetScope]()
    for entry in entries:
        sends.add(entry.send_id)
        if isinstance(entry, Open | Closing):
            keys.update(_shared_keys(entry))
            sessions.update(filter(None, [entry.row.session]))
        if isinstance(entry, Closing) and entry.unpriced:
            unpriced.update(_budget_scopes(entry))
    return Selection(tuple(sends), tuple(sessions), tuple(keys), (), tuple(unpriced))


def is_urgent(entry: Entry) -> bool:
    """Say whether an entry is worth waiting for a locked store."""
    return bool(entry.charges) if isinstance(entry, Open) else isinstance(entry, Closing | Counted)


def _charges_in(entry: Open | Closing) -> list[tuple[str, int, Charge]]:
    return [(it.key, at, it) for at, it in entry.charges if isinstance(it, Charge) and it.key]


def _shared_keys(entry: Open | Closing) -> list[str]:
    """Return the keys that another send might have. One that is made from this send's id is not.

    The id of a watched send is such a key too, so that no turn is recorded twice.
    """
    keys = [key for key, _, _ in _charges_in(entry) if not key.startswith(entry.send_id)]
    return [*keys, entry.send_id] if is_watched(entry.send_id) else keys


def _budget_scopes(entry: Closing) -> list[BudgetScope]:
    accounts = accounts_of(entry.row, entry.accounts)
    return [*scopes_of(entry.row), *(account_scope(account.name) for account in accounts)]


def without_future_time(session: Session | None) -> Session | None:
    """Drop a total's time if it came from a clock that was ahead. Later totals would seem old."""
    if session and session.total_at_us * 1000 > time.time_ns() + _CLOCK_SLACK_NS:
        return session._replace(total_at_us=0)
    return session
