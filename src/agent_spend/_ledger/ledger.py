"""Books sends whatever state the store is in, without holding up the program."""

import sys
import threading
import time
from collections import Counter, deque
from contextlib import suppress

from agent_spend._accounting.totals import Claim, Session, Settlement, settle
from agent_spend._guard import guarded, warn_once
from agent_spend._ledger.memory import MemoryStore
from agent_spend._ledger.store import Entry, Store, StoreBusyError, StoreError

_LOOP_PATIENCE = 0.002
_THREAD_PATIENCE = 0.5
_CLOSE_PATIENCE = 0.5
_QUIET_SECONDS = 1.0  # a lock held for less is ordinary contention, not worth a warning
_MAX_BACKLOG = 10_000
_MIRRORED_SESSIONS = 10_000


class Ledger:
    """A store, a mirror of its recent sessions, and a backlog of what it could not take yet."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._mirror = MemoryStore(_MIRRORED_SESSIONS, max_sends=0)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._backlog: deque[Entry] = deque()
        self._waiting: Counter[tuple[str, str | None]] = Counter()
        self._broken = False
        self._catching_up = False

    def book(self, entry: Entry) -> Settlement:
        """Settle a send's claim. If the store fails, that is done in memory and written later."""
        row = entry.row
        deadline = None
        while True:
            with self._lock:
                if self._broken or (row.runtime, row.session_id) in self._waiting:
                    return self._book_later(entry)
                try:
                    settlement = self._store.book(entry)
                except StoreBusyError:
                    deadline = deadline or time.monotonic() + _patience()
                    if self._backlog or time.monotonic() >= deadline:
                        return self._book_later(entry)
                except StoreError as error:
                    self._broken = True
                    _warn(error)
                    return self._book_later(entry)
                else:
                    if row.session_id:
                        self._mirror.remember(row.runtime, row.session_id, settlement.session)
                    return settlement
            time.sleep(0.0002)

    def session(self, runtime: str, session_id: str) -> Session | None:
        with self._lock:
            if (runtime, session_id) not in self._waiting:
                with suppress(StoreError):  # a locked or read-only store can still be read
                    if (found := self._store.session(runtime, session_id)) is not None:
                        return found
            return self._mirror.session(runtime, session_id)

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_PATIENCE
        while self._backlog:
            try:
                self._write_oldest()
            except StoreError as error:
                if not isinstance(error, StoreBusyError) or time.monotonic() >= deadline:
                    _warn(error)
                    break
                time.sleep(0.001)
        with self._lock:
            self._backlog.clear()
            self._waiting.clear()
            self._store.close()

    def before_fork(self) -> None:
        """A connection must not cross a fork, so each side opens its own afterwards."""
        self._lock.acquire()
        self._store.close()

    def after_fork(self, *, child: bool) -> None:
        if child:
            self._start_afresh()  # the backlog is the parent's to write
        else:
            self._lock.release()

    def _book_later(self, entry: Entry) -> Settlement:
        row, claim = entry
        before = self.session(row.runtime, row.session_id) if row.session_id else None
        settlement = settle(before, claim)
        if row.session_id:
            self._mirror.remember(row.runtime, row.session_id, settlement.session)
        # The store is to record what was exported, so the cost is not worked out a second time.
        fixed = Claim(
            own=settlement.cost,
            last=claim.last,
            credit=claim.credit if claim.last is None else settlement.session.credit,
            credit_estimated=settlement.session.credit_estimated,
            resumed=claim.resumed,
            memo=claim.memo,
        )
        if len(self._backlog) >= _MAX_BACKLOG:
            self._drop_oldest()
        self._backlog.append(Entry(row.settled(settlement), fixed))
        self._waiting[row.runtime, row.session_id] += 1
        if not self._catching_up:
            thread = threading.Thread(target=self._catch_up, name="agent-spend-ledger", daemon=True)
            with suppress(RuntimeError):  # no new threads while the interpreter exits
                thread.start()
                self._catching_up = True
        return settlement

    @guarded
    def _catch_up(self) -> None:
        last_success = time.monotonic()
        while True:
            with self._lock:
                if not self._backlog:
                    self._catching_up = False
                    return
            try:
                self._write_oldest()
                last_success = time.monotonic()
            except StoreError as error:
                stuck_for = time.monotonic() - last_success
                if stuck_for > _QUIET_SECONDS:
                    _warn(error)
                time.sleep(min(1.0, 0.001 + stuck_for / 4))

    def _write_oldest(self) -> None:
        with self._lock:
            if self._backlog:
                self._store.book(self._backlog[0])
                self._drop_oldest()
                self._broken = False

    def _drop_oldest(self) -> None:
        row = self._backlog.popleft().row
        key = row.runtime, row.session_id
        self._waiting[key] -= 1
        if not self._waiting[key]:
            del self._waiting[key]


def _warn(error: StoreError) -> None:
    warn_once("ledger", "the ledger cannot be written (%s); going on in memory", error)


def _patience() -> float:
    """How long this thread may wait for a lock."""
    if asyncio := sys.modules.get("asyncio"):
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return _LOOP_PATIENCE
    if trio := sys.modules.get("trio"):
        with suppress(RuntimeError):
            trio.lowlevel.current_task()
            return _LOOP_PATIENCE
    return _THREAD_PATIENCE
