"""What metering adds to the OpenAI client: CPU beside its peers, and latency under load.

A mock transport answers in the same process, so no network is measured. Each contestant takes short
turns with an uninstrumented twin, because a shared machine's speed changes within a second.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from harness import libraries
from harness.sandbox import PIPE, Sandbox
from tests.ledger.servers import Redis

CONTESTANTS = ("agent_spend", "openinference", "logfire")
# Each has the messages of a request, the chunks of its reply (0 if whole), and a turn's requests.
CASES = {"a request": (1, 0, 100), "20 messages": (20, 0, 50), "500 chunks": (1, 500, 4)}
BUDGET = "tenant=1000000/day"


class Process:
    def __init__(self, box: Sandbox, contestant: str, **env: str) -> None:
        command = ["python", "-m", "benchmarks.clients_worker", contestant]
        self._process = box.popen(command, stdin=PIPE, stderr=None, **env)

    def ask(self, *request: object) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def added_cpu(box: Sandbox, turns: int) -> None:
    print(f"{'Added CPU, ms':<16}" + "".join(f"{case:>12}" for case in CASES))
    twin, alone = Process(box, "nothing"), {}
    for name in CONTESTANTS:
        process, row = Process(box, name), f"{name:<16}"
        for case, sizes in CASES.items():
            both = [[it.ask("cpu", *sizes) for it in (process, twin)] for _ in range(turns + 1)]
            row += f"{statistics.median(own - bare for own, bare in both[1:]) * 1000:>12.2f}"
            alone[case] = statistics.median(bare for _, bare in both[1:])
        process.close()
        print(row, flush=True)
    print(f"{'the client alone':<16}" + "".join(f"{it * 1000:>12.2f}" for it in alone.values()))


def under_load(box: Sandbox, rate: int, seconds: int) -> None:
    columns = "requests/s", "p50 ms", "p99 ms", "added p99", "CPU %", "MB at 1/3", "MB at end"
    print(f"\n{'With a budget':<16}" + "".join(f"{name:>12}" for name in columns))
    with tempfile.TemporaryDirectory() as folder, Redis(Path(folder, "redis")) as server:
        bare_p99 = None
        for name, ledger in ("nothing", ""), ("SQLite", f"{folder}/ledger"), ("Redis", server.url):
            contestant = "agent_spend" if ledger else "nothing"
            process = Process(
                box, contestant, AGENT_SPEND_LEDGER=ledger, AGENT_SPEND_BUDGETS=BUDGET
            )
            reached, p50, p99, *rest = process.ask("load", rate, seconds)
            process.close()
            bare_p99 = bare_p99 or p99
            figures = reached, p50, p99, p99 - bare_p99, *rest
            print(f"{name:<16}" + "".join(f"{it:>12.2f}" for it in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 dev.py bench clients", description=__doc__)
    parser.add_argument("--turns", type=int, default=15, help="of each contestant; 0 for none")
    parser.add_argument("--rate", type=int, default=500, help="requests a second")
    parser.add_argument(
        "--seconds", type=int, default=60, help="of load on each ledger; 0 for none"
    )
    options = parser.parse_args()
    with libraries.sandbox("openai3") as box:
        box.env["PYDANTIC_DISABLE_PLUGINS"] = "__all__"  # or each process would load Logfire
        if options.turns:
            added_cpu(box, options.turns)
        if options.seconds:
            under_load(box, options.rate, options.seconds)
