"""What `agent-spend run` adds to a command.

`cat` stands in for the agent, alone and under `run --runtime claude`, in interleaved rounds, with
the default ledger and a loopback OTLP endpoint. Each figure is a median.
"""

import argparse
import json
import os
import resource
import socket
import statistics
import time
from collections import defaultdict
from pathlib import Path
from subprocess import DEVNULL, PIPE

from harness.otlp import OtlpSink
from harness.sandbox import Sandbox

CAT = ["sh", "-c", "exec cat", "-", "-p", "--output-format", "stream-json"]
METERED = ["agent-spend", "run", "--runtime", "claude", "--", *CAT]
RESULT = {"type": "result", "subtype": "success", "session_id": "s", "total_cost_usd": 0.01}
AGENT_SECONDS = 1.5  # no agent is quicker, and `run` has loaded by then
STREAM_BYTES = 100 * 10**6

Figures = dict[str, float]


def latency(box: Sandbox, command: list[str], env: dict[str, str]) -> Figures:
    cpu_before, started = children_cpu(), time.perf_counter()
    process = box.popen(command, stdin=PIPE, stderr=DEVNULL, text=False, **env)
    assert process.stdin
    assert process.stdout
    feed, echo = process.stdin.fileno(), process.stdout.fileno()

    def round_trip(message: object) -> float:
        sent = time.perf_counter()
        os.write(feed, json.dumps(message).encode() + b"\n")
        os.read(echo, 4096)
        return time.perf_counter() - sent

    round_trip({})
    first_byte = time.perf_counter() - started
    trips = []
    while time.perf_counter() - started < AGENT_SECONDS:
        trips.append(round_trip({}))
        time.sleep(0.01)
    round_trip(RESULT)
    closed = time.perf_counter()
    process.stdin.close()
    process.wait()
    return {
        "first byte, ms": first_byte * 1000,
        "line, ms": statistics.median(trips or [0]) * 1000,
        "slowest line, ms": max(trips, default=0) * 1000,
        "exit, ms": (time.perf_counter() - closed) * 1000,
        "CPU, ms": (children_cpu() - cpu_before) * 1000,
    }


def throughput(box: Sandbox, command: list[str], env: dict[str, str], source: Path) -> float:
    """MB/s from the first byte to the last."""
    with source.open("rb") as file:
        process = box.popen(command, stdin=file, stderr=DEVNULL, text=False, **env)
    assert process.stdout
    size = len(os.read(process.stdout.fileno(), 1))
    started = time.perf_counter()
    while chunk := os.read(process.stdout.fileno(), 1 << 20):
        size += len(chunk)
    seconds = time.perf_counter() - started
    process.wait()
    assert size == source.stat().st_size
    return size / seconds / 10**6


def write_stream(path: Path, line_bytes: int) -> Path:
    content = [{"type": "tool_result", "content": "x" * (line_bytes - 100)}]
    line = json.dumps({"type": "user", "message": {"content": content}}).encode() + b"\n"
    path.write_bytes(line * (STREAM_BYTES // len(line)))
    return path


def children_cpu() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def measure(rounds: int) -> dict[str, dict[str, list[float]]]:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with OtlpSink() as sink, Sandbox() as box, socket.create_server(("127.0.0.1", 0)) as silent:
        nobody = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        cases = {
            "cat alone": (CAT, {}),
            "run, gRPC": (METERED, sink.env("grpc")),
            "run, HTTP": (METERED, sink.env()),
            "run, silent collector": (METERED, sink.env("grpc") | nobody),
        }
        streams = {size: write_stream(box.cwd / f"{size}", size * 1000) for size in (1, 100)}
        for _ in range(rounds):
            for name, (command, env) in cases.items():
                figures = latency(box, command, env)
                for size, source in streams.items():
                    figures[f"{size} kB lines, MB/s"] = throughput(box, command, env, source)
                for column, figure in figures.items():
                    samples[name][column].append(figure)
        assert len(sink.sends) == rounds * 2 * (1 + len(streams)), "a run was not exported"
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    samples = measure(parser.parse_args().rounds)
    columns = list(samples["cat alone"])
    print(" " * 21, *columns, sep="  ")
    for name, row in samples.items():
        cells = (f"{statistics.median(row[column]):{len(column)}.1f}" for column in columns)
        print(f"{name:21}", *cells, sep="  ")


if __name__ == "__main__":
    main()
