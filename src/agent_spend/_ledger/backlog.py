"""Keeps what this process has read of the ledger, and the entries that wait out an outage.

While the store cannot be written, the usual rule is applied to a snapshot that is made from memory.
So the engine gets its answers, and this process's budgets count what waits.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from agent_spend._base.guard import warn_once
from agent_spend._base.values import ROUNDING, Recent
from agent_spend._ledger.entries import Closing, Counted, Entry, Exported, Open, Receipt
from agent_spend._ledger.posting import (
    Changes,
    Posting,
    Selection,
    Snapshot,
    StoredSend,
    wanted_by,
    without_future_time,
)
from agent_spend._ledger.totals import FULL, Cell, Figures, Sums
from agent_spend._model.events import Numbered
from agent_spend._model.totals import Session, SessionKey, Settlement, UnsettledCost

K = TypeVar("K", bound=Hashable)

MAX_SENDS = 10_000
MAX_CHARGES = 100_000
_REMEMBERED = 10_000


class Cache:
    """What the store last said. It is also what a store that has lost data is restored from."""

    def __init__(self) -> None:
        self.sessions: Recent[SessionKey, Session] = Recent(_REMEMBERED)
        self.holders: Recent[str, str] = Recent(2 * _REMEMBERED)
        self.open: dict[str, StoredSend] = {}
        self.closed: Recent[str, StoredSend] = Recent(_REMEMBERED // 10)
        self.pending: Recent[str, None] = Recent(10 * _REMEMBERED)
        """The ids of this owner's pending sends."""
        self.spent: Recent[Cell, tuple[int, int]] = Recent(4 * _REMEMBERED)
        """What closed sends count for in a budget's row, which never falls, and what open do."""

    def remember(self, snapshot: Snapshot, wanted: Selection, owner: str) -> None:
        """Remember a snapshot that the store has given, with the changes that it has accepted."""
        for key, session in snapshot.sessions.items():
            self.sessions.put(key, session)
        for charge_key, send_id in snapshot.holders.items():
            self.holders.put(charge_key, send_id)
        for send_id, send in snapshot.sends.items():
            self.open.pop(send_id, None)
            self.pending.pop(send_id, None)
            if send.owner == owner and send.pending:
                self.pending.put(send_id, None)
            if send.owner == owner and send.is_open:
                self.open[send_id] = send
            else:
                self.closed.put(send_id, send)
        for cell in wanted.totals:
            it = snapshot.totals.get(cell, Figures())
            self.spent.put(cell, (it.cost + it.extra, it.open))
        for cell, it in snapshot.changes.totals.sums().items():
            if not cell[0].endswith(FULL):
                closed, under_way = self.spent.get(cell, (0, 0))
                self.spent.put(cell, (closed + it.cost + it.extra, under_way + it.open))

    def lost_sessions(self, snapshot: Snapshot, wanted: Selection) -> dict[SessionKey, Session]:
        """Return the sessions that a store lacks after it restarted empty, or from an old copy."""
        lost = {}
        for key in wanted.sessions:
            stored, known = snapshot.sessions.get(key), self.sessions.get(key)
            if known and (
                stored is None
                or (stored.spent < known.spent and stored.total_at_us <= known.total_at_us)
            ):
                lost[key] = known
        return lost

    def lost_totals(self, snapshot: Snapshot, wanted: Selection) -> Sums:
        """Return how much less the store's totals hold than this process has seen in them."""
        lost = Sums()
        for cell in wanted.totals:
            it = snapshot.totals.get(cell, Figures())
            if (missing := self.spent.get(cell, (0, 0))[0] - it.cost - it.extra) > ROUNDING:
                lost[cell] = Figures(extra=missing)
        return lost


@dataclass
class _Waiting:
    """All that waits of one send. A newer entry replaces an older one of its kind."""

    entries: dict[type, Entry] = field(default_factory=dict)
    charges: dict[int, Numbered] = field(default_factory=dict)
    send: StoredSend | None = None
    """The send as it will be once these are written."""
    settlement: Settlement | None = None
    """What the engine was answered, if a `Closing` waits."""
    unwritten: Counter[Cell] = field(default_factory=Counter)

    def in_order(self) -> list[Entry]:
        entries = [self.entries[kind] for kind in (Open, Counted, Exported) if kind in self.entries]
        if entries and isinstance(first := entries[0], Open | Closing):
            entries[0] = first._replace(charges=tuple(self.charges.values()), late=True)
        return entries


class Backlog:
    """Sends are written whole, and the closed ones in the order in which they closed."""

    def __init__(self, owner: str, cache: Cache) -> None:
        self._owner, self._cache = owner, cache
        self._sends: dict[str, _Waiting] = {}
        self._charges = 0
        self._sessions: Recent[SessionKey, Session] = Recent(_REMEMBERED)  # with the sends here
        self._closings: Counter[SessionKey] = Counter()
        self.unwritten: Counter[Cell] = Counter()
        """What the entries will add to the rows that budgets read."""
        self._dropped = 0, 0

    def __len__(self) -> int:
        return len(self._sends)

    def answer(self, send_id: str) -> Settlement | None:
        """Return what the engine was answered for a `Closing` that waits."""
        waiting = self._sends.get(send_id)
        return waiting.settlement if waiting else None

    def oldest(self, sends: int) -> list[Entry]:
        return [entry for it in islice(self._sends.values(), sends) for entry in it.in_order()]

    def session(self, key: SessionKey, stored: Session | None) -> Session | None:
        """Return a session with the sends that wait, unless other processes have gone further."""
        stored = without_future_time(stored)
        ahead = self._sessions.get(key) if key in self._closings else None
        if ahead and (stored is None or ahead.total_at_us >= stored.total_at_us):
            return ahead
        return stored

    def defer(
        self, entries: Sequence[Entry], snapshot: Snapshot, *, unread: bool, shared: bool
    ) -> list[Receipt]:
        """Answer from `snapshot`, which is what could be read, and keep the entries for later.

        If `unread`, the store may know more. If `shared`, others may have changed what we remember.
        """
        cache, wanted = self._cache, wanted_by(entries)
        snapshot.sessions |= cache.lost_sessions(snapshot, wanted)
        sessions = ((key, self.session(key, snapshot.sessions.get(key))) for key in wanted.sessions)
        snapshot.sessions = {key: session for key, session in sessions if session}
        snapshot.holders |= {key: cache.holders[key] for key in wanted.keys if key in cache.holders}
        for send_id in wanted.sends:
            stored = (
                snapshot.sends.get(send_id) or cache.open.get(send_id) or cache.closed.get(send_id)
            )
            ours = self._sends[send_id].send if send_id in self._sends else None
            if send := (stored if stored and stored.owner != self._owner else ours or stored):
                snapshot.sends[send_id] = send
        posting = Posting(snapshot, self._owner)
        return [self._defer(it, snapshot, posting, unread=unread, shared=shared) for it in entries]

    def remove(self, send_id: str) -> None:
        if (waiting := self._sends.pop(send_id, None)) is not None:
            self._charges -= len(waiting.charges)
            if waiting.settlement and waiting.send and (key := waiting.send.row.session):
                _add(self._closings, key, -1)
            for cell, amount in waiting.unwritten.items():
                _add(self.unwritten, cell, -amount)

    def drop_all(self) -> tuple[int, int]:
        """Return the number and the cost of all sends that were dropped since the last call."""
        for send_id in list(self._sends):
            self._drop(send_id)
        dropped, self._dropped = self._dropped, (0, 0)
        return dropped

    def _defer(
        self, entry: Entry, snapshot: Snapshot, posting: Posting, *, unread: bool, shared: bool
    ) -> Receipt:
        key = entry.row.session if isinstance(entry, Closing) else None
        in_doubt = key is not None and unread and (shared or key not in snapshot.sessions)
        if key is not None and in_doubt:
            # Only what needs no baseline is exported now. The store will work out the rest.
            snapshot.sessions[key] = snapshot.sessions.get(key, Session())._replace(total=None)
        snapshot.changes = changes = Changes()
        receipt = posting.post(entry)
        if isinstance(entry, Open | Closing) and not changes.sends:  # refused, or a repeat
            return receipt._replace(settlement=self.answer(entry.send_id) or receipt.settlement)
        if receipt.lost:
            return receipt
        waiting = self._sends.setdefault(entry.send_id, _Waiting())
        waiting.send = snapshot.sends.get(entry.send_id)
        if isinstance(entry, Closing) and receipt.settlement:
            waiting.settlement = settlement = receipt.settlement._replace(in_doubt=in_doubt)
            receipt = receipt._replace(settlement=settlement)
            if not in_doubt:
                unsettled = _as_exported(entry.unsettled, settlement)
                entry = entry._replace(row=entry.row.settled(settlement), unsettled=unsettled)
            self._sends[entry.send_id] = self._sends.pop(entry.send_id)
        waiting.entries[Open if isinstance(entry, Closing) else type(entry)] = entry
        self._count(waiting, changes)
        while len(self._sends) > MAX_SENDS or self._charges > MAX_CHARGES:
            message = "more than %d sends or %d requests wait for the ledger; the oldest will be"
            warn_once("backlog", f"{message} missing from it", MAX_SENDS, MAX_CHARGES)
            self._drop(next(iter(self._sends)))
        return receipt

    def _count(self, waiting: _Waiting, changes: Changes) -> None:
        for (_, place), charge in changes.charges.items():
            self._charges += place not in waiting.charges
            waiting.charges[place] = Numbered(place, charge)
        for charge_key, send_id in changes.holders.items():
            self._cache.holders.put(charge_key, send_id)
        for key, session in changes.sessions.items():
            self._sessions.put(key, session)
            self._closings[key] += 1
        for cell, it in changes.totals.sums().items():
            if not cell[0].endswith(FULL):
                _add(waiting.unwritten, cell, it.cost + it.extra + it.open)
                _add(self.unwritten, cell, it.cost + it.extra + it.open)

    def _drop(self, send_id: str) -> None:
        waiting = self._sends[send_id]
        if waiting.settlement and len(self.unwritten) <= 10 * MAX_SENDS:
            waiting.unwritten.clear()  # budgets must still count it, however long the outage
        self.remove(send_id)
        if waiting.send and Open in waiting.entries:
            self._dropped = self._dropped[0] + 1, self._dropped[1] + (waiting.send.row.cost or 0)


def _add(counter: Counter[K], key: K, amount: int) -> None:
    counter[key] += amount
    if not counter[key]:
        del counter[key]


def _as_exported(unsettled: UnsettledCost, settlement: Settlement) -> UnsettledCost:
    """Return what makes the store record the same cost as was exported."""
    session = settlement.session
    return UnsettledCost(
        own=settlement.cost,
        last=None if unsettled.last is None else session.total,
        ahead=unsettled.ahead if unsettled.last is None else session.ahead,
        ahead_estimated=session.ahead_estimated,
        resumed=unsettled.resumed,
        saved_state=unsettled.saved_state,
        began_us=unsettled.began_us,
    )
