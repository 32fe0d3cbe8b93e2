"""How many open Claude sends a process exports after SIGTERM, with and without their cost."""

import argparse
import asyncio
import signal
import time
from pathlib import Path

import agent_spend
from benchmarks import replay
from harness.otlp import OtlpSink
from harness.sandbox import Sandbox
from tests.exported import catch_up

LOADS = [(1, 10_000), (100, 50), (1000, 5), (1000, 50), (1000, 200), (5000, 1)]
SERVICE = "from benchmarks.sigterm import serve; serve({}, {})"


def serve(sends: int, requests: int) -> None:
    async def hang() -> None:
        kept_open = []
        for number in range(1, sends + 1):
            kept_open.append(await replay.unfinished(requests))
            if number * requests % 5000 == 0:  # or the replay would overrun the worker's queue
                await asyncio.to_thread(catch_up)
        # Real requests take seconds, so all but the last are in the ledger when the signal comes.
        await asyncio.sleep(1.5)
        await asyncio.to_thread(catch_up)
        print("ready", flush=True)
        await asyncio.Event().wait()

    agent_spend.configure()
    agent_spend.instrument()
    asyncio.run(hang())


def measure(sends: int, requests: int) -> None:
    with OtlpSink() as sink, Sandbox() as box:
        env = sink.env() | {"PYTHONPATH": str(Path(__file__).parents[2])}
        process = box.popen(["python", "-c", SERVICE.format(sends, requests)], **env)
        assert process.stdout
        process.stdout.readline()
        signalled = time.monotonic()
        process.terminate()
        process.communicate()
        seconds = time.monotonic() - signalled
        assert process.returncode == -signal.SIGTERM
        spans = sink.sends
        priced = sum("agent_spend.cost.usd" in span.attributes for span in spans)
        print(f"{sends:10,}{requests:10,}{len(spans):10,}{priced:10,}{seconds:10.1f}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("".join(f"{name:>10}" for name in ("sends", "requests", "spans", "priced", "seconds")))
    for load in LOADS:
        measure(*load)
