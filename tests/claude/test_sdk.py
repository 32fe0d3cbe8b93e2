"""The real SDK over a custom transport, on asyncio and on trio."""

import gc
import random
from contextlib import suppress

import anyio
import pytest
import wrapt
from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    CLINotFoundError,
    ProcessError,
    ResultMessage,
    query,
)
from claude_agent_sdk._internal.client import InternalClient

import agent_spend
from tests.claude.simulator import GENERATIONS, Machine, Process
from tests.exported import TOLERANCE, restart, run_out_of_time

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


async def drain(messages):
    return [message async for message in messages]


async def stream_of(*scripts):
    for script in scripts:
        yield {"type": "user", "message": {"role": "user", "content": script}}


async def ask(client, script):
    await client.query(script)
    return await drain(client.receive_response())


def exactly(bill):
    return pytest.approx(bill, abs=TOLERANCE)


async def test_query_leaves_one_span_with_its_cost_and_tokens(exported, machine):
    started = machine.start()
    await drain(query(prompt="tool say", **started))
    (span,) = exported.spans
    assert span.name == "invoke_agent claude"
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "claude",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": "claude-haiku-4-5",
        "gen_ai.conversation.id": started["transport"].session,
        "gen_ai.usage.input_tokens": 2003,
        "gen_ai.usage.output_tokens": 200,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.cache_write.input_tokens": 0,
        "agent_spend.runtime": "claude",
        "agent_spend.origin": "hook",
        "agent_spend.billing": "unknown",
        "agent_spend.outcome": "passed",
        "agent_spend.unmetered": False,
        "agent_spend.cost.usd": 0.003003,
        "agent_spend.cost.source": "reported",
        "agent_spend.session.cost.usd": 0.003003,
        "agent_spend.session.reported_cost.usd": 0.003003,
    }


async def test_every_way_to_send_and_to_read(exported, machine):
    await drain(query(prompt=stream_of("say"), **machine.start()))
    for prompt in ("tool say", stream_of("say")):
        client = ClaudeSDKClient(**machine.start())
        await client.connect(prompt)
        await drain(client.receive_response())
        await client.disconnect()
    async with ClaudeSDKClient(**machine.start()) as client:
        await ask(client, stream_of("say"))
        await client.query("side say")
        async for message in client.receive_messages():
            if isinstance(message, ResultMessage):
                break
        await client.query("say")  # and never read
        with anyio.fail_after(30):
            while len(exported.sends) < 6:
                await anyio.sleep(0.001)
    assert exported.costs == exactly(machine.bill)
    assert exported.reasons == [None] * 6


async def test_the_sdk_and_the_transport_see_no_difference(exported, tmp_path):
    async def observe():
        started = Machine(tmp_path).start()
        transport = started["transport"]
        transport.session, before = "s", set(vars(transport))
        messages = await drain(query(prompt="tool say", **started))
        assert set(vars(transport)) == before
        return [type(m) for m in messages], messages[-1], transport.written[1:]

    metered = await observe()
    agent_spend.uninstrument()
    assert await observe() == metered
    assert len(exported.sends) == 1


async def test_each_send_of_a_client_has_its_own_callers_phase(exported, machine):
    async with ClaudeSDKClient(**machine.start()) as client:
        for name in ("plan", "build"):
            with agent_spend.labels(team=name), agent_spend.phase(name):
                await ask(client, "say")
    assert [s.parent.span_id for s in exported.sends] == [
        p.context.span_id for p in exported.phases
    ]
    assert exported.values("team") == ["plan", "build"]
    assert [p.attributes["agent_spend.phase.cost.usd"] for p in exported.phases] == exported.costs


@pytest.mark.parametrize(
    ("totals", "resume", "costs"),
    [
        ([0.0405199, 0.0585011], True, [0.0405199, 0.0179812]),
        ([0.04407415, 0.04407415], False, [0.04407415, 0]),
        ([0.0110936, 0.015707], False, [0.0110936, 0.0046134]),
    ],
)
async def test_totals_from_real_runs(exported, tmp_path, monkeypatch, totals, resume, costs):
    machine, left, whole = Machine(tmp_path, "2.1.283", files=False), list(totals), Process._result

    def result(*args, **kwargs):
        return whole(*args, **kwargs) | {"total_cost_usd": left.pop(0), "modelUsage": None}

    monkeypatch.setattr(Process, "_result", result)
    if resume:
        first = await drain(query(prompt="say", **machine.start()))
        restart()
        await drain(query(prompt="say", **machine.start(resume=first[-1].session_id)))
    else:
        async with ClaudeSDKClient(**machine.start()) as client:
            await ask(client, "say")
            await ask(client, "say")
    assert exported.costs == costs
    assert exported.reasons == [None, None]


async def test_an_error_result_is_metered(exported, machine):
    await drain(query(prompt="tool error", **machine.start()))
    assert exported.costs == exactly(machine.bill)
    assert (exported.reasons, exported.values("error.type")) == ([None], ["error_max_turns"])


async def test_a_killed_send_has_ended_by_the_time_its_error_arrives(exported, machine):
    async with ClaudeSDKClient(**machine.start()) as client:
        with pytest.raises(ProcessError), agent_spend.phase("work") as phase:
            await ask(client, "tool side sigkill")
    assert (phase.summary.outcome, phase.summary.cost_usd) == ("died", exactly(machine.bill[0]))
    assert (exported.reasons, exported.values("error.type")) == (["no_result"], ["ProcessError"])


async def test_a_cancelled_send_keeps_its_completed_requests(exported, machine):
    started = machine.start()
    async with anyio.create_task_group() as group:
        group.start_soon(drain, query(prompt="tool side hang", **started))
        await started["transport"].hanging.wait()
        group.cancel_scope.cancel()
    assert exported.costs == exactly(machine.bill)
    assert (exported.outcomes, exported.reasons) == (["cancelled"], ["no_result"])


@pytest.mark.parametrize("hurried", [False, True])
@pytest.mark.parametrize("version", GENERATIONS)
async def test_a_send_that_sigterm_cut_short_is_not_charged_to_the_next(
    exported, tmp_path, version, hurried
):
    machine = Machine(tmp_path, version)
    started = machine.start()
    session = started["transport"].session
    async with anyio.create_task_group() as group:
        group.start_soon(drain, query(prompt="tool hang", **started))
        await started["transport"].hanging.wait()
        run_out_of_time() if hurried else restart()
        group.cancel_scope.cancel()
    await drain(query(prompt="say", **machine.start(resume=session)))
    cut_short, resumed = exported.costs
    as_streamed = (1001 + 5 * 1) / 1e6  # a hurried exit has no time to read the transcript
    assert cut_short in (exactly(machine.bill[0]), exactly(as_streamed) if hurried else None)
    assert resumed == exactly(machine.bill[1])
    assert exported.reasons == ["no_result", None]
    assert exported.values("gen_ai.conversation.id") == [session] * 2


@pytest.mark.filterwarnings("ignore:Async generator")  # trio's remark on the SDK's own generators
async def test_a_stream_left_by_break_ends_once_it_is_collected(exported, machine):
    started = machine.start()
    async for _ in query(prompt="tool hang", **started):
        await started["transport"].hanging.wait()
        break
    with anyio.fail_after(30):
        while not exported.sends:
            gc.collect()
            await anyio.sleep(0.01)
    assert exported.costs == exactly(machine.bill)
    assert (exported.outcomes, exported.reasons) == (["cancelled"], ["no_result"])


async def test_a_cli_that_cannot_start_leaves_a_free_send(exported, tmp_path):
    options = ClaudeAgentOptions(cli_path=tmp_path / "absent")
    with pytest.raises(CLINotFoundError):
        await drain(query(prompt="say", options=options))
    assert (exported.outcomes, exported.costs) == (["died"], [0])


async def test_a_refused_prompt_never_reaches_the_cli(exported, machine):
    async with ClaudeSDKClient(**machine.start()) as client:
        with agent_spend.budget(max_sends=0):
            for refused in (
                lambda: client.query("say"),
                lambda: drain(query(prompt="say", **machine.start())),
                lambda: drain(query(prompt=stream_of("say"), **machine.start())),
                lambda: ClaudeSDKClient(**machine.start()).connect("say"),
            ):
                with pytest.raises(agent_spend.BudgetExceeded):
                    await refused()
        assert (machine.bill, exported.sends) == ([], [])
        await ask(client, "say")
    assert exported.costs == exactly(machine.bill)


@pytest.mark.slow
@pytest.mark.parametrize("input_closed", [True, False])
async def test_a_custom_transport_that_cannot_be_interrupted_is_closed(
    exported, machine, input_closed
):
    started = machine.start()

    async def send():
        if input_closed:
            await drain(query(prompt="tool hang", **started))
        else:
            async with ClaudeSDKClient(**started) as client:
                await ask(client, "tool hang")

    with (
        pytest.raises(agent_spend.BudgetExceeded),
        agent_spend.phase("work") as phase,
        agent_spend.budget(max_cost_usd=0.001, stop=True),
    ):
        await send()
    assert (phase.summary.outcome, phase.summary.cost_usd) == ("ceiling", exactly(machine.bill[0]))
    assert (exported.outcomes, exported.costs) == (["cancelled"], exactly(machine.bill))
    requests = [line.get("request") for line in started["transport"].written]
    assert input_closed or {"subtype": "interrupt", "cancel_queued": True} in requests


@pytest.mark.slow
async def test_a_budget_that_cannot_see_the_transcript_says_so(exported, tmp_path, caplog):
    started = Machine(tmp_path, files=False).start()
    with agent_spend.budget(max_cost_usd=1, stop=True), anyio.fail_after(60):
        async with ClaudeSDKClient(**started) as client:
            await client.query("tool hang")
            while "transcript was not found" not in caplog.text:
                await anyio.sleep(0.05)
            assert exported.total("agent_spend.cost") == exactly((1001 + 5 * 1) / 1e6)


async def test_uninstrumenting_mid_send_still_ends_it(exported, machine):
    started = machine.start()
    async with ClaudeSDKClient(**started) as client:
        await client.query("tool hang")
        await started["transport"].hanging.wait()
        agent_spend.uninstrument()
    assert (exported.outcomes, exported.costs) == (["cancelled"], exactly(machine.bill))


async def test_another_instrumentation_keeps_working_beside_us(exported, machine, monkeypatch):
    seen = []

    async def other(wrapped, _, args, kwargs):
        async for message in wrapped(*args, **kwargs):
            seen.append(message)
            yield message

    ours = vars(InternalClient)["process_query"]
    monkeypatch.setattr(InternalClient, "process_query", wrapt.FunctionWrapper(ours, other))
    assert await drain(query(prompt="say", **machine.start())) == seen
    agent_spend.uninstrument()
    await drain(query(prompt="say", **machine.start()))
    assert (len(seen), exported.costs) == (6, exactly(machine.bill[:1]))


async def test_concurrent_sessions_do_not_mix(exported, tmp_path):
    machines = [Machine(tmp_path, files=False) for _ in range(100)]
    bills = {}
    async with anyio.create_task_group() as group:
        for number, machine in enumerate(machines):
            started = machine.start()
            machine.requests = number * 10
            bills[started["transport"].session] = machine.bill
            group.start_soon(drain, query(prompt="tool say", **started))
    costs = dict(zip(exported.values("gen_ai.conversation.id"), exported.costs, strict=True))
    assert costs == exactly({session: bill for session, (bill,) in bills.items()})


async def run_at_random(rng, machine):
    sessions = []
    for _ in range(12):
        resume = rng.choice([None, *sessions[-2:]])
        started = machine.start(resume, fork=bool(resume) and rng.random() < 0.25)
        sessions.append(started["transport"].session)
        with suppress(ProcessError), agent_spend.phase("work"):
            async with ClaudeSDKClient(**started) as client:
                for _ in range(rng.randint(1, 3)):
                    steps = rng.choices(["tool", "side"], k=rng.randint(0, 2))
                    ending = rng.choice(["say", "say", "say", "error", "sigterm", "sigkill"])
                    await ask(client, " ".join([*steps, ending]))
        if rng.random() < 0.5:
            restart()


@pytest.mark.slow
@pytest.mark.parametrize("files", [True, False], ids=["files", "no-files"])
@pytest.mark.parametrize("version", GENERATIONS)
@pytest.mark.parametrize("seed", range(4))
async def test_random_sends_kills_resumes_and_restarts(exported, tmp_path, seed, version, files):
    machine = Machine(tmp_path, version, files)
    await run_at_random(random.Random(seed), machine)
    costs = [cost or 0 for cost in exported.costs]
    unmetered = exported.total("agent_spend.sends", {"agent_spend.unmetered": True})
    metered = exported.total("agent_spend.sends", {"agent_spend.unmetered": False})
    assert metered + unmetered == len(costs) == len(machine.bill)
    assert min(costs) >= 0
    in_phases = sum(p.attributes.get("agent_spend.phase.cost.usd", 0) for p in exported.phases)
    assert sum(costs) == exactly(exported.total("agent_spend.cost")) == in_phases
    if files:
        assert costs == exactly(machine.bill)
    for sends in range(len(costs)):  # no dollar twice, at any moment
        assert sum(costs[: sends + 1]) <= sum(machine.bill[: sends + 1]) + TOLERANCE
