"""Looks into the ledger without making one."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from agent_spend._ledger.store import Row, Store, StoreBusyError, StoreError

T = TypeVar("T")

END_OF_TIME_NS = 2**63 - 1
_PATIENCE_SECONDS = 3


def file_of(store: Store) -> Path | None:
    """The ledger's file, if it is kept in one."""
    path: Path | None = getattr(store, "path", None)
    return path


def is_unmade(store: Store) -> bool:
    """Whether the ledger is a file that no send has made yet, as any use of the store would."""
    path = file_of(store)
    try:
        return path is not None and path.stat().st_size == 0
    except FileNotFoundError:
        return True
    except OSError as error:
        raise StoreError(f"{path}: {error.strerror}") from error


def read(
    store: Store,
    use: Callable[[Iterator[Row]], T],
    since_ns: int = 0,
    until_ns: int = END_OF_TIME_NS,
) -> T:
    """Hands the rows to `use`, and does so anew if the ledger was locked. Raises `StoreError`."""
    if is_unmade(store):
        return use(iter(()))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return use(store.history(since_ns, until_ns))
        except StoreBusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)
        except (ValueError, TypeError, AttributeError) as error:
            # SQLite checks the structure of its pages, but not the values on them.
            raise StoreError(f"{file_of(store) or 'the ledger'}: a row is damaged") from error


def remedy(store: Store, error: StoreError) -> str:
    """What to do about a ledger that cannot be used."""
    if file_of(store) is None:
        return "Check that the server is up, and the address and password in AGENT_SPEND_LEDGER."
    if isinstance(error, StoreBusyError):
        return "Another program holds a lock on it. Close that program, or try again."
    return (
        "Check AGENT_SPEND_LEDGER, and that you may write to the file and its folder. If the file"
        " is damaged, move it aside: the next send starts a new one."
    )
