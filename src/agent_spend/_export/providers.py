"""Builds the SDK's providers: for a command, for `configure()`, and in a dead process's name."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import IO, Any

from opentelemetry.context import Context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from agent_spend._base.otlp_settings import OWN_INTERVAL_SECONDS, Signal, metric_interval


class _SpanAttributes(SpanProcessor):
    def __init__(self, attributes: Mapping[str, str]) -> None:
        self._attributes = attributes

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        span.set_attributes(self._attributes)


def console(signal: Signal, out: IO[str]) -> Any:
    return ConsoleSpanExporter(out=out) if signal == "traces" else ConsoleMetricExporter(out=out)


def for_spans(
    resource: Resource, exporters: Iterable[Any], attributes: Mapping[str, str], *, shut_down: bool
) -> TracerProvider:
    provider = TracerProvider(resource=resource, shutdown_on_exit=shut_down)
    if attributes:
        provider.add_span_processor(_SpanAttributes(attributes))
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def for_metrics(resource: Resource, exporters: Iterable[Any], *, shut_down: bool) -> MeterProvider:
    seconds = metric_interval(os.environ) or OWN_INTERVAL_SECONDS
    readers = [PeriodicExportingMetricReader(it, seconds * 1000) for it in exporters]
    return MeterProvider(readers, resource, shutdown_on_exit=shut_down)


def sharing_processor(
    resource: Mapping[str, Any], attributes: Mapping[str, str], processor: SpanProcessor
) -> TracerProvider:
    """Return a provider with another resource. It is never shut down, as the processor is lent."""
    provider = TracerProvider(ALWAYS_ON, Resource(resource), shutdown_on_exit=False)
    provider.add_span_processor(_SpanAttributes(attributes))
    provider.add_span_processor(processor)
    return provider


def sharing_exporter(resource: Mapping[str, Any], exporter: Any) -> MeterProvider:
    """Return a provider with another resource, which exports only when it is flushed."""
    reader = PeriodicExportingMetricReader(exporter, math.inf)
    return MeterProvider([reader], Resource(resource), shutdown_on_exit=False)


def without_command_line(resource: Resource) -> dict[str, Any]:
    """Return the attributes without the `process` detector's arguments, which hold the prompt."""
    return {k: v for k, v in resource.attributes.items() if not k.startswith("process.command_")}
