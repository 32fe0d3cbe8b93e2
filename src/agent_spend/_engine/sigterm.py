"""Does some last work on SIGTERM, if the program has no handler, and then dies of the signal."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType

Die = Callable[[], None]

_last_work: Callable[[Die], None] | None = None
_forking = threading.local()


def watch(last_work: Callable[[Die], None]) -> None:
    """Call `last_work` when SIGTERM arrives.

    `last_work` must call its argument in the end. Process 1 ignores SIGTERM, and is left to.
    """
    global _last_work
    if (
        os.environ.get("AGENT_SPEND_SIGTERM", "").strip().lower() not in ("off", "false", "0", "no")
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        and os.getpid() != 1
    ):
        _last_work = last_work
        signal.signal(signal.SIGTERM, _handle)


def unwatch() -> None:
    if threading.current_thread() is threading.main_thread() and _is_ours():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_ours() -> bool:
    return signal.getsignal(signal.SIGTERM) is _handle


def _handle(signum: int, frame: FrameType | None) -> None:
    # A handler of the program's that calls the one it replaced has its own plan for the signal.
    if _is_ours() and _last_work is not None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        die = partial(os.kill, os.getpid(), signal.SIGTERM)
        monkey = sys.modules.get("gevent.monkey")
        if monkey and monkey.is_module_patched("threading"):
            # The signal may have interrupted gevent's event loop, which must not wait.
            gevent = sys.modules["gevent"]
            gevent.get_hub().loop.run_callback_threadsafe(gevent.spawn, _last_work, die)
        else:
            _last_work(die)


def block_for_fork() -> None:
    """Python forgets a handled signal that reaches a newborn child, which would then live on."""
    _forking.blocked = _is_ours() and signal.SIGTERM not in signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM]
    )


def unblock() -> None:
    if getattr(_forking, "blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
