"""How far the real Claude Code CLI gets past a budget that stops it, and how soon spend is seen.

The CLI loops under `agent-spend run`, against a loopback provider that takes a second a reply.
"""

import argparse
import time
from itertools import accumulate
from statistics import median

from harness.otlp import OtlpSink
from harness.sandbox import Sandbox
from tests.ledger.servers import Redis

LOOP = "script: " + "tool " * 200
OUTPUTS = {"json": ["json"], "stream-json": ["stream-json", "--verbose"]}
STOPPED = 77


def run(output: str, workers: int, budget: str, limit: float) -> tuple[float, int, float]:
    """The dollars billed, the requests paid past the limit, and the longest way to the counter."""
    with OtlpSink() as sink, Sandbox("claude") as box, Redis(box.home / "redis") as server:
        box.provider.reply_seconds = 1
        env = sink.env() | {"OTEL_METRIC_EXPORT_INTERVAL": "1000"}
        env["AGENT_SPEND_BUDGETS"] = budget.format(limit)
        env["AGENT_SPEND_LEDGER"] = server.url if workers > 1 else ""
        command = ["agent-spend", "run", "--", "claude", "-p", LOOP, "--allowedTools=Bash"]
        command += ["--model", "claude-haiku-4-5", "--output-format", *OUTPUTS[output]]
        with (box.home / "output").open("w") as file:
            agents = [box.popen(command, stdout=file, stderr=file, **env) for _ in range(workers)]
        paid: dict[str, tuple[float, float]] = {}  # when, and how much, in the order of payment
        seen: list[float] = []
        running, deadline = True, time.monotonic() + 120
        while running:
            running, now = any(agent.poll() is None for agent in agents), time.monotonic()
            assert now < deadline, "the agents were not stopped"
            for request in box.provider.bill():
                if request["completed"]:
                    paid.setdefault(request["message_id"], (now, request["usd"]))
            totals = list(accumulate(usd for _, usd in paid.values()))
            counter = sink.total("agent_spend.cost") + 1e-9
            seen += [now] * (sum(total <= counter for total in totals) - len(seen))
            time.sleep(0.02)
        assert [agent.returncode for agent in agents] == [STOPPED] * workers
        delays = (shown - at for shown, (at, _) in zip(seen, paid.values(), strict=False))
        return totals[-1], sum(total >= limit for total in totals) - 1, max(delays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for workers, budget, limit in (1, "session={} stop", 0.1), (8, "total={}/month stop", 1):
        for output in OUTPUTS:
            results = [run(output, workers, budget, limit) for _ in range(rounds)]
            billed, past, delays = zip(*results, strict=True)
            print(
                f"{workers} x {output:12}{budget.format(limit):20} billed ${min(billed):.4f} to"
                f" ${max(billed):.4f}; requests past the limit: {past}; slowest to the counter:"
                f" median {median(delays):.1f} s, worst {max(delays):.1f} s",
                flush=True,
            )
