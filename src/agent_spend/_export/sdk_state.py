"""Holds every use of the OpenTelemetry SDK's private state. None of it has a public equivalent.

If a release moves one of these names, the function does nothing or finds nothing.
"""

import threading
from contextlib import suppress
from typing import Any

_OTLP = "opentelemetry.exporter.otlp.proto."


def otlp_span_processor(provider: Any) -> Any:
    """Return the first stock processor with an OTLP exporter. A subclass might filter spans."""
    for found in getattr(getattr(provider, "_active_span_processor", None), "_span_processors", ()):
        is_stock = type(found).__module__ == "opentelemetry.sdk.trace.export"
        if is_stock and _is_otlp(getattr(found, "span_exporter", None)):
            return found
    return None


def otlp_metric_exporter(provider: Any) -> Any:
    readers = getattr(getattr(provider, "_measurement_consumer", None), "_reader_storages", ())
    return next(filter(_is_otlp, (getattr(it, "_exporter", None) for it in list(readers))), None)


def _is_otlp(exporter: object) -> bool:
    return type(exporter).__module__.startswith(_OTLP)


def endpoint_of(exporter: object) -> str:
    return str(getattr(exporter, "_endpoint", "an OTLP endpoint"))


def session_of(exporter: Any) -> Any:
    """Return an HTTP exporter's `requests` session, in the releases that follow no redirect."""
    transport = getattr(getattr(exporter, "_client", None), "_transport", None)
    return getattr(transport, "_session", None)


def resource_of(provider: Any) -> Any:
    return getattr(getattr(provider, "_sdk_config", provider), "resource", None)


def forget(instrument: object) -> None:
    """Drop all that the SDK has stored for an instrument of ours.

    The SDK keeps every attribute set for the life of the process, and across a fork.
    """
    real = _unwrapped(instrument)
    with suppress(AttributeError):
        for storage in real._measurement_consumer._reader_storages.values():
            storage._instrument_view_instrument_matches.pop(real, None)


def unlock(instrument: object) -> None:
    """In a forked child, release the locks of an export that its parent had under way.

    The SDK leaves them held, so the child would hang at its exit. Our callback makes that likely,
    since it waits for the worker.
    """
    with suppress(AttributeError):
        consumer = _unwrapped(instrument)._measurement_consumer
        consumer._lock = threading.Lock()
        for reader, storage in consumer._reader_storages.items():
            storage._lock, reader._export_lock = threading.RLock(), threading.Lock()


def _unwrapped(instrument: object) -> Any:
    for proxied in ("_real_instrument", "_instrument"):  # the API's proxy, and Logfire's
        instrument = getattr(instrument, proxied, None) or instrument
    return instrument
