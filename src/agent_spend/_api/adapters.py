"""Provides `send` and `wrap`, with which users meter an agent of their own."""

import inspect
import sys
import time
from collections.abc import Callable
from typing import Any

from opentelemetry.context import get_current

from agent_spend._api.blocks import Activity, Block, ending_of
from agent_spend._base.guard import guarded, warn_once
from agent_spend._base.labels import check_name
from agent_spend._contract.decoder import Decoder
from agent_spend._engine import lifecycle
from agent_spend._engine.channel import DecoderChannel
from agent_spend._engine.scope import NestedSums, scope_of, with_scope
from agent_spend._engine.send import TrackedSend
from agent_spend._export.telemetry import connect
from agent_spend._model.budgets import BudgetExceeded
from agent_spend._model.events import Ended, SendInfo, SessionTotal, Unmetered
from agent_spend._model.record import Outcome, Reason
from agent_spend._model.usage import Usage, events_of, id_text
from agent_spend._sources.hooks import Wrapper

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class AdapterSend(Activity):
    """Represents a send in progress. `with agent_spend.send(...)` gives one."""

    def __init__(
        self,
        channel: DecoderChannel[Decoder],
        send: TrackedSend,
        session_id: str | None,
        resumed: bool,
    ) -> None:
        super().__init__(send.context)
        self.worker, self.queue = channel.engine.worker, channel
        self.usage: Callable[[Any], Usage | None] | None = None
        self._channel, self._send, self._runtime = channel, send, send.started.runtime
        self._named, self._resumed = session_id is not None, resumed
        self._up_to_date = False  # nothing has happened since the last report of cost
        self._has_total = self._has_ended = self._raised = False
        if resumed:
            channel.offer(send.report, SendInfo(resumed=True))

    def report(self, usage: Usage) -> None:
        """Add what the runtime said. Call it as often as needed, also before raising an error.

        Raises `BudgetExceeded` if a budget that stops sends is now used up.
        """
        self._add(usage)
        # A CLI's process is stopped by a signal instead.
        if self._send.scope.interrupt is None and (refusal := self.refusal()):
            raise refusal

    def flag(self, reason: Reason) -> None:
        self._channel.offer(self._send.report, Unmetered(reason))

    def observe(self, value: object) -> None:
        if self.usage is None:
            return
        self._up_to_date = False
        try:
            if (usage := self.usage(value)) is not None:
                self._add(usage)
        except Exception as error:
            self.flag("invalid")
            message = "the usage callback for %r failed (%.200r); its sends are unmetered"
            warn_once(("usage", self._runtime), message, self._runtime, error)

    def refusal(self) -> BudgetExceeded | None:
        if self._post_budget_check():
            self._channel.engine.worker.wait_fully(self._channel)
        return self._take_refusal()

    async def refusal_async(self) -> BudgetExceeded | None:
        if self._post_budget_check():
            await self._channel.wait_async()
        return self._take_refusal()

    def finish(self, error: BaseException | None) -> None:
        if self._has_total and not (self._named or self._resumed):
            message = "%r gives a running total but no session_id, so each total counts in full"
            warn_once(("no session", self._runtime), message, self._runtime)
        outcome, error_type, *_ = ending_of(error)
        self.end("died" if outcome == "failed" and not self._up_to_date else outcome, error_type)

    def end(self, outcome: Outcome, error_type: str | None = None, at_ns: int = 0) -> None:
        self._has_ended = True
        self._channel.post(self._end, Ended(outcome, error_type, at_ns or time.time_ns()))

    async def _end(self, ended: Ended) -> None:
        send = self._send
        if not self._raised and send.scope.interrupt is None:
            send.stopped_by = None  # it ended before it could be told to stop
        cut_short = ended.outcome in ("died", "cancelled") or self._raised
        await self._channel.end(send, *[Unmetered("no_result")] * cut_short, ended)

    def _add(self, usage: Usage) -> None:
        if not isinstance(usage, Usage):
            raise TypeError(f"report() takes a Usage, not {type(usage).__name__}")
        if self._has_ended or self._send.ended:
            warn_once("late report", "report() was called after its send had ended")
        else:
            self._forward(usage)

    @guarded
    def _forward(self, usage: Usage) -> None:
        session_id, spend = id_text(usage.session_id), events_of(usage)
        self._named = self._named or session_id is not None
        # With a name that cannot be used, a running total must not be taken for a new session's.
        nameless = usage.session_id is not None and not self._named
        self._resumed = self._resumed or nameless
        self._has_total = self._has_total or any(isinstance(event, SessionTotal) for event in spend)
        self._up_to_date = self._up_to_date or bool(spend)
        self._channel.offer(self._send.report, SendInfo(resumed=nameless or None), usage)

    def _post_budget_check(self) -> bool:
        """Ask the worker to check the budgets. Return False if none can stop this send."""
        if asks := self._send.can_be_stopped and not self._has_ended:
            self._channel.post(self._channel.engine.enforce)
        return asks

    def _take_refusal(self) -> BudgetExceeded | None:
        refusal = None if self._has_ended else self._send.refusal
        self._raised = self._raised or refusal is not None
        return refusal


class send(Block[AdapterSend]):
    """Meters the block as one send.

        with agent_spend.send("acme", session_id=session) as send:
            send.report(Usage(session_cost_usd=1.25))

    Pass `resumed=True` for a session that may have spent money that the ledger never saw.
    If other sends run inside this one, `includes_nested` says whether its reports include them.
    """

    def __init__(
        self,
        runtime: str,
        *,
        session_id: str | None = None,
        resumed: bool = False,
        agent_name: str | None = None,
        includes_nested: bool | None = None,
    ) -> None:
        super().__init__()
        self._runtime = check_name("runtime", runtime)
        self._session_id = None if session_id is None else check_name("session_id", session_id)
        self._agent_name = None if agent_name is None else check_name("agent_name", agent_name)
        if not isinstance(resumed, bool):
            raise TypeError(f"resumed must be True or False, not {resumed!r}")
        if not isinstance(includes_nested, bool | None):
            raise TypeError(f"includes_nested must be True or False, not {includes_nested!r}")
        self._resumed = resumed
        self._includes_nested = includes_nested
        self._in_generator = bool(sys._getframe(1).f_code.co_flags & _GENERATOR)
        self._usage: Callable[[Any], Usage | None] | None = None

    def _start(self) -> AdapterSend:
        channel = connect(lambda _: Decoder())
        return self._activity(channel, channel.begin(self._runtime, **self._options()))

    async def _start_async(self) -> AdapterSend:
        channel = connect(lambda _: Decoder())
        return self._activity(channel, await channel.begin_async(self._runtime, **self._options()))

    def _options(self) -> dict[str, Any]:
        includes = self._includes_nested
        nested = None if includes is False else NestedSums(certain=includes is True)
        return {
            "session_id": self._session_id,
            "agent_name": self._agent_name,
            "nested": nested,
        }

    def _activity(self, channel: DecoderChannel[Decoder], begun: TrackedSend) -> AdapterSend:
        activity = AdapterSend(channel, begun, self._session_id, self._resumed)
        scope = scope_of(get_current())
        around = (nested for nested in scope.nested_sums if not nested.closed)
        inside = scope._replace(
            nested_sums=(*around, *filter(None, [begun.nested])),
            adapters=(*(outer for outer in scope.adapters if not outer.ended), begun),
        )
        # A span that is current at a `yield` leaks to the consumer.
        activity.context = with_scope(begun.parent if self._in_generator else begun.context, inside)
        activity.usage = self._usage
        return activity


class _Metered(Wrapper):
    """Marks a function that `wrap` has wrapped."""


def wrap(
    owner: object,
    name: str,
    *,
    runtime: str,
    usage: Callable[[Any], Usage | None],
    agent_name: str | None = None,
    includes_nested: bool | None = None,
) -> None:
    """Meter every call of a class's, a module's or an object's function as one send.

    `usage` gets the result, or each item that a generator yields. Wrapping again replaces it.
    """
    block = send(runtime, agent_name=agent_name, includes_nested=includes_nested)
    if not callable(usage) or inspect.iscoroutinefunction(usage):
        raise TypeError("usage must be a plain function that returns a Usage or None")
    block._usage = usage
    original = getattr(owner, check_name("name", name))
    if not callable(original) or inspect.isclass(original):
        raise TypeError(f"{name!r} of {owner!r} is not a function")
    if inspect.isclass(owner):  # as it stands in the class, be it a class or a static method
        original = inspect.getattr_static(owner, name)
    if type(original) is _Metered or type(getattr(original, "_self_parent", None)) is _Metered:
        original = original.__wrapped__
    setattr(owner, name, _Metered(original, block._call))
    lifecycle.watch_sigterm()  # the first send may come on another thread, which cannot
