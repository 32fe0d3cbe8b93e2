"""One process of the clients benchmark. It answers each JSON line with another."""

import asyncio
import json
import statistics
import sys
import time
from array import array
from collections.abc import AsyncIterator, Iterator, Sequence

import httpx2
import openai
import psutil
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    MetricExporter,
    MetricExportResult,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import agent_spend
from harness.providers import model_replies as replies
from tests.exported import catch_up

QUESTION = {"model": "gpt-5.4", "messages": [{"role": "user", "content": "word " * 200}]}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
WHOLE, EVENTS = replies.chat(replies.Charge(1, "chat", "gpt-5.4", "say", [], None), STREAM)
WHOLE_BODY = json.dumps(WHOLE).encode()
FIRST, *LAST = map(replies.frame, EVENTS)
MODEL_SECONDS = 0.05
TENANTS = 20


class NoSpans(SpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return SpanExportResult.SUCCESS


class NoMetrics(MetricExporter):
    def export(self, *_: object, **__: object) -> MetricExportResult:
        return MetricExportResult.SUCCESS

    def force_flush(self, *_: object, **__: object) -> bool:
        return True

    def shutdown(self, *_: object, **__: object) -> None:
        pass


class Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, parts: list[bytes]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._parts)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for part in self._parts:
            yield part


def reply(chunks: int) -> httpx2.Response:
    kind = "text/event-stream" if chunks else "application/json"
    parts = [FIRST] * chunks + LAST if chunks else [WHOLE_BODY]
    return httpx2.Response(200, headers={"content-type": kind}, stream=Body(parts))


class Worker:
    def __init__(self, contestant: str) -> None:
        self._tracers, self._processor = TracerProvider(), BatchSpanProcessor(NoSpans())
        self._meters = MeterProvider([PeriodicExportingMetricReader(NoMetrics(), 5000)])
        self._tracers.add_span_processor(self._processor)
        if contestant == "agent_spend":
            agent_spend.instrument(tracer_provider=self._tracers, meter_provider=self._meters)
        elif contestant == "openinference":
            from openinference.instrumentation.openai import OpenAIInstrumentor

            OpenAIInstrumentor().instrument(tracer_provider=self._tracers)
        elif contestant == "logfire":
            import logfire

            logfire.configure(additional_span_processors=[self._processor], console=False)
            logfire.instrument_openai()

    def cpu(self, messages: int, chunks: int, count: int) -> float:
        """Return one request's seconds of CPU on all threads, so background work counts too."""
        http = httpx2.Client(transport=httpx2.MockTransport(lambda _: reply(chunks)))
        create = openai.OpenAI(http_client=http).chat.completions.create
        question = {**QUESTION, "messages": QUESTION["messages"] * messages}
        started = time.process_time()
        for _ in range(count):
            if chunks:
                list(create(**question, **STREAM))
            else:
                create(**question)
        catch_up()
        self._processor.force_flush()
        self._meters.force_flush()
        return (time.process_time() - started) / count

    def load(self, rate: int, seconds: int) -> list[float]:
        """Return the rate, two percentiles of the time beyond the model's, the CPU and memory."""
        return asyncio.run(self._load(rate, seconds))

    async def _load(self, rate: int, seconds: int) -> list[float]:
        async def answer(_: httpx2.Request) -> httpx2.Response:
            await asyncio.sleep(MODEL_SECONDS)
            return reply(0)

        async def ask(number: int, due: float) -> None:
            with agent_spend.labels(tenant=number % TENANTS):
                await client.chat.completions.create(**QUESTION)
            delays[number] = (time.perf_counter() - due - MODEL_SECONDS) * 1000

        http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
        client, count = openai.AsyncOpenAI(http_client=http), rate * seconds
        delays, megabytes = array("d", [0] * count), []
        await ask(0, 0)
        catch_up()  # the price list has loaded
        started, cpu = time.perf_counter(), time.process_time()
        async with asyncio.TaskGroup() as tasks:
            for number in range(count):
                # Time counts from when a request was due, so a queue cannot hide.
                due = started + number / rate
                await asyncio.sleep(due - time.perf_counter())
                tasks.create_task(ask(number, due))
                if number in (count // 3, count - 1):
                    megabytes.append(psutil.Process().memory_info().rss / 2**20)
        took, cpu = time.perf_counter() - started, time.process_time() - cpu
        percentiles = statistics.quantiles(delays, n=100)
        return [count / took, percentiles[49], percentiles[98], 100 * cpu / took, *megabytes]


if __name__ == "__main__":
    worker = Worker(sys.argv[1])
    for line in sys.stdin:
        method, *args = json.loads(line)
        print(json.dumps(getattr(worker, method)(*args)), flush=True)
