"""Lets a caller wait for the worker: a thread blocks, and a task on asyncio or trio awaits."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

PATIENCE_SECONDS = 10.0
"""The longest that anyone waits. The work is still done, only later."""


class Ticket:
    """Tells one caller that the worker has done, and recorded, all the jobs ahead of it."""

    def __init__(self) -> None:
        self.done = False
        self._wake: Callable[[], object] | None = None

    def resolve(self) -> None:
        self.done = True
        if self._wake is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._wake()

    def block(self, seconds: float) -> bool:
        lock = held_lock()
        self._wake = lock.release
        return self.done or lock.acquire(timeout=seconds)

    async def sleep(self) -> None:
        if (loop := _asyncio_loop()) is not None:
            await self._on_asyncio(loop)
        elif _in_trio():
            await self._on_trio(sys.modules["trio"])
        else:
            self.block(PATIENCE_SECONDS)

    async def _on_asyncio(self, loop: Any) -> None:
        future = loop.create_future()

        def finish() -> None:
            if not future.done():
                future.set_result(None)

        self._wake = lambda: loop.call_soon_threadsafe(finish)
        timer = loop.call_later(PATIENCE_SECONDS, finish)
        try:
            if not self.done:
                await future
        finally:
            timer.cancel()

    async def _on_trio(self, trio: Any) -> None:
        event, token = trio.Event(), trio.lowlevel.current_trio_token()
        self._wake = lambda: token.run_sync_soon(event.set)
        with trio.move_on_after(PATIENCE_SECONDS) as scope:
            scope.shield = True  # a cancellation here would lose the caller's result
            if not self.done:
                await event.wait()


def held_lock() -> threading.Lock:
    """Return a new lock to sleep on. Any thread can wake the sleeper by releasing it."""
    lock = threading.Lock()
    lock.acquire()
    return lock


def on_event_loop() -> bool:
    return _asyncio_loop() is not None or _in_trio()


def _asyncio_loop() -> Any:
    with suppress(KeyError, AttributeError, RuntimeError):
        return sys.modules["asyncio"].get_running_loop()
    return None


def _in_trio() -> bool:
    with suppress(KeyError, AttributeError, RuntimeError):
        return sys.modules["trio"].lowlevel.current_task() is not None
    return False
