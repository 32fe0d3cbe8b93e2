from textwrap import dedent

import pytest

from harness.otlp import OtlpSink
from harness.sandbox import Sandbox

PRELUDE = """\
import os, signal, sys, threading, time
import agent_spend
from agent_spend import Usage

def spend(cost, session=None):
    with agent_spend.send("acme", session_id=session) as send:
        send.report(Usage(cost_usd=cost))

def leave_open(cost):
    agent_spend.send("acme").__enter__().report(Usage(cost_usd=cost))

def wait_for_signal():
    print("ready", flush=True)
    while True:
        time.sleep(0.05)

"""


class Service:
    """Runs `app.py` in a sandbox, exporting to a sink."""

    def __init__(self, box, sink):
        self.box, self.sink = box, sink

    def write(self, source):
        (self.box.cwd / "app.py").write_text(PRELUDE + dedent(source))

    def start(self, source, *, launcher=(), **env):
        self.write(source)
        return self.box.popen([*launcher, "python", "app.py"], **(self.sink.env() | env))

    def run(self, source, **options):
        """Its output and its errors. It must succeed."""
        process = self.start(source, **options)
        output, errors = process.communicate(timeout=240)
        assert process.returncode == 0, errors
        return output, errors

    def run_quietly(self, source, **options):
        output, errors = self.run(source, **options)
        assert errors == ""
        return output

    def terminate(self, source, **env):
        """Send SIGTERM when the program says that it is ready. Gives its status and its output."""
        process = self.start(source, **env)
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        process.terminate()
        output, errors = process.communicate(timeout=60)
        assert "Traceback" not in errors
        return process.returncode, output

    def values(self, attribute):
        return [span.attributes.get(attribute) for span in self.sink.sends]

    @property
    def costs(self):
        return self.values("agent_spend.cost.usd")


@pytest.fixture
def service():
    with OtlpSink() as sink, Sandbox() as box:
        yield Service(box, sink)
