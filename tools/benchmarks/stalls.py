"""The longest that an asyncio loop goes without running, while the ledger or the prices are slow.

Each case runs in a new process. A task that asks to be woken every millisecond notes its longest
wait, while 200 sends start 2 ms apart. So the figure includes waits for the interpreter's lock.
"""

import argparse
import asyncio
import json
import os
import socket
import sqlite3
import statistics
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

import agent_spend
from benchmarks.replay import MODEL, USAGE
from harness.sandbox import Sandbox

SENDS = 200
SESSION = str(uuid.uuid4())
YESTERDAY = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(time.time() - 86_400))
Work = Callable[[int], Awaitable[None]]
_kept_open: list[object] = []


async def idle(number: int) -> None:
    await asyncio.sleep(0.1)


async def reported(number: int) -> None:
    async with agent_spend.send("acme", session_id=str(number)) as send:
        await asyncio.sleep(0.1)
        send.report(agent_spend.Usage(session_cost_usd=1))


async def priced(number: int) -> None:
    """Every other one blocks, as code that was not written for a loop does."""
    usage = agent_spend.Usage(model=MODEL, input_tokens=1000)
    if number % 2:
        with agent_spend.send("acme") as send:
            send.report(usage)
    else:
        async with agent_spend.send("acme") as send:
            send.report(usage)


def locked_ledger() -> Work:
    with agent_spend.send("acme"):
        pass
    _kept_open.append(other := sqlite3.connect(os.environ["AGENT_SPEND_LEDGER"]))
    other.execute("BEGIN IMMEDIATE")
    return reported


def hung_redis() -> Work:
    _kept_open.append(silent := socket.create_server(("127.0.0.1", 0)))
    os.environ["AGENT_SPEND_LEDGER"] = f"redis://127.0.0.1:{silent.getsockname()[1]}"
    return reported


def long_transcript() -> Work:
    """A resumed Claude session whose saved total is 200 MB from the end of its file."""
    folder = (
        Path.home()
        / ".claude/projects"
        / "".join(c if c.isalnum() else "-" for c in str(Path.cwd()))
    )
    folder.mkdir(parents=True)
    with (folder / f"{SESSION}.jsonl").open("w") as file:
        for number in range(100_000):
            message = {"id": f"msg_{number}", "model": MODEL, "usage": USAGE, "content": "x" * 1800}
            print(
                json.dumps(
                    {"type": "assistant", "timestamp": YESTERDAY, "message": message},
                    separators=(",", ":"),
                ),
                file=file,
            )

    async def resume(number: int) -> None:
        if number % 100 == 0:
            command = ["claude", "-p", "--resume", SESSION, "--output-format", "json"]
            with agent_spend.LineReader(command) as reader:
                await asyncio.sleep(1)
                reader.feed(
                    json.dumps({"type": "result", "session_id": SESSION, "total_cost_usd": 9})
                )

    return resume


CASES: dict[str, Callable[[], Work]] = {
    "no sends": lambda: idle,
    "cold prices": lambda: priced,
    "locked ledger": locked_ledger,
    "locked ledger and cold prices": lambda: locked_ledger() and priced,
    "hung Redis": hung_redis,
    "200 MB transcript": long_transcript,
}


async def longest_stall(work: Work) -> float:
    async def sends() -> None:
        async with asyncio.TaskGroup() as group:
            for number in range(SENDS):
                group.create_task(work(number))
                await asyncio.sleep(0.002)
        await asyncio.sleep(2)  # for what nobody waited for

    running, longest = asyncio.create_task(sends()), 0.0
    while not running.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before - 0.001)
    running.result()
    return longest


def serve(case: str) -> None:
    os.environ["AGENT_SPEND_LEDGER"] = "ledger.sqlite3"
    meters = MeterProvider([InMemoryMetricReader()])
    agent_spend.instrument(tracer_provider=TracerProvider(), meter_provider=meters)
    print(asyncio.run(longest_stall(CASES[case]())), flush=True)
    os._exit(0)  # an exit would wait for the ledger


def measure(case: str) -> float:
    with Sandbox() as box:
        source = f"from benchmarks.stalls import serve; serve({case!r})"
        done = box.run([sys.executable, "-c", source], PYTHONPATH=str(Path(__file__).parents[2]))
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print(f"{'The longest stall, in ms':32}{'median':>8}{'worst':>8}")
    for case in CASES:
        stalls = [measure(case) for _ in range(rounds)]
        print(f"{case:32}{statistics.median(stalls):8.0f}{max(stalls):8.0f}")
