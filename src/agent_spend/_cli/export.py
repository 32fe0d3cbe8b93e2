"""Sets up export for `run`, `watch` and `flush`, which never wait long for a collector."""

import os
import sys
import time
import uuid
from collections.abc import Mapping
from typing import Any

from agent_spend._base import otlp_settings as settings
from agent_spend._base.guard import warn_once
from agent_spend._base.ledger_location import locate
from agent_spend._base.otlp_settings import Endpoint, Signal
from agent_spend._engine import lifecycle
from agent_spend._export import names, otlp, telemetry

_AFTER_WORK_SECONDS = 1.5
_MIN_WAIT_SECONDS = 1.0  # the collector gets this long even if metering was slow


def set_up(span_attributes: Mapping[str, str]) -> None:
    """Export as the `OTEL_*` variables say, or nowhere if they name no endpoint.

    `span_attributes` go on this process's spans, and on no metric.
    """
    spans, metrics = _exporters("traces"), _exporters("metrics")
    if not (spans or metrics):
        return
    from opentelemetry.sdk.resources import Resource

    from agent_spend._export import providers

    resource = Resource.create()
    # With an instance id from the environment, all runs would overwrite the same counter.
    own = {names.INSTANCE: str(uuid.uuid4())}
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        own["service.name"] = "agent-spend-run"
    resource = Resource(providers.without_command_line(resource) | own, resource.schema_url)
    tracer_provider = None
    try:
        tracer_provider = providers.for_spans(resource, spans, span_attributes, shut_down=False)
    except ValueError as error:  # the SDK rejects a limit or a batch size; the metrics need neither
        warn_once("spans", "cannot export spans as the OTEL_* variables say: %s", error)
    meter_provider = providers.for_metrics(resource, metrics, shut_down=False)
    chosen = telemetry.use(tracer_provider, meter_provider)
    chosen.set_command(span_attributes)


def finish(work_ended_at: float) -> None:
    """Make a last, brief attempt to export, and warn if something stays undelivered."""
    deadline = max(work_ended_at + _AFTER_WORK_SECONDS, time.monotonic() + _MIN_WAIT_SECONDS)
    if lifecycle.deliver(deadline):
        is_kept = locate().kind != "memory"
        result = "it is kept for a later run to deliver" if is_kept else "it is lost"
        warn_once("export", "%s; %s", describe_failure(), result)


def describe_failure() -> str:
    output = telemetry.current()
    reason = output.failure or "no answer in time"
    return f"cannot export to {output.destination.name} ({reason})"


def _exporters(signal: Signal) -> list[Any]:
    found: list[Any] = []
    try:
        chosen = settings.exporter_names(signal, os.environ)
        if "console" in chosen:
            from agent_spend._export import providers

            found.append(providers.console(signal, sys.stderr))  # stdout is the agent's
        if "otlp" in chosen and settings.is_wanted(signal, os.environ):
            settings.warn_of_ignored(signal, os.environ)
            found.append(otlp.exporter(Endpoint.of(signal, os.environ), retry=False))
    except ValueError as error:
        warn_once(str(error), "cannot export as the OTEL_* variables say: %s", error)
    return found
