"""A million sends over 100,000 sessions in one process: memory, the ledger's size, and the sum."""

import argparse
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import agent_spend
from benchmarks.worker import Exporter

AT_ONCE = 1000  # sessions that take turns
SENDS_PER_COLLECTION = 10_000


def points(reader: InMemoryMetricReader) -> dict[str, list[float]]:
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {m.name: [getattr(p, "value", 0) for p in m.data.data_points] for m in scope.metrics}


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def soak(sends: int, per_session: int, folder: Path) -> None:
    reader, tracers = InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(BatchSpanProcessor(Exporter()))
    agent_spend.instrument(tracer_provider=tracers, meter_provider=MeterProvider([reader]))
    chance, bill, totals, started = random.Random(1), 0, {}, time.monotonic()
    print(f"{'sends':>10}{'seconds':>9}{'peak MB':>9}{'ledger MB':>11}{'gauge points':>14}")
    for number in range(sends):
        batch, turn = divmod(number, AT_ONCE * per_session)
        session, microdollars = turn % AT_ONCE, chance.randrange(1, 10**6)
        totals[session] = microdollars + (totals[session] if turn >= AT_ONCE else 0)
        bill += microdollars
        with agent_spend.send("acme", session_id=f"{batch:018}{session:018}") as send:
            send.report(agent_spend.Usage(session_cost_usd=totals[session] / 1e6, model="m"))
        if (done := number + 1) % SENDS_PER_COLLECTION == 0:
            gauge = len(points(reader)["agent_spend.session.cost"])
            if done % (sends // 10) == 0:
                disk = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
                seconds = time.monotonic() - started
                print(f"{done:10,}{seconds:9.0f}{peak_megabytes():9.1f}{disk:11.1f}{gauge:14,}")
    counter = sum(points(reader)["agent_spend.cost"])
    print(f"The bill is ${bill / 1e6:,.6f} and the counter ${counter:,.6f}.")
    if round(counter * 1e6) != bill:
        sys.exit("They differ.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sends", type=int, default=1_000_000)
    parser.add_argument("--per-session", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AGENT_SPEND_LEDGER"] = f"{folder}/ledger.sqlite3"
        soak(args.sends, args.per_session, Path(folder))


if __name__ == "__main__":
    main()
