"""The CPU that each instrumentation adds to a Claude send, beside the floor, and its set-up."""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE
from typing import Any

from benchmarks import peers
from harness.sandbox import Sandbox

ROOT = Path(__file__).resolve().parent.parent
SENDS = {3: 1000, 200: 60, 2000: 10}  # in one round, by messages a send
SLOW_SECONDS = 3  # a contestant that needs more for a round gets one send, or one in all
TOTALS = [0.5, 1.25, 1.5]

Worker = Callable[..., Any]


def start(box: Sandbox, name: str) -> Worker:
    python = peers.python(name) if name in peers.PEERS else sys.executable
    contestant, _, ledger = name.partition(", ")
    command = [python, "-m", "benchmarks.worker", contestant]
    env = {"PYTHONPATH": str(ROOT), "AGENT_SPEND_LEDGER": ledger}
    env["PYDANTIC_DISABLE_PLUGINS"] = "__all__"  # or the SDK's import would load Logfire, untimed
    process = box.popen(command, stdin=PIPE, stderr=None, **env)

    def ask(*request: object) -> Any:
        print(json.dumps(request), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return ask


def set_up(name: str) -> dict[str, float]:
    with Sandbox() as box:
        return start(box, name)("set_up")


def time_sends(workers: dict[str, Worker], messages: int, rounds: int) -> dict[str, float]:
    """The medians, in seconds. Every round has each contestant, and the floor."""
    ours, samples = workers["agent_spend"], defaultdict(list)
    first = {name: ask("added", messages, 1)["added"] for name, ask in workers.items()}
    for number in range(rounds):
        samples["floor"].append(ours("floor", SENDS[3])["added"])
        for name, ask in workers.items():
            if number and first[name] > SLOW_SECONDS:
                continue
            sends = SENDS[messages] if first[name] * SENDS[messages] < SLOW_SECONDS else 1
            times = ask("added", messages, sends)
            samples[name].append(times["added"])
            samples["SDK alone"].append(times["alone"])
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--messages", type=int, nargs="+", choices=SENDS, default=list(SENDS))
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, default=list(peers.PEERS))
    args = parser.parse_args()
    names = ["agent_spend", "agent_spend, memory", *args.peers]
    with Sandbox() as box:
        workers = {name: start(box, name) for name in names}
        costs = {name: ask("exported_cost", TOTALS) for name, ask in workers.items()}
        times = {size: time_sends(workers, size, args.rounds) for size in args.messages}
    starts = [{name: set_up(name) for name in names} for _ in range(args.rounds)]

    print(f"Added CPU a send. Python {sys.version.split()[0]}, median of {args.rounds} rounds")
    heads = "".join(f"{f'{size:,} messages':>26}" for size in times)
    print(f"{'':20}{heads}{'set-up':>10}  cost exported, of ${TOTALS[-1]:.2f}")
    for name in ("floor", *names, "SDK alone"):
        cells = (f"{t[name] * 1e6:,.0f} µs ({t[name] / t['floor']:,.1f}x)" for t in times.values())
        row = f"{name:20}" + "".join(f"{cell:>26}" for cell in cells)
        if name in names:
            seconds = statistics.median(round_[name]["seconds"] for round_ in starts)
            cost = "none" if costs[name] is None else f"${costs[name]:.2f}"
            row += f"{seconds * 1000:7.0f} ms  {cost}"
        print(row)
    print("Price data loaded by agent_spend's set-up:", starts[0]["agent_spend"]["prices_loaded"])


if __name__ == "__main__":
    main()
