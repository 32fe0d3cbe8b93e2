"""Provides `Run` and `Request`, which meter agents that call their models from this process."""

import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from copy import copy
from typing import Any, NamedTuple, Self, TypeVar

from opentelemetry.context import Context, create_key, get_current, set_value

from agent_spend._api.blocks import Activity, Block, ending_of
from agent_spend._base.labels import check_name
from agent_spend._contract.decoder import Decoder
from agent_spend._engine import lifecycle
from agent_spend._engine.channel import DecoderChannel
from agent_spend._engine.limits import BudgetCheck
from agent_spend._engine.scope import attached, scope_of
from agent_spend._engine.send import TrackedSend
from agent_spend._engine.shared_budgets import BudgetUse
from agent_spend._export import telemetry
from agent_spend._model.budgets import BudgetExceeded
from agent_spend._model.events import Ended, SendInfo
from agent_spend._model.usage import Report, Usage, id_text

T = TypeVar("T")

_KEY = create_key("agent_spend.run")


class RequestSend(DecoderChannel[Decoder]):
    """Begins with its first request that is allowed, and ends when nothing holds it open.

    So a run that calls no model is no send, and a stream that outlives its run still counts for it.
    """

    def __init__(
        self, context: Context, runtime: str, agent_name: str | None, session_id: str | None
    ) -> None:
        super().__init__(lambda _: Decoder(), telemetry.current)
        self.scope = scope_of(context)
        self.names = runtime, agent_name, session_id
        self.refusal: BudgetExceeded | None = None
        """Once set, it refuses every later request: frameworks swallow errors and ask again."""
        self.ending: Ended | None = None
        """Set when its run, or its only request, has ended. It then takes no more requests."""
        self._context, self._started_ns = context, time.time_ns()
        self._holders: set[object] = set()
        self._opening = threading.Lock()
        self._send: TrackedSend | None = None
        self._is_counted = False

    # For any thread

    @property
    def has_begun(self) -> bool:
        return self._send is not None

    def hold(self, holder: object) -> bool:
        """Keep the send open until `release`. Return False if it is too late for that."""
        self._holders.add(holder)
        if self.ending is None and self.engine is lifecycle.current():
            return True
        self.release(holder)
        return False

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        if self.ending is not None and self._send is not None and not self._holders:
            self.post(self._end, self._send, self.ending._replace(at_ns=time.time_ns()))

    def ask(self) -> BudgetCheck | None:
        """Post the check of one more request. Return None if no budget applies."""
        if not self.scope.has_budgets:
            return None
        runtime, _, session_id = self.names
        asked = BudgetCheck(self.scope, runtime, session_id, refusable=True)
        self.engine.worker.post(self, self.engine.limits.check, asked, self._output(), self._decide)
        return asked

    def proceed(self, asked: BudgetCheck | None) -> None:
        """Raise the answer to `ask` if it is a refusal. Otherwise the send has now begun."""
        if asked is not None and asked.refusal is not None:
            self.refusal = self.refusal or asked.refusal
            raise copy(asked.refusal)
        runtime, agent_name, session_id = self.names
        with self._opening:
            if self._send is None:
                with attached(self._context):
                    send = self._open(runtime, session_id, agent_name, self._started_ns, None)
                self.post(send.report, SendInfo(billing="api", traced_elsewhere=True))
                self._send = send

    def report(self, read: Callable[[], Iterable[Report]], subagent: str | None) -> None:
        self.post(self._report, read, subagent)

    # On the worker

    def _decide(self, asked: BudgetCheck, uses: list[BudgetUse]) -> None:
        if self.refusal is not None:
            asked.refusal = self.refusal
        elif not self._is_counted:
            self.engine.limits.admit(asked, uses)
            self._is_counted = asked.refusal is None
        else:
            send = self._send
            asked.refusal = self.engine.limits.next_request(send, uses) if send else None

    def _report(self, read: Callable[[], Iterable[Report]], subagent: str | None) -> None:
        assert self._send is not None
        for report in read():
            if subagent and isinstance(report, Usage):
                report = report.replace(subagent=subagent)
            elif isinstance(report, SendInfo) and self._send.info.model:
                continue  # a later request must not replace the send's main model
            self._send.report(report)

    def _end(self, send: TrackedSend, ended: Ended) -> None:
        if not self._holders:
            refusal = self.refusal
            send.stopped_by = (refusal.budget or str(refusal)) if refusal else None
            send.report(ended)


class _Inside(NamedTuple):
    """Says which run a context is in, and which of its agents is working there."""

    send: RequestSend
    subagent: str | None = None


def _inside(context: Context) -> _Inside | None:
    found = context.get(_KEY)
    return found if isinstance(found, _Inside) and found.send.ending is None else None


class Run(Block[Activity]):
    """Makes one send of the requests inside it. A run inside another is a subagent of that one.

    The names come from a framework, so one that cannot be used is left out.
    """

    def __init__(
        self, runtime: str, *, agent_name: object = None, session_id: object = None
    ) -> None:
        super().__init__()
        self._runtime = check_name("runtime", runtime)
        self._agent_name, self._session_id = id_text(agent_name), id_text(session_id)

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Call a function, a coroutine function or either kind of generator inside the run."""
        return self._call(function, None, args, kwargs)

    @asynccontextmanager
    async def around(self, block: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        """Enter an async context manager inside the run."""
        async with self, block as value:
            yield value

    def _start(self) -> Activity:
        context = get_current()
        if (outer := _inside(context)) and outer.send.scope == scope_of(context):
            inner = _Inside(outer.send, self._agent_name or self._runtime)
            return Activity(set_value(_KEY, inner, context))
        names = self._runtime, self._agent_name, self._session_id
        return _TopRun(RequestSend(context, *names), context)


class _TopRun(Activity):
    """Ends a run's send. After a refusal, `BudgetExceeded` replaces the framework's error."""

    def __init__(self, send: RequestSend, context: Context) -> None:
        super().__init__(set_value(_KEY, _Inside(send), context))
        self._send, self.queue = send, send
        self._raises: BudgetExceeded | None = None
        send.hold(self)

    def finish(self, error: BaseException | None) -> None:
        send = self._send
        send.ending = ending_of(error)
        if send.ending.outcome == "failed" and not isinstance(error, BudgetExceeded):
            self._raises = send.refusal
        send.release(self)
        self.worker = send.engine.worker if send.has_begun else None

    def wait(self) -> None:
        super().wait()
        self._raise_refusal()

    async def wait_async(self, error: BaseException | None) -> None:
        await super().wait_async(error)
        self._raise_refusal()

    def _raise_refusal(self) -> None:
        if self._raises is not None:
            raise copy(self._raises)


class Request:
    """Meters one model request: as a part of the run around it, or else as a send of its own."""

    def __init__(self, runtime: str, context: Context) -> None:
        """Use `begin` or `begin_async`."""
        run = _inside(context)
        # A send has one set of labels, phases and budgets. So a request inside a block that was
        # entered during the run is a send of its own, with the run's names.
        if run and run.send.scope == scope_of(context) and run.send.hold(self):
            (self._send, self._subagent), self._is_alone = run, False
            return
        names = run.send.names if run else (runtime, None, None)
        self._send = RequestSend(context, *names)
        self._subagent, self._is_alone = run.subagent if run else None, True
        self._send.hold(self)

    @classmethod
    def begin(cls, runtime: str) -> Self | None:
        """Call this just before the request goes out. It raises `BudgetExceeded` to refuse it.

        It returns None inside a `send` or a `wrap`, whose own reports cover the request.
        """
        if scope_of(context := get_current()).is_inside_adapter:
            return None
        with (request := cls(runtime, context))._checking() as must_wait:
            if must_wait:
                request._send.engine.worker.wait_fully(request._send)
        return request

    @classmethod
    async def begin_async(cls, runtime: str) -> Self | None:
        """Do `begin` on an event loop. It suspends only if there is a budget to check."""
        if scope_of(context := get_current()).is_inside_adapter:
            return None
        with (request := cls(runtime, context))._checking() as must_wait:
            if must_wait:
                await request._send.wait_async()
        return request

    @contextmanager
    def _checking(self) -> Iterator[bool]:
        """Check the budgets, while the block waits for the worker's answer."""
        try:
            yield (asked := self._send.ask()) is not None
            self._send.proceed(asked)
        except BaseException:
            self._send.release(self)
            raise

    def end(self, read: Callable[[], Iterable[Report]], ended: Ended) -> None:
        """Report the request, once. `ended` counts only if the request is a send of its own.

        The worker calls `read`, which may be slow. This never waits, so a finaliser may call it.
        """
        self._send.report(read, self._subagent)
        if self._is_alone:
            self._send.ending = ended
        self._send.release(self)
