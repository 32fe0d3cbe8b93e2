"""Makes this process's engine at first use, replaces it after a fork, and ends it at exit."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from agent_spend._base import forks
from agent_spend._base.guard import guarded
from agent_spend._engine import sigterm
from agent_spend._engine.engine import Engine
from agent_spend._engine.output import Output
from agent_spend._engine.worker import JobQueue

# Seconds from SIGTERM.
_HURRY_AT = 1.5
_END_BY = 2.0
_FLUSH_BY = 3.0
# Seconds from a normal exit, which only a hung file system or a locked ledger can use up.
_EXIT_HURRY_AT = 30.0
_EXIT_END_BY = 60.0


class _Process:
    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.replacement: Engine | None = None
        """Takes the new sends instead of `engine`, during a user's test."""
        self.making = threading.RLock()
        self.flushed = False
        self.forks: dict[int, threading.Event] = {}
        """By the forking thread: what releases the worker."""


_process = _Process()


def engine(output: Callable[[], Output]) -> Engine:
    if _process.replacement is not None:
        return _process.replacement
    if _process.engine is None:
        with forks.between_forks(), _process.making:
            if _process.engine is None:
                # It adds fork hooks, which fail if the worker loads it while a fork is waiting.
                import_module("filelock")
                _process.engine = Engine(output)
                _process.engine.worker.start()  # second: under gevent, this lets other callers in
                _register_exit_hooks()
    assert _process.engine is not None
    return _process.engine


def running() -> Engine | None:
    return _process.engine


def current() -> Engine | None:
    """Return the engine that takes new sends, if it has been made."""
    return _process.replacement or _process.engine


@contextmanager
def replaced(output: Callable[[], Output]) -> Iterator[None]:
    """Give the new sends to an engine that lasts as long as the block, and ends those left open."""
    before, temporary = _process.replacement, Engine(output)
    temporary.worker.start()
    _process.replacement = temporary
    try:
        yield
    finally:
        now = time.monotonic()
        temporary.end_open(now + _HURRY_AT, now + _EXIT_END_BY)
        temporary.worker.retire()
        _process.replacement = before


@contextmanager
def paused() -> Iterator[None]:
    """Keep the current engine's worker from doing anything until the block ends."""
    released = threading.Event()
    try:
        _pause(released, None)
        yield
    finally:
        released.set()


def end_open(hurry_after: float = _EXIT_HURRY_AT, seconds: float = _EXIT_END_BY) -> None:
    """End every open send and phase. The ledger closes once the exporters have answered."""
    if _process.engine is not None:
        now = time.monotonic()
        _process.engine.end_open(now + hurry_after, now + seconds)


def deliver(deadline: float) -> int:
    """After `end_open`, export everything and close the ledger. Return how many sends are left."""
    return _process.engine.flush_exports(deadline, last=True) if _process.engine else 0


@guarded
def watch_sigterm() -> None:
    sigterm.watch(_on_sigterm)


@guarded
def _register_exit_hooks() -> None:
    watch_sigterm()
    _end_first_at_exit()
    if celery := sys.modules.get("celery.signals"):  # its prefork children leave by `os._exit`
        celery.worker_process_shutdown.connect(_on_celery_shutdown)
    # This private hook runs just before the exit handlers, when the providers have added theirs.
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_before_exit)  # type: ignore[attr-defined]


def _before_exit() -> None:
    _end_first_at_exit()
    process = sys.modules.get("multiprocessing.process")
    # Such a child may run no exit handler, or none of those that its providers added.
    if process and process.parent_process() is not None:
        _end_and_flush()


def _end_first_at_exit() -> None:
    """Make our exit handler run first, since the providers' handlers shut export down."""
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def _at_exit() -> None:
    if (found := _process.engine) is not None and not _process.flushed:
        if found.at_exit is not None:
            found.worker.run(found.at_exit)
        end_open()


def _on_celery_shutdown(**_: object) -> None:
    _end_and_flush()


def _on_sigterm(die: sigterm.Die) -> None:
    try:
        _end_and_flush()
    finally:
        die()


@guarded
def _end_and_flush() -> None:
    """End the open sends and export them, in the few seconds that a dying process has."""
    # A child that has sent nothing has no engine, and what its providers hold is its parent's.
    if _process.engine is None or _process.flushed:
        return
    deadline = time.monotonic() + _FLUSH_BY
    end_open(_HURRY_AT, _END_BY)
    deliver(max(deadline, time.monotonic() + _FLUSH_BY - _END_BY))
    _process.flushed = True  # a pool may yet terminate its child, which has nothing more to flush


@guarded
def _pause_worker() -> None:
    """Pause the worker, so that a child inherits no SQLite connection and no half-done import."""
    released = _process.forks[threading.get_ident()] = threading.Event()
    _pause(released, forks.WAIT_SECONDS)


def _pause(released: threading.Event, seconds: float | None) -> None:
    if (found := current()) is None:
        return
    has_paused = threading.Event()

    def pause() -> None:
        if found.writer.is_open:
            found.writer.ledger.disconnect()
        has_paused.set()
        released.wait(seconds)
        if found.worker.retired:  # a greenlet, in the child: the parent does the rest of its jobs
            threading.Event().wait()

    found.worker.post(JobQueue(), pause)
    found.worker.wake()
    has_paused.wait(forks.WAIT_SECONDS)


def _after_fork_in_parent() -> None:
    if released := _process.forks.pop(threading.get_ident(), None):
        released.set()
    sigterm.unblock()


def _after_fork_in_child() -> None:
    for inherited in filter(None, (_process.engine, _process.replacement)):
        inherited.worker.retired = True
    _Process.__init__(_process)
    sigterm.unblock()  # last, or the handler would export the parent's spend again


forks.when_clear.append(_pause_worker)
if hasattr(os, "register_at_fork"):
    # The last hook runs first. The worker cannot pause once the hook of `logging` has its lock.
    os.register_at_fork(before=forks.before_fork)
    os.register_at_fork(
        before=guarded(sigterm.block_for_fork),
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
