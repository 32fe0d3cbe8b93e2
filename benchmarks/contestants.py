"""How each instrumentation is set up. Each imports its package, and returns how to undo it."""

from collections.abc import Callable
from contextlib import ExitStack

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider

Undo = Callable[[], object]


def agent_spend(tracers: TracerProvider, meters: MeterProvider) -> Undo:
    import agent_spend

    agent_spend.instrument(tracer_provider=tracers, meter_provider=meters)
    return agent_spend.uninstrument


def otel(tracers: TracerProvider, meters: MeterProvider) -> Undo:
    from opentelemetry.instrumentation.claude_agent_sdk import ClaudeAgentSdkInstrumentor

    ClaudeAgentSdkInstrumentor().instrument(tracer_provider=tracers, meter_provider=meters)
    return ClaudeAgentSdkInstrumentor().uninstrument


def openinference(tracers: TracerProvider, _: MeterProvider) -> Undo:
    from openinference.instrumentation.claude_agent_sdk import ClaudeAgentSDKInstrumentor

    ClaudeAgentSDKInstrumentor().instrument(tracer_provider=tracers)
    return ClaudeAgentSDKInstrumentor().uninstrument


_logfire = []


def logfire(tracers: TracerProvider, _: MeterProvider) -> Undo:
    """Logfire makes providers of its own, so it is handed our span processor."""
    import logfire

    if not _logfire:
        processors = [tracers._active_span_processor]
        options = {"send_to_logfire": False, "console": False}
        _logfire.append(logfire.configure(additional_span_processors=processors, **options))
    undo = ExitStack()
    undo.enter_context(_logfire[0].instrument_claude_agent_sdk())
    return undo.close
