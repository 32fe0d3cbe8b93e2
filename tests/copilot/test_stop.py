"""A budget stops a send that is under way."""

import asyncio
import subprocess
import sys
import time
from itertools import accumulate

import pytest

import agent_spend
from harness.sandbox import Sandbox
from harness.terminal import Terminal
from harness.toolchain import npm_package
from tests.copilot import events as e
from tests.copilot.live import (
    CLI,
    RUN,
    both_versions,
    finish,
    newest_version,
    paid,
    start,
    values,
)
from tests.copilot.replay import Runtime, on_a_loop
from tests.exported import restart
from tests.live import folders_that_have, wait_until

LOOP = "play" + " tool" * 60
LIMIT = 0.03
"""The fourth request reaches it."""


def check_stopped(sink, prices):
    """`prices` are those of the first send's paid requests."""
    within = sum(total < LIMIT for total in accumulate(prices))
    assert len(prices) - within in (1, 2)  # the one that reached the limit, and at most one more
    stopped = sink.sends[0].attributes
    assert stopped["agent_spend.stopped_by"].startswith("send=")
    assert stopped["agent_spend.outcome"] == "cancelled"
    # Copilot records nothing of a reply that the stop cuts off just as the provider completes it.
    known = [prices, prices[:-1]] if stopped["agent_spend.unmetered"] else [prices]
    assert stopped["agent_spend.cost.usd"] in [pytest.approx(sum(it)) for it in known]


@pytest.mark.live
@both_versions
def test_a_looping_run_is_stopped_and_can_be_resumed(box, sink):
    box.provider.reply_seconds = 1
    stopped = box.run(["agent-spend", "run", "--max-cost", str(LIMIT), "--", *CLI, LOOP])
    assert stopped.returncode == 77, stopped.stderr
    [session] = values(sink, "gen_ai.conversation.id")
    assert box.run([*RUN, "play answer", f"--resume={session}"]).returncode == 0

    *looped, resumed = paid(box)
    check_stopped(sink, looped)
    assert values(sink, "agent_spend.cost.usd")[1:] == pytest.approx([resumed])
    for flag in ("--continue", f"--resume={session[:8]}"):
        refused = box.run([*RUN, "play answer", flag], AGENT_SPEND_BUDGETS=f"session={LIMIT}")
        assert (refused.returncode, len(paid(box))) == (77, len(looped) + 1)


@pytest.mark.live
@newest_version
def test_the_cli_is_stopped_behind_npms_launcher(box, sink, version):
    """The launcher is a Node script, which passes no signal on to the CLI."""
    launcher = npm_package("@github/copilot", version).parents[1] / ".bin/copilot"
    box.provider.reply_seconds = 1
    stopped = box.run([*RUN[:2], "--max-cost", str(LIMIT), "--", launcher, *CLI[1:], LOOP])
    assert stopped.returncode == 77, stopped.stderr
    time.sleep(3 * box.provider.reply_seconds)  # in which the loop would have gone on
    check_stopped(sink, paid(box))
    assert folders_that_have(box, LOOP) == {".copilot"}


def has_answered(box):
    journals = box.home.glob(".copilot/session-state/*/events.jsonl")
    return any(b'"assistant.turn_end"' in path.read_bytes() for path in journals)


@pytest.mark.live
@newest_version
def test_the_terminal_ui_is_followed_into_a_new_session_and_stopped(box, sink):
    box.provider.reply_seconds = 1
    command = ["agent-spend", "run", "--max-cost", str(LIMIT), "--", "copilot", "--screen-reader"]
    with Terminal(box, command, COPILOT_ALLOW_ALL="true") as screen:
        screen.wait_for("? help")
        screen.enter("play answer")
        # The UI draws a streamed answer in pieces, so wait for the journal instead.
        wait_until(lambda: has_answered(box))
        screen.enter("/clear")
        screen.wait_for("fresh session")
        screen.enter(LOOP)
        assert screen.process.wait(120) == 77
    check_stopped(sink, paid(box))


@pytest.mark.parametrize("command", ["copilot --connect", "docker run -it image copilot"])
def test_a_limit_that_cannot_be_enforced_keeps_the_agent_from_starting(command):
    with Sandbox() as box:
        for name in ("copilot", "docker"):
            (program := box.home.parent / "bin" / name).write_text("#!/bin/sh\necho started\n")
            program.chmod(0o755)
        run = ["agent-spend", "run", "--runtime=copilot", "--max-cost=1", "--", *command.split()]
        done = box.run(run)
    assert (done.returncode, done.stdout) == (77, "")
    assert "not on this machine" in done.stderr


@pytest.mark.live
@newest_version
@pytest.mark.parametrize("script", [LOOP, "play runaway answer"], ids=["agent", "subagent"])
def test_a_looping_sdk_send_is_stopped_and_its_session_goes_on(script, box, sink):
    box.provider.reply_seconds = 1
    prompts = f"{script};play answer@2000"
    program = start(box, "scripted", PROMPTS=prompts, AGENT_SPEND_BUDGETS=f"send={LIMIT}")
    assert [program.stdout.readline() for _ in range(2)] == ["BudgetExceeded\n", "answered\n"]
    finish(program)

    *looped, resumed = paid(box)
    check_stopped(sink, looped)
    assert values(sink, "agent_spend.cost.usd")[1:] == pytest.approx([resumed])


@pytest.fixture
def limited(monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "send=1")
    restart()


async def next_order(runtime):
    return await asyncio.wait_for(runtime.orders.get(), 60)


ABORTED = (e.event("abort", reason="user_initiated"), *e.idle(aborted=True))


@pytest.mark.parametrize("ids", [True, False], ids=["1.0.102", "1.0.80"])
@on_a_loop
async def test_the_wait_raises_once_the_span_has_ended(ids, limited, exported):
    runtime = Runtime()
    waiting, request = await runtime.wait_on(timeout=600)
    runtime.emit(e.prompt(request["messageId"] if ids else None), *e.call(1))
    assert await next_order(runtime) == "session.abort"
    runtime.emit(*e.call(2), *ABORTED)
    with pytest.raises(agent_spend.BudgetExceeded):
        await waiting
    [span] = exported.spans_so_far
    assert span.attributes["agent_spend.cost.usd"] == 3
    assert exported.outcomes == ["cancelled"]


@on_a_loop
async def test_a_shared_limit_stops_the_queue_with_one_abort(exported):
    runtime = Runtime()
    with agent_spend.budget(max_cost_usd=1, stop=True):
        (first, request), (queued, _) = [await runtime.wait_on(timeout=600) for _ in range(2)]
    runtime.emit(e.prompt(request["messageId"]), *e.call(1))
    assert await next_order(runtime) == "session.abort"
    runtime.emit(*ABORTED)
    for waiting in (first, queued):
        with pytest.raises(agent_spend.BudgetExceeded):
            await waiting
    assert (exported.costs, exported.outcomes) == ([1, 0], ["cancelled"] * 2)
    assert runtime.orders.empty()


@on_a_loop
async def test_a_queued_send_is_not_stopped_at_the_cost_of_the_one_before_it(exported):
    runtime, elsewhere = Runtime(), Runtime("another")
    runtime.emit(e.prompt(await runtime.session.send("free to go on")), *e.call(5))
    with agent_spend.budget(max_cost_usd=1, stop=True):
        queued = await runtime.session.send("queued")
        elsewhere.emit(e.prompt(await elsewhere.session.send("dear")), *e.call(1))
    assert await next_order(elsewhere) == "session.abort"
    elsewhere.emit(*ABORTED)
    assert runtime.orders.empty()

    runtime.emit(*e.call(5), e.prompt(queued, delivery="queued"))
    assert await next_order(runtime) == "session.abort"
    runtime.emit(*ABORTED)
    assert exported.costs == [10, 0, 1]
    assert exported.outcomes == ["passed", "cancelled", "cancelled"]


@pytest.mark.slow
@on_a_loop
async def test_a_session_that_ignores_the_abort_is_disconnected(limited, exported):
    runtime = Runtime()
    waiting, request = await runtime.wait_on(timeout=600)
    runtime.emit(e.prompt(request["messageId"]), *e.call(1))
    with pytest.raises(agent_spend.BudgetExceeded):
        await waiting
    assert [await next_order(runtime) for _ in range(2)] == ["session.abort", "session.detach"]
    assert (exported.costs, exported.reasons) == ([1], ["no_result"])


@pytest.mark.slow
@on_a_loop
async def test_a_runtime_that_answers_nothing_is_killed(limited, exported):
    runtime = Runtime()
    waiting, request = await runtime.wait_on(timeout=600)
    runtime.deaf = True
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        runtime.process = process
        runtime.emit(e.prompt(request["messageId"]), *e.call(1))
        assert await asyncio.to_thread(process.wait, 60) == -9
    await runtime.die()
    with pytest.raises(agent_spend.BudgetExceeded):
        await waiting
    assert (exported.costs, exported.outcomes) == ([1], ["cancelled"])


def test_a_run_that_prints_no_events_cannot_be_stopped_and_says_so(
    limited, exported, machine, caplog
):
    machine.run(b"an answer\n", args=["-p", "hello"])
    assert "cannot stop sends of 'copilot' in time" in caplog.text
