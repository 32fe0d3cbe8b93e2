"""The providers in use, as the engine's outlet."""

import os
import threading
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.metrics import MeterProvider, NoOpMeter, get_meter_provider
from opentelemetry.trace import NoOpTracer, ProxyTracer, Span, SpanContext, Tracer, TracerProvider

from agent_spend._base.forks import between_forks
from agent_spend._engine.shared_budgets import Use
from agent_spend._export import settings, spans, usage_spans
from agent_spend._export.children import Children, Pace
from agent_spend._export.metrics import Metrics
from agent_spend._export.request_spans import RequestSpans
from agent_spend._model.counting import Amounts
from agent_spend._model.events import Charge, Started
from agent_spend._model.record import Labels, Record
from agent_spend._version import __version__

_SCOPE = "agent_spend"


class Telemetry:
    """None stands for a global provider, which the program may set later."""

    def __init__(
        self,
        tracer_provider: TracerProvider | None,
        meter_provider: MeterProvider | None,
        metrics: Metrics,
    ) -> None:
        self.tracer_provider, self.meter_provider = tracer_provider, meter_provider
        self.tracer = trace.get_tracer(_SCOPE, __version__, tracer_provider)
        self._metrics = metrics
        self._pace = Pace(lambda: getattr(self.providers()[0], "force_flush", bool)())

    @property
    def is_connected(self) -> bool:
        """A backend adds up spans, and some take no metrics."""
        return self._has_meter or (bool(settings.backends()) and self._has_tracer)

    @property
    def _has_tracer(self) -> bool:
        return _is_sent("TRACES") and not isinstance(self._real_tracer(), NoOpTracer | ProxyTracer)

    @property
    def _has_meter(self) -> bool:
        if not _is_sent("METRICS"):
            return False
        meter = (self.meter_provider or get_meter_provider()).get_meter(_SCOPE, __version__)
        return not isinstance(meter, NoOpMeter) and type(meter).__name__ != "_ProxyMeter"

    def start_span(self, started: Started, parent: Context) -> Span:
        return spans.start(self.tracer, started, parent)

    def revive_span(self, started: Started) -> Span:
        return spans.revive(self._real_tracer(), started)

    def request_spans(self, span: Span, started: Started) -> RequestSpans | None:
        if not (settings.wants_requests() and span.is_recording()):
            return None
        return RequestSpans(Children(self._real_tracer(), span, started), self._pace)

    def add_usage(
        self, span: Span, started: Started, record: Record, charges: Iterable[Charge]
    ) -> None:
        chosen = settings.backends() if settings.shows_usage(record) else []
        if any(backend.needs_usage_spans for backend in chosen) and span.is_recording():
            children = Children(self._real_tracer(), span, started)
            usage_spans.add(children, self._pace, chosen, record, charges)

    def end_span(self, span: Span, record: Record) -> None:
        spans.end(span, record)

    def count(self, record: Record, more: Amounts, span: SpanContext) -> None:
        self._metrics.count(record, more, span)

    def count_session(self, record: Record, cost: int) -> None:
        self._metrics.sessions.update(record, cost)

    def count_phase(self, name: str, outcome: str, labels: Labels, cost: int, count: int) -> None:
        self._metrics.count_phase(name, outcome, labels, cost, count)

    def watch_budgets(self, uses: Iterable[Use]) -> None:
        self._metrics.budgets.watch(uses)

    def providers(self) -> list[object]:
        return [
            self.tracer_provider or trace.get_tracer_provider(),
            self.meter_provider or get_meter_provider(),
        ]

    def _real_tracer(self) -> Tracer:
        """`tracer` may be a proxy from before the provider was set, which cannot be given ids."""
        return trace.get_tracer(_SCOPE, __version__, self.tracer_provider)


def _is_sent(signal: str) -> bool:
    return os.environ.get(f"OTEL_{signal}_EXPORTER", "").strip().lower() not in ("none", "console")


class _Choice:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.current: Telemetry | None = None
        # A provider keeps the first callbacks registered under a name, so each gets one for good.
        self.metrics: WeakKeyDictionary[MeterProvider, Metrics] = WeakKeyDictionary()
        self._global: Metrics | None = None

    def metrics_for(self, provider: MeterProvider | None) -> Metrics:
        provider = provider or get_meter_provider()
        is_global = provider is get_meter_provider()
        if provider not in self.metrics:
            # The global provider starts as a proxy, whose instruments carry over to the real one.
            carried = self._global if is_global else None
            self.metrics[provider] = carried or Metrics(provider.get_meter(_SCOPE, __version__))
        if is_global:
            self._global = self.metrics[provider]
        return self.metrics[provider]

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        for inherited in list(self.metrics.values()):
            inherited.start_afresh()


_choice = _Choice()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_choice.after_fork)


def current() -> Telemetry:
    """What new sends export to: the providers given to `use`, else the global ones."""
    return _choice.current or use(None, None)


def use(tracer_provider: TracerProvider | None, meter_provider: MeterProvider | None) -> Telemetry:
    """Export to these providers from now on. None keeps the one in use."""
    with between_forks(), _choice.lock:
        if (before := _choice.current) is not None:
            tracer_provider = tracer_provider or before.tracer_provider
            meter_provider = meter_provider or before.meter_provider
        chosen = Telemetry(tracer_provider, meter_provider, _choice.metrics_for(meter_provider))
        _choice.current = chosen
        return chosen


def reset() -> None:
    _choice.current = None
