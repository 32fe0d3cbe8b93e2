"""Keeps our faults away from the program: they are logged once, never raised."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import TYPE_CHECKING, ParamSpec, TypeVar

if TYPE_CHECKING:
    from logging import Logger
    from threading import Thread

P = ParamSpec("P")
T = TypeVar("T")

_MAX_OF_A_KIND = 20
_said: dict[Hashable, set[Hashable]] = {}


def logger() -> "Logger":
    """Return our logger. `logging` is slow to load, and a hook seldom needs it."""
    import logging

    return logging.getLogger("agent_spend")


def _is_new(topic: Hashable) -> bool:
    """Return whether a topic has yet to be logged.

    A tuple's first item is its kind. A flood of one kind must not silence the others.
    """
    said = _said.setdefault(topic[0] if isinstance(topic, tuple) else topic, set())
    if topic in said or len(said) >= _MAX_OF_A_KIND:
        return False
    said.add(topic)
    return True


def warn_once(topic: Hashable, message: str, *args: object) -> None:
    """Log a warning, unless one on this topic has been logged."""
    if _is_new(topic):
        logger().warning("agent-spend: " + message, *args)


def forget_warnings() -> None:
    _said.clear()


def log_fault(function: object, error: BaseException) -> None:
    if _is_new((getattr(function, "__qualname__", None), type(error).__name__)):
        logger().error("agent-spend: internal error; the agent is not affected", exc_info=error)


def attempt(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
    """Call a function. If it raises an exception, log that and return None."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        log_fault(function, error)
        return None


def guarded(function: Callable[P, T]) -> Callable[P, T | None]:
    """Make a function log its exception and return None. Cancellation and exits pass through."""

    @wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return attempt(function, *args, **kwargs)

    return guard


def in_background(job: Callable[[], object], name: str) -> "Thread | None":
    """Run a guarded job on a daemon thread. Return None if Python is exiting and starts none."""
    from threading import Thread

    thread = Thread(target=guarded(job), name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread
