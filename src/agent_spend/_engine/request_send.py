"""Meters a send whose model requests pass through this process, so that each can be refused."""

import threading
import time
from collections.abc import Callable, Iterable
from copy import copy

from opentelemetry.context import Context, attach

from agent_spend._base.finalisers import restore
from agent_spend._contract.decoder import Decoder
from agent_spend._engine import lifecycle
from agent_spend._engine.channel import Channel
from agent_spend._engine.limits import Admission
from agent_spend._engine.output import Output
from agent_spend._engine.scope import scope_of
from agent_spend._engine.send import Send
from agent_spend._engine.shared_budgets import Use
from agent_spend._model.events import Ended, SendInfo
from agent_spend._model.refusal import BudgetExceeded
from agent_spend._model.usage import Report, Usage


class RequestSend(Channel[Decoder]):
    """Begins with its first request that is allowed, and ends when nothing holds it open.

    So a run that calls no model is no send, and a stream that outlives its run still counts for it.
    """

    def __init__(
        self,
        output: Callable[[], Output],
        context: Context,
        runtime: str,
        agent_name: str | None = None,
        session_id: str | None = None,
    ) -> None:
        super().__init__(lambda _: Decoder(), output)
        self.scope = scope_of(context)
        self.names = runtime, agent_name, session_id
        self.refusal: BudgetExceeded | None = None
        """Once set, it refuses every later request: frameworks swallow errors and ask again."""
        self.ending: Ended | None = None
        """Set when its run, or its only request, has ended. It then takes no more requests."""
        self._context, self._started_ns = context, time.time_ns()
        self._holders: set[object] = set()
        self._opening = threading.Lock()
        self._send: Send | None = None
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

    def ask(self) -> Admission | None:
        """Post the check of one more request. Return None if no budget applies."""
        if not self.scope.has_budgets:
            return None
        runtime, _, session_id = self.names
        asked = Admission(self.scope, runtime, session_id, refusable=True)
        self.engine.worker.post(self, self.engine.limits.check, asked, self._output(), self._decide)
        return asked

    def proceed(self, asked: Admission | None) -> None:
        """Raise the answer to `ask` if it is a refusal. Otherwise the send has now begun."""
        if asked is not None and asked.refusal is not None:
            self.refusal = self.refusal or asked.refusal
            raise copy(asked.refusal)
        runtime, agent_name, session_id = self.names
        with self._opening:
            if self._send is None:
                token = attach(self._context)
                try:
                    send = self._open(runtime, session_id, agent_name, self._started_ns, None)
                finally:
                    restore(token)
                self.post(send.report, SendInfo(billing="api", traced_elsewhere=True))
                self._send = send

    def report(self, read: Callable[[], Iterable[Report]], subagent: str | None) -> None:
        self.post(self._report, read, subagent)

    # On the worker

    def _decide(self, asked: Admission, uses: list[Use]) -> None:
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

    def _end(self, send: Send, ended: Ended) -> None:
        if not self._holders:
            refusal = self.refusal
            send.stopped_by = (refusal.budget or str(refusal)) if refusal else None
            send.report(ended)
