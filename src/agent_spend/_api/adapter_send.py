"""Takes a send's usage from the user's own code, such as an adapter or a plug-in."""

import time
from collections.abc import Callable
from typing import Any

from agent_spend._api.calls import Activity
from agent_spend._base.finalisers import is_cancellation
from agent_spend._base.guard import guarded, warn_once
from agent_spend._contract.decoder import Decoder
from agent_spend._engine.channel import Channel
from agent_spend._engine.send import Send
from agent_spend._model.events import Ended, Event, SendInfo, SessionTotal, Unmetered
from agent_spend._model.refusal import BudgetExceeded
from agent_spend._model.usage import Usage, events_of, id_text


class AdapterSend(Activity):
    """Represents a send in progress. `with agent_spend.send(...)` gives one."""

    def __init__(
        self, channel: Channel[Decoder], send: Send, session_id: str | None, resumed: bool
    ) -> None:
        super().__init__(send.context)
        self.worker, self.lane = channel.engine.worker, channel
        self.usage: Callable[[Any], Usage | None] | None = None
        self._channel, self._send = channel, send
        self._named, self._resumed = session_id is not None, resumed
        self._up_to_date = False  # nothing has happened since the last report of cost
        self._has_total = self._has_ended = self._raised = False
        if resumed:
            self.post(SendInfo(resumed=True))

    def report(self, usage: Usage) -> None:
        """Add what the runtime said. Call it as often as needed, also before raising an error.

        Raises `BudgetExceeded` if a budget that stops sends is now used up.
        """
        self._add(usage)
        # A CLI's process is stopped by a signal instead.
        if self._send.scope.interrupt is None and (refusal := self.refusal()):
            raise refusal

    def post(self, *events: Event) -> None:
        self._channel.offer(self._send.report, *events)

    def observe(self, value: object) -> None:
        if self.usage is None:
            return
        self._up_to_date = False
        try:
            if (usage := self.usage(value)) is not None:
                self._add(usage)
        except Exception as error:
            self.post(Unmetered("invalid"))
            runtime = self._send.started.runtime
            message = "the usage callback for %r failed (%.200r); its sends are unmetered"
            warn_once(("usage", runtime), message, runtime, error)

    def refusal(self) -> BudgetExceeded | None:
        if self._post_budget_check():
            self._channel.engine.worker.wait_fully(self._channel)
        return self._take_refusal()

    async def refusal_async(self) -> BudgetExceeded | None:
        if self._post_budget_check():
            await self._channel.settled()
        return self._take_refusal()

    def finish(self, error: BaseException | None) -> None:
        if self._has_total and not (self._named or self._resumed):
            runtime = self._send.started.runtime
            message = "%r gives a running total but no session_id, so each total counts in full"
            warn_once(("no session", runtime), message, runtime)
        if error is None:
            self.end(Ended("passed"))
        elif is_cancellation(error) or not isinstance(error, Exception):
            self.end(Ended("cancelled"))
        else:
            self.end(Ended("failed" if self._up_to_date else "died", type(error).__qualname__))

    def end(self, ended: Ended) -> None:
        self._has_ended = True
        self._channel.post(self._end, ended._replace(at_ns=ended.at_ns or time.time_ns()))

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
