"""The engine's way to the ledger: it always gets an answer, whatever state the store is in."""

import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import TypeVar

from agent_spend._base.guard import logger
from agent_spend._base.recent import Recent
from agent_spend._ledger import health, store
from agent_spend._ledger.entries import (
    Account,
    Charged,
    Closing,
    Counted,
    Entry,
    Open,
    Pending,
    Receipt,
    Recovered,
)
from agent_spend._ledger.head_starts import HeadStarts
from agent_spend._ledger.mirror import Mirror
from agent_spend._ledger.page import Credit, Kept, Page, Wanted, wanted_by
from agent_spend._ledger.posting import Posting
from agent_spend._ledger.store import Store, StoreBusyError, StoreError
from agent_spend._model.budgets import money
from agent_spend._model.totals import Session

T = TypeVar("T")

_ENTRIES_AT_ONCE = 500  # others wait for a transaction, and a long one looks like an outage
_SENDS_AT_ONCE = 200
_CATCH_UP_SECONDS = 0.1  # a long backlog is written over several calls


class Ledger:
    """One owner of pending sends. One thread uses it, and gets answers during a fault too."""

    def __init__(self, store: Store) -> None:
        self.failure: StoreError | None = None
        """Why the last `adopt` failed."""
        self._store = store
        self._owner = os.urandom(8).hex()
        self._health = health.Health(store)
        self._mirror = Mirror(self._owner)
        self._backlog = self._mirror.backlog
        self._head_starts = HeadStarts(store)
        self._started: Recent[str, bool] = Recent(10_000)  # accounts that are known to exist
        self._recovered: list[Recovered] = []
        self._adopting: dict[str, str] = {}  # perhaps ours already, but not yet handed over
        self._renewed_at: float | None = None

    @property
    def busy(self) -> bool:
        """`upkeep` has, or will have, something to do."""
        lease = self._store.leased and self._mirror.pending
        unwell = self._health.fault or self._store.untidy
        return bool(self._backlog or self._recovered or lease or unwell)

    @property
    def is_behind(self) -> bool:
        """Some entries wait to be written, so other processes cannot see them yet."""
        return bool(self._backlog)

    def post(self, entries: Sequence[Entry]) -> list[Receipt]:
        """Write the entries in order, or answer from the mirror and write them later."""
        parts = (
            entries[at : at + _ENTRIES_AT_ONCE] for at in range(0, len(entries), _ENTRIES_AT_ONCE)
        )
        return [receipt for part in parts for receipt in self._post(part)]

    def _post(self, entries: Sequence[Entry]) -> list[Receipt]:
        matters = any(isinstance(entry, Charged | Closing | Counted) for entry in entries)
        patience = health.FIRST if matters else health.BRIEF
        with suppress(StoreError):
            if self._catch_up(patience, leave=_SENDS_AT_ONCE):
                return self._write(self._backlog.oldest(_SENDS_AT_ONCE), entries, patience)
        page, blind = Page(), False
        try:
            page = self._store.read(wanted_by(entries)) if not self._store.remote else page
        except StoreError as error:
            blind = isinstance(error, StoreBusyError)  # a damaged file has nothing more to say
        shared = self._store.remote
        return [
            self._mirror.defer(it, page, blind=blind or shared, shared=shared) for it in entries
        ]

    def session(self, runtime: str, session_id: str) -> Session | None:
        """The best that is known of a session, without a bookmark that may be out of date."""
        key = runtime, session_id
        try:
            page = self._health.read(lambda: self._store.read(Wanted(sessions=(key,))))
        except StoreError:
            known = self._mirror.session(key, None)
            return known._replace(saved_state=None) if known and self._store.remote else known
        return self._mirror.session(key, page.sessions.get(key))

    def spent(self, accounts: Sequence[Account], *, prove: bool = False) -> tuple[list[int], bool]:
        """What each account holds, with what waits to be written, and whether that is certain.

        With `prove` it is certain only if the store has just taken a write, and all that waited.
        """
        proven = not prove
        if prove:
            with suppress(StoreError):
                self._prove()
                proven = True
        try:
            if starts := self._health.read(lambda: self._refresh(accounts)):
                self._start_if_spent(starts)
            certain = proven and self._health.fault is None
        except StoreError:
            certain = False
        return [self.last_known(account.name) for account in accounts], certain

    def directly(self, use: Callable[[Store], T]) -> T:
        """For a watcher, whose files can wait out a fault. This alone raises `StoreError`.

        All that waited is written first, so the store has what this process knows.
        """
        if self._backlog or self._health.fault:
            self._prove()
        return self._health.read(lambda: use(self._store))

    def last_known(self, name: str) -> int:
        """What the store last said of an account, and what this process has spent since."""
        return max(0, self._mirror.accounts.get(name, 0) + self._backlog.owed[name])

    def waiting(self, send_id: str) -> bool:
        """Its `Closing` is in the backlog."""
        return self._backlog.answered(send_id) is not None

    def upkeep(self) -> list[Recovered]:
        """Write the backlog, renew the lease and prune a little. Returns what was written late."""
        if self.busy and self._health.worth_trying():
            with suppress(StoreError):
                self._catch_up(health.BRIEF)
                if self._lease_is_due():
                    self._health.write(lambda: self._store.touch(self._owner), health.BRIEF)
                    self._renewed_at = time.monotonic()
                elif self._health.fault:
                    self._health.write(self._store.touch, health.NONE)
                if self._store.untidy:
                    self._health.write(self._store.prune, health.BRIEF)
        recovered, self._recovered = self._recovered, []
        return recovered

    def adopt(self, limit: int = 1000, turn: str | None = None) -> list[Pending]:
        """Take over pending sends of dead owners. If that fails, `failure` says why.

        A watcher names the send of a `turn` that it has found, and gets only that.
        """
        self.failure = None
        try:
            return self._adopt(limit, turn)
        except StoreError as error:
            self.failure = error
            return []

    def let_go(self) -> None:
        """A file's connection must not cross a fork. This stays alive as an owner."""
        if not self._store.remote:
            self._store.close()

    def close(self, deadline: float = math.inf) -> list[Recovered]:
        """Write the backlog by a monotonic deadline, and leave what is pending to an adopter."""
        problem = "there was no time left"
        try:
            while self._backlog:
                self._write(self._backlog.oldest(_SENDS_AT_ONCE), (), health.AT_EXIT, deadline)
                if time.monotonic() >= deadline:
                    break
        except StoreError as error:
            problem = str(error)
        self._give_up(problem)
        if self._renewed_at is not None or not self._store.remote:
            with suppress(StoreError):
                if self._store.untidy and time.monotonic() < deadline and not self._health.fault:
                    self._store.prune()
            with suppress(StoreError):
                if not self._health.resting:
                    self._store.resign(self._owner)
        self._mirror.pending.clear()
        self._store.close()
        recovered, self._recovered = self._recovered, []
        return recovered

    def _prove(self) -> None:
        if not self._backlog:
            self._health.write(self._store.touch, health.THOROUGH)
        while self._backlog:
            self._catch_up(health.THOROUGH)

    def _give_up(self, problem: str) -> None:
        backlog = self._backlog
        backlog.drop_all()
        if count := backlog.dropped_sends:
            logger.warning(
                "agent-spend: %s costing %s could not be written to the ledger (%s), and may be"
                " missing from reports and shared budgets",
                "1 send" if count == 1 else f"{count:,} sends",
                money(backlog.dropped_cost),
                problem,
            )
        backlog.dropped_sends = backlog.dropped_cost = 0

    def _catch_up(self, patience: health.Patience, leave: int = 0) -> bool:
        """True once no more than `leave` sends wait."""
        if self._backlog and (self._health.stuck or self._health.fault):
            self._health.write(self._store.touch, patience)  # cheaper to fail than a batch
        until = time.monotonic() + _CATCH_UP_SECONDS
        while len(self._backlog) > leave and time.monotonic() < until:
            self._write(self._backlog.oldest(_SENDS_AT_ONCE), (), patience)
        return len(self._backlog) <= leave

    def _write(
        self,
        waited: Sequence[Entry],
        fresh: Sequence[Entry],
        patience: health.Patience,
        deadline: float = math.inf,
    ) -> list[Receipt]:
        """One transaction. Returns the receipts for `fresh`."""
        entries = [*waited, *fresh]
        wanted = wanted_by(entries)

        def rule(page: Page) -> tuple[Page, list[Receipt]]:
            posting = Posting(page, self._owner, time.time_ns(), self._mirror.sessions)
            return page, [posting.post(entry) for entry in entries]

        def transact() -> tuple[Page, list[Receipt]]:
            self._start_new_accounts(entries)
            return self._store.update(self._owner, wanted, rule)

        page, receipts = self._health.write(transact, patience, deadline)
        self._renewed_at = time.monotonic()
        for entry, receipt in zip(waited, receipts, strict=False):
            if isinstance(entry, Closing):
                self._note_recovery(entry, receipt)
        self._mirror.written(entries, receipts, page)
        return receipts[len(waited) :]

    def _note_recovery(self, entry: Closing, receipt: Receipt) -> None:
        if answered := self._backlog.answered(entry.send_id):
            # If the send was lost, its adopter exports whatever else it cost.
            settlement = receipt.settlement or answered.settlement
            left_out = max(0, (settlement.cost or 0) - (answered.row.cost or 0))
            row = entry.row.settled(settlement)
            self._recovered.append(
                Recovered(entry.send_id, row, left_out, settlement.session.spent)
            )

    def _refresh(self, accounts: Sequence[Account]) -> dict[str, Credit]:
        """Read accounts into the mirror. Returns what the new ones should start from."""
        starts = {}
        amounts = self._store.spent([account.name for account in accounts])
        for account, amount in zip(accounts, amounts, strict=True):
            if amount is not None:
                self._started.put(account.name, value=True)
            elif account.since_ns is not None:
                starts[account.name] = Credit(self._head_starts.of(account), account.keep_seconds)
            start = starts[account.name].amount if account.name in starts else 0
            self._mirror.accounts.put(account.name, start if amount is None else amount)
        return starts

    def _start_if_spent(self, starts: dict[str, Credit]) -> None:
        """So that the next process need not read the history, if this one's send is refused."""
        if spent := {name: start for name, start in starts.items() if start.amount}:
            with suppress(StoreError):
                self._health.write(lambda: self._store.start_accounts(spent), health.BRIEF)

    def _start_new_accounts(self, entries: Iterable[Entry]) -> None:
        """Nothing counts twice: a send that is charged to an account has made it exist first."""
        new = {
            account.name: account
            for entry in entries
            if isinstance(entry, Open | Closing)
            for account in entry.accounts
            if account.since_ns is not None and account.name not in self._started
        }
        if new and (starts := self._refresh(list(new.values()))):
            self._store.start_accounts(starts)
            for name in starts:
                self._started.put(name, value=True)

    def _lease_is_due(self) -> bool:
        age = time.monotonic() - (self._renewed_at or 0)
        return self._store.leased and bool(self._mirror.pending) and age > store.LEASE_SECONDS / 6

    def _adopt(self, limit: int, turn: str | None) -> list[Pending]:
        if turn is not None or not self._adopting:
            found = self._health.read(lambda: self._store.orphans(limit))
            found = {it: owner for it, owner in found.items() if turn in (None, it)}
            if self._store.leased and self._health.was_faulty_within(store.LEASE_SECONDS / 3):
                self.failure = self._health.fault
                return []  # the living could not renew their leases either
            self._adopting = {it: owner for it, owner in found.items() if owner != self._owner}
        if not (orphans := self._adopting):
            return []

        def rule(page: Page) -> dict[str, Kept]:
            posting = Posting(page, self._owner, time.time_ns(), {})
            adopt = partial(posting.adopt, as_watcher=turn is not None)
            return {it: kept for it, owner in orphans.items() if (kept := adopt(it, owner))}

        wanted = Wanted(sends=tuple(orphans))
        ours = self._health.write(
            lambda: self._store.update(self._owner, wanted, rule), health.THOROUGH
        )
        self._renewed_at = time.monotonic()
        charges = self._health.read(lambda: self._store.charges_of(list(ours)))
        self._adopting = {}
        self._mirror.pending.update((it, kept.as_open(it)) for it, kept in ours.items())
        return [
            Pending(
                send_id=send_id,
                row=kept.row,
                notes=kept.notes,
                accounts=kept.accounts,
                charges=tuple(sorted(charges[send_id], key=attrgetter("place"))),
                mark=kept.mark,
                settlement=kept.settlement,
            )
            for send_id, kept in ours.items()
            if kept.row is not None
        ]
