"""The real CLI through `agent-spend run`, and the real SDK through `opentelemetry-instrument`."""

import signal
from itertools import islice
from subprocess import DEVNULL

import pytest

from harness.providers import openai
from harness.toolchain import COPILOT
from tests.copilot.live import RUN, both_versions, finish, ledger_agents, paid, start, values
from tests.exported import TOLERANCE
from tests.live import kill_the_cli, wait_until

pytestmark = pytest.mark.live

REST = None
"""The other requests: how often background work wakes the agent depends on timing."""


def check(sink, box, expected):
    """`expected` has each send's number of requests, its outcome and whether it is unmetered."""
    sink.wait_for(lambda: len(sink.sends) >= len(expected))
    prices = [request["usd"] for request in box.provider.bill()]
    rest = len(prices) - sum(count for count, _, _ in expected if count is not REST)
    requests = iter(prices)
    bills = [sum(islice(requests, rest if count is REST else count)) for count, _, _ in expected]
    assert list(requests) == []
    assert values(sink, "agent_spend.cost.usd") == pytest.approx(bills, abs=TOLERANCE)
    assert values(sink, "agent_spend.outcome") == [outcome for _, outcome, _ in expected]
    assert values(sink, "agent_spend.unmetered") == [flagged for _, _, flagged in expected]
    assert sink.total("agent_spend.cost") == pytest.approx(box.provider.billed_usd())
    assert "play" not in repr([span.attributes for span in sink.spans])


@both_versions
def test_runs_of_the_cli(box, sink):
    killed = box.popen([*RUN, "play tool hang"], stdout=DEVNULL)
    box.provider.wait_for_stall()
    journals = box.home / ".copilot/session-state"
    wait_until(
        lambda: any("user.message" in p.read_text() for p in journals.glob("*/events.jsonl"))
    )
    kill_the_cli(killed, "copilot")
    assert killed.wait(120) == -signal.SIGKILL
    [session] = values(sink, "gen_ai.conversation.id")
    resume = f"--resume={session}"

    assert box.run([*RUN, "play tool delegate answer", "--continue"]).returncode == 0
    assert box.run([*RUN, "play tool fail", resume], AGENT_SPEND_LEDGER="memory").returncode == 1
    assert box.run([*RUN, "/compact", resume]).returncode == 0
    for stop in (lambda run: kill_the_cli(run, "copilot"), lambda run: run.terminate()):
        stopped = box.popen([*RUN, "play tool hang", resume], stdout=DEVNULL)
        box.provider.wait_for_stall()
        stop(stopped)  # at once, while the journal is still buffering
        stopped.wait(120)
    assert box.run([*RUN, "play tool@150000 answer@280000", resume]).returncode == 0

    expected = [
        (2, "died", True),
        (5, "passed", False),
        (2, "failed", False),
        (1, "passed", False),
        (2, "died", True),
        (2, "cancelled", True),
        (2, "passed", False),
    ]
    check(sink, box, expected)
    assert set(values(sink, "gen_ai.conversation.id")) == {session}


@pytest.mark.parametrize("version", [COPILOT])
def test_automatic_compaction_and_a_background_subagent_in_one_run(box, sink):
    limit = {"COPILOT_PROVIDER_MAX_PROMPT_TOKENS": "100000"}
    assert box.run([*RUN, "play background tool@90000 tool@95000 answer"], **limit).returncode == 0
    journal = next(box.home.glob(".copilot/session-state/*/events.jsonl")).read_text()
    assert '"session.compaction_complete"' in journal
    assert '"subagent.completed"' in journal
    check(sink, box, [(REST, "passed", False)])


@both_versions
def test_credits_on_a_response_are_the_cost(box, sink, monkeypatch):
    """As GitHub's own models answer. The CLI takes the amount from any provider."""
    usual = openai._Handler.event

    def event(handler, name, **fields):
        if name == "completed":
            fields["copilot_usage"] = {"token_details": [], "total_nano_aiu": 25 * 10**9}
        usual(handler, name, **fields)

    monkeypatch.setattr(openai._Handler, "event", event)
    assert box.run([*RUN, "play tool answer"]).returncode == 0
    assert values(sink, "agent_spend.cost.usd") == [0.5]
    assert values(sink, "agent_spend.cost.source") == ["reported"]


@both_versions
def test_everyday_sends_of_the_sdk(box, sink):
    finish(start(box, "everyday", stalls=2))
    expected = [
        (3, "passed", False),
        (4, "passed", False),  # with a subagent
        (2, "failed", False),
        (1, "passed", False),  # the compaction
        (2, "passed", False),
        (1, "passed", False),  # queued
        (REST, "passed", False),
        (0, "passed", False),  # steering
        (2, "cancelled", True),  # aborted
        (2, "cancelled", True),  # disconnected
    ]
    check(sink, box, expected)
    assert values(sink, "agent_spend.unprompted").index(True) == 3
    assert ledger_agents(box, sink) == {"main": len(paid(box)) - 2, "general-purpose": 2}


@pytest.mark.parametrize("version", [COPILOT])
def test_waits_and_forks_of_the_sdk(box, sink):
    finish(start(box, "waits_and_forks"))
    assert len(box.provider.bill()) >= 7
    check(sink, box, [(REST, "passed", False), (2, "passed", False), (1, "passed", False)])
    parent, _, fork = values(sink, "gen_ai.conversation.id")
    assert parent != fork
    assert (
        values(sink, "agent_spend.session.cost.usd")[2] == values(sink, "agent_spend.cost.usd")[2]
    )


@pytest.mark.parametrize("version", [COPILOT])
def test_kills_and_resumes_of_the_sdk(box, sink):
    finish(start(box, "answer"))
    [session] = values(sink, "gen_ai.conversation.id")
    program = start(box, "runtime_killed", session, stalls=1, OTEL_BSP_SCHEDULE_DELAY="50")
    sink.wait_for(lambda: len(sink.sends) == 2)  # while the program is still running
    finish(program)
    finish(start(box, "answer", session, AGENT_SPEND_LEDGER="memory"))
    finish(start(box, "terminated", session, stalls=1), -signal.SIGTERM)
    check(sink, box, [(1, "passed", False), (2, "died", True)] * 2)
