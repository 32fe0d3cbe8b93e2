"""For the tests that run the real CLI and SDK."""

import json
import sys
from collections import Counter
from pathlib import Path
from subprocess import PIPE

import pytest

from harness.toolchain import COPILOT, OLD_COPILOT

both_versions = pytest.mark.parametrize("version", [COPILOT, OLD_COPILOT])
newest_version = pytest.mark.parametrize("version", [COPILOT])

CLI = ["copilot", "--output-format", "json", "--allow-all-tools", "-p"]
RUN = ["agent-spend", "run", "--", *CLI]
PROGRAM = ["opentelemetry-instrument", sys.executable, Path(__file__).with_name("sdk_program.py")]
SERVICE = ["opentelemetry-instrument", sys.executable, Path(__file__).with_name("service.py"), *CLI]
OFTEN = {"OTEL_METRIC_EXPORT_INTERVAL": "200"}


def values(sink, name):
    return [span.attributes.get(name) for span in sink.sends]


def paid(box):
    return [request["usd"] for request in box.provider.bill() if request["completed"]]


def reported_requests(box, session, **env):
    """The agent, the model and the time of each request that `report --session` shows."""
    done = box.run(["agent-spend", "report", "--session", session, "--json"], **env)
    agents = (agent for send in json.loads(done.stdout)["children"] for agent in send["children"])
    nodes = ((agent["name"], node) for agent in agents for node in agent["children"])
    return [(name, it["name"], it["time"]) for name, it in nodes if it["kind"] == "request"]


def ledger_agents(box, sink):
    """How many requests the ledger has of each subagent, and of the main agent."""
    sessions = set(values(sink, "gen_ai.conversation.id"))
    return Counter(name for it in sessions for name, _, _ in reported_requests(box, it))


def counted(sink, usd):
    """Wait until the cost counter is at this figure, which it must never pass."""
    sink.wait_for(lambda: sink.total("agent_spend.cost") >= usd - 1e-9, timeout=120)
    assert sink.total("agent_spend.cost") == pytest.approx(usd)


def start(box, *args, stalls=0, **env):
    """Start the program, and let it go on each time that a request hangs."""
    program = box.popen([*PROGRAM, *args], stdin=PIPE, **env)
    for _ in range(stalls):
        box.provider.wait_for_stall()
        print(file=program.stdin, flush=True)
    return program


def finish(program, exit_code=0):
    _, errors = program.communicate("\n", timeout=240)
    assert program.returncode == exit_code, errors
    assert "agent-spend" not in errors
