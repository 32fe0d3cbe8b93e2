"""The CPU that each instrumentation adds to a Claude send, beside the floor, and its set-up.

A shared machine's speed changes by a third within a second, which can be more than a contestant
adds. So each has an uninstrumented twin, and all take short turns on one core.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from subprocess import PIPE
from typing import Any

from benchmarks import peers
from harness.sandbox import Sandbox

TOOLS = Path(__file__).resolve().parents[1]
SENDS_A_TURN = {3: 100, 200: 8, 2000: 1}  # by messages a send; each is about 25 ms
SLOW_SECONDS = 1.0  # a contestant that needs more to warm up is timed by that alone
TOTALS = [0.5, 1.25, 1.5]


class Process:
    def __init__(self, box: Sandbox, python: Path | str, contestant: str, ledger: str = "") -> None:
        env = {"PYTHONPATH": str(TOOLS), "AGENT_SPEND_LEDGER": ledger}
        env["CLAUDE_CONFIG_DIR"] = str(box.home / ".claude")
        env["PYDANTIC_DISABLE_PLUGINS"] = "__all__"  # or the SDK would load Logfire, untimed
        command = [python, "-m", "benchmarks.worker", contestant]
        self._process = box.popen(command, stdin=PIPE, stderr=None, **env)
        self.set_up = self.ask("set_up")

    def ask(self, *request: object) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class Pair:
    """A contestant and its twin."""

    def __init__(self, box: Sandbox, name: str) -> None:
        python = peers.python(name) if name in peers.PEERS else sys.executable
        self.loaded = Process(box, python, *name.split(", "))
        self._both = [self.loaded, Process(box, python, "nothing")]
        self._sends_a_turn = self._sent = 0
        self._slow = False

    def prepare(self, messages: int) -> None:
        self._ask_both("connect", messages)
        self._sends_a_turn = self._sent = SENDS_A_TURN[messages]
        self._ask_both("start_clock")
        started = time.monotonic()
        self._ask_both("send", self._sends_a_turn)
        self._slow = time.monotonic() - started > SLOW_SECONDS
        if not self._slow:
            self._ask_both("start_clock")
            self._sent = 0

    def take_turn(self, number: int) -> None:
        if not self._slow:
            for process in self._both[:: 1 if number % 2 else -1]:
                process.ask("take_turn", self._sends_a_turn)
            self._sent += self._sends_a_turn

    def result(self) -> tuple[float, float]:
        """Seconds a send: what the contestant added, and the SDK alone."""
        loaded, alone = self._ask_both("stop_clock")
        return (loaded - alone) / self._sent, alone / self._sent

    def _ask_both(self, *request: object) -> list[Any]:
        return [process.ask(*request) for process in self._both]


def time_sends(pairs: dict[str, Pair], messages: int, turns: int) -> dict[str, float]:
    for name, pair in pairs.items():
        pair.prepare(3 if name == "floor" else messages)
    for number in range(turns):
        for pair in pairs.values():
            pair.take_turn(number)
    results = {name: pair.result() for name, pair in pairs.items()}
    added = {name: seconds for name, (seconds, _) in results.items()}
    return added | {"SDK alone": results["nothing"][1]}


def cell(rounds: list[dict[str, float]], name: str) -> str:
    """The median time, and the median and quartiles of its ratio to the same round's floor."""
    low, ratio, high = statistics.quantiles([r[name] / r["floor"] for r in rounds], n=4)
    micros = statistics.median(r[name] for r in rounds) * 1e6
    return f"{micros:,.0f} µs, {ratio:,.2f}x ({low:,.1f} to {high:,.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, choices=range(3, 100), metavar="3..99")
    parser.add_argument("--turns", type=int, default=30, help="in one round")
    sizes = list(SENDS_A_TURN)
    parser.add_argument("--messages", type=int, nargs="+", choices=sizes, default=sizes)
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, default=list(peers.PEERS))
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    contestants = ["agent_spend", "agent_spend, memory", *args.peers]
    times, starts = defaultdict(list), defaultdict(list)
    for _ in range(args.rounds):
        with Sandbox() as box:  # new processes, since where its memory lies shifts each one's speed
            pairs = {name: Pair(box, name) for name in ("nothing", "floor", *contestants)}
            costs = {name: pairs[name].loaded.ask("exported_cost", TOTALS) for name in contestants}
            for name in contestants:
                starts[name].append(pairs[name].loaded.set_up)
            for size in args.messages:
                times[size].append(time_sends(pairs, size, args.turns))

    print(f"Added CPU a send. Python {sys.version.split()[0]}, {args.rounds} rounds")
    heads = "".join(f"{f'{size:,} messages':>36}" for size in times)
    print(f"{'':20}{heads}{'set-up':>10}  cost exported, of ${TOTALS[-1]:.2f}")
    for name in ("nothing", "floor", *contestants, "SDK alone"):
        row = f"{name:20}" + "".join(f" {cell(rounds, name):>35}" for rounds in times.values())
        if name in contestants:
            seconds = statistics.median(start["seconds"] for start in starts[name])
            cost = "none" if costs[name] is None else f"${costs[name]:.2f}"
            row += f"{seconds * 1000:7.0f} ms  {cost}"
        print(row)
    print("Price data loaded by agent_spend's set-up:", starts["agent_spend"][0]["prices_loaded"])


if __name__ == "__main__":
    main()
