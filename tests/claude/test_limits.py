"""Limits on the real CLI: its UI, resumed sessions, and commands that cannot be stopped."""

import signal
import sys

import pytest

from harness.terminal import Terminal
from tests.claude.simulator import GENERATIONS
from tests.claude.support import CLAUDE, READY, STREAM, billed_after_a_stop, onboard, run, values
from tests.run.runner import until
from tests.watch.support import watching

pytestmark = pytest.mark.live

LOOP = "script: " + "tool " * 40
PROGRAM = """
import anyio, sys, agent_spend
from claude_agent_sdk import ClaudeAgentOptions, query

async def main():
    options = ClaudeAgentOptions(allowed_tools=["Bash"], continue_conversation=True)
    with agent_spend.labels(team="own"):
        async for _ in query(prompt=sys.argv[1], options=options):
            pass

agent_spend.configure()
agent_spend.instrument()
anyio.run(main)
"""


def completed(box):
    return [request["usd"] for request in box.provider.bill() if request["completed"]]


@pytest.mark.parametrize("box", [GENERATIONS[0], GENERATIONS[-1]], indirect=True)
def test_run_stops_the_ui_at_its_limit(box, sink):
    onboard(box)
    box.provider.reply_seconds = 1
    command = ["agent-spend", "run", "--max-cost", "0.05", "--", *CLAUDE]
    with Terminal(box, command, **sink.env()) as screen:
        screen.wait_for(*READY)
        screen.enter(LOOP)
        assert screen.process.wait(120) == 77
    (cost,) = values(sink, "cost.usd")
    assert 0.05 <= cost <= sum(request["usd"] for request in box.provider.bill()) + 1e-6
    assert sum(completed(box)[:-3]) < 0.05  # the last three may be a title and two replies


def test_continue_is_checked_against_the_session_that_it_resumes(box, sink):
    budget = {"AGENT_SPEND_BUDGETS": "session=0.001"}
    assert run(box, sink, "script: say", "--name", "Nightly", **budget).wait() == 0
    for flags in ["--continue"], ["-c", *STREAM], ["--resume", "nightly"]:
        refused = run(box, sink, "script: say", *flags, **budget)
        assert "is used up" in refused.communicate()[1]
        assert refused.returncode == 77
    program = box.run([sys.executable, "-c", PROGRAM, "script: say"], **sink.env(), **budget)
    assert "BudgetExceeded" in program.stderr
    assert len(box.provider.bill()) == 1
    assert run(box, sink, "script: say", "-c", "--fork-session", **budget).wait() == 0


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--no-session-persistence", "--output-format stream-json"), ("--bg", "--background")],
)
def test_a_command_that_a_limit_could_not_stop_is_not_started(box, sink, flag, advice):
    process = run(box, sink, LOOP, flag, options=["--max-cost", "0.01"])
    errors = process.communicate()[1]
    assert process.returncode != 0
    assert "was not started" in errors
    assert advice in errors
    assert not box.provider.bill()


def test_the_advised_command_is_stopped_without_a_transcript(box, sink):
    box.provider.reply_seconds = 1
    flags = "--no-session-persistence", *STREAM
    process = run(box, sink, LOOP, *flags, options=["--max-cost", "0.006"])
    process.communicate()
    assert process.returncode == 77
    assert len(completed(box)) < 10


def test_a_program_that_is_paused_beside_a_watcher_keeps_its_requests_and_its_limit(box, sink):
    box.provider.reply_seconds = 1
    with watching(box, sink, "--label", "team=watched"):
        command = [sys.executable, "-c", PROGRAM, LOOP]
        program = box.popen(command, AGENT_SPEND_BUDGETS="send=0.006", **sink.env())
        until(box.provider.bill, 120)
        program.send_signal(signal.SIGSTOP)
        until(lambda: len(completed(box)) >= 4, 120)
        program.send_signal(signal.SIGCONT)
        assert "BudgetExceeded" in program.communicate()[1]
    assert len(completed(box)) < 20
    assert [span.attributes["team"] for span in sink.sends] == ["own"]
    assert sink.total("agent_spend.cost", team="own") in billed_after_a_stop(box)
