"""What the tests against the real OpenCode share."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE

import httpx
import pytest

from harness import toolchain
from tests.exported import TOLERANCE
from tests.live import freeze, wait_until
from tests.opencode.stand_ins import revealed_usd

RUN = ["agent-spend", "run", "--", "opencode", "run", "--format", "json"]
OFTEN = {"OTEL_METRIC_EXPORT_INTERVAL": "200"}
TRACE_ID = "12" * 16
LOOP = "play tool tool@100000" + " tool" * 30
LIMIT = "send=0.4"
"""The second request of `LOOP` passes it."""

opencode_2 = pytest.mark.parametrize("box", [toolchain.OPENCODE_2], indirect=True)
both_releases = pytest.mark.parametrize(
    "box", [toolchain.OPENCODE, toolchain.OPENCODE_2], indirect=True
)


def alone(box):
    """Without this flag, OpenCode 2 would look for a background service, and start one."""
    return ["--standalone"] if box.version == toolchain.OPENCODE_2 else []


class Bill:
    """Shares the provider's requests out between the spans that a test expects."""

    def __init__(self, provider, sink):
        self._provider, self.sink = provider, sink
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

    def wait_until_counted(self, without=()):
        """While a send hangs: the counter and the gauge come up to its bill, and never pass it."""
        cost = revealed_usd(r for r in self._provider.bill() if r["move"] not in without)

        def counted():
            found = self.sink.total("agent_spend.cost")
            assert found <= cost + TOLERANCE
            return found >= cost - TOLERANCE

        self.sink.wait_for(counted)
        self.sink.wait_for(
            lambda: self.sink.total("agent_spend.session.cost") == pytest.approx(cost)
        )
        assert self.sink.sends == []
        return cost

    def expect_stop(self):
        """Of `LOOP` under `LIMIT`. OpenCode loses a request whose tool was cut off."""
        self.sink.wait_for(lambda: self.sink.sends)
        [span], requests = self.sink.sends, self._provider.bill()
        time.sleep(2 * self._provider.reply_seconds)  # in which a loop would have gone on
        assert len(self._provider.bill()) == len(requests)
        paid = [r["usd"] for r in requests if r["completed"] and r["move"] == "tool"]
        assert len(paid) <= 3
        cost = span.attributes["agent_spend.cost.usd"]
        assert cost in (pytest.approx(sum(paid[:2])), pytest.approx(sum(paid)))
        assert span.attributes["agent_spend.stopped_by"] == "send=$0.40"
        self.take()
        self.expect("cancelled", span.attributes.get("agent_spend.unmetered.reason"), cost)

    def values(self, name):
        """One attribute of every send, in the order in which they were recorded."""
        return [span.attributes.get(name) for span in sorted(self.sink.sends, key=lambda s: s.end)]

    def check(self):
        self.sink.wait_for(lambda: len(self.sink.sends) >= len(self._expected))
        names = ("agent_spend.cost.usd", "agent_spend.outcome", "agent_spend.unmetered.reason")
        assert list(zip(*map(self.values, names), strict=True)) == self._expected
        assert self.take() == 0
        recorded = sum(filter(None, self.values("agent_spend.cost.usd")))
        assert self.sink.total("agent_spend.cost") == pytest.approx(recorded)
        assert "play" not in repr(self.sink.spans)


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


class Server:
    """`opencode serve`, and calls to it that the program under test does not make."""

    def __init__(self, box, password=None):
        self._box, self._login = box, password and ("opencode", password)
        env = {"OPENCODE_SERVER_PASSWORD": password} if password else {}
        # Left to choose, every server takes 4096 when it is free, and gets a dead one's retries.
        address = ["--hostname=127.0.0.1", f"--port={box.reserve_port()}"]
        self.process = box.popen(["opencode", "serve", *address], stderr=DEVNULL, **env)
        self.url = next(line for line in self.process.stdout if "listening" in line).split()[-1]

    def ask(self, method, path, **body):
        options = {"json": body if method == "POST" else None, "timeout": 120, "trust_env": False}
        return (
            httpx.request(method, self.url + path, auth=self._login, **options)
            .raise_for_status()
            .json()
        )

    def new_session(self):
        return self.ask("POST", "/session", title="work")["id"]

    def abort(self, session):
        self.ask("POST", f"/session/{session}/abort")

    def program(self, way, **env):
        return Program(self._box, Path(__file__).with_name("sdk_program.py"), self.url, way, **env)


def kill_opencode(process):
    """Only the child of `process`, which must live to report."""
    children = Path(f"/proc/{process.pid}/task").glob("*/children")
    pids = [pid for listing in children for pid in listing.read_text().split()]
    [pid] = [pid for pid in pids if Path(f"/proc/{pid}/exe").resolve().name == "opencode"]
    os.kill(int(pid), signal.SIGKILL)


def kill_all(process):
    """The process and its group get SIGKILL."""
    os.killpg(process.pid, signal.SIGKILL)
    process.wait(120)


def flush_twice(box, sink):
    """The span of the one dead send, which the second flush leaves alone."""
    for said in ("1 send", "No dead process"):
        flushed = box.run(["agent-spend", "flush"])
        assert (flushed.returncode, flushed.stderr) == (0, "")
        assert said in flushed.stdout
    [span] = [s for s in sink.sends if s.attributes["agent_spend.outcome"] == "died"]
    assert span.attributes["error.type"] == "process_killed"
    return span


def wait_until_recorded(box, cost):
    """Until the ledger has this much of the one open send."""

    def recorded():
        status = json.loads(box.run(["agent-spend", "status", "--json"]).stdout)
        return [send["cost_usd"] for send in status["open_sends"]] == [pytest.approx(cost)]

    wait_until(recorded)


def freeze_and_kill(box, bill, gate, process):
    """Of `play tool gated tool hang`, one request is exported. The meter misses the next two."""
    box.provider.wait_for_stall()
    counted = bill.wait_until_counted(without=["gated"])
    freeze(process, bill.sink)
    gate.touch()
    box.provider.wait_for_stall()
    kill_all(process)
    assert bill.expect("died", "no_result") > counted
