"""What the tests against the real OpenCode share."""

import json
import os
import signal
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.exported import TOLERANCE
from tests.opencode.stand_ins import revealed_usd


class Bill:
    """Shares the provider's requests out between the spans that a test expects."""

    def __init__(self, provider, sink):
        self._provider, self._sink = provider, sink
        self._expected, self._taken = [], 0

    def take(self, without=()):
        """The price of the requests since the last call, but for titles and the moves named."""
        requests = self._provider.bill()[self._taken :]
        self._taken += len(requests)
        return revealed_usd(request for request in requests if request["move"] not in without)

    def expect(self, outcome="passed", reason=None, cost=...):
        cost = self.take() if cost is ... else cost
        self._expected.append((pytest.approx(cost, abs=TOLERANCE), outcome, reason))
        return cost

    def values(self, name):
        """One attribute of every send, in the order in which they were booked."""
        return [span.attributes.get(name) for span in sorted(self._sink.sends, key=lambda s: s.end)]

    def check(self):
        self._sink.wait_for(lambda: len(self._sink.sends) >= len(self._expected))
        names = ("agent_spend.cost.usd", "agent_spend.outcome", "agent_spend.unmetered.reason")
        assert list(zip(*map(self.values, names), strict=True)) == self._expected
        assert self.take() == 0
        booked = sum(filter(None, self.values("agent_spend.cost.usd")))
        assert self._sink.total("agent_spend.cost") == pytest.approx(booked)
        assert "play" not in repr(self._sink.spans)


class Program:
    """An unchanged program under `opentelemetry-instrument`, which takes orders on stdin."""

    def __init__(self, box, *args, **env):
        command = ["opentelemetry-instrument", sys.executable, *args]
        self.process = box.popen(command, stdin=PIPE, **env)

    def start(self, *order, **options):
        print(json.dumps([order, options]), file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def __call__(self, *order, **options):
        self.start(*order, **options)
        return self.answer()

    def finish(self):
        _, errors = self.process.communicate(timeout=120)
        assert self.process.returncode == 0, errors
        assert "internal error" not in errors

    def terminate(self):
        self.process.terminate()
        assert self.process.wait(120) == -signal.SIGTERM


def kill_opencode(process):
    """Only the child of `process`, which must live to report."""
    children = Path(f"/proc/{process.pid}/task").glob("*/children")
    pids = [pid for listing in children for pid in listing.read_text().split()]
    [pid] = [pid for pid in pids if Path(f"/proc/{pid}/exe").resolve().name == "opencode"]
    os.kill(int(pid), signal.SIGKILL)
