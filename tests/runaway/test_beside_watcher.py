"""A send keeps its requests, its labels and its limit, however slow it is beside a watcher."""

import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from subprocess import PIPE

import psutil
import pytest

from harness.sandbox import Sandbox
from harness.terminal import Terminal
from tests.claude.support import billed_after_a_stop
from tests.ledger.servers import Redis
from tests.run.runner import metered, until
from tests.watch.support import assert_recorded, once, report, values, watching

WAITS = "print('ready', flush=True); sys.stdin.readline()"
WATCHED = "--label", "team=watched"
LINE_READER = """
import agent_spend
agent_spend.configure()
with agent_spend.labels(team="own"), agent_spend.LineReader(["notes"]) as reader:
    print("ready", flush=True)
    input()
    reader.close(0)
"""


@pytest.fixture
def box(run, notes, sink):
    """A watcher has been here before."""
    once(run.box, sink)
    return run.box


@pytest.fixture(params=["sqlite", "redis"])
def _any_ledger(request, run, tmp_path):
    if request.param == "sqlite":
        yield
        return
    with Redis(tmp_path / "redis") as server:
        run.box.env["AGENT_SPEND_LEDGER"] = server.url
        yield


def start_slowly(box, sink, *options):
    """The agent runs, but `run` meters nothing until the file `go` exists."""
    command = metered(WAITS, "--label", "team=own", *options, runtime="notes", flags=[])
    process = box.popen(command, stdin=PIPE, WAIT_FOR="go", **sink.env())
    process.stdout.readline()
    return process


def teams(sink):
    return [span.attributes["team"] for span in sink.sends]


@pytest.mark.slow
def test_a_slow_run_keeps_its_turn_and_is_stopped(_any_ledger, box, sink, notes):  # noqa: PT019
    process, own = start_slowly(box, sink, "--max-cost", "3"), notes()
    own.begin()
    own.pay(1)
    own.pay(2)
    notes("person").turn(4, typed=True, cwd="/elsewhere")
    once(box, sink, *WATCHED)
    assert values(sink, "cost.usd") == [4]
    (box.cwd / "go").touch()
    assert process.wait(60) == 77
    once(box, sink, *WATCHED)
    assert_recorded(box, sink, 3, 4)
    assert teams(sink) == ["own", "watched"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--max-cost", "3"], []], ids=["stopped", "ends"])
def test_limit_and_summary_count_requests_that_a_watcher_took(box, sink, notes, options):
    process, own = start_slowly(box, sink, "--summary", *options), notes()
    shutil.rmtree(next(box.home.rglob("*-notices")))  # as if the watcher were on another machine
    own.begin()
    own.pay(2)
    once(box, sink, *WATCHED)
    own.pay(1)
    own.end()
    (box.cwd / "go").touch()
    if options:
        assert process.wait(60) == 77
    assert "$3.00 in 1 send" in process.communicate("\n")[1]
    once(box, sink, *WATCHED)
    assert sink.total("agent_spend.cost", team="watched") == 2
    assert report(box)["total"]["cost_usd"] == sink.total("agent_spend.cost") == 3


@pytest.mark.slow
def test_the_watcher_takes_the_turn_of_a_run_that_was_killed(box, sink, notes):
    process = start_slowly(box, sink)
    notes().turn(1, 2)
    process.kill()
    process.wait()
    once(box, sink, *WATCHED)
    assert_recorded(box, sink, 3)


@pytest.mark.slow
def test_a_paused_program_that_met_a_locked_ledger_keeps_its_turn(box, sink, notes):
    with closing(sqlite3.connect(next(box.home.rglob("ledger.sqlite3")))) as ledger:
        ledger.execute("BEGIN IMMEDIATE")
        process = box.popen([sys.executable, "-c", LINE_READER], stdin=PIPE, **sink.env())
        process.stdout.readline()
        assert "ledger" in process.stderr.readline()  # it has given up waiting for the lock
        process.send_signal(signal.SIGSTOP)
    notes().turn(1, 2)
    once(box, sink, *WATCHED)
    process.send_signal(signal.SIGCONT)
    process.communicate("\n")
    once(box, sink, *WATCHED)
    assert_recorded(box, sink, 3)
    assert teams(sink) == ["own"]


@pytest.mark.slow
def test_a_ui_keeps_what_is_typed_into_it_and_holds_up_no_other(box, sink, notes):
    command = metered(WAITS, "--label", "team=own", runtime="notes", flags=["--ui"])
    with watching(box, sink, *WATCHED), Terminal(box, command, **sink.env()) as screen:
        screen.wait_for("ready")
        notes("person").turn(4, typed=True, cwd="/elsewhere")
        notes("script").turn(8, cwd="/elsewhere")
        sink.wait_for(lambda: len(sink.sends) == 2)
        screen.process.send_signal(signal.SIGSTOP)
        notes().turn(1, 2, typed=True)
        once(box, sink, *WATCHED)
        screen.process.send_signal(signal.SIGCONT)
        screen.press("\r")
        assert screen.process.wait(60) == 0
    assert_recorded(box, sink, 3, 4, 8)
    assert teams(sink) == ["own", "watched", "watched"]


@pytest.mark.live
def test_real_claude_is_stopped_although_run_was_paused_for_its_first_requests(sink):
    def completed():
        return sum(request["completed"] for request in box.provider.bill())

    claude = ["claude", "-p", "script: " + "tool " * 40, "--allowedTools=Bash"]
    command = ["agent-spend", "run", "--label", "team=own", "--max-cost", "0.006", "--", *claude]
    with Sandbox("claude") as box, watching(box, sink, *WATCHED):
        box.provider.reply_seconds = 1
        process = box.popen(command, **sink.env())
        until(psutil.Process(process.pid).children)
        process.send_signal(signal.SIGSTOP)
        until(lambda: completed() >= 4, 120)
        process.send_signal(signal.SIGCONT)
        assert process.wait(120) == 77
        assert completed() < 20
    assert set(teams(sink)) == {"own"}
    assert sink.total("agent_spend.cost", team="own") in billed_after_a_stop(box)


@pytest.mark.live
def test_six_real_codex_runs_at_once_keep_their_labels(sink):
    codex = ["codex", "exec", "--skip-git-repo-check", "--json", "play answer"]
    with Sandbox("codex") as box, watching(box, sink, *WATCHED):
        runs = [
            box.popen(["agent-spend", "run", "--label", f"team={n}", "--", *codex], **sink.env())
            for n in range(6)
        ]
        assert [process.wait(240) for process in runs] == [0] * 6
    assert sorted(teams(sink)) == list("012345")
    assert sink.total("agent_spend.cost") == pytest.approx(box.provider.billed_usd())
