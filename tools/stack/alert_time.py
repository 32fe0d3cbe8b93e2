"""Times a session's alert, from the request that crosses its limit in mid-send to the webhook."""

from __future__ import annotations

import argparse
import json
import os
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from agent_spend._base.otlp_settings import OWN_INTERVAL_SECONDS
from harness.sandbox import Sandbox
from stack.servers import Stack
from stack.web import wait_for

# The first request stays under the limit, and the second crosses it. Its tool outlasts the trial.
SCRIPT, LIMIT_USD = "script: tool sleep600", 0.004
# One team has them all, so that some alerts join a group that was just notified.
TEAM, AT_ONCE = "timed", 3


def lower_the_limit(stack: Stack) -> None:
    labels = {"check": "session_usd", "team": TEAM}
    rule = {"record": "agent_spend:limit", "labels": labels, "expr": str(LIMIT_USD)}
    file = stack.folder / "prometheus/rules/timed.yaml"
    file.write_text(json.dumps({"groups": [{"name": TEAM, "rules": [rule]}]}))
    stack.prometheus.stop()
    stack.prometheus.start()
    wait_for("the limit", lambda: stack.query(f'agent_spend:limit{{team="{TEAM}"}}'))
    stack.wait_for_books()  # by now Prometheus has found Alertmanager


def trial(stack: Stack, seed: int) -> float:
    """The seconds that one alert took, for the real Claude Code CLI under `agent-spend run`."""
    rng, session = random.Random(seed), str(uuid.uuid4())
    wrapper = ["agent-spend", "run", "--label", f"team={TEAM}", "--"]
    options = ["--allowedTools=Bash", "--output-format=json", f"--session-id={session}"]

    def arrivals() -> list[float]:
        alerts = stack.webhook.alerts
        return [a["arrived"] for a in alerts if a["labels"]["gen_ai_conversation_id"] == session]

    # These two spread the crossings over the rule's interval, and over the export's.
    time.sleep(rng.uniform(0, OWN_INTERVAL_SECONDS))
    with Sandbox("claude") as box:
        box.provider.reply_seconds = rng.uniform(0, OWN_INTERVAL_SECONDS)
        run = box.popen([*wrapper, "claude", "-p", SCRIPT, *options], **stack.otlp_env())
        box.provider.wait_for_stall()
        crossed = time.time()
        arrived = wait_for("the alert", arrivals)[0]
        first, second = (request["usd"] for request in box.provider.bill())
        assert first < LIMIT_USD <= first + second, "another request crossed the limit"
        assert run.poll() is None, "the send ended before its alert"
    return arrived - crossed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sends", type=int, default=30)
    sends = parser.parse_args().sends
    with Stack() as stack, ThreadPoolExecutor(AT_ONCE) as pool:
        lower_the_limit(stack)
        took = list(pool.map(partial(trial, stack), range(sends)))
    print(f"Median {median(took):.1f} s, from {min(took):.1f} to {max(took):.1f} s.")
    print(f"The load average was {os.getloadavg()[1]:.1f}, on {os.cpu_count()} cores.")


if __name__ == "__main__":
    main()
