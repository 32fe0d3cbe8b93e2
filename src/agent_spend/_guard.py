"""Keeps our faults away from the program: they are logged once, never raised."""

import logging
from collections.abc import Callable, Hashable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger("agent_spend")

_MAX_TOPICS = 1000
_said: set[Hashable] = set()


def _is_new(topic: Hashable) -> bool:
    if topic in _said or len(_said) >= _MAX_TOPICS:
        return False
    _said.add(topic)
    return True


def warn_once(topic: Hashable, message: str, *args: object) -> None:
    """Log a warning, unless one on this topic has been logged."""
    if _is_new(topic):
        logger.warning("agent-spend: " + message, *args)


def forget_warnings() -> None:
    _said.clear()


def guarded(function: Callable[P, T]) -> Callable[P, T | None]:
    """Make a function log its exception and return None. Cancellation and exits pass through."""

    @wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if _is_new((id(function), type(error).__name__)):
                logger.exception("agent-spend: internal error; the agent is not affected")
            return None

    return guard
