"""Reads a SQLite database that another program owns, and writes nothing beside it.

A plain read-only connection creates a `-wal` and a `-shm` file, and writes to the second. So a
database with no log is read as a plain file, and one with a log is read with a read-only index.
Only the second way takes a lock: SQLite's shared lock, for which no writer waits.
"""

import errno
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from agent_spend._base.json_lines import size

T = TypeVar("T")

_ATTEMPTS = 4
_PAUSE_SECONDS = 0.05


def read_sqlite(path: Path, use: Callable[[sqlite3.Connection], T], seconds: float) -> T:
    """Call `use` on one state of the database, and again if its owner starts or exits meanwhile.

    This raises `OSError`, also after `seconds`.
    """
    deadline, problem = time.monotonic() + seconds, "it keeps changing"
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt * _PAUSE_SECONDS)
        before, at_rest = _version(path), not size(path.with_name(f"{path.name}-wal"))
        uri = f"{path.absolute().as_uri()}?mode=ro&{'immutable' if at_rest else 'readonly_shm'}=1"
        try:
            with closing(sqlite3.connect(uri, timeout=seconds, uri=True)) as database:
                database.text_factory = lambda raw: raw.decode(errors="replace")
                database.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
                database.execute("BEGIN")
                found = use(database)
            if not at_rest or _version(path) == before:
                return found
        except sqlite3.Error as error:
            problem = str(error)
        if time.monotonic() > deadline:
            break
    raise OSError(errno.EIO, problem, str(path))


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
