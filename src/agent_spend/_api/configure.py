"""Sets up OTLP export for a program that has no OpenTelemetry set-up of its own."""

import os
import sys
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.resources import Resource

from agent_spend._api.instrument import instrument
from agent_spend._base import otlp_settings as settings
from agent_spend._base.forks import between_forks
from agent_spend._base.guard import warn_once
from agent_spend._base.otlp_settings import Endpoint, Signal
from agent_spend._export import otlp, providers


@between_forks()
def configure() -> None:
    """Set up export from the `OTEL_*` variables, then `instrument()`.

    A global provider that the program has already set is kept. Metrics are exported every 5 s
    unless `OTEL_METRIC_EXPORT_INTERVAL` says otherwise. An exporter or protocol that is not
    understood raises `ValueError` before anything is changed.
    """
    resource = Resource.create()
    span_exporters = _exporters("traces") if _lacks_tracer_provider() else None
    metric_exporters = _exporters("metrics") if _lacks_meter_provider() else None
    if span_exporters is not None:
        trace.set_tracer_provider(providers.for_spans(resource, span_exporters, {}, shut_down=True))
    if metric_exporters is not None:
        metrics.set_meter_provider(
            providers.for_metrics(resource, metric_exporters, shut_down=True)
        )
    instrument()


def _lacks_tracer_provider() -> bool:
    return isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def _lacks_meter_provider() -> bool:
    return type(metrics.get_meter_provider()).__name__ == "_ProxyMeterProvider"  # not exported


def _exporters(signal: Signal) -> list[Any]:
    found: list[Any] = []
    for name in settings.exporter_names(signal, os.environ):
        settings.warn_of_ignored(signal, os.environ)
        if name == "console":
            found.append(providers.console(signal, sys.stdout))
            continue
        settings.protocol(signal, os.environ)  # raises
        try:
            found.append(otlp.exporter(Endpoint.of(signal, os.environ), retry=True))
        except ValueError as error:  # every export would fail, and might log a secret
            warn_once(str(error), "cannot export as the OTEL_* variables say: %s", error)
    return found
