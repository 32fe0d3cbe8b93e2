"""Decides how long to wait for a store, and when to try a failed one again."""

import math
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from agent_spend._base.guard import warn_once
from agent_spend._ledger.store import Store, StoreBusyError, StoreError

T = TypeVar("T")

RETRY_SECONDS = 0.5
_QUIET_SECONDS = 1.0  # a lock held for less is ordinary contention, not worth a warning


class Patience(NamedTuple):
    """Seconds to wait for a busy store."""

    stalled: float
    """While nobody gets a write through."""
    in_all: float


NONE = Patience(0, 0)
BRIEF = Patience(0.005, 0.005)
FIRST = Patience(0.5, 0.5)
THOROUGH = Patience(2, 5)
AT_EXIT = Patience(3, math.inf)


class Health:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.fault: StoreError | None = None
        """Why the last write failed, unless it only met a lock."""
        self.stuck = False
        """A lock has outlasted a full wait, and nothing has been written since."""
        self._locked: tuple[float, object] | None = None  # since when, and at what progress
        self._retry_at = 0.0
        self._recovered_at = -math.inf
        self._probe: threading.Thread | None = None
        self._answers = threading.Event()
        self._jitter = random.Random()

    @property
    def resting(self) -> bool:
        """Says whether a server has failed. It is not called until a probe has reached it."""
        return self.fault is not None and self._store.remote and not self._answers.is_set()

    def was_faulty_within(self, seconds: float) -> bool:
        return self.fault is not None or time.monotonic() - self._recovered_at < seconds

    def read(self, reading: Callable[[], T]) -> T:
        """Reads, also after a failed write: a file that cannot be written can often be read."""
        if self.fault is not None and self.resting:
            raise StoreError(str(self.fault))
        try:
            return self._patiently(reading, NONE if self.stuck else FIRST, math.inf)
        except StoreBusyError:
            self.stuck = True
            raise
        except StoreError as error:
            self._fail(error)
            raise

    def write(self, writing: Callable[[], T], patience: Patience, deadline: float = math.inf) -> T:
        last_chance = patience is AT_EXIT
        if self.fault is not None and self.resting and not last_chance:
            raise StoreError(str(self.fault))
        waited = self.stuck and not self._moves() and self._locked_for() >= patience.stalled
        if waited and not last_chance:
            patience = NONE
        try:
            result = self._patiently(writing, patience, deadline)
        except StoreBusyError as error:
            self.stuck |= patience.stalled >= FIRST.stalled
            if not self._moves() and self._locked_for() > _QUIET_SECONDS:
                _warn(error)
            raise
        except StoreError as error:
            self._fail(error)
            raise
        if self.fault is not None:
            self._recovered_at = time.monotonic()
        self.fault, self.stuck, self._locked = None, False, None
        return result

    def worth_trying(self) -> bool:
        """Says whether to try a write that nobody waits for. It may start a probe."""
        if self.fault is None or (self._store.remote and not self.resting):
            return True
        if time.monotonic() < self._retry_at or (self._probe and self._probe.is_alive()):
            return False
        self._retry_at = time.monotonic() + RETRY_SECONDS
        if self._store.remote:
            self._probe = threading.Thread(target=self._ask, name="agent-spend-probe", daemon=True)
            with suppress(RuntimeError):  # no new threads while the interpreter exits
                self._probe.start()
        return not self._store.remote

    def _ask(self) -> None:
        with suppress(StoreError):
            self._store.touch()
            self._answers.set()

    def _fail(self, error: StoreError) -> None:
        self.fault = error
        self._answers.clear()
        _warn(error)

    def _patiently(self, action: Callable[[], T], patience: Patience, deadline: float) -> T:
        began, pause = time.monotonic(), 0.0005
        if self._store.remote and patience is FIRST:
            patience = THOROUGH  # it has no lock to wait for, only a turn among those who succeed
        while True:
            try:
                return action()
            except StoreBusyError:
                self._moves()
                now = time.monotonic()
                stalled = min(now - began, self._locked_for()) >= patience.stalled
                if stalled or now >= min(deadline, began + patience.in_all):
                    raise
            time.sleep(pause * self._jitter.random())
            pause = min(2 * pause, 0.01)

    def _moves(self) -> bool:
        """Says whether anyone has written since the last call."""
        progress = self._locked and self._locked[1]
        with suppress(StoreError):
            progress = self._store.progress()
        moved = self._locked is not None and progress != self._locked[1]
        if moved or self._locked is None:
            self._locked = time.monotonic(), progress
        return moved

    def _locked_for(self) -> float:
        return time.monotonic() - self._locked[0] if self._locked else 0


def _warn(error: StoreError) -> None:
    warn_once("ledger", "the ledger cannot be written (%s); going on in memory", str(error))
