"""What other agents may do within the protocol."""

import asyncio
import gc
import random
import weakref

import acp
import pytest
from acp.connection import Connection

import agent_spend
from tests.acp.agent import CHUNK, GONE, done, linked, on_loop, total, update
from tests.exported import restart, run_out_of_time


def books(exported):
    """Each span's cost, and why it is no metered send."""
    unprompted = exported.values("agent_spend.unprompted")
    return [
        (cost, "unprompted" if alone else reason)
        for cost, reason, alone in zip(exported.costs, exported.reasons, unprompted, strict=True)
    ]


async def spend_one_dollar():
    async with linked() as link:
        await link.new()
        await link.prompt(total(1), done())
    restart()


@on_loop
async def test_totals_that_grow_repeat_and_restart(exported):
    async with linked() as link:
        await link.new()
        reply = await link.prompt(total(1), total(3), CHUNK, done())
        await link.prompt(total(3), done())
        await link.prompt(total(0.5), done("refusal"))
    assert books(exported) == [(3, None), (0, None), (0.5, None)]
    assert exported.outcomes == ["passed", "passed", "failed"]
    assert (reply.stop_reason, len(link.client.updates)) == ("end_turn", 5)
    assert not any("secret" in span.to_json() for span in exported.sends)


@on_loop
async def test_opencodes_total_falls_after_a_revert(exported):
    async with linked("OpenCode") as link:
        await link.new()
        for amount in (3, 2, 2.5):
            await link.prompt(total(amount), done())
    assert books(exported) == [(3, None), (None, "no_baseline"), (0.5, None)]


@pytest.mark.parametrize("how", ["load", "resume"])
@pytest.mark.parametrize(("said", "cost"), [((), 5), ((total(4),), 2)], ids=["ledger", "agent"])
@on_loop
async def test_a_reopened_sessions_baseline(exported, how, said, cost):
    await spend_one_dollar()
    async with linked() as link:
        await link.reopen(how, *said)
        await link.prompt(total(6), done())
    assert books(exported) == [(1, None), (cost, None)]


@on_loop
async def test_an_agent_may_use_an_id_again_for_a_new_session(exported):
    await spend_one_dollar()
    await spend_one_dollar()
    assert books(exported) == [(1, None), (1, None)]


@pytest.mark.parametrize(
    ("agent", "said", "options", "expected"),
    [
        ("Acme", (), {}, (None, "no_baseline")),
        ("Acme", (total(1, session_id="fork"),), {}, (2, None)),
        ("OpenCode", (), {}, (2, None)),
        ("OpenCode", (), {"cursor_id": "earlier"}, (None, "no_baseline")),
    ],
)
@on_loop
async def test_a_forks_inherited_total_is_never_recorded(exported, agent, said, options, expected):
    async with linked(agent) as link:
        await link.new()
        await link.prompt(total(1), done())
        await link.fork(*said, **options)
        for amount in (3, 7):
            await link.prompt(total(amount, session_id="fork"), done(), session_id="fork")
    assert books(exported) == [(1, None), expected, (4, None)]


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ([CHUNK], "no_usage"),
        ([update("usage_update", used=5, size=9)], "no_usage"),
        ([total(2, "EUR")], "unpriced"),
        ([total(2, "credits")], "unpriced"),
        ([total(0)], "unpriced"),
        ([total(-1)], "invalid"),
        ([total(float("nan"))], "invalid"),
    ],
)
@on_loop
async def test_an_unknown_cost_is_never_zero(exported, caplog, said, reason):
    async with linked() as link:
        await link.new()
        for _ in range(2):
            await link.prompt(*said, done())
    assert books(exported) == [(None, reason)] * 2
    assert caplog.text.count("not USD") == ("EUR" in str(said) or "credits" in str(said))


@on_loop
async def test_a_total_that_stands_still_after_tokens_is_unpriced(exported):
    usage = {"totalTokens": 9, "inputTokens": 5, "outputTokens": 4}
    async with linked() as link:
        await link.new()
        for _ in range(2):
            await link.prompt(total(1), done(usage=usage))
    assert books(exported) == [(1, None), (None, "unpriced")]


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ((), [(None, "no_baseline"), (4, "unprompted")]),
        ((total(3),), [(2, None), (2, "unprompted")]),
    ],
)
@on_loop
async def test_a_dead_agents_spend_is_not_charged_to_the_next_send(exported, said, expected):
    async with linked() as link:
        await link.new()
        with pytest.raises(ConnectionError):
            await link.prompt(total(1), CHUNK, GONE)
    restart()
    async with linked() as link:
        await link.reopen("load", *said)
        await link.prompt(total(5), done())
        await link.prompt(total(6), done())
    assert books(exported) == [(1, "no_result"), *expected, (1, None)]
    assert exported.outcomes[0] == "died"


@pytest.mark.parametrize(("new", "unprompted"), [(True, [(5, "unprompted")]), (False, [])])
@on_loop
async def test_a_first_prompt_that_dies_leaves_a_baseline_only_in_a_new_session(
    exported, new, unprompted
):
    async with linked() as link:
        await (link.new() if new else link.reopen())
        with pytest.raises(ConnectionError):
            await link.prompt(CHUNK, GONE)
    async with linked() as link:
        await link.reopen()
        await link.prompt(total(5), done())
    assert books(exported) == [(None, "no_result"), (None, "no_baseline"), *unprompted]


@on_loop
async def test_a_send_that_sigterm_cut_short_is_recorded_once_and_not_to_the_next(exported):
    await spend_one_dollar()
    async with linked() as link:
        await link.reopen()
        task = await link.start_prompt(total(3))
        await link.new("other")  # answered after the total
        run_out_of_time()
        task.cancel()
        await asyncio.wait([task])
    async with linked() as link:
        await link.reopen("load", total(3))
        await link.prompt(total(7), done())
    assert books(exported) == [(1, None), (2, "no_result"), (4, None)]


@on_loop
async def test_what_follows_a_cancelled_task_keeps_its_labels(exported):
    async with linked() as link:
        await link.new()
        with agent_spend.labels(team="a"):
            task = await link.start_prompt(CHUNK)
        task.cancel()
        await asyncio.wait([task])
        await link.new("other", total(2))
        await link.prompt(total(3), done())
    assert books(exported) == [(None, "no_result"), (2, "unprompted"), (1, None)]
    assert exported.values("team") == ["a", "a", None]


@on_loop
async def test_a_rejected_prompt_does_not_spoil_the_next(exported):
    async with linked() as link:
        await link.new()
        with pytest.raises(acp.RequestError):
            await link.prompt({"error": {"code": -32000, "message": "a secret"}})
        await link.prompt(total(1), done())
    assert books(exported) == [(None, "no_result"), (1, None)]
    assert exported.values("error.type") == ["RequestError", None]


@pytest.mark.parametrize(("later", "cost"), [((), 0), ((CHUNK, total(3)), 1)])
@on_loop
async def test_prompts_that_are_merged_or_queued(exported, later, cost):
    async with linked() as link:
        await link.new()
        first, second = await link.start_prompt(), await link.start_prompt()
        ids = [{"id": request["id"]} for request in link.agent.requests[-2:]]
        link.agent.say(total(2), done() | ids[0])
        await first
        link.agent.say(*later, done() | ids[1])
        await second
    assert books(exported) == [(2, None), (cost, None)]


@on_loop
async def test_the_model_follows_the_sessions_option(exported):
    async with linked() as link:
        await link.new()
        for amount, model in enumerate(["a/b", "c"], 1):
            option = {"category": "model", "currentValue": model}
            changed = update("config_option_update", configOptions=[option])
            await link.prompt(changed, total(amount), done())
    assert exported.values("gen_ai.request.model") == ["a/b", "c"]


@on_loop
async def test_a_refused_send_never_reaches_the_agent(exported):
    async with linked() as link:
        await link.new()
        with agent_spend.budget(max_sends=0), pytest.raises(agent_spend.BudgetExceeded):
            await link.connection.prompt("s", [])
        with agent_spend.phase("work"):
            await link.prompt(total(1), done())
    assert [request["method"] for request in link.agent.requests].count("session/prompt") == 1
    assert [span.parent for span in exported.sends] == [exported.phases[0].context]


@on_loop
async def test_uninstrumenting_mid_send(exported):
    async with linked() as link:
        await link.new()
        task = await link.start_prompt()
        agent_spend.uninstrument()
        link.agent.say(total(1), done() | {"id": link.agent.requests[-1]["id"]})
        await task
    assert books(exported) == [(None, "no_usage")]


@pytest.mark.slow
def test_a_session_outlives_our_memory_of_it_and_a_connection_is_not_kept(exported):
    async def main():
        async with linked() as link:
            await link.new()
            await link.prompt(total(1), done())
            for number in range(1100):
                await link.new(str(number))
            await link.prompt(total(3), done())
        return weakref.ref(link.agent)

    agent = asyncio.run(main())
    gc.collect()
    assert books(exported) == [(1, None), (2, None)]
    assert agent() is None


@pytest.mark.parametrize("seed", range(10))
@on_loop
async def test_every_dollar_is_recorded_once_and_metered_sends_are_exact(exported, seed):
    rng, spent, bills = random.Random(seed), 0, []
    for process in range(6):
        async with linked() as link:
            await (link.reopen() if process else link.new())
            for _ in range(rng.randint(1, 4)):
                bills.append(rng.randint(1, 9))
                spent += bills[-1]
                await link.prompt(CHUNK, total(spent), done(rng.choice(["end_turn", "cancelled"])))
            if process < 5 and rng.random() < 0.6:
                bills.append(rng.randint(1, 9))
                spent += bills[-1]
                with pytest.raises(ConnectionError):
                    await link.prompt(CHUNK, GONE)
        restart()
    sends = [entry for entry in books(exported) if entry[1] != "unprompted"]
    for (cost, reason), bill in zip(sends, bills, strict=True):
        assert (cost or 0) <= bill if reason else cost == bill
    assert exported.total("agent_spend.cost") == spent


@on_loop
async def test_an_answer_that_only_takes_the_prompt_leaves_its_cost_for_later(exported):
    async with linked() as link:
        await link.new()
        link.agent.turns.append([{"result": {"messageId": "m"}}])
        await link.connection._conn.send_request("session/prompt", {"sessionId": "s"})
        await link.new("other", CHUNK, total(2))
    assert books(exported) == [(None, "no_usage"), (2, "unprompted")]


@on_loop
async def test_a_missing_private_name_warns_once_and_the_program_goes_on(
    exported, caplog, monkeypatch
):
    agent_spend.uninstrument()
    process = Connection._process_message
    monkeypatch.delattr(Connection, "_process_message")
    for _ in range(2):
        agent_spend.instrument(tracer_provider=exported.tracer_provider)
    monkeypatch.setattr(Connection, "_process_message", process, raising=False)
    async with linked() as link:
        await link.new()
        assert (await link.prompt(total(1), done())).stop_reason == "end_turn"
    [warning] = [r.getMessage() for r in caplog.records if r.name == "agent_spend"]
    assert "acp is not metered: agent-client-protocol 1." in warning
    assert exported.sends == []
