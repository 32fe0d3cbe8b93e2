"""Makes one definition serve as `with`, `async with` and a decorator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar, Token
from types import TracebackType
from typing import Any, Generic, NamedTuple, TypeVar, cast

import wrapt
from opentelemetry.context import Context, attach

from agent_spend._calls import Activity, observe_call, restore

A = TypeVar("A", bound=Activity)
F = TypeVar("F", bound=Callable[..., Any])


class _Entered(NamedTuple):
    activity: Any
    token: Token[Context]


# Tells apart the threads and tasks that are inside one shared block object.
_mine: ContextVar[tuple[_Entered, ...]] = ContextVar("agent_spend.blocks", default=())


class Block(ABC, Generic[A]):
    """Every entry, and every call of a decorated function, gets a fresh activity."""

    def __init__(self) -> None:
        self._entered: list[_Entered] = []

    @abstractmethod
    def _start(self) -> A: ...

    def __enter__(self) -> A:
        activity = self._start()
        entered = _Entered(activity, attach(activity.context))
        self._entered.append(entered)
        _mine.set((*_mine.get(), entered))
        return activity

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        mine = _mine.get()
        # A generator can be closed from another context, where its entry is not to be found.
        entered = next((e for e in reversed(mine) if e in self._entered), self._entered[-1])
        self._entered.remove(entered)
        _mine.set(tuple(e for e in mine if e is not entered))
        restore(entered.token)
        entered.activity.finish(error)

    async def __aenter__(self) -> A:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, _)

    def __call__(self, function: F) -> F:
        if not callable(function):
            raise TypeError(f"only a function can be decorated, not {type(function).__name__}")

        def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            return observe_call(self._start, wrapped, args, kwargs)

        return cast(F, wrapt.FunctionWrapper(function, wrapper))
