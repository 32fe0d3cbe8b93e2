"""A ledger in a SQLite file that several processes share.

A batch is one transaction on the write-ahead log, which survives SIGKILL and needs no disk flush.
"""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from agent_spend._ledger import owners, retention, sqlite_pruning, sqlite_rows
from agent_spend._ledger.encoding import kept_from, row_from, storable
from agent_spend._ledger.entries import Open, Row
from agent_spend._ledger.page import Credit, Page, Wanted
from agent_spend._ledger.sqlite_file import FORMAT_VERSION, SqliteFile, is_busy
from agent_spend._ledger.store import COSTS, StoreBusyError, StoreError, Values
from agent_spend._model.events import Numbered

T = TypeVar("T")

ROWS_PER_PRUNING = 1000
TRIAL_BYTES = 128 * 1024
_SCANNED_AT_ONCE = 20_000
# SQLite checks the structure of its pages but not the values on them, hence all but the first two.
_FAULTS = (sqlite3.Error, OSError, TypeError, ValueError, OverflowError, LookupError)
_TOUCH = (
    "INSERT INTO marks VALUES ('touched', 1) ON CONFLICT (name) DO UPDATE SET value = value + 1"
)


class SqliteStore:
    remote = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.leased = owners.LEASED
        self.untidy = False
        self._file = SqliteFile(path)
        self._owners = owners.Owners(path)
        self._owned: tuple[int, int] | None = None  # the file that the owners are alive beside

    def read(self, wanted: Wanted) -> Page:
        with self._reading() as db:
            return sqlite_rows.read_page(db, wanted, has_journal=self._is_new) if db else Page()

    def update(self, owner: str, wanted: Wanted, rule: Callable[[Page], T]) -> T:
        with self._writing(owner) as db:
            page = sqlite_rows.read_page(db, wanted)
            result = rule(page)
            sqlite_pruning.remember_retention(db)
            newest_send, newest_charge = sqlite_rows.write_changes(db, page.changes)
            # Going by the file's own counts, it is pruned even if each process writes only once.
            self._note_growth(newest_send, len(page.changes.rows))
            self._note_growth(newest_charge, len(page.changes.charges))
        return result

    def touch(self, owner: str | None = None) -> None:
        with self._writing(owner) as db:
            db.execute(_TOUCH)

    def try_writing(self) -> bool:
        """Writes some pages to the log and takes them back. False if there is no ledger."""
        with self._reading(briefly=False) as db:
            if db:
                db.execute("PRAGMA cache_size = 1")  # so that they reach the disk with no commit
                db.execute("BEGIN IMMEDIATE")
                try:
                    db.execute(f"CREATE TABLE trial AS SELECT zeroblob({TRIAL_BYTES})")
                finally:
                    db.rollback()
            return db is not None

    def progress(self) -> object:
        with self._reading() as db:
            return db and db.execute("PRAGMA data_version").fetchone()

    def spent(self, accounts: Sequence[str]) -> list[int | None]:
        query = "SELECT max(0, spent) FROM accounts WHERE name = ?"
        with self._reading() as db:
            found = (db and db.execute(query, (storable(name),)).fetchone() for name in accounts)
            return [int(row[0]) if isinstance(row, tuple) else None for row in found]

    def start_accounts(self, amounts: Mapping[str, Credit]) -> None:
        with self._writing() as db:
            sqlite_rows.start_accounts(db, amounts)

    def costs_after(self, cursor: int | None, since_ns: int) -> tuple[int | None, list[Values]]:
        where = "id > ? AND id <= ? AND ended_ns >= ?"
        with self._reading() as db:
            if db is None:
                return cursor, []
            oldest, newest = db.execute(sqlite_rows.ID_RANGE).fetchone()
            if newest is None or newest <= (cursor or 0):
                return cursor, []
            after = max(cursor or 0, oldest - 1)
            last = min(newest, after + _SCANNED_AT_ONCE)
            return last, list(self._select(db, COSTS, where, after, last, since_ns))

    def orphans(self, limit: int) -> dict[str, str]:
        with self._reading() as db:
            if db is None or not self._is_new:
                return {}
            # In this order, since an owner takes its lock before it writes.
            pending = db.execute("SELECT send_id, owner FROM journal WHERE pending").fetchall()
            alive = self._owners.alive()
        return dict(islice((pair for pair in pending if pair[1] not in alive), limit))

    def charges_of(self, send_ids: Sequence[str]) -> dict[str, list[Numbered]]:
        query = f"SELECT {sqlite_rows.CHARGE_COLUMNS} FROM charges WHERE send_id = ?"
        found: dict[str, list[Numbered]] = {}
        with self._reading() as db:
            for send_id in send_ids:
                rows = db.execute(query, (send_id,)) if db and self._is_new else ()
                booked = map(sqlite_rows.booked_from, rows)
                found[send_id] = [Numbered(place, charge) for _, place, charge in booked]
        return found

    def open_sends(self) -> list[Open]:
        with self._reading(briefly=False) as db:
            if db is None or not self._is_new:
                return []
            pending = db.execute("SELECT send_id, kept FROM journal WHERE pending")
            found = (kept_from(kept).as_open(send_id) for send_id, kept in pending)
            return sorted(filter(None, found), key=attrgetter("started_ns"))

    def history(self, since_ns: int, until_ns: int) -> Iterator[Row]:
        return map(row_from, self.columns(Row._fields, since_ns, until_ns))

    def columns(self, names: Sequence[str], since_ns: int, until_ns: int) -> Iterator[Values]:
        with self._reading(briefly=False) as db:
            if db:
                where = "ended_ns >= ? AND ended_ns < ?"
                yield from self._select(db, names, where, since_ns, until_ns)

    def retention_days(self) -> int:
        with self._reading(briefly=False) as db:
            return retention.days(sqlite_pruning.remembered(db) if db and self._is_new else None)

    def pruned_until(self) -> int | None:
        with self._reading(briefly=False) as db:
            return sqlite_pruning.pruned_until(db, has_marks=self._is_new) if db else None

    def places(self, folder: str) -> dict[str, str]:
        with self._reading() as db:
            query = "SELECT name, place FROM places WHERE folder = ?"
            return dict(db.execute(query, (folder,))) if db and self._is_new else {}

    def keep_places(
        self, folder: str, places: Mapping[str, str | None], *, only_new: bool = False
    ) -> None:
        with self._writing() as db:
            sqlite_rows.keep_places(db, folder, places, only_new=only_new)

    def prune(self) -> None:
        with self._translating():
            db = self._file.for_writing()
            self.untidy = sqlite_pruning.prune(db)
            # Writers that never pause together keep the log from starting over by itself.
            db.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    def resign(self, owner: str) -> None:
        self._owners.resign(owner)

    def close(self) -> None:
        self._file.close()

    @property
    def _is_new(self) -> bool:
        """A file is read in the format that it has. Only writing upgrades it."""
        return self._file.version == FORMAT_VERSION

    def _select(
        self, db: sqlite3.Connection, names: Sequence[str], where: str, *bounds: int
    ) -> Iterator[Values]:
        return sqlite_rows.select(db, names, where, bounds, has_details=self._is_new)

    def _note_growth(self, newest: int, added: int) -> None:
        self.untidy |= newest // ROWS_PER_PRUNING != (newest - added) // ROWS_PER_PRUNING

    @contextmanager
    def _writing(self, owner: str | None = None) -> Iterator[sqlite3.Connection]:
        with self._translating():
            db = self._file.for_writing()
            if self._owned != self._file.identity:
                self._owned = self._file.identity
                self._owners.forget()
            if owner is not None:
                self._owners.keep_alive(owner)
            with db:
                db.execute("BEGIN IMMEDIATE")
                yield db

    @contextmanager
    def _reading(self, *, briefly: bool = True) -> Iterator[sqlite3.Connection | None]:
        with self._translating(), self._file.for_reading(briefly=briefly) as db:
            yield db

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except _FAULTS as error:
            if is_busy(error):
                raise StoreBusyError(f"{self.path}: {error}") from error
            self._file.close()  # a connection that was opened read-only stays so
            raise StoreError(f"{self.path}: {error}") from error
