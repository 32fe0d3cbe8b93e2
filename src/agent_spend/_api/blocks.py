"""Makes one definition serve as `with`, `async with` and a decorator.

A decorated call is followed until its work ends, also if it is a coroutine or a generator.
"""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from contextvars import Token
from typing import Any, Generic, NamedTuple, TypeVar, cast

import wrapt
from opentelemetry.context import Context, attach, create_key, get_current, set_value

from agent_spend._base.finalisers import (
    in_collection,
    is_cancellation,
    reset_leaked_context,
    restore,
)
from agent_spend._engine.worker import JobQueue, Worker
from agent_spend._model.events import Ended
from agent_spend._sources.hooks import Wrapper

A = TypeVar("A", bound="Activity")
F = TypeVar("F", bound=Callable[..., Any])

# This key lists the blocks around a context, because threads and tasks can share one block object.
_ENTRIES = create_key("agent_spend.blocks")


def ending_of(error: BaseException | None) -> Ended:
    """Say how a send ended, by the error that left its block."""
    if error is None:
        return Ended("passed")
    if is_cancellation(error) or not isinstance(error, Exception):
        return Ended("cancelled")
    return Ended("failed", type(error).__qualname__)


class Activity:
    """Holds the state of one call or block. This base class only carries a context."""

    worker: Worker | None = None
    queue: JobQueue
    """The worker's queue to which `finish` posts its jobs, if it has any."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def observe(self, value: object) -> None:
        """Take a value that the call returned or yielded."""

    def refusal(self) -> Exception | None:
        """Return the error to raise instead of a generator's next step, if any."""
        return None

    async def refusal_async(self) -> Exception | None:
        return None

    def finish(self, error: BaseException | None) -> None:
        """End the activity. It is called once, perhaps by a finaliser.

        `GeneratorExit` means that the consumer left early.
        """

    def wait(self) -> None:
        """Wait until the worker has recorded and exported the end."""
        if self.worker is not None:
            self.worker.wait(self.queue)

    async def wait_async(self, error: BaseException | None) -> None:
        """Do `wait` on an event loop. A cancelled task or a closed generator must not suspend."""
        if self.worker is not None and isinstance(error, Exception | None):
            await self.worker.wait_async(self.queue)
        else:
            self.wait()


class _Entry:
    """Identifies one entry into a block. A context copied inside keeps it after the exit."""

    left = False


class _Inside(NamedTuple, Generic[A]):
    activity: A
    context: Context
    outside: Context
    token: Token[Context] | None


def _entries(context: Context) -> tuple[_Entry, ...]:
    return cast(tuple[_Entry, ...], context.get(_ENTRIES, ()))


class Block(Generic[A]):
    """Starts a new activity for each entry, and for each call of a decorated function."""

    def __init__(self) -> None:
        self._entered: dict[_Entry, _Inside[A]] = {}

    def _start(self) -> A:
        raise NotImplementedError

    async def _start_async(self) -> A:
        return self._start()

    def __enter__(self) -> A:
        return self._enter(self._start())

    async def __aenter__(self) -> A:
        return self._enter(await self._start_async())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error).wait()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._leave(error).wait_async(error)

    def _enter(self, activity: A) -> A:
        entry, outside = _Entry(), get_current()
        entries = (*(e for e in _entries(activity.context) if not e.left), entry)
        context = set_value(_ENTRIES, entries, activity.context)
        token = None if in_collection() else attach(context)
        self._entered[entry] = _Inside(activity, context, outside, token)
        return activity

    def _leave(self, error: BaseException | None) -> A:
        here = [entry for entry in _entries(get_current()) if entry in self._entered]
        # A generator can be closed long after its consumer has moved on to another context.
        entry = (here or list(self._entered))[-1]
        entry.left = True
        inside = self._entered.pop(entry)
        if here and in_collection():
            reset_leaked_context(inside.context, inside.outside)
        elif here and inside.token is not None:
            restore(inside.token)
        inside.activity.finish(error)
        return inside.activity

    def __call__(self, function: F) -> F:
        if inspect.isclass(function) or not (callable(function) or inspect.isroutine(function)):
            raise TypeError(f"only a function can be decorated, not {function!r}")
        return cast(F, Wrapper(function, self._call))

    def _call(self, function: Any, instance: object, args: Any, kwargs: Any) -> Any:
        """Call `function` inside an activity, which starts when the function's body does."""
        call = _Call(self)
        if inspect.iscoroutinefunction(function):
            return _observe_coroutine(call, lambda: function(*args, **kwargs))
        if inspect.isgeneratorfunction(function):
            return _Generator(function(*args, **kwargs), call)
        if inspect.isasyncgenfunction(function):
            return _AsyncGenerator(function(*args, **kwargs), call)
        with call:
            return call.returned(function(*args, **kwargs))


async def _observe_coroutine(call: "_Call", work: Callable[[], Awaitable[Any]]) -> Any:
    async with call:
        return call.returned(await work())


class _Call:
    """Runs one activity over many steps. Its context is current only inside a step."""

    def __init__(self, block: Block[Any]) -> None:
        self._block = block
        self.activity: Activity | None = None
        self._context = self.outside = Context()
        self._token: Token[Context] | None = None
        self._in_step = self._finished = False
        self.yields = False

    @property
    def idle(self) -> bool:
        """Return whether a step can begin. If not, the generator itself handles the call."""
        return not (self._finished or self._in_step)

    def __enter__(self) -> Activity:
        return self._enter(self.activity or self._block._start())

    async def __aenter__(self) -> Activity:
        return self._enter(self.activity or await self._block._start_async())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (activity := self._leave(error)) is not None:
            activity.wait()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (activity := self._leave(error)) is not None:
            await activity.wait_async(error)

    def _enter(self, activity: Activity) -> Activity:
        if self.activity is None:
            self.outside, self.activity, self._context = get_current(), activity, activity.context
        # A finaliser can run a step too, as when the generator that reads this one is collected.
        self._token = None if in_collection() else attach(self._context)
        self._in_step = True
        return activity

    def _leave(self, error: BaseException | None) -> Activity | None:
        """End a step. Return the activity if this was its last."""
        self._in_step = False
        if self._token is not None:
            self._context = get_current()  # the body may hold a span of its own across a yield
            restore(self._token)
        if self.yields and isinstance(error, StopIteration | StopAsyncIteration):
            if (value := getattr(error, "value", None)) is not None:
                self.observe(value)
            self.finish(None)
        elif error is not None:
            self.finish(error)
        return self.activity if self._finished else None

    def observe(self, value: Any) -> Any:
        if self.activity is not None:
            self.activity.observe(value)
        return value

    def returned(self, result: Any) -> Any:
        """Finish with the result, or follow it if it is a coroutine or a generator."""
        if inspect.iscoroutine(result):
            return _observe_coroutine(self, lambda: result)
        if inspect.isgenerator(result):
            return _Generator(result, self)
        if inspect.isasyncgen(result):
            return _AsyncGenerator(result, self)
        self.observe(result)
        self.finish(None)
        return result

    def finish(self, error: BaseException | None) -> None:
        if self.activity is not None and not self._finished:
            self.activity.finish(error)
        self._finished = True

    def __del__(self) -> None:
        if not self.yields:  # a coroutine that was returned and never awaited
            self.finish(GeneratorExit())


class _Proxy(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, generator: Any, call: _Call) -> None:
        super().__init__(generator)
        self._self_call = call
        call.yields = True

    def __del__(self) -> None:
        """Finish a dropped generator. This must set no context variable; see `finalisers`."""
        call, before = self._self_call, get_current()
        if not call.idle or (activity := call.activity) is None:
            return
        self.__wrapped__ = None  # closes the generator, unless someone else holds it
        if get_current() is activity.context:
            # It held a span across a `yield`, and ending that span has made our context current.
            reset_leaked_context(
                activity.context, call.outside if before is activity.context else before
            )
        call.finish(GeneratorExit())
        activity.wait()


class _Generator(_Proxy):
    def _step(self, method: Any, *args: Any) -> Any:
        call = self._self_call
        if not call.idle:
            return method(*args)
        with call as activity:
            if refusal := activity.refusal():
                self.__wrapped__.close()
                raise refusal
            return call.observe(method(*args))

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self._step(self.__wrapped__.__next__)

    def send(self, value: Any) -> Any:
        return self._step(self.__wrapped__.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self.__wrapped__.throw, *error)

    def close(self) -> Any:
        """Run the clean-up as a last step, because it may detach a context of its own."""
        call = self._self_call
        with call if call.idle and call.activity else nullcontext():
            result = self.__wrapped__.close()
            call.finish(GeneratorExit())
            return result


class _AsyncGenerator(_Proxy):
    async def _step(self, method: Any, *args: Any) -> Any:
        call = self._self_call
        if not call.idle:
            return await method(*args)
        async with call as activity:
            if refusal := await activity.refusal_async():
                await self.__wrapped__.aclose()
                raise refusal
            return call.observe(await method(*args))

    def __aiter__(self) -> Any:
        return self

    def __anext__(self) -> Any:
        return self._step(self.__wrapped__.__anext__)

    def asend(self, value: Any) -> Any:
        return self._step(self.__wrapped__.asend, value)

    def athrow(self, *error: Any) -> Any:
        return self._step(self.__wrapped__.athrow, *error)

    async def aclose(self) -> None:
        call = self._self_call
        async with call if call.idle and call.activity else nullcontext():
            await self.__wrapped__.aclose()
            call.finish(GeneratorExit())
