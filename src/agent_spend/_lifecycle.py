"""Ends what is open, and gets it exported, when the process exits or is told to."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Protocol

from agent_spend import _ledger, _telemetry
from agent_spend._guard import guarded

FLUSH_SECONDS = 3.0


class Open(Protocol):
    ending_order: int
    """Lower ends first, so that a phase sees the end of what is inside it."""

    def abandon(self) -> None:
        """The process is ending: end now, with what is known."""


_open: dict[Open, None] = {}
_armed = False


class _Busy(threading.local):
    queue: list[Callable[[], object]] | None = None


_busy = _Busy()


def uninterrupted(work: Callable[[], object]) -> None:
    """Do `work` now, or, if this thread is in the midst of such work, straight after that.

    Finalisers and signal handlers run between any two lines, also while we hold a lock.
    """
    if _busy.queue is not None:
        _busy.queue.append(work)
        return
    queue = _busy.queue = [work]
    try:
        while queue:
            queue.pop(0)()
    finally:
        _busy.queue = None
    for late in queue:  # arrived after the loop's last look
        uninterrupted(late)


def track(item: Open) -> None:
    _open[item] = None
    if not _armed:
        _arm()


def release(item: Open) -> bool:
    """True for exactly one caller, and never for what a forked child inherited."""
    return _open.pop(item, False) is None


def end_open() -> None:
    """End every open send and phase, and put the ledger in order."""
    for item in sorted(_open.copy(), key=lambda item: item.ending_order):
        guarded(item.abandon)()
    guarded(_ledger.close)()


def _arm() -> None:
    global _armed
    _armed = True
    # Registered at the first send, after the providers' own handlers, so that it runs before them.
    atexit.unregister(end_open)
    atexit.register(end_open)
    watch_sigterm()
    process = sys.modules.get("multiprocessing.process")
    if process and process.parent_process() is not None:  # such a child runs no atexit handler
        from multiprocessing.util import Finalize

        Finalize(None, _end_and_flush, exitpriority=0)


def rearm() -> None:
    """There may be new providers, whose exit handlers must come after ours."""
    global _armed
    _armed = False


def watch_sigterm() -> None:
    """Take SIGTERM if the program has not. Process 1 ignores it by default, and is left to."""
    if (
        os.environ.get("AGENT_SPEND_SIGTERM", "").strip().lower() not in ("off", "false", "0", "no")
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        and os.getpid() != 1
    ):
        signal.signal(signal.SIGTERM, _on_sigterm)


def unwatch_sigterm() -> None:
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _on_sigterm(signum: int, frame: FrameType | None) -> None:
    # A handler of the program's that calls the one it replaced has its own plan for the signal.
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        uninterrupted(_terminate)


def _terminate() -> None:
    try:
        _end_and_flush()
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


@guarded
def _end_and_flush() -> None:
    """On threads, so that the time limit holds against a dead collector or a held lock."""
    deadline = time.monotonic() + FLUSH_SECONDS
    _run_until(deadline - FLUSH_SECONDS / 2, [end_open])
    providers = _telemetry.current().flushable()
    _run_until(deadline, [p.force_flush for p in providers if hasattr(p, "force_flush")])


def _run_until(deadline: float, jobs: list[Callable[[], object]]) -> None:
    threads = [threading.Thread(target=guarded(job), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _after_fork() -> None:
    _open.clear()
    rearm()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
