"""Decides how long to wait for a store, and when to try a failed one again."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread
from typing import NamedTuple, TypeVar

from agent_spend._base.guard import in_background, warn_once
from agent_spend._ledger.store import Store, StoreBusyError, StoreError

T = TypeVar("T")

RETRY_SECONDS = 0.5
_QUIET_SECONDS = 1.0  # a lock held for less is ordinary contention, not worth a warning


class Timeout(NamedTuple):
    """Seconds to wait for a busy store."""

    stalled: float
    """While nobody gets a write through."""
    in_all: float


NONE = Timeout(0, 0)
BRIEF = Timeout(0.005, 0.005)  # for a write that nobody waits for
FIRST = Timeout(0.5, 0.5)  # for a read, or the first try at writing a send's cost
THOROUGH = Timeout(2, 5)  # where memory cannot answer in the store's place
AT_EXIT = Timeout(3, math.inf)


class Retries:
    """Runs calls to a store, and remembers whether it is locked or down."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.fault: StoreError | None = None
        """Why the last write failed, unless it only met a lock."""
        self.is_locked = False
        """A lock has outlasted a full wait, and nothing has been written since."""
        self._wait: tuple[float, object] | None = None  # since when, and at what progress
        self._retry_at = 0.0
        self._recovered_at = -math.inf
        self._probe: Thread | None = None
        self._answers = Event()

    @property
    def is_down(self) -> bool:
        """Say whether a server has failed. It is not called until a probe has reached it."""
        return self.fault is not None and self._store.remote and not self._answers.is_set()

    def was_faulty_within(self, seconds: float) -> bool:
        return self.fault is not None or time.monotonic() - self._recovered_at < seconds

    def read(self, reading: Callable[[], T]) -> T:
        """Read, also after a failed write: a file that cannot be written can often be read."""
        if self.is_down:
            raise StoreError(str(self.fault))
        try:
            return self._retrying(reading, NONE if self.is_locked else FIRST, math.inf)
        except StoreBusyError:
            self.is_locked = True
            raise
        except StoreError as error:
            self._fail(error)
            raise

    def write(self, writing: Callable[[], T], timeout: Timeout, deadline: float = math.inf) -> T:
        is_last = timeout is AT_EXIT
        if self.is_down and not is_last:
            raise StoreError(str(self.fault))
        is_stalled = self.is_locked and not self._others_write()
        if is_stalled and self._stalled_for() >= timeout.stalled and not is_last:
            timeout = NONE
        try:
            result = self._retrying(writing, timeout, deadline)
        except StoreBusyError as error:
            self.is_locked |= timeout.stalled >= FIRST.stalled
            if not self._others_write() and self._stalled_for() > _QUIET_SECONDS:
                _warn(error)
            raise
        except StoreError as error:
            self._fail(error)
            raise
        if self.fault is not None:
            self._recovered_at = time.monotonic()
        self.fault, self.is_locked, self._wait = None, False, None
        return result

    def may_try(self) -> bool:
        """Say whether to try a write that nobody waits for. It may start a probe."""
        if self.fault is None or (self._store.remote and not self.is_down):
            return True
        if time.monotonic() < self._retry_at or (self._probe and self._probe.is_alive()):
            return False
        self._retry_at = time.monotonic() + RETRY_SECONDS
        if self._store.remote:
            self._probe = in_background(self._probe_server, "agent-spend-probe")
        return not self._store.remote

    def _probe_server(self) -> None:
        with suppress(StoreError):
            self._store.touch()
            self._answers.set()

    def _fail(self, error: StoreError) -> None:
        self.fault = error
        self._answers.clear()
        _warn(error)

    def _retrying(self, action: Callable[[], T], timeout: Timeout, deadline: float) -> T:
        began, pause = time.monotonic(), 0.0005
        if self._store.remote and timeout is FIRST:
            timeout = THOROUGH  # it has no lock to wait for, only a turn among those who succeed
        while True:
            try:
                return action()
            except StoreBusyError:
                self._others_write()
                now = time.monotonic()
                stalled = min(now - began, self._stalled_for()) >= timeout.stalled
                if stalled or now >= min(deadline, began + timeout.in_all):
                    raise
            time.sleep(pause * os.urandom(1)[0] / 256)  # at random, so that rivals fall out of step
            pause = min(2 * pause, 0.01)

    def _others_write(self) -> bool:
        """Say whether anyone has written since the last call."""
        progress = self._wait and self._wait[1]
        with suppress(StoreError):
            progress = self._store.progress()
        moved = self._wait is not None and progress != self._wait[1]
        if moved or self._wait is None:
            self._wait = time.monotonic(), progress
        return moved

    def _stalled_for(self) -> float:
        return time.monotonic() - self._wait[0] if self._wait else 0


def _warn(error: StoreError) -> None:
    warn_once("ledger", "the ledger cannot be written (%s); going on in memory", str(error))
