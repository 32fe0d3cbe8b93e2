"""Stores a ledger in a SQLite file that processes share, or in this process's memory.

A batch is one transaction on the write-ahead log, which survives SIGKILL and needs no disk flush.

Many rows go in one statement, and many results come back as one value. Python releases the GIL at
each step, and in a busy program it waits 5 ms to get it back, while it holds the file's lock.
"""

import os
import sqlite3
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from agent_spend._ledger import store
from agent_spend._ledger.owners import Owners
from agent_spend._ledger.store import FORMAT, Address, Fetched, Store, StoreError, Total, Writes
from agent_spend._ledger.totals import Cell, Figures, Sums

TRIAL_BYTES = 128 * 1024
LOG_BYTES = 16 * 2**20
"""A write-ahead log that grew past this, behind a slow reader, is cut back when it starts over."""

_APPLICATION_ID = 0x41535044  # "ASPD"
_ROWS_AT_ONCE = 200
# SQLite checks the structure of its pages but not the values on them, hence all but the first two.
_FAULTS = (sqlite3.Error, OSError, TypeError, ValueError, OverflowError, LookupError)

_FIGURES = ", ".join(Figures._fields)
_SCHEMA = (
    """CREATE TABLE records (
        tbl TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, at_us INTEGER,
        PRIMARY KEY (tbl, key)
    ) WITHOUT ROWID""",
    "CREATE INDEX records_by_time ON records (tbl, at_us) WHERE at_us IS NOT NULL",
    f"""CREATE TABLE totals (
        bucket TEXT NOT NULL, series TEXT NOT NULL,
        {", ".join(f"{name} INTEGER NOT NULL" for name in Figures._fields)},
        PRIMARY KEY (bucket, series)
    ) WITHOUT ROWID""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
)
_GET = """SELECT json_group_array(json_array(tbl, key, hex(value)))
    FROM (VALUES %s) CROSS JOIN records ON tbl = column1 AND key = column2"""
_GET_TOTALS = f"""SELECT json_group_array(json_array(bucket, series, json_array({_FIGURES})))
    FROM (VALUES %s) CROSS JOIN totals ON bucket = column1 AND series = column2"""
_TABLE = "SELECT json_group_object(key, hex(value)) FROM records WHERE tbl = ?"
_BUCKET = f"""SELECT json_group_array(json_array(series, json_array({_FIGURES})))
    FROM totals WHERE bucket = ?"""
_PUT = """INSERT INTO records VALUES %s ON CONFLICT (tbl, key) DO UPDATE
    SET value = excluded.value, at_us = excluded.at_us WHERE value != excluded.value"""
_ADD = f"""INSERT INTO totals VALUES %s ON CONFLICT (bucket, series) DO UPDATE
    SET {", ".join(f"{name} = {name} + excluded.{name}" for name in Figures._fields)}"""
_DELETE = "DELETE FROM records WHERE (tbl, key) IN (SELECT * FROM (VALUES %s))"
_EMPTY = "DELETE FROM records WHERE tbl IN (VALUES %s)"
_DELETE_ZEROS = f"""DELETE FROM totals WHERE (bucket, series) IN (SELECT * FROM (VALUES %s))
    AND NOT ({" OR ".join(Figures._fields)})"""


class SqliteStore(Store):
    def __init__(self, path: Path | None, upgrade: Callable[[sqlite3.Connection], None]) -> None:
        """Without a path, the ledger is in memory and lasts as long as this object."""
        self.path, self._upgrade = path, upgrade
        self._db: sqlite3.Connection | None = None
        self._ready = False  # the connection is to a ledger of this format, and is set up
        self._identity: tuple[int, int] | None = None
        self._owners = Owners(path) if path else None
        self._owners_in_memory: set[str] = set()

    def fetch(self, addresses: Sequence[Address], cells: Sequence[Cell] = ()) -> Fetched:
        with self._reading() as db:
            return fetch(db, addresses, cells) if db else Fetched({}, Sums())

    def transact(
        self,
        addresses: Sequence[Address],
        rule: Callable[[Fetched], Writes],
        cells: Sequence[Cell] = (),
        owner: str | None = None,
    ) -> None:
        with self._as_store_errors():
            db = self._connect(create=True)
            assert db is not None
            if owner:
                (self._owners.keep_alive if self._owners else self._owners_in_memory.add)(owner)
            with db:
                db.execute("BEGIN IMMEDIATE")
                write(db, rule(fetch(db, addresses, cells)))

    def tables(self, names: Sequence[str]) -> list[dict[str, bytes]]:
        with self._reading() as db:
            tables = (_json(db.execute(_TABLE, (name,))).items() if db else () for name in names)
            return [{key: bytes.fromhex(value) for key, value in it} for it in tables]

    def scan(self, table: str, since_us: int, until_us: int) -> Iterator[tuple[str, int, bytes]]:
        # A page at a time, so that no transaction stays open while the caller works.
        query = """SELECT key, at_us, value FROM records WHERE tbl = ? AND at_us <= ?
            AND (at_us, key) > (?, ?) ORDER BY at_us, key LIMIT 1000"""
        key, at_us = "", since_us
        while True:
            with self._reading() as db:
                rows = db.execute(query, (table, until_us, at_us, key)).fetchall() if db else []
            if not rows:
                return
            yield from rows
            key, at_us, _ = rows[-1]

    def newest(self, table: str, until_us: int) -> int | None:
        query = "SELECT max(at_us) FROM records WHERE tbl = ? AND at_us <= ?"
        return self._number(query, table, until_us) or None

    def count(self, table: str) -> int:
        return self._number("SELECT count(*) FROM records WHERE tbl = ? AND at_us >= 0", table)

    def buckets(self, names: Sequence[str]) -> list[list[Total]]:
        with self._reading() as db:
            return [_json(db.execute(_BUCKET, (name,))) if db else [] for name in names]

    def dead(self, owners: Collection[str]) -> set[str]:
        with self._as_store_errors():
            return set(owners) - (self._owners.alive() if self._owners else self._owners_in_memory)

    def release(self, owner: str) -> None:
        (self._owners.release if self._owners else self._owners_in_memory.discard)(owner)

    def progress(self) -> object:
        return self._number("PRAGMA data_version")

    def close(self) -> None:
        if self.path is not None and (db := self._db) is not None:
            self._db, self._ready = None, False
            db.close()

    def compact(self) -> None:
        """Start the log over, which writers that never pause together would prevent."""
        with self._as_store_errors():
            if db := self._connect(create=False):
                db.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    def try_writing(self) -> bool:
        """Write some pages to the log and take them back. Return False if there is no ledger."""
        with self._as_store_errors():
            if db := self._connect(create=False):
                db.execute("PRAGMA cache_size = 1")  # so that they reach the disk with no commit
                db.execute("BEGIN IMMEDIATE")
                try:
                    db.execute(f"CREATE TABLE trial AS SELECT zeroblob({TRIAL_BYTES})")
                finally:
                    db.rollback()
            return db is not None

    def _number(self, query: str, *values: object) -> int:
        with self._reading() as db:
            return int(db.execute(query, values).fetchone()[0] or 0) if db else 0

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        """Give a connection that sees one moment of the ledger, or None if there is none yet."""
        with self._as_store_errors():
            try:
                db = self._connect(create=False)
            except sqlite3.OperationalError:
                # It is read-only, or locked whole. With no log, the file itself is complete.
                if self.path is None or self._has("-wal") or self._has("-journal"):
                    raise
                uri = f"{self.path.as_uri()}?immutable=1"
                with closing(sqlite3.connect(uri, uri=True)) as unlocked:
                    if 0 < (version := self._format(unlocked)) < FORMAT:
                        raise  # it has to be upgraded
                    yield unlocked if version else None
                return
            if db is None:
                yield None
                return
            with db:
                db.execute("BEGIN")
                yield db

    @contextmanager
    def _as_store_errors(self) -> Iterator[None]:
        try:
            yield
        except _FAULTS as error:
            # PROTOCOL is a race for the log that was lost too often.
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                raise store.StoreBusyError(f"{self.path}: {error}") from error
            self.close()  # a connection that was opened read-only would stay so
            raise StoreError(f"{self.path or 'memory'}: {error}") from error

    def _connect(self, *, create: bool) -> sqlite3.Connection | None:
        """Open the ledger, and upgrade an old one. It notices if the file has been replaced."""
        if self.path is not None and (identity := _identity(self.path)) != self._identity:
            self.close()
            self._identity = identity
            if self._owners:
                self._owners.release_all()
        if self._ready:
            return self._db
        if self.path is not None and self._identity is None:
            if not create:
                return None
            _create(self.path.resolve())
            self._identity = _identity(self.path)
        db = self._db = self._db or self._open()
        if (version := self._format(db)) < FORMAT:
            if not (version or create):
                return None
            self._make_tables(db)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA wal_autocheckpoint = 2000")
        db.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}")
        self._ready = True
        return db

    def _open(self) -> sqlite3.Connection:
        # SQLite would leave a read-only log beside it, and go on refusing once it is writable.
        if self.path and not os.access(self.path, os.W_OK) and not self._has("-wal"):
            raise sqlite3.OperationalError("the file is read-only")
        uri = f"{self.path.as_uri()}?mode=rw" if self.path else ":memory:"
        return sqlite3.connect(
            uri, timeout=0, uri=True, isolation_level=None, check_same_thread=False
        )

    def _format(self, db: sqlite3.Connection) -> int:
        """Return the file's format, or 0 if it is empty. It refuses a file that is not ours."""
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (tables or application or version) and application != _APPLICATION_ID:
            raise sqlite3.DatabaseError("another program's database")
        if version > FORMAT:
            raise sqlite3.DatabaseError(f"format {version} needs a newer agent-spend")
        return int(version) if tables else 0

    def _make_tables(self, db: sqlite3.Connection) -> None:
        """Make the tables and fill them in one transaction, so that a kill changes nothing."""
        if not self._format(db):
            db.execute("PRAGMA synchronous = OFF")  # an empty ledger has nothing to lose
        with db:
            db.execute("BEGIN IMMEDIATE")
            if (version := self._format(db)) == FORMAT:
                return
            if self.path is not None and not self.path.stat().st_size:
                # The log's index of a ledger that was moved aside may still be in use.
                Path(f"{self.path.resolve()}-shm").unlink(missing_ok=True)
            for statement in _SCHEMA:
                db.execute(statement)
            if version:
                self._upgrade(db)
            db.execute(f"PRAGMA user_version = {FORMAT}")

    def _has(self, suffix: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.path and Path(f"{self.path.resolve()}{suffix}").stat().st_size)
        return False


def fetch(db: sqlite3.Connection, addresses: Sequence[Address], cells: Sequence[Cell]) -> Fetched:
    found = Fetched({}, Sums())
    for table, key, value in chain.from_iterable(map(_json, _run(db, _GET, addresses))):
        found.records[table, key] = bytes.fromhex(value)
    for bucket, series, figures in chain.from_iterable(map(_json, _run(db, _GET_TOTALS, cells))):
        found.totals[bucket, series] = Figures._make(map(int, figures))
    return found


def write(db: sqlite3.Connection, writes: Writes) -> None:
    records, totals = writes.records.items(), writes.totals.items()
    _run(db, _DELETE, [address for address, record in records if record is None])
    _run(db, _EMPTY, list(zip(writes.emptied)))
    _run(db, _PUT, [address + record for address, record in records if record is not None])
    _run(db, _ADD, [cell + figures for cell, figures in totals])
    _run(db, _DELETE_ZEROS, [cell for cell, it in totals if it.open < 0 and not it.cost])


def _run(
    db: sqlite3.Connection, statement: str, rows: Sequence[Sequence[object]]
) -> list[sqlite3.Cursor]:
    batches = (rows[at : at + _ROWS_AT_ONCE] for at in range(0, len(rows), _ROWS_AT_ONCE))
    return [
        db.execute(_with_values(statement, len(it), len(it[0])), list(chain.from_iterable(it)))
        for it in batches
    ]


@lru_cache(maxsize=128)
def _with_values(statement: str, rows: int, width: int) -> str:
    return statement % ",".join([f"({','.join('?' * width)})"] * rows)


def _json(cursor: sqlite3.Cursor) -> Any:
    return msgspec.json.decode(cursor.fetchone()[0])


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        found = path.stat()
        return found.st_dev, found.st_ino
    return None


def _create(path: Path) -> None:
    """Make a private file, unless its folder is set up for a group. SQLite copies the mode."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    for_group = stat.S_ISGID | stat.S_IWGRP
    shared = path.parent.stat().st_mode & (for_group | stat.S_ISVTX) == for_group
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
        if shared:
            path.chmod(0o660)
