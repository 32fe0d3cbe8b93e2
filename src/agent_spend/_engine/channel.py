"""Carries a runtime's messages from its hooks to its decoder.

It also does what is the same for every runtime: it checks the budgets before a send, polls the
decoder, stops a send, and ends one that the decoder has left open.
"""

import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar, TypeVarTuple

from opentelemetry.context import Context, get_current

from agent_spend._base.guard import log_fault, warn_once
from agent_spend._base.notices import Notice
from agent_spend._base.projects import working_folder
from agent_spend._contract.decoder import Decoder, Done, Exit, Host, OpenSend
from agent_spend._engine import lifecycle
from agent_spend._engine.limits import BudgetCheck
from agent_spend._engine.output import Output
from agent_spend._engine.scope import NestedSums, scope_of
from agent_spend._engine.send import TrackedSend, new_id
from agent_spend._engine.worker import JobQueue
from agent_spend._model.budgets import BudgetExceeded
from agent_spend._model.events import Ended, Event, SendInfo, Started, Unmetered
from agent_spend._model.record import Reason
from agent_spend._model.totals import Session

T = TypeVar("T")
D = TypeVar("D", bound=Decoder)
Args = TypeVarTuple("Args")

_POLL_SECONDS = 1.0
_CLOSE_POLL_SECONDS = 0.15
"""Under a budget that stops sends, each moment of delay can be another paid request."""


class DecoderChannel(JobQueue, Generic[D]):
    """Implements `Channel` for hooks, and `Host` for the decoder."""

    def __init__(self, make: Callable[[Host], D], output: Callable[[], Output]) -> None:
        self._make, self._output = make, output
        self._start()

    def _start(self) -> None:
        JobQueue.__init__(self)
        self.engine = lifecycle.engine(self._output)
        self._sends: dict[TrackedSend, None] = {}
        self._poll_at = time.monotonic() + _CLOSE_POLL_SECONDS
        self._dropping = False
        self._latest: TrackedSend | None = None
        self.decoder = self._make(self)

    # For hooks

    def begin(
        self,
        runtime: str,
        session_id: str | None,
        *,
        agent_name: str | None = None,
        started_ns: int | None = None,
        refusable: bool = True,
        nested: NestedSums | None = None,
    ) -> TrackedSend:
        self.admit(runtime, session_id, refusable=refusable)
        return self._open(runtime, session_id, agent_name, started_ns, nested)

    async def begin_async(
        self,
        runtime: str,
        session_id: str | None,
        *,
        agent_name: str | None = None,
        nested: NestedSums | None = None,
    ) -> TrackedSend:
        if asked := self._ask(runtime, session_id, refusable=True):
            await self.engine.worker.wait_async(JobQueue())
            asked.raise_refusal()
        return self._open(runtime, session_id, agent_name, None, nested)

    def admit(
        self, runtime: str, session_id: str | None, *, refusable: bool, sends: int = 1
    ) -> None:
        """Count a send against its budgets, or raise `BudgetExceeded`. Zero `sends` only checks."""
        asked = self._ask(runtime, session_id, refusable=refusable, sends=sends)
        if asked and refusable:
            self.engine.worker.wait_fully(JobQueue())
            asked.raise_refusal()

    def post(self, job: Callable[[*Args], Done], *args: *Args) -> None:
        self.engine.worker.post(self, self._run, job, args)

    def offer(self, job: Callable[[*Args], Done], *args: *Args) -> None:
        if self.engine.worker.has_room(self):
            self._dropping = False
            self.post(job, *args)
        elif not self._dropping:
            self._dropping = True
            self.post(self._dropped)

    def close(self, how: Exit) -> None:
        self.post(self._close, how._replace(at_ns=how.at_ns or time.time_ns()))

    def wait(self) -> None:
        self.engine.worker.wait(self)

    async def wait_async(self) -> None:
        await self.engine.worker.wait_async(self)

    @property
    def session_id(self) -> str | None:
        """The session of the latest send that the worker has seen."""
        return self._latest.info.session_id if self._latest else None

    def _ask(
        self, runtime: str, session_id: str | None, *, refusable: bool, sends: int = 1
    ) -> BudgetCheck | None:
        """Post a check of the budgets. It does not wait for this channel's reads of files."""
        if self.engine is not lifecycle.current():  # a connection can outlive a fork or a test
            self._start()
        if not (scope := scope_of(get_current())).has_budgets:
            return None
        asked = BudgetCheck(scope, runtime, session_id, refusable=refusable, sends=sends)
        limits = self.engine.limits
        self.engine.worker.post(JobQueue(), limits.check, asked, self._output(), limits.admit)
        return asked

    def _open(
        self,
        runtime: str,
        session_id: str | None,
        agent_name: str | None,
        started_ns: int | None,
        nested: NestedSums | None,
    ) -> TrackedSend:
        started = Started(new_id(), runtime, started_ns or time.time_ns(), agent_name)
        send = self._new_send(started, get_current())
        send.nested = nested
        if (notice := Notice(runtime, session_id, started.started_ns)).is_posted:
            self.post(self.engine.notices.__setitem__, send, notice)
        self.post(self._enter, send, SendInfo(session_id, project=working_folder()))
        return send

    def _new_send(self, started: Started, parent: Context) -> TrackedSend:
        send = TrackedSend(started, parent, self._output(), self.engine.recorder.changed, self)
        send.start_span()
        return send

    # For the decoder

    def unprompted(
        self,
        runtime: str,
        session_id: str | None,
        *,
        after: OpenSend | Context | None = None,
        agent_name: str | None = None,
        started_ns: int | None = None,
        as_child: bool = False,
    ) -> TrackedSend:
        parent = after if isinstance(after, Context) else Context()
        if isinstance(after, TrackedSend):
            parent = after.context if as_child else after.parent
        started = Started(new_id(), runtime, started_ns or time.time_ns(), agent_name)
        send = self._new_send(started._replace(unprompted=True), parent)
        known = self._latest.info if self._latest else SendInfo(project=working_folder())
        self._enter(send, SendInfo(session_id, project=known.project, branch=known.branch))
        return send

    def stored_session(self, runtime: str, session_id: str | None) -> Session | None:
        self.engine.recorder.write_ended()
        return self.engine.writer.session(runtime, session_id)

    def in_thread(self, read: Callable[[*Args], T], *args: *Args) -> Awaitable[T | None]:
        return self.engine.worker.in_thread(read, *args)

    # For the engine

    async def end(self, send: TrackedSend, *events: Event) -> None:
        """Give a send its last reports, after those of the sends inside it."""
        if send.nested is not None and send.nested.open:
            inside = filter(None, map(self.engine.recorder.open.get, send.nested.open))
            await self.engine.worker.after({inner.queue for inner in inside} - {self})
        send.report(*events)

    @property
    def is_idle(self) -> bool:
        self._sends = {send: None for send in self._sends if not send.ended}
        return not (self._sends or self.paused or self.decoder.spending)

    def poll(self, now: float) -> None:
        if now >= self._poll_at and not self.paused:
            closely = any(send.can_be_stopped for send in self._sends)
            self._poll_at = now + (_CLOSE_POLL_SECONDS if closely else _POLL_SECONDS)
            self.post(self.decoder.poll)

    def stop(self, send: TrackedSend, refusal: BudgetExceeded, attempt: int) -> bool:
        """Stop a send. Return False if it is a CLI's, and there is no process to signal."""
        force = max(attempt, self.decoder.ignores_sigint)
        if send.scope.interrupt is not None and not send.scope.interrupt(refusal, force):
            return False
        self.post(self.decoder.stop, send, attempt)
        return True

    def failed(self) -> None:
        self._flag("invalid")

    def _run(self, job: Callable[..., Done], args: tuple[object, ...]) -> Done:
        self.engine.channels[self] = None
        return job(*args)

    def _enter(self, send: TrackedSend, info: SendInfo) -> None:
        self._sends[send], self._latest = None, send
        self.engine.recorder.enter(send)
        if send.can_be_stopped:
            self.engine.stoppable[send] = self
        send.report(info)

    def _dropped(self) -> None:
        warn_once("queue", "messages come faster than they can be read; their sends are unmetered")
        self._flag("no_usage")

    def _flag(self, reason: Reason) -> None:
        for send in list(self._sends):
            send.report(Unmetered(reason))

    async def _close(self, how: Exit) -> None:
        try:
            if inspect.isawaitable(closing := self.decoder.close(how)):
                await closing
        except Exception as fault:
            log_fault(self.decoder.close, fault)
        for send in list(self._sends):
            await self.end(
                send, Unmetered("no_result"), Ended(how.outcome, how.error_type, how.at_ns)
            )
