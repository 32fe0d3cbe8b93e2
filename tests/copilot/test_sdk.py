"""The real SDK, with the test as its runtime."""

import asyncio

import pytest
from copilot._jsonrpc import JsonRpcError
from copilot.rpc import SendMessageItem, SendMessagesRequest, SendRequest

import agent_spend
from tests.copilot import events as e
from tests.copilot.replay import Runtime, on_a_loop, settle
from tests.exported import restart, run_out_of_time

REPORTED = "agent_spend.session.reported_cost.usd"


async def turn(runtime, *events):
    runtime.emit(e.prompt(await runtime.session.send("hello")), *events, *e.idle())


@on_a_loop
async def test_a_wait_is_one_send_that_ends_inside_its_phase(exported):
    runtime = Runtime()
    with agent_spend.labels(team="search"), agent_spend.phase("build") as phase:
        waiting, request = await runtime.wait_on()
        runtime.emit(e.prompt(request["messageId"]), *e.call(1), *e.idle())
        await waiting
    [send], [span] = exported.sends, exported.phases
    assert send.parent.span_id == span.context.span_id
    assert send.attributes["team"] == "search"
    assert (phase.summary.cost_usd, phase.summary.sends) == (1, 1)


@on_a_loop
async def test_a_failed_wait_ends_before_the_idle_that_follows_it(exported):
    runtime = Runtime()
    waiting, request = await runtime.wait_on()
    runtime.emit(e.prompt(request["messageId"]), *e.call(1), e.error())
    with pytest.raises(Exception, match="secret plan"):
        await waiting
    assert (exported.costs, exported.reasons, exported.outcomes) == ([1], [None], ["failed"])
    assert "secret" not in exported.sends[0].to_json()

    message_id = await runtime.session.send("hello")
    runtime.emit(*e.idle(), e.prompt(message_id), *e.call(2), *e.idle())
    assert (exported.costs, exported.outcomes) == ([1, 2], ["failed", "passed"])


@pytest.mark.parametrize("leaving", [TimeoutError, asyncio.CancelledError])
@on_a_loop
async def test_a_send_goes_on_after_its_sender_stops_waiting(leaving, exported):
    runtime = Runtime()
    waiting, request = await runtime.wait_on(timeout=0.5 if leaving is TimeoutError else 60)
    runtime.emit(e.prompt(request["messageId"]), *e.call(1))
    if leaving is asyncio.CancelledError:
        waiting.cancel()
    with pytest.raises(leaving):
        await waiting
    runtime.emit(*e.call(2), *e.idle())
    assert (exported.costs, exported.reasons, exported.outcomes) == ([3], [None], ["passed"])


@on_a_loop
async def test_a_runtime_that_does_the_waiting_itself(exported):
    runtime = Runtime(waits=True)
    (first, one), (second, two) = await runtime.wait_on("one"), await runtime.wait_on("two")
    runtime.emit(e.prompt("id", "one"), *e.call(1), e.event("abort", reason="user_initiated"))
    runtime.emit(*e.idle(aborted=True))
    for waiting, request in ((first, one), (second, two)):
        runtime.reply(request, result={"aborted": True})
        with pytest.raises(RuntimeError, match="aborted"):
            await waiting
    third, three = await runtime.wait_on("three")
    runtime.emit(e.prompt("other id", "three, as a hook rewrote it"), *e.call(2), *e.idle())
    runtime.reply(three, result={"aborted": False})
    await third
    assert exported.costs == [1, 0, 2]
    assert exported.outcomes == ["cancelled", "cancelled", "passed"]


@pytest.mark.parametrize("ids", [True, False], ids=["1.0.102", "1.0.80"])
@on_a_loop
async def test_steering_overtakes_the_queue_and_joins_the_running_turn(ids, exported):
    runtime = Runtime()
    sent = {text: await runtime.session.send(text) for text in ("first", "queued", "steer")}

    def prompt(text, delivery):
        return e.prompt(sent[text] if ids else None, text, delivery)

    runtime.emit(prompt("first", "idle"), *e.call(1), prompt("steer", "steering"), *e.call(2))
    runtime.emit(prompt("queued", "queued"), *e.call(4), *e.idle())
    assert (exported.costs, exported.reasons) == ([3, 4, 0], [None] * 3)


@on_a_loop
async def test_an_abort_drops_the_queue_but_not_the_send_after_it(exported):
    runtime = Runtime()
    runtime.emit(e.prompt(await runtime.session.send("first")), *e.call(1))
    await runtime.session.send("queued")
    runtime.emit(e.event("abort", reason="user_initiated"))
    after = await runtime.session.send("after")
    runtime.emit(*e.idle(aborted=True), e.prompt(after), *e.call(2), *e.idle())
    assert (exported.costs, exported.reasons) == ([1, 0, 2], [None] * 3)
    assert exported.outcomes == ["cancelled", "cancelled", "passed"]


@on_a_loop
async def test_an_abort_can_cut_a_request_that_was_never_announced(exported):
    runtime = Runtime()
    runtime.emit(e.prompt(await runtime.session.send("first")), *e.call(1))
    runtime.emit(e.event("assistant.turn_start", turnId="1"))
    runtime.emit(e.event("abort", reason="user_initiated"), *e.idle(aborted=True))
    assert (exported.costs, exported.reasons) == ([1], ["cut_request"])


@on_a_loop
async def test_a_background_subagent_is_charged_to_the_send_that_started_it(exported):
    runtime = Runtime()
    runtime.emit(e.start(), e.prompt(await runtime.session.send("first")), *e.call(1))
    runtime.emit(e.subagent("started", "worker"), e.checkpoint(1), e.event("assistant.idle"))
    runtime.emit(e.prompt(await runtime.session.send("second")), *e.call(2), *e.call(4, "worker"))
    runtime.emit(e.checkpoint(7), e.subagent("completed", "worker"), *e.call(8))
    runtime.emit(e.checkpoint(15), *e.idle())
    assert (exported.costs, exported.reasons) == ([5, 10], [None, None])


@pytest.mark.parametrize("late", [False, True], ids=["between sends", "in the next send"])
@on_a_loop
async def test_a_call_that_a_subagent_announces_after_an_abort_is_never_made(late, exported):
    runtime = Runtime()
    runtime.emit(e.start(), e.prompt(await runtime.session.send("first")), *e.call(1))
    runtime.emit(e.subagent("started", "worker"), *e.call(2, "worker"))
    runtime.emit(e.event("abort", reason="user_initiated"), *e.idle(aborted=True))
    last_words = [e.call_start("worker"), e.subagent("completed", "worker")]
    prompt = [e.prompt(await runtime.session.send("second"))]
    runtime.emit(*(prompt + last_words if late else last_words + prompt), *e.call(4), *e.idle())
    assert (exported.costs, exported.reasons) == ([3, 4], [None, None])


@on_a_loop
async def test_checkpoints_replace_estimates_and_count_nothing_twice(exported):
    runtime = Runtime()
    runtime.emit(e.start())
    await turn(runtime, *e.call(), e.checkpoint(1))
    await runtime.session.disconnect()
    restart()
    runtime = Runtime()
    runtime.emit(e.resume())
    await turn(runtime, *e.call())
    await turn(runtime, *e.call(), e.checkpoint(3 + e.LIST_PRICE))
    await turn(runtime, *e.call(1), e.checkpoint(4.5 + e.LIST_PRICE))  # more than its requests
    assert exported.costs == pytest.approx([1, e.LIST_PRICE, 2, 1.5])
    assert exported.values(REPORTED) == pytest.approx(
        [1, None, 3 + e.LIST_PRICE, 4.5 + e.LIST_PRICE]
    )


@on_a_loop
async def test_queued_sends_share_a_checkpoint(exported):
    runtime = Runtime()
    first, second = await runtime.session.send("one"), await runtime.session.send("two")
    runtime.emit(e.start(), e.prompt(first), *e.call(1), e.prompt(second), *e.call(2))
    runtime.emit(e.checkpoint(3), *e.idle())
    assert exported.costs == [1, 2]


@pytest.mark.parametrize(
    ("charge", "cost", "reason"), [(1, 1, None), (None, e.LIST_PRICE, "no_baseline")]
)
@on_a_loop
async def test_a_fork_is_not_charged_its_parents_total(charge, cost, reason, exported):
    runtime = Runtime()
    runtime.emit(e.resume())
    await turn(runtime, *e.call(charge), e.checkpoint(100))
    await turn(runtime, *e.call(), e.checkpoint(102))
    assert (exported.costs, exported.reasons) == (pytest.approx([cost, 2]), [reason, None])


@on_a_loop
async def test_autopilot_continuations_belong_to_their_prompt(exported):
    runtime = Runtime()
    runtime.emit(e.prompt(await runtime.session.send("go")), *e.call(1), *e.idle(mode="autopilot"))
    runtime.emit(e.prompt("next", isAutopilotContinuation=True), *e.call(2))
    runtime.emit(e.event("session.autopilot_stopped", reason="completed"))
    assert (exported.costs, exported.reasons) == ([3], [None])


@on_a_loop
async def test_a_scheduled_prompt_is_unprompted_spend_with_the_last_labels(exported):
    runtime = Runtime()
    with agent_spend.labels(team="search"):
        await turn(runtime, *e.call(1))
    runtime.emit(e.prompt("tick", source="schedule"), *e.call(2), *e.call(4), *e.idle())
    assert exported.costs == [1, 6]
    assert exported.values("agent_spend.unprompted") == [None, True]
    assert exported.values("team") == ["search", "search"]
    assert exported.total("agent_spend.sends") == 1


@on_a_loop
async def test_the_raw_rpc_methods_are_sends(exported):
    runtime = Runtime()
    sent = await runtime.session.rpc.send(SendRequest(prompt="one"))
    runtime.emit(e.prompt(sent.message_id), *e.call(1), *e.idle())
    batch = SendMessagesRequest(messages=[SendMessageItem(prompt=text) for text in "ab"])
    sent = await runtime.session.rpc.send_messages(batch)
    runtime.emit(e.prompt(sent.message_ids[0], "a"), e.prompt("id", "b"), *e.call(2), *e.idle())
    assert exported.costs == [1, 2]
    assert exported.total("agent_spend.sends") == 2


@pytest.mark.parametrize("method", ["send", "send_and_wait"])
@on_a_loop
async def test_a_budget_keeps_a_send_from_the_runtime(method, exported):
    runtime = Runtime()
    with agent_spend.budget(max_cost_usd=1):
        await turn(runtime, *e.call(1))
        with pytest.raises(agent_spend.BudgetExceeded):
            await getattr(runtime.session, method)("too dear")
    assert runtime.prompts.qsize() == 1
    await turn(runtime, *e.call(2))
    assert exported.costs == [1, 2]


@pytest.mark.parametrize("method", ["send", "send_and_wait"])
@on_a_loop
async def test_a_prompt_that_the_runtime_rejects_is_free(method, exported):
    runtime = Runtime()
    runtime.refusal = {"code": -32602, "message": "no"}
    with pytest.raises(JsonRpcError):
        await getattr(runtime.session, method)("hello")
    assert (exported.costs, exported.outcomes) == ([0], ["failed"])


@on_a_loop
async def test_a_dead_runtime_ends_its_own_sends_only(exported):
    dying, living = Runtime(), Runtime()
    for runtime in (dying, living):
        runtime.emit(e.prompt(await runtime.session.send("hello")), *e.call(1))
    await dying.session.send("queued")
    await dying.die()
    living.emit(*e.call(2), *e.idle())
    assert (exported.costs, exported.reasons) == ([1, 3, 0], ["no_result", None, None])
    assert exported.outcomes == ["died", "passed", "died"]


@on_a_loop
async def test_a_request_whose_usage_never_came_is_flagged(exported):
    await turn(Runtime(), *e.call(1), *e.printed_call())
    assert (exported.costs, exported.reasons) == ([1], ["no_usage"])


@on_a_loop
async def test_an_exit_keeps_what_was_spent(exported):
    runtime = Runtime()
    runtime.emit(e.prompt(await runtime.session.send("hello")), *e.call(1), e.call_start())
    restart()
    runtime.emit(*e.idle())
    assert (exported.costs, exported.reasons) == ([1], ["cut_request"])
    assert exported.values("error.type") == ["process_exit"]


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        (True, [(1, None), (2, "no_result"), (4, None)]),
        (False, [(2, "no_result"), (e.LIST_PRICE, "no_baseline")]),
    ],
)
@on_a_loop
async def test_a_send_that_sigterm_cut_short_is_never_recorded_twice(exported, known, expected):
    runtime = Runtime()
    runtime.emit(e.resume())
    if known:
        await turn(runtime, *e.call(1), e.checkpoint(101))
    runtime.emit(e.prompt(await runtime.session.send("hello")), *e.call(2))
    run_out_of_time()
    runtime = Runtime()
    runtime.emit(e.resume())
    await turn(runtime, *e.call(), e.checkpoint(107))
    assert list(zip(exported.costs, exported.reasons, strict=True)) == expected
    assert exported.values("agent_spend.cost.source")[-1] == "estimated"


@on_a_loop
async def test_uninstrumenting_mid_send_leaves_a_lower_bound(exported):
    runtime = Runtime()
    waiting, request = await runtime.wait_on()
    runtime.emit(e.prompt(request["messageId"]), *e.call(1))
    agent_spend.uninstrument()
    runtime.emit(*e.call(2), *e.idle())
    await waiting
    assert (exported.costs, exported.reasons) == ([1], ["no_result"])


@on_a_loop
async def test_concurrent_sessions_do_not_mix(exported):
    async def work(number):
        runtime = Runtime(f"session-{number}")
        with agent_spend.labels(worker=str(number)):
            waiting, request = await runtime.wait_on()
        for event in (e.prompt(request["messageId"]), *e.call(number), *e.idle()):
            runtime.emit(event)
            await settle()
        await waiting

    await asyncio.gather(*map(work, range(1, 51)))
    assert sorted(exported.costs) == list(range(1, 51))
    assert exported.costs == list(map(float, exported.values("worker")))


@on_a_loop
async def test_a_missing_private_name_warns_once_and_the_program_goes_on(exported, caplog):
    runtime, seen = Runtime(), []
    runtime.session.on(seen.append)
    del runtime.session._client
    runtime.emit(e.start(), *e.call(1))
    await runtime.request("session.send", {"sessionId": e.SESSION, "prompt": "hello"})
    restart()
    [warning] = [r.getMessage() for r in caplog.records if r.name == "agent_spend"]
    assert "copilot is not metered: github-copilot-sdk 1." in warning
    assert (len(seen), exported.sends) == (4, [])
