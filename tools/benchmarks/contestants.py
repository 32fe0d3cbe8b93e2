"""How each contestant is set up. One that returns a function has it called after every send."""

from collections.abc import Callable

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider

from benchmarks import replay


def nothing(tracers: TracerProvider, meters: MeterProvider) -> None:
    """The SDK alone."""


def floor(tracers: TracerProvider, meters: MeterProvider) -> Callable[[], None]:
    """One bare span with 15 attributes, and four metric records.

    It is timed as the others are, between sends. In a loop of its own it would take half as long,
    since the processor's caches would hold nothing else.
    """
    tracer, meter = tracers.get_tracer("floor"), meters.get_meter("floor")
    counters = [meter.create_counter(name) for name in "ab"]
    histograms = [meter.create_histogram(name) for name in "cd"]
    attributes = {f"key.{n}": ("text", 0.5, n)[n % 3] for n in range(15)}
    labels = {"runtime": "claude", "model": replay.MODEL}

    def work() -> None:
        tracer.start_span("floor", attributes=attributes).end()
        for counter in counters:
            counter.add(0.5, labels)
        for histogram in histograms:
            histogram.record(0.5, labels)

    return work


def agent_spend(tracers: TracerProvider, meters: MeterProvider) -> None:
    import agent_spend

    agent_spend.instrument(tracer_provider=tracers, meter_provider=meters)


def otel(tracers: TracerProvider, meters: MeterProvider) -> None:
    from opentelemetry.instrumentation.claude_agent_sdk import ClaudeAgentSdkInstrumentor

    ClaudeAgentSdkInstrumentor().instrument(tracer_provider=tracers, meter_provider=meters)


def openinference(tracers: TracerProvider, _: MeterProvider) -> None:
    from openinference.instrumentation.claude_agent_sdk import ClaudeAgentSDKInstrumentor

    ClaudeAgentSDKInstrumentor().instrument(tracer_provider=tracers)


def logfire(tracers: TracerProvider, _: MeterProvider) -> None:
    """Logfire makes providers of its own, so it is handed our span processor."""
    import logfire

    processors = [tracers._active_span_processor]
    logfire.configure(additional_span_processors=processors, send_to_logfire=False, console=False)
    logfire.instrument_claude_agent_sdk()
