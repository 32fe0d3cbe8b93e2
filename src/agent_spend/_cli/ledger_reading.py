"""Reads the ledger for a command: waits if it is locked, and suggests a fix if it fails."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from agent_spend._cli import CommandError
from agent_spend._cli.printing import printable
from agent_spend._ledger import open_store
from agent_spend._ledger.store import Store, StoreBusyError, StoreError

T = TypeVar("T")

_LOCK_WAIT_SECONDS = 3


def read(reading: Callable[[Store], T]) -> T:
    """Open the ledger and read it, or raise a `CommandError` that says what to do."""
    with closing(open_store()) as store:
        try:
            return checked(store, lambda: reading(store))
        except StoreError as error:
            problem = f"the ledger cannot be read: {printable(str(error))}"
            raise CommandError(f"{problem}\n{remedy(store, error)}") from error


def retry_while_locked(action: Callable[[], T]) -> T:
    """Call `action`, and try again for a few seconds while the ledger is locked."""
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while True:
        try:
            return action()
        except StoreBusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def checked(store: Store, reading: Callable[[], T]) -> T:
    """Call `reading` with retries, and turn an error from a damaged row into `StoreError`."""
    try:
        return retry_while_locked(reading)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise StoreError(f"{store.path or 'the ledger'}: a row is damaged") from error


def remedy(store: Store, error: StoreError) -> str:
    """Suggest a fix for a ledger that cannot be used."""
    if store.path is None:
        return (
            "Check that the server is up, is no replica and has memory left, and the address and"
            " password in AGENT_SPEND_LEDGER."
        )
    if isinstance(error, StoreBusyError):
        return "Another program holds a lock on it. Close that program, or try again."
    return (
        "Check AGENT_SPEND_LEDGER, that the disk has room, and that you may write to the file and"
        " its folder. If the file is damaged, move it aside: the next send starts a new one."
    )
