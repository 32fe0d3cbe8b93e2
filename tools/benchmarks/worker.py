"""One process of a contestant, in its own environment. It answers each JSON line with another."""

import asyncio
import gc
import json
import logging
import sys
import time
from collections.abc import Sequence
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


class Worker:
    """Times are seconds of CPU on all threads, so background work is counted too."""

    def __init__(self, contestant: str) -> None:
        self._exporter, self._reader = Exporter(), InMemoryMetricReader()
        self._tracers, meters = TracerProvider(), MeterProvider([self._reader])
        self._tracers.add_span_processor(BatchSpanProcessor(self._exporter, max_queue_size=100_000))
        gc.collect()
        self._started = time.process_time()
        self._beside = getattr(contestants, contestant)(self._tracers, meters)
        self._set_up = time.process_time() - self._started
        self._client = ClaudeSDKClient()

    async def set_up(self) -> dict[str, float]:
        """The agent's SDK and OpenTelemetry's were imported beforehand."""
        return {"seconds": self._set_up, "prices_loaded": "genai_prices" in sys.modules}

    async def exported_cost(self, totals: list[float]) -> float | None:
        """The sum over all spans of a session with these running totals."""
        self._exporter.kept = spans = []
        await replay.session(3, totals)
        self._tracers.force_flush()
        self._exporter.kept = None
        costs = [span.attributes[k] for span in spans for k in COST_KEYS if k in span.attributes]
        return sum(costs) if costs else None

    async def connect(self, messages: int) -> None:
        await self._client.disconnect()
        totals = (number / 100 for number in count(1))
        self._client = ClaudeSDKClient(transport=replay.Replay(messages, totals))
        await self._client.connect()

    async def start_clock(self) -> None:
        await self.stop_clock()
        gc.collect()
        self._started = time.process_time()

    async def send(self, times: int) -> None:
        for _ in range(times):
            await replay.send(self._client)
            if self._beside:
                self._beside()

    async def take_turn(self, sends: int) -> None:
        """One more send comes first, off the clock, to refill the caches after other processes."""
        started = time.thread_time()
        await self.send(1)
        self._started += time.thread_time() - started
        await self.send(sends)

    async def stop_clock(self) -> float:
        self._tracers.force_flush()
        await asyncio.to_thread(self._reader.get_metrics_data)  # as a periodic reader does
        return time.process_time() - self._started


async def main() -> None:
    logging.disable(logging.WARNING)  # one peer overflows its span on every long send
    worker = Worker(sys.argv[1])
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(await getattr(worker, name)(*arguments)), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
