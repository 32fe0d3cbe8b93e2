"""Tells when code is being cancelled, or run by the garbage collector, and what it may do then.

The collector can start at any allocation: under another library's lock, or halfway through setting
a context variable, where Python 3.11 crashes if one is set again. What it runs includes the `with`
blocks of abandoned generators, so any exit from a block of ours may be such a finaliser.
"""

import gc
import sys
import threading
from contextlib import suppress
from contextvars import Token
from functools import partial
from typing import Any

# The collector calls back with "start" or "stop", and a new dict each time. No callback may be
# Python code, which would let another thread fork in mid-collection: that child never collects.
_this_thread = threading.local()
_any_thread = Exception("stop", {})  # its built-in `__init__` keeps the latest call in `args`
gc.callbacks += [partial(setattr, _this_thread), _any_thread.__init__]  # type: ignore[misc]


def in_collection() -> bool:
    """Return whether the garbage collector is running on this thread."""
    return getattr(_this_thread, "start", None) is _any_thread.args[1]


def restore(token: Token[Any]) -> None:
    """Reset a context variable, unless this is a finaliser or another context than set it."""
    if not in_collection():
        with suppress(ValueError):
            token.var.reset(token)


def reset_leaked_context(leaked: dict[str, object], outside: dict[str, object]) -> None:
    """Make an OpenTelemetry context that was left current read as the one around it."""
    dict.update(leaked, outside)
    for key in leaked.keys() - outside.keys():
        dict.__delitem__(leaked, key)


def is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    asyncio, trio = sys.modules.get("asyncio"), sys.modules.get("trio")
    return (
        isinstance(error, GeneratorExit)
        or (asyncio is not None and isinstance(error, asyncio.CancelledError))
        or (trio is not None and isinstance(error, trio.Cancelled))
    )
