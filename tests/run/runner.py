"""Starts `agent-spend run` on small programs that stand in for an agent."""

import re
import sys
import time
from pathlib import Path
from subprocess import PIPE

PLUGINS = Path(__file__).with_name("plugins")
FILE_PLUGIN = Path(__file__).with_name("file_plugin")
NO_EXPORT = {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}
COST = "agent_spend.cost.usd"
SPEND = """print('{"session": "s1", "cost": 0.25}', flush=True)"""


def agent(code, *flags):
    return [sys.executable, "-I", "-c", f"import os, signal, sys, time\n{code}", *flags]


def metered(code, *options, runtime="acme", flags=("--json",)):
    return ["agent-spend", "run", "--runtime", runtime, *options, "--", *agent(code, *flags)]


class Runner:
    """Exports nowhere unless it is given an endpoint."""

    def __init__(self, box):
        self.box = box
        box.env["PYTHONPATH"] = str(PLUGINS)

    def start(self, argv, *, stdin=PIPE, stdout=PIPE, stderr=PIPE, **env):
        env = ({} if "OTEL_EXPORTER_OTLP_ENDPOINT" in env else NO_EXPORT) | env
        return self.box.popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, text=False, **env)

    def finish(self, argv, input=b"", **env):
        """The exit code, stdout as bytes and stderr as text."""
        process = self.start(argv, **env)
        stdout, stderr = process.communicate(input, 120)
        return process.returncode, stdout, stderr.decode(errors="replace")

    def undelivered(self):
        """The number of sends that wait in the ledger."""
        said = self.box.run(["agent-spend", "flush"]).stderr
        return sum(map(int, re.findall(r"undelivered: (\d+) send", said)))


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def state(pid):
    """The process's state letter; Z if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"
