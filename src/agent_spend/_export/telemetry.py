"""Connects the engine to the OpenTelemetry providers in use."""

import hashlib
import json
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar
from weakref import finalize

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.metrics import MeterProvider, NoOpMeter, NoOpMeterProvider, get_meter_provider
from opentelemetry.trace import NoOpTracer, ProxyTracer, Span, Tracer, TracerProvider

from agent_spend._base.forks import between_forks
from agent_spend._base.guard import attempt, in_background
from agent_spend._base.otlp_settings import address_of
from agent_spend._contract.decoder import Decoder, Host
from agent_spend._engine import lifecycle
from agent_spend._engine.channel import DecoderChannel
from agent_spend._engine.engine import Engine
from agent_spend._engine.output import NoOutput, Output
from agent_spend._export import child_spans, names, sdk_state, settings, spans, tracking
from agent_spend._export.child_spans import ChildSpans, RateLimit, RequestSpanWriter
from agent_spend._export.metrics import Metrics
from agent_spend._export.tracking import MetricTracker, SpanTracker, Tracker
from agent_spend._ledger.entries import Destination, Orphan
from agent_spend._model.counting import DeliveryProgress
from agent_spend._model.events import Charge, Started
from agent_spend._model.record import Record
from agent_spend._version import __version__

D = TypeVar("D", bound=Decoder)

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 16.0


class _Route(NamedTuple):
    """Describes where a pair of providers exports to."""

    spans: SpanTracker | None = None
    metrics: MetricTracker | None = None
    destination: Destination = Destination()

    @property
    def trackers(self) -> list[Tracker]:
        return [it for it in (self.spans, self.metrics) if it is not None]


class Telemetry:
    """Implements the engine's `Output`. None means a global provider, which may be set later."""

    is_recovered = False

    def __init__(
        self,
        tracer_provider: TracerProvider | None,
        meter_provider: MeterProvider | None,
        metrics: Metrics,
    ) -> None:
        self.tracer_provider, self.meter_provider = tracer_provider, meter_provider
        self.tracer = trace.get_tracer(names.SCOPE, __version__, tracer_provider)
        self.counters = metrics
        self._limit = RateLimit(lambda: _flush(self._providers()[0]))
        self._command: dict[str, Any] = {}
        self._known_route: tuple[list[object], _Route] = [], _Route()
        self._retry_at, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS

    def set_command(self, span_attributes: Mapping[str, str]) -> None:
        """Say that these are a command's providers, whose exporters must log nothing."""
        self._command, self._known_route = {"command": dict(span_attributes)}, ([], _Route())
        for tracker in self._route().trackers:
            tracker.is_quiet = True

    # Where it goes

    @property
    def destination(self) -> Destination:
        return self._route().destination

    @property
    def confirms_counters(self) -> bool:
        return self._route().metrics is not None

    @property
    def can_confirm(self) -> bool:
        return any(tracker.is_running for tracker in self._route().trackers)

    @property
    def failure(self) -> str | None:
        return next((it.failure for it in self._route().trackers if it.failure), None)

    def _providers(self) -> tuple[TracerProvider, MeterProvider]:
        return (
            self.tracer_provider or trace.get_tracer_provider(),
            self.meter_provider or get_meter_provider(),
        )

    def _route(self) -> _Route:
        """Find the exporters. It looks each time, since a program can add one at any moment."""
        providers = self._providers()
        processor = sdk_state.otlp_span_processor(providers[0])
        exporter = sdk_state.otlp_metric_exporter(providers[1])
        key = [*providers, processor, exporter, os.getpid()]  # a fork changes the resource
        if key != self._known_route[0]:
            with _process.lock:
                of_spans = processor and SpanTracker.of(processor.span_exporter)
                if of_spans is not None:
                    of_spans.processor = processor
                route = _Route(of_spans, exporter and MetricTracker.of(exporter))
                self._known_route = key, route._replace(destination=self._describe(route))
        return self._known_route[1]

    def _describe(self, route: _Route) -> Destination:
        resources = [sdk_state.resource_of(provider) for provider in self._providers()]
        if route.trackers:
            from agent_spend._export.providers import without_command_line

            # A password is left out, like a header, so that a renewed one works.
            urls = [it and re.sub(r"//[^/]*@", "//", it.endpoint) for it in route[:2]]
            name = " and ".join(dict.fromkeys(address_of(it.endpoint) for it in route.trackers))
            of_spans, of_metrics = (it and without_command_line(it) for it in resources)
            both = {"traces": of_spans, "metrics": of_metrics}
            stored = json.dumps(both | self._command, default=str)
            return Destination(hashlib.sha256(repr(urls).encode()).hexdigest()[:16], name, stored)
        has_tracer = not isinstance(self._real_tracer(), NoOpTracer | ProxyTracer)
        if self._has_meter() or (settings.backends() and has_tracer and _is_sent("TRACES")):
            # Where another exporter sends to is unknown, so only the same service may take over.
            service = next((it.attributes.get("service.name") for it in resources if it), None)
            return Destination(f"service {service}", f"the exporter of {service}")
        return Destination()

    def _has_meter(self) -> bool:
        if self._command or not _is_sent("METRICS"):
            return False
        meter = self._providers()[1].get_meter(names.SCOPE, __version__)
        return not isinstance(meter, NoOpMeter) and type(meter).__name__ != "_ProxyMeter"

    def for_orphans(self, sends: Sequence[Orphan]) -> Output:
        route, theirs = self._route(), sends[0].destination
        if theirs is not None and not theirs.endpoint:
            return NoOutput()
        return _Recovered(route, theirs, sends) if theirs and route.trackers else self

    # Spans

    def start_span(self, started: Started, parent: Context) -> Span:
        return spans.start(self.tracer, started, parent)

    def restart_span(self, started: Started) -> Span:
        return spans.restart(self._real_tracer(), started)

    def request_spans(self, span: Span, started: Started) -> RequestSpanWriter | None:
        if not (settings.wants_requests() and span.is_recording()):
            return None
        return RequestSpanWriter(ChildSpans(self._real_tracer(), span, started), self._limit)

    def end_span(
        self, send_id: str, span: Span, started: Started, record: Record, charges: Iterable[Charge]
    ) -> bool:
        is_exported = span.is_recording() and span.get_span_context().trace_flags.sampled
        tracker = self._route().spans if is_exported else None
        missing: set[int] = set()

        def expect(ending: Span) -> None:
            if tracker is not None and ending.is_recording():
                tracker.expect(ending, send_id, missing)

        expect(span)
        chosen = settings.backends() if settings.shows_usage(record) else []
        if any(not backend.on_send for backend in chosen) and span.is_recording():
            children = ChildSpans(self._real_tracer(), span, started)
            attempt(child_spans.add_usage, children, self._limit, record, charges, expect)
        spans.end(span, record)  # last, since a full queue drops the oldest
        return tracker is not None

    def _real_tracer(self) -> Tracer:
        """Return a tracer that can be given ids. `tracer` may be a proxy, which cannot."""
        return trace.get_tracer(names.SCOPE, __version__, self.tracer_provider)

    # Delivery

    def export_counters(self) -> None:
        _flush(self._providers()[1])

    def retry(self, recovered: Sequence[Output]) -> None:
        route, now = self._route(), time.monotonic()
        if not self.failure:
            self._retry_at, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS
        if now < self._retry_at:
            return
        self._retry_at = now + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        if route.spans and route.spans.has_lost_spans():
            route.spans.retry(route.spans.send_all)
        if route.metrics and recovered:
            route.metrics.retry(lambda: self._export_recovered(recovered))

    def _export_recovered(self, recovered: Sequence[Output]) -> None:
        for output in recovered:
            output.export_counters()
            if (tracker := self._route().metrics) and (tracker.failure or not tracker.is_running):
                return

    def flush(self, recovered: Sequence[Output], deadline: float, *, last: bool) -> None:
        route = self._route()

        def flush_spans() -> None:
            if route.spans is not None:
                if route.spans.retrying is not None:
                    route.spans.retrying.join()
                route.spans.send_all()
            _flush(self._providers()[0])

        def flush_metrics() -> None:
            self.export_counters()
            self._export_recovered(recovered)

        # On threads, so that the time limit holds against a collector that hangs.
        threads = [in_background(job, "agent-spend-export") for job in (flush_spans, flush_metrics)]
        for thread in filter(None, threads):
            thread.join(max(0, deadline - time.monotonic()))
        if last and (tracker := route.metrics) is not None:
            if tracker.failure or any(it and it.is_alive() for it in threads):
                tracker.is_running = False
            tracker.wait_for_answers()


class _Recovered(Telemetry):
    """Exports a dead process's sends under its resource, through this process's exporters."""

    is_recovered = True

    def __init__(self, route: _Route, theirs: Destination, sends: Sequence[Orphan]) -> None:
        from agent_spend._export import providers

        stored = json.loads(theirs.resource)
        tracers: TracerProvider = trace.NoOpTracerProvider()
        meters: MeterProvider = NoOpMeterProvider()
        if route.spans is not None:
            extra = stored.get("command", {})
            tracers = providers.sharing_processor(stored["traces"], extra, route.spans.processor)
        if route.metrics is not None:
            resource = stored["metrics"]
            if not (
                "command" in stored
                and any(DeliveryProgress.loads(it.progress).first for it in sends)
            ):
                # The same sends give the same id, so an export that is repeated counts once.
                state = sorted(
                    (it.send_id, DeliveryProgress.loads(it.progress).counted) for it in sends
                )
                resource[names.INSTANCE] = str(uuid.uuid5(uuid.NAMESPACE_OID, repr(state)))
            meters = providers.sharing_exporter(resource, route.metrics.exporter)
        super().__init__(tracers, meters, Metrics(meters.get_meter(names.SCOPE, __version__)))
        self._shared_route = route

    def _route(self) -> _Route:
        return self._shared_route


def _flush(provider: object) -> None:
    getattr(provider, "force_flush", bool)()


def _is_sent(signal: str) -> bool:
    return os.environ.get(f"OTEL_{signal}_EXPORTER", "").strip().lower() not in ("none", "console")


class _Process:
    """Holds the providers that this process has chosen."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.current: Telemetry | None = None
        self.replacement: Telemetry | None = None
        # A provider keeps the first callbacks registered under a name, so each gets one for good.
        # The key is its id, because Logfire's provider cannot be hashed.
        self.metrics: dict[int, Metrics] = {}
        self._global: Metrics | None = None

    def metrics_for(self, provider: MeterProvider | None) -> Metrics:
        provider = provider or get_meter_provider()
        is_global = provider is get_meter_provider()
        if (key := id(provider)) not in self.metrics:
            # The global provider starts as a proxy, whose instruments carry over to the real one.
            carried = self._global if is_global else None
            self.metrics[key] = carried or Metrics(provider.get_meter(names.SCOPE, __version__))
            finalize(provider, self.metrics.pop, key).atexit = False
        if is_global:
            self._global = self.metrics[key]
        return self.metrics[key]

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        for metrics in list(self.metrics.values()):
            metrics.reset()
        for tracker in list(tracking.trackers):
            tracker.reset()


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.after_fork)


def current() -> Telemetry:
    """Return what new sends export to: the providers given to `use`, else the global ones."""
    return _process.replacement or _process.current or use(None, None)


def engine() -> Engine:
    """Return this process's engine, which exports to the providers in use."""
    return lifecycle.engine(current)


def connect(make: Callable[[Host], D]) -> DecoderChannel[D]:
    return DecoderChannel(make, current)


@contextmanager
def replaced(by: Telemetry) -> Iterator[None]:
    """Export new sends to `by` until the block ends, even if the program calls `use` in it."""
    before, _process.replacement = _process.replacement, by
    try:
        yield
    finally:
        _process.replacement = before


def use(tracer_provider: TracerProvider | None, meter_provider: MeterProvider | None) -> Telemetry:
    """Export to these providers from now on. None keeps the one in use."""
    with between_forks(), _process.lock:
        if (before := _process.current) is not None:
            tracer_provider = tracer_provider or before.tracer_provider
            meter_provider = meter_provider or before.meter_provider
        chosen = Telemetry(tracer_provider, meter_provider, _process.metrics_for(meter_provider))
        _process.current = chosen
        return chosen


def reset() -> None:
    _process.current = None
