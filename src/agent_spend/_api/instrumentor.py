"""Provides the entry point for `opentelemetry-instrument`. Its base class is slow to import."""

from collections.abc import Collection
from typing import Any

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from agent_spend._api.instrument import instrument, uninstrument


class AgentSpendInstrumentor(BaseInstrumentor):
    """Instruments the program. Its `instrument()` takes `tracer_provider` and `meter_provider`."""

    def instrumentation_dependencies(self) -> Collection[str]:
        """Return none, because a program may use any of the SDKs, or only an adapter of its own."""
        return ()

    def _instrument(self, **kwargs: Any) -> None:
        instrument(
            tracer_provider=kwargs.get("tracer_provider"),
            meter_provider=kwargs.get("meter_provider"),
        )

    def _uninstrument(self, **kwargs: Any) -> None:
        uninstrument()
