"""A ledger in a SQLite file that several processes share.

A send is one transaction on the write-ahead log, which survives SIGKILL and needs no disk flush.
Flushing and pruning are slow, so they run on a thread with a connection of its own.
"""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from agent_spend._accounting.record import Labels
from agent_spend._accounting.totals import Session, Settlement, settle
from agent_spend._ledger.store import (
    RETENTION_DAYS,
    RETENTION_SENDS,
    Entry,
    Row,
    StoreBusyError,
    StoreError,
)

FORMAT_VERSION = 1
_APPLICATION_ID = 0x41535044  # "ASPD"
_SENDS_PER_UPKEEP = 1000

_SCHEMA = (
    """CREATE TABLE sessions (
        runtime TEXT NOT NULL, id TEXT NOT NULL, last_send INTEGER NOT NULL,
        spent INTEGER NOT NULL, total INTEGER, credit INTEGER NOT NULL,
        credit_estimated INTEGER NOT NULL, memo TEXT,
        PRIMARY KEY (runtime, id)
    ) WITHOUT ROWID""",
    """CREATE TABLE sends (
        id INTEGER PRIMARY KEY, ended_ns INTEGER NOT NULL, runtime TEXT NOT NULL, session_id TEXT,
        phase TEXT, labels TEXT NOT NULL, weights TEXT NOT NULL, outcome TEXT NOT NULL,
        unprompted INTEGER NOT NULL, reason TEXT, estimated INTEGER NOT NULL, cost INTEGER
    )""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class SqliteStore:
    """Never waits for a lock: it raises `StoreBusyError`, and the caller may try again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._db: sqlite3.Connection | None = None
        self._upkeep: threading.Thread | None = None

    def book(self, entry: Entry) -> Settlement:
        row = entry.row
        try:
            db = self._db or self._connect()
            with db:
                db.execute("BEGIN IMMEDIATE")
                before = _session(db, row.runtime, row.session_id) if row.session_id else None
                settlement = settle(before, entry.claim)
                send_id = db.execute(
                    "INSERT INTO sends VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    _encode(row.settled(settlement)),
                ).lastrowid
                if row.session_id:
                    db.execute(
                        "REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                        (row.runtime, row.session_id, send_id, *settlement.session),
                    )
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error
        if send_id and send_id % _SENDS_PER_UPKEEP == 0:
            self._start_upkeep()
        return settlement

    def session(self, runtime: str, session_id: str) -> Session | None:
        try:
            return _session(self._db or self._connect(), runtime, session_id)
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error

    def history(self, since_ns: int, until_ns: int) -> Iterator[Row]:
        try:
            rows = (self._db or self._connect()).execute(
                "SELECT * FROM sends WHERE ended_ns >= ? AND ended_ns < ?", (since_ns, until_ns)
            )
            yield from map(_decode, rows)
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error

    def close(self) -> None:
        if self._upkeep is not None:
            self._upkeep.join()
        db, self._db = self._db, None
        if db is not None:
            db.close()

    def _failure(self, error: Exception) -> StoreError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        kind = StoreBusyError if code == sqlite3.SQLITE_BUSY else StoreError
        return kind(f"{self.path}: {error}")

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            if self._is_empty(db):
                self._create(db)
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA wal_autocheckpoint = 0")
        except BaseException:
            db.close()
            raise
        self._db = db
        return db

    def _is_empty(self, db: sqlite3.Connection) -> bool:
        """Refuses, before anything is written, a file that is not a ledger of our format."""
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION_ID:
            raise StoreError(f"{self.path}: another program's database")
        if version > FORMAT_VERSION:
            raise StoreError(f"{self.path}: format {version} needs a newer agent-spend")
        return not tables

    def _create(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA synchronous = OFF")  # an empty ledger has nothing to lose
        db.execute("PRAGMA journal_mode = WAL")
        with db:
            db.execute("BEGIN IMMEDIATE")
            if self._is_empty(db):
                for statement in _SCHEMA:
                    db.execute(statement)

    def _start_upkeep(self) -> None:
        if self._upkeep is None or not self._upkeep.is_alive():
            upkeep = threading.Thread(target=self._keep_up, name="agent-spend-upkeep", daemon=True)
            with suppress(RuntimeError):  # no new threads while the interpreter exits
                upkeep.start()
                self._upkeep = upkeep

    def _keep_up(self) -> None:
        """Move the log into the file and drop what is past retention. A failure waits its turn."""
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(self.path, timeout=0.2, isolation_level=None)) as db,
        ):
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # the bulk, while sends go on
            db.execute("PRAGMA wal_checkpoint(RESTART)")  # the rest, so that the log starts over
            _prune(db)


def _prune(db: sqlite3.Connection) -> None:
    oldest_ns = time.time_ns() - RETENTION_DAYS * 86_400 * 10**9
    (first_kept,) = db.execute(
        "SELECT max((SELECT max(id) FROM sends) - ? + 1,"
        " (SELECT id FROM sends WHERE ended_ns >= ? ORDER BY id LIMIT 1))",
        (RETENTION_SENDS, oldest_ns),
    ).fetchone()
    with db:
        db.execute("BEGIN IMMEDIATE")
        db.execute(
            "DELETE FROM sessions WHERE last_send < ?1"
            " AND (runtime, id) IN (SELECT runtime, session_id FROM sends WHERE id < ?1)",
            (first_kept,),
        )
        db.execute("DELETE FROM sends WHERE id < ?", (first_kept,))


def _session(db: sqlite3.Connection, runtime: str, session_id: str) -> Session | None:
    found = db.execute(
        "SELECT spent, total, credit, credit_estimated, memo FROM sessions"
        " WHERE runtime = ? AND id = ?",
        (runtime, session_id),
    ).fetchone()
    return found and Session(found[0], found[1], found[2], bool(found[3]), found[4])


@lru_cache(maxsize=1024)
def _to_json(pairs: tuple[tuple[str, str | int], ...]) -> str:
    return json.dumps(dict(pairs), separators=(",", ":"))


@lru_cache(maxsize=4096)
def _from_json(encoded: str) -> Any:
    return json.loads(encoded)


@lru_cache(maxsize=4096)
def _labels(encoded: str) -> Labels:
    return tuple(json.loads(encoded).items())


def _encode(row: Row) -> tuple[object, ...]:
    return (*row[:4], _to_json(row.labels), _to_json(tuple(row.weights.items())), *row[6:])


def _decode(found: tuple[Any, ...]) -> Row:
    _, ended_ns, runtime, session, phase, labels, weights, outcome, unprompted, *rest = found
    reason, estimated, cost = rest
    return Row(
        ended_ns,
        runtime,
        session,
        phase,
        _labels(labels),
        _from_json(weights),
        outcome,
        bool(unprompted),
        reason,
        bool(estimated),
        cost,
    )
