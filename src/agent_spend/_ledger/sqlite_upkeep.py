"""Flushes and prunes a SQLite ledger. That is slow, so it has its own thread and connection."""

import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from agent_spend._ledger.store import RETENTION_DAYS, RETENTION_SENDS

SENDS_PER_UPKEEP = 1000
LOG_BYTES = 16 * 2**20
"""A write-ahead log that grew past this, behind a slow reader, is cut back when it starts over."""

_PRUNED_AT_ONCE = 5 * SENDS_PER_UPKEEP  # sends wait while rows are dropped


class Upkeep:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            thread = threading.Thread(target=self._run, name="agent-spend-upkeep", daemon=True)
            with suppress(RuntimeError):  # no new threads while the interpreter exits
                thread.start()
                self._thread = thread

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        """What fails is left for the next time."""
        uri = f"{self._path.as_uri()}?mode=rw"  # a ledger that was moved aside is not made again
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(uri, uri=True, timeout=0.2, isolation_level=None)) as db,
        ):
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # the bulk, while sends go on
            _restart_log(db)
            with db:
                db.execute("BEGIN IMMEDIATE")
                _prune(db)


def _restart_log(db: sqlite3.Connection) -> None:
    """Asks often and waits briefly: busy writers starve a checkpoint that backs off."""
    deadline = time.monotonic() + 0.2
    db.execute("PRAGMA busy_timeout = 2")
    while db.execute("PRAGMA wal_checkpoint(RESTART)").fetchone()[0]:
        if time.monotonic() > deadline:
            break
        time.sleep(0.001)
    db.execute("PRAGMA busy_timeout = 200")


def _prune(db: sqlite3.Connection) -> None:
    now = time.time()
    oldest, newest = db.execute(
        "SELECT (SELECT min(id) FROM sends), (SELECT max(id) FROM sends)"
    ).fetchone()
    if oldest is None:
        return
    furthest = min(newest, oldest + _PRUNED_AT_ONCE)  # the newest stays, so that ids go on rising
    (first_recent,) = db.execute(
        "SELECT coalesce((SELECT id FROM sends WHERE id < ?1 AND ended_ns >= ?2 ORDER BY id), ?1)",
        (furthest, int(now - RETENTION_DAYS * 86_400) * 10**9),
    ).fetchone()
    first_kept = max(first_recent, min(furthest, newest - RETENTION_SENDS + 1))
    db.execute(
        "DELETE FROM sessions WHERE last_send < ?1"
        " AND (runtime, id) IN (SELECT runtime, session_id FROM sends WHERE id < ?1)",
        (first_kept,),
    )
    db.execute("DELETE FROM sends WHERE id < ?", (first_kept,))
    db.execute("DELETE FROM accounts WHERE expires_s < ?", (now,))
    # The write that starts a log flushes the disk. Make one here, so that it is not a send's.
    (version,) = db.execute("PRAGMA user_version").fetchone()
    db.execute(f"PRAGMA user_version = {version}")
