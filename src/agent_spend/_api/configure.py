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
    needs_spans = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    # The class of the default meter provider is not exported.
    needs_metrics = type(metrics.get_meter_provider()).__name__ == "_ProxyMeterProvider"
    for_spans = _exporters("traces") if needs_spans else []
    for_metrics = _exporters("metrics") if needs_metrics else []
    if needs_spans:
        trace.set_tracer_provider(providers.for_spans(resource, for_spans, {}, shut_down=True))
    if needs_metrics:
        metrics.set_meter_provider(providers.for_metrics(resource, for_metrics, shut_down=True))
    instrument()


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
