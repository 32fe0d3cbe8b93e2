"""A budget stops a looping send of the real CLI, when each reply takes a second."""

from itertools import accumulate

import pytest

from tests.claude.simulator import GENERATIONS
from tests.claude.support import (
    JSON,
    STREAM,
    ending,
    exactly,
    finish,
    go_on,
    input_of_cut_replies,
    run,
    serve,
    values,
)

pytestmark = pytest.mark.live

LIMIT = 0.006  # the third request crosses it
BUDGET = {"AGENT_SPEND_BUDGETS": f"send={LIMIT}"}
LOOP = "script: " + "tool " * 40
SUBAGENT_LOOP = "+".join(["tool"] * 40)


@pytest.fixture(autouse=True)
def _slow_replies(box):
    box.provider.reply_seconds = 1


def paid(box):
    return [request["usd"] for request in box.provider.bill() if request["completed"]]


def past_the_limit(costs):
    """How many requests came after the one that reached it."""
    return sum(total >= LIMIT for total in accumulate(costs)) - 1


def assert_stopped(span, costs):
    assert len(costs) >= 2  # the input of the third request is enough to reach the limit
    assert past_the_limit(costs) <= 1
    assert span.attributes["agent_spend.outcome"] == "cancelled"
    assert span.attributes["agent_spend.stopped_by"].startswith("send=")
    assert span.attributes["agent_spend.cost.usd"] == exactly(sum(costs))


@pytest.mark.parametrize(
    ("box", "way", "backend", "prompt"),
    [
        *((version, "by_client", "asyncio", LOOP) for version in GENERATIONS),
        (GENERATIONS[0], "by_query", "asyncio", LOOP),
        (GENERATIONS[-1], "by_query", "trio", LOOP),
        (GENERATIONS[-1], "by_client", "trio", f"script: agent:{SUBAGENT_LOOP}"),
        (GENERATIONS[-1], "by_query", "asyncio", f"script: background:{SUBAGENT_LOOP} 400"),
    ],
    indirect=["box"],
    ids=lambda value: value[:18],
)
def test_the_sdk_raises_and_the_session_goes_on(box, sink, way, backend, prompt):
    service = serve(box, sink, way, prompt, "script: say", backend=backend, **BUDGET)
    assert ending(service) == "BudgetExceeded"
    stopped = paid(box)
    go_on(service)
    assert ending(service) == "ResultMessage"
    finish(box, service)

    first, second = sink.sends
    assert_stopped(first, stopped)
    assert second.attributes["agent_spend.cost.usd"] == exactly(sum(paid(box)[len(stopped) :]))
    assert box.provider.bill()[-1]["step"] == "say"
    assert values(sink, "unmetered")[1] is False
    assert len({span.attributes["gen_ai.conversation.id"] for span in sink.sends}) == 1
    assert sink.total("agent_spend.cost") == exactly(box.provider.billed_usd())


def test_a_queued_prompt_is_dropped_with_the_send_that_it_waits_for(box, sink):
    service = serve(box, sink, "by_client", f"{LOOP}|/compact", "script: say", **BUDGET)
    assert ending(service) == "BudgetExceeded"
    go_on(service)
    assert ending(service) == "ResultMessage"
    finish(box, service)
    assert {request["step"] for request in box.provider.bill()} == {"tool", "say"}
    *stopped, last = paid(box)
    assert values(sink, "cost.usd") == exactly([sum(stopped), 0, last])
    assert values(sink, "outcome") == ["cancelled", "cancelled", "passed"]


@pytest.mark.parametrize("reading", [True, False], ids=["read", "unread"])
def test_a_background_subagent_is_stopped_between_sends(box, sink, reading):
    prompts = f"script: background:sleep3+{SUBAGENT_LOOP} say", *["-"] * reading, "script: say"
    service = serve(box, sink, "by_client", *prompts, AGENT_SPEND_BUDGETS="send=0.009")
    assert ending(service) == "ResultMessage"
    if reading:
        go_on(service)
        assert ending(service) == "BudgetExceeded"
    sink.wait_for(lambda: len(sink.sends) == 2)
    stopped = paid(box)
    go_on(service)
    assert ending(service) == "ResultMessage"
    finish(box, service)
    assert values(sink, "unprompted") == [None, True, None]
    assert values(sink, "outcome") == ["passed", "cancelled", "passed"]
    assert values(sink, "stopped_by")[1].startswith("send=")
    assert sum(values(sink, "cost.usd")[:2]) == exactly(sum(stopped))
    assert len(paid(box)) == len(stopped) + 1
    assert sink.total("agent_spend.cost") == exactly(box.provider.billed_usd())


@pytest.mark.parametrize("output", [STREAM, JSON], ids=["stream-json", "json"])
def test_run_exits_with_77_and_the_session_resumes(box, sink, output):
    process = run(box, sink, LOOP, *output, options=["--max-cost", str(LIMIT)])
    _, errors = process.communicate()
    assert process.returncode == 77, errors
    stopped, (span,) = paid(box), sink.sends
    assert_stopped(span, stopped)

    resume = "--resume", span.attributes["gen_ai.conversation.id"]
    run(box, sink, "script: say", *output, *resume).communicate()
    assert values(sink, "cost.usd") == exactly([sum(stopped), paid(box)[-1]])
    assert sink.total("agent_spend.cost") == exactly(box.provider.billed_usd())


def test_workers_with_one_prompt_in_one_folder_all_stop_at_a_shared_budget(box, sink):
    """Nothing but its process tells a worker's transcript from the others'."""
    script = box.cwd / "wrapper"
    script.write_text('#!/bin/sh\nclaude "$@"\nexit $?\n')
    script.chmod(0o755)
    wrapped = ["agent-spend", "run", "--runtime=claude", "--", script, "-p", "--allowedTools=Bash"]
    (box.cwd / "prompt").write_text(LOOP)
    budget = {"AGENT_SPEND_BUDGETS": "total=0.1/month stop"}
    with (box.cwd / "prompt").open() as prompt:
        workers = [box.popen(wrapped, stdin=prompt, **sink.env(), **budget)]
    workers += [run(box, sink, LOOP, *output, **budget) for output in (JSON, JSON, ())]
    assert [worker.wait() for worker in workers] == [77] * 4
    assert len({span.attributes["gen_ai.conversation.id"] for span in sink.sends}) == 4
    assert sum(total >= 0.1 for total in accumulate(paid(box))) <= 1 + len(workers)
    assert 0.1 <= sum(values(sink, "cost.usd")) <= sum(paid(box)) + input_of_cut_replies(box) + 1e-6
