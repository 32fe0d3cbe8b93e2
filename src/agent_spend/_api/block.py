"""Makes one definition serve as `with`, `async with` and a decorator."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import Token
from types import TracebackType
from typing import Any, Generic, NamedTuple, TypeVar, cast

from opentelemetry.context import Context, attach, create_key, get_current, get_value, set_value

from agent_spend._api.calls import Activity, observe_call
from agent_spend._base.finalisers import blank_out, in_collection, restore
from agent_spend._base.wrappers import Wrapper

A = TypeVar("A", bound=Activity)
F = TypeVar("F", bound=Callable[..., Any])

# This key lists the blocks around a context, because threads and tasks can share one block object.
_ENTRIES = create_key("agent_spend.blocks")


class _Entry:
    """Identifies one entry into a block. A context copied inside keeps it after the exit."""

    def __init__(self) -> None:
        self.left = False


class _Inside(NamedTuple, Generic[A]):
    activity: A
    context: Context
    outside: Context
    token: Token[Context] | None


def _entries(context: Context | None = None) -> tuple[_Entry, ...]:
    return cast(tuple[_Entry, ...], get_value(_ENTRIES, context) or ())


class Block(ABC, Generic[A]):
    """Starts a new activity for each entry, and for each call of a decorated function."""

    def __init__(self) -> None:
        self._entered: dict[_Entry, _Inside[A]] = {}

    @abstractmethod
    def _start(self) -> A: ...

    async def _start_async(self) -> A:
        return self._start()

    def __enter__(self) -> A:
        return self._enter(self._start())

    async def __aenter__(self) -> A:
        return self._enter(await self._start_async())

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._leave(error).wait()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._leave(error).settled(error)

    def _enter(self, activity: A) -> A:
        entry, outside = _Entry(), get_current()
        entries = (*(e for e in _entries(activity.context) if not e.left), entry)
        context = set_value(_ENTRIES, entries, activity.context)
        token = None if in_collection() else attach(context)
        self._entered[entry] = _Inside(activity, context, outside, token)
        return activity

    def _leave(self, error: BaseException | None) -> A:
        here = [entry for entry in _entries() if entry in self._entered]
        # A generator can be closed long after its consumer has moved on to another context.
        entry = (here or list(self._entered))[-1]
        entry.left = True
        inside = self._entered.pop(entry)
        if here and in_collection():
            blank_out(inside.context, inside.outside)
        elif here and inside.token is not None:
            restore(inside.token)
        inside.activity.finish(error)
        return inside.activity

    def __call__(self, function: F) -> F:
        if inspect.isclass(function) or not (callable(function) or inspect.isroutine(function)):
            raise TypeError(f"only a function can be decorated, not {function!r}")

        def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            return observe_call(self, wrapped, args, kwargs)

        return cast(F, Wrapper(function, wrapper))
