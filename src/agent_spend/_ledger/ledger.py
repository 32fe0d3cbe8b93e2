"""Gives the engine an answer from the ledger, whatever state the store is in."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TypeVar

from agent_spend._base.guard import logger, warn_once
from agent_spend._ledger import retention, retries, store
from agent_spend._ledger.backlog import Backlog, Cache
from agent_spend._ledger.entries import Closing, Destination, Entry, Orphan, Receipt, WrittenLate
from agent_spend._ledger.posting import (
    Posting,
    Selection,
    Snapshot,
    StoredSend,
    is_urgent,
    wanted_by,
)
from agent_spend._ledger.store import UNKNOWN, Store, StoreBusyError, StoreError
from agent_spend._ledger.totals import Figures
from agent_spend._model.budgets import money
from agent_spend._model.totals import Session, SessionKey

T = TypeVar("T")

SENDS_PER_PRUNING = 400
_AT_ONCE = 200  # others wait for a transaction, and a long one looks like an outage
_CATCH_UP_SECONDS = 0.1  # a long backlog is written over several calls


class Ledger:
    """Reads and writes the ledger as one owner of pending sends. Only one thread may use it."""

    def __init__(self, store: Store) -> None:
        self.destination: Destination | None = None
        """Where this process exports. It adopts only sends that are meant for the same endpoint."""
        self.failure: StoreError | None = None
        """Why the last `adopt` failed."""
        self._store = store
        self._owner = os.urandom(6).hex()
        self._retries = retries.Retries(store)
        self._cache = Cache()
        self._backlog = Backlog(self._owner, self._cache)
        self._recovered: list[WrittenLate] = []
        self._adopting: dict[str, str] = {}  # perhaps ours already, but not yet handed over
        self._written_at: float | None = None
        self._restored: set[SessionKey] = set()
        self._until_pruning = 1  # a process that lives for one send prunes too

    @property
    def busy(self) -> bool:
        """Say whether `upkeep` has, or will have, something to do."""
        lease = self._store.remote and self._cache.pending
        has_work = self._retries.fault or self._until_pruning <= 0
        return bool(self._backlog or self._recovered or lease or has_work)

    @property
    def is_behind(self) -> bool:
        """Say whether some entries wait to be written, so that others cannot see them yet."""
        return bool(self._backlog)

    def waiting(self, send_id: str) -> bool:
        """Say whether the send's `Closing` waits to be written."""
        return self._backlog.answer(send_id) is not None

    def post(self, entries: Sequence[Entry]) -> list[Receipt]:
        """Write the entries in order. In an outage it answers from memory, and write later."""
        batches = (entries[at : at + _AT_ONCE] for at in range(0, len(entries), _AT_ONCE))
        return [receipt for batch in batches for receipt in self._post(batch)]

    def session(self, runtime: str, session_id: str) -> Session | None:
        """Return the best that is known of a session, without saved state that may be stale."""
        key = runtime, session_id
        snapshot, certain = self.read(Selection(sessions=(key,)))
        session = snapshot.sessions.get(key)
        is_stale = session and not certain and self._store.remote
        return session._replace(saved_state=None) if session and is_stale else session

    def read(self, wanted: Selection, *, prove: bool = False) -> tuple[Snapshot, bool]:
        """Return sessions and totals with what waits to be written, and whether they are certain.

        With `prove` they are certain only if the store has just taken a write.
        """
        proven = not prove
        if prove:
            with suppress(StoreError):
                self._check_writable()
                proven = True
        try:
            snapshot = self._retries.read(lambda: self._store.read(wanted))
            lost = self._cache.lost_sessions(snapshot, wanted)
            if self._store.remote and (lost or self._cache.lost_totals(snapshot, wanted)):
                self._write((), (), retries.FIRST, wanted=wanted)
            else:
                snapshot.sessions |= lost
                self._cache.remember(snapshot, wanted, self._owner)
        except StoreError:
            return self.last_known(wanted), False
        known = self.last_known(wanted)
        known.unpriced = snapshot.unpriced
        return known, proven and self._retries.fault is None

    def last_known(self, wanted: Selection) -> Snapshot:
        """Return the same as `read`, from what the store last said. A total is all in `cost`."""
        snapshot, cache, backlog = Snapshot(), self._cache, self._backlog
        for key in wanted.sessions:
            if session := backlog.session(key, cache.sessions.get(key)):
                snapshot.sessions[key] = session
        for cell in wanted.totals:
            if amount := sum(cache.spent.get(cell, ())) + backlog.unwritten.get(cell, 0):
                snapshot.totals[cell] = Figures(max(0, amount))
        return snapshot

    def directly(self, use: Callable[[Store], T]) -> T:
        """Call the store with no outage buffer, and so may raise `StoreError`.

        It is for `watch`, which can read its files again later. All that waited is written first.
        """
        if self._backlog or self._retries.fault:
            self._check_writable()
        return self._retries.read(lambda: use(self._store))

    def upkeep(self) -> list[WrittenLate]:
        """Write the backlog, renew the lease and prune. Return the sends written late."""
        if self.busy and self._retries.may_try():
            with suppress(StoreError):
                self._catch_up(retries.BRIEF)
                age = time.monotonic() - (self._written_at or 0)
                if self._store.remote and self._cache.pending and age > store.LEASE_SECONDS / 6:
                    self._retries.write(lambda: self._store.touch(self._owner), retries.BRIEF)
                    self._written_at = time.monotonic()
                elif self._retries.fault:
                    self._retries.write(self._store.touch, retries.NONE)
                self._prune()
        return self._take_recovered()

    def adopt(self, limit: int = 1000, turn: str | None = None) -> list[Orphan]:
        """Take over pending sends of dead owners. If that fails, `failure` says why.

        A watcher names the send of a `turn` that it has found, and gets only that.
        """
        self.failure = None
        try:
            return self._adopt(limit, turn)
        except StoreError as error:
            self.failure = error
            return []

    def may_adopt(self, endpoint: str) -> bool:
        """Say whether this process may deliver the sends that were meant for an endpoint."""
        return endpoint in ("", UNKNOWN.endpoint, (self.destination or UNKNOWN).endpoint)

    def disconnect(self) -> None:
        """Close a file's connection, which must not cross a fork. This owner stays alive."""
        if not self._store.remote:
            self._store.close()

    def drain(self, deadline: float = math.inf) -> list[WrittenLate]:
        """Write as much of the backlog as it can by a deadline on the monotonic clock."""
        self._drain(deadline)
        return self._take_recovered()

    def close(self, deadline: float = math.inf) -> list[WrittenLate]:
        """Drain the backlog, give up the rest of it, and leave what is pending to others."""
        problem, (count, cost) = self._drain(deadline), self._backlog.drop_all()
        if count:
            logger().warning(
                "agent-spend: %s costing %s could not be written to the ledger (%s), and may be"
                " missing from reports and shared budgets",
                *("1 send" if count == 1 else f"{count:,} sends", money(cost), problem),
            )
        if self._written_at is not None or not self._store.remote:
            with suppress(StoreError):
                if time.monotonic() < deadline and not self._retries.fault:
                    self._prune()
            with suppress(StoreError):
                if not self._retries.is_down:
                    self._store.release(self._owner)
        self._cache.pending.clear()
        self._store.close()
        return self._take_recovered()

    def _drain(self, deadline: float) -> str:
        """Return why some entries still wait, if any do."""
        try:
            while self._backlog:
                self._write(self._backlog.oldest(_AT_ONCE), (), retries.AT_EXIT, deadline)
                if time.monotonic() >= deadline:
                    break
        except StoreError as error:
            return str(error)
        return "there was no time left"

    def _take_recovered(self) -> list[WrittenLate]:
        recovered, self._recovered = self._recovered, []
        return recovered

    def _prune(self) -> None:
        if self._until_pruning <= 0:
            more = self._retries.write(lambda: retention.prune(self._store), retries.BRIEF)
            self._until_pruning = 0 if more else SENDS_PER_PRUNING

    def _post(self, entries: Sequence[Entry]) -> list[Receipt]:
        timeout = retries.FIRST if any(map(is_urgent, entries)) else retries.BRIEF
        with suppress(StoreError):
            if self._catch_up(timeout, leave=_AT_ONCE):
                return self._write(self._backlog.oldest(_AT_ONCE), entries, timeout)
        snapshot, shared = Snapshot(), self._store.remote
        unread = shared
        try:
            snapshot = snapshot if shared else self._store.read(wanted_by(entries))
        except StoreError as error:
            unread = isinstance(error, StoreBusyError)  # a damaged file has nothing more to give
        return self._backlog.defer(entries, snapshot, unread=unread, shared=shared)

    def _check_writable(self) -> None:
        if not self._backlog:
            self._retries.write(self._store.touch, retries.THOROUGH)
        while self._backlog:
            self._catch_up(retries.THOROUGH)

    def _catch_up(self, timeout: retries.Timeout, leave: int = 0) -> bool:
        """Write some of the backlog. Return True once no more than `leave` sends wait."""
        if self._backlog and (self._retries.is_locked or self._retries.fault):
            self._retries.write(self._store.touch, timeout)  # cheaper to fail than a batch
        until = time.monotonic() + _CATCH_UP_SECONDS
        while len(self._backlog) > leave and time.monotonic() < until:
            self._write(self._backlog.oldest(_AT_ONCE), (), timeout)
        return len(self._backlog) <= leave

    def _write(
        self,
        waited: Sequence[Entry],
        fresh: Sequence[Entry],
        timeout: retries.Timeout,
        deadline: float = math.inf,
        wanted: Selection | None = None,
    ) -> list[Receipt]:
        """Run one transaction, which also restores what the store has lost of its snapshot.

        Returns the receipts for the `fresh` entries.
        """
        entries, cache = [*waited, *fresh], self._cache
        needed = wanted or wanted_by(entries)

        def rule(snapshot: Snapshot) -> tuple[list[Receipt], bool, set[SessionKey]]:
            sessions, totals = (
                cache.lost_sessions(snapshot, needed),
                cache.lost_totals(snapshot, needed),
            )
            snapshot.sessions |= sessions
            snapshot.changes.sessions |= sessions
            snapshot.changes.totals.added |= {cell: [figures] for cell, figures in totals.items()}
            posting = Posting(snapshot, self._owner, {*self._restored, *sessions})
            receipts = [posting.post(entry) for entry in entries]
            return receipts, bool(sessions or totals), posting.restored

        receipts, restored, self._restored = self._update(needed, rule, timeout, deadline)
        if restored and self._store.remote:
            warn_once("restored", _RESTORED)
        for entry, receipt in zip(waited, receipts, strict=False):
            if isinstance(entry, Closing):
                self._note_recovery(entry, receipt)
            self._backlog.remove(entry.send_id)
        self._until_pruning -= sum(isinstance(entry, Closing) for entry in entries)
        return receipts[len(waited) :]

    def _update(
        self,
        wanted: Selection,
        rule: Callable[[Snapshot], T],
        timeout: retries.Timeout,
        deadline: float,
    ) -> T:
        update = partial(self._store.update, self._owner, wanted, rule)
        snapshot, result = self._retries.write(update, timeout, deadline)
        self._written_at = time.monotonic()
        self._cache.remember(snapshot, wanted, self._owner)
        return result

    def _note_recovery(self, entry: Closing, receipt: Receipt) -> None:
        if answer := self._backlog.answer(entry.send_id):
            # If the send was lost, its adopter exports whatever else it cost.
            settlement = receipt.settlement or answer
            left_out = max(0, (settlement.cost or 0) - (answer.cost or 0))
            row, spent = entry.row.settled(settlement), settlement.session.spent
            self._recovered.append(WrittenLate(entry.send_id, row, left_out, spent))

    def _adopt(self, limit: int, turn: str | None) -> list[Orphan]:
        if turn is not None or not self._adopting:
            found = self._retries.read(self._store.orphans)
            if self._store.remote and self._retries.was_faulty_within(store.LEASE_SECONDS / 3):
                self.failure = self._retries.fault
                return []  # live owners could not renew their leases either
            chosen = (
                (send_id, it.owner)
                for send_id, it in found.items()
                if it.owner != self._owner
                and (self.may_adopt(it.endpoint) if turn is None else send_id == turn)
            )
            self._adopting = dict(islice(chosen, limit))
        if not (orphans := self._adopting):
            return []

        def rule(snapshot: Snapshot) -> dict[str, StoredSend]:
            posting, as_watcher = Posting(snapshot, self._owner), turn is not None
            sends = {it: posting.adopt(it, by, as_watcher=as_watcher) for it, by in orphans.items()}
            return {send_id: send for send_id, send in sends.items() if send}

        ours = self._update(Selection(tuple(orphans)), rule, retries.THOROUGH, math.inf)
        charges = self._retries.read(lambda: self._store.charges_of(list(ours)))
        self._adopting = {}
        return [
            Orphan(
                *(send_id, it.row, it.notes, it.accounts, tuple(charges[send_id])),
                *(it.progress, it.settlement, it.destination if turn is None else self.destination),
            )
            for send_id, it in sorted(ours.items(), key=lambda item: item[1].row.ended_ns)
        ]


_RESTORED = (
    "Redis has less than this process has seen in it, as after a restart. The budgets and sessions"
    " that this process knows are restored, but reports lack the lost sends. Turn on persistence"
)
