"""Learns which exports arrive, by wrapping `export` on the stock OTLP exporters in use.

It also keeps our spans until they have arrived, so that lost ones can be sent again.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary, WeakSet

from agent_spend._base.guard import attempt, in_background, warn_once
from agent_spend._base.otlp_settings import address_of
from agent_spend._engine import lifecycle
from agent_spend._engine.outbox import CountedSends, Outbox, span_delay
from agent_spend._engine.worker import JobQueue
from agent_spend._export import names, otlp, sdk_state

MAX_SPANS = 10_000
"""Older undelivered spans stay in the ledger, for the next process."""
_SPANS_AT_ONCE = 256
_LOST_AFTER_SECONDS = 10.0
_WARN_AFTER_SECONDS = 300.0
_SHUTDOWN_SECONDS = 3.0
# An answer that comes after the exit makes its dollars count twice, so it is waited for: briefly
# from a collector that may hang, and longer from one that has answered before.
_FIRST_ANSWER_SECONDS, _LATER_ANSWER_SECONDS = 1.0, 5.0

next_export: ContextVar[tuple[object, CountedSends] | None]
"""The counters that this thread has just collected, and the sends on them."""
next_export = ContextVar("agent_spend.collected", default=None)

trackers: WeakSet["Tracker"] = WeakSet()


class Tracker:
    """Wraps one exporter, for as long as that lives."""

    _export: Callable[..., Any]

    def __init__(self, exporter: Any) -> None:
        self.exporter, self.endpoint = exporter, sdk_state.endpoint_of(exporter)
        self.is_quiet = False
        """If set, the exporter's own log is replaced by `failure`."""
        self.is_running = True
        self.reset()
        self._send, self._shut_down = exporter.export, exporter.shutdown
        exporter.export, exporter.shutdown = self._export, self._shutdown
        exporter.agent_spend_tracker = self
        if (session := sdk_state.session_of(exporter)) is not None:
            otlp.secured(session)
        trackers.add(self)

    @classmethod
    def of(cls, exporter: Any) -> Self:
        return getattr(exporter, "agent_spend_tracker", None) or cls(exporter)

    def reset(self) -> None:
        self.failure: str | None = None
        """Why the latest export failed."""
        self.retrying: threading.Thread | None = None
        self._answer_due: dict[object, float] = {}
        self._has_worked, self._worked_at = False, time.monotonic()

    def retry(self, job: Callable[[], None]) -> None:
        if self.is_running and not (self.retrying and self.retrying.is_alive()):
            self.retrying = in_background(job, "agent-spend-export")

    def wait_for_answers(self) -> None:
        while any(time.monotonic() < due for due in list(self._answer_due.values())):
            time.sleep(0.01)

    def _attempt(self, send: Callable[[], Any], on_success: Callable[[], object]) -> Any:
        seconds = _LATER_ANSWER_SECONDS if self._has_worked else _FIRST_ANSWER_SECONDS
        self._answer_due[send] = time.monotonic() + seconds
        try:
            with otlp.failures(quiet=self.is_quiet) as failure:
                result = send()
            if result.name == "SUCCESS":
                self.failure, self._has_worked, self._worked_at = None, True, time.monotonic()
                attempt(on_success)
            else:
                self.failure = failure.status
                if time.monotonic() > self._worked_at + _WARN_AFTER_SECONDS and self.is_quiet:
                    message = "cannot export to %s (%s); the spend waits in the ledger"
                    warn_once("export", message, address_of(self.endpoint), self.failure)
            return result
        finally:
            self._answer_due.pop(send, None)

    def _shutdown(self, *args: Any, **options: Any) -> Any:
        if self.retrying is not None and self.failure is None:
            self.retrying.join(_SHUTDOWN_SECONDS)
        self.is_running = False
        try:
            self.wait_for_answers()
            return self._shut_down(*args, **options)
        finally:
            _report(Outbox.close_if_done)


def _report(job: Callable[[Outbox], None], *, wait: bool = False) -> None:
    """Run a job on the worker. During exit it is always waited for."""
    if (engine := lifecycle.running()) is not None:
        if wait or engine.outbox.is_closing:
            engine.record_delivery(lambda: job(engine.outbox))
        else:
            engine.worker.post(JobQueue(), job, engine.outbox)


class _Span(NamedTuple):
    span: Any
    lost_at: float
    """After this time, the SDK's queue must have dropped it."""
    send_id: str | None
    missing: set[int]
    """The spans that must still arrive before that send counts as delivered. They share it."""


class SpanTracker(Tracker):
    """Keeps our spans until they have arrived."""

    processor: Any

    def reset(self) -> None:
        super().reset()
        self._lock = threading.RLock()
        self._waiting: dict[int, _Span] = {}

    def expect(self, span: Any, send_id: str | None, missing: set[int]) -> None:
        """Keep a span until it has arrived. Call it before the span ends."""
        lost_at = time.monotonic() + span_delay() + _LOST_AFTER_SECONDS
        with self._lock:
            self._waiting.setdefault(span.context.span_id, _Span(span, lost_at, send_id, missing))
            missing.add(span.context.span_id)
            if len(self._waiting) > MAX_SPANS:
                del self._waiting[next(iter(self._waiting))]

    def has_lost_spans(self) -> bool:
        with self._lock:
            oldest = next(iter(self._waiting.values()), None)
        return oldest is not None and (bool(self.failure) or time.monotonic() > oldest.lost_at)

    def send_all(self) -> None:
        """Empty the SDK's queue, and then send again what it had dropped or failed to export."""
        with self._lock:
            ended = [key for key, it in self._waiting.items() if it.span.end_time is not None]
        self.processor.force_flush()
        lost = [it.span for it in map(self._waiting.get, ended) if it is not None]
        for at in range(0, len(lost), _SPANS_AT_ONCE):
            for span in lost[at : at + _SPANS_AT_ONCE]:
                if span.context.span_id in self._waiting:
                    self.processor.on_end(span)
            self.processor.force_flush()
            if self.failure:
                return

    def _export(self, spans: Sequence[Any], *args: Any, **options: Any) -> Any:
        ours = [it for it in spans if getattr(it.instrumentation_scope, "name", "") == names.SCOPE]
        for span in ours:  # those of phases and requests are not known yet
            self.expect(span, None, set())
        return self._attempt(lambda: self._send(spans, *args, **options), lambda: self._done(ours))

    def _done(self, spans: Sequence[Any]) -> None:
        with self._lock:
            found = [self._waiting.pop(span.context.span_id, None) for span in spans]
        complete = []
        for span, _, send_id, missing in filter(None, found):
            missing.discard(span.context.span_id)
            if send_id and not missing:
                complete.append(send_id)
        if complete:
            _report(lambda outbox: outbox.spans_arrived(complete))


class MetricTracker(Tracker):
    """Reports each collection that arrives."""

    def reset(self) -> None:
        super().reset()
        self._corrections: WeakKeyDictionary[object, Any] = WeakKeyDictionary()

    def _export(self, metrics_data: Any, *args: Any, **options: Any) -> Any:
        from opentelemetry.sdk.metrics.export import MetricExportResult

        from agent_spend._export.corrections import Corrections

        if not self.is_running:  # what it holds has been left to another process
            return MetricExportResult.FAILURE
        if (found := next_export.get()) is None:
            return self._send(metrics_data, *args, **options)
        next_export.set(None)
        counters, sends = found
        corrections = self._corrections.setdefault(counters, Corrections())
        data = attempt(corrections.apply, metrics_data) or metrics_data

        def arrived() -> None:
            corrections.arrived(metrics_data)
            _report(lambda outbox: outbox.counters_arrived(counters, sends), wait=True)

        return self._attempt(lambda: self._send(data, *args, **options), arrived)
