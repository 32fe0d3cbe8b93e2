"""Measures one contestant, in its own environment: a JSON line asks, and a JSON line answers."""

import asyncio
import gc
import json
import logging
import sys
import time
from collections.abc import Callable, Sequence
from itertools import count

from claude_agent_sdk import ClaudeSDKClient
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from benchmarks import contestants, replay

COST_KEYS = ("agent_spend.cost.usd", "operation.cost", "llm.cost.total", "gen_ai.usage.cost")


class Exporter(SpanExporter):
    kept: list[ReadableSpan] | None = None

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if self.kept is not None:
            self.kept += spans
        return SpanExportResult.SUCCESS


exporter, reader = Exporter(), InMemoryMetricReader()
tracers, meters = TracerProvider(), MeterProvider([reader])
tracers.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=100_000))


def instrument() -> Callable[[], object]:
    return getattr(contestants, sys.argv[1])(tracers, meters)


def flush() -> None:
    tracers.force_flush()
    reader.get_metrics_data()


def start_clock() -> float:
    flush()
    gc.collect()
    return time.process_time()


async def cpu_per_send(messages: int, sends: int, beside: Callable[[], object] = int) -> float:
    totals = (number / 100 for number in count(1))
    async with ClaudeSDKClient(transport=replay.Replay(messages, totals)) as client:
        for _ in range(min(sends - 1, 10)):  # patching a class empties the interpreter's caches
            await replay.send(client)
            beside()
        started = start_clock()
        for _ in range(sends):
            await replay.send(client)
            beside()
        flush()
        return (time.process_time() - started) / sends


def compare(messages: int, sends: int, loaded: Callable[[], float]) -> dict[str, float]:
    """Seconds of CPU a send, on all threads. The SDK alone is timed before and after."""
    before = asyncio.run(cpu_per_send(messages, sends))
    during = loaded()
    alone = (before + asyncio.run(cpu_per_send(messages, sends))) / 2
    return {"alone": alone, "added": during - alone}


def added(messages: int, sends: int) -> dict[str, float]:
    def instrumented() -> float:
        undo = instrument()
        seconds = asyncio.run(cpu_per_send(messages, sends))
        undo()
        return seconds

    return compare(messages, sends, instrumented)


def floor(sends: int) -> dict[str, float]:
    """One bare span with 15 attributes, and four metric records.

    It is timed as the contestants are, between 3-message sends. In a loop of its own it would take
    half as long, since the processor's caches would hold nothing else.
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

    return compare(3, sends, lambda: asyncio.run(cpu_per_send(3, sends, work)))


def set_up() -> dict[str, float]:
    """Must be asked first. The agent's SDK and OpenTelemetry's are imported already."""
    started = start_clock()
    undo = instrument()
    seconds = time.process_time() - started
    undo()
    return {"seconds": seconds, "prices_loaded": "genai_prices" in sys.modules}


def exported_cost(totals: list[float]) -> float | None:
    """The sum over all spans of a session with these running totals."""
    undo, exporter.kept = instrument(), []
    asyncio.run(replay.session(3, totals))
    flush()
    undo()
    spans, exporter.kept = exporter.kept, None
    costs = [span.attributes[k] for span in spans for k in COST_KEYS if k in span.attributes]
    return sum(costs) if costs else None


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # one peer overflows its span on every long send
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), flush=True)
