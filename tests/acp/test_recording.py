"""`opencode acp`, replayed through the real client's connection."""

import asyncio
import random
from contextlib import suppress

import acp
import pytest
from acp.connection import Connection

from harness.recordings import case
from tests.acp.agent import Agent
from tests.exported import restart
from tests.fuzz import mutate

RECORDED = case("opencode", "acp-prompts")


async def ignore(*message):
    pass


async def replay(number, change=lambda messages: messages):
    agent, turn = Agent(), []
    for message in RECORDED.lines(f"{number}.jsonl"):
        turn.append(message)
        if "method" not in message:
            # The last answer stands in for one that was lost.
            agent.turns.append([*change(turn), {"result": None}])
            turn = []
    async with Connection(ignore, agent) as connection:
        for request in RECORDED.lines(f"{number}.stdin.jsonl"):
            if "id" in request:
                with suppress(acp.RequestError):
                    await connection.send_request(request["method"], request["params"])


def test_each_send_equals_its_bill_or_says_why_not(exported):
    for number in (1, 2):
        asyncio.run(replay(number))
        restart()
    billed = {r["n"]: r["usd"] for run in RECORDED.meta["invocations"] for r in run["billed"]}
    # No total holds request 1, a title, or 7 and 8, a subagent's.
    requests = [[2], [3, 4, 5], [6, 9], [10], [12], [14], [15], [16]]
    bills = [sum(billed[n] for n in numbers) for numbers in requests]
    assert exported.costs == pytest.approx(bills, abs=1e-9)
    assert exported.reasons == [None, None, "no_usage", "cut_request", None, None, None, None]
    assert exported.outcomes[2:6] == ["passed", "cancelled", "failed", "passed"]
    assert {span.name for span in exported.sends} == {"invoke_agent OpenCode"}
    assert exported.total("agent_spend.cost", {"gen_ai.request.model": "gpt-5.5"}) == pytest.approx(
        sum(bills)
    )
    assert exported.values("agent_spend.session.cost.usd")[-2:] == [0.37322, 0.072088]
    assert not any("scripted" in span.to_json() for span in exported.sends)


def test_with_an_empty_ledger_the_inherited_total_is_not_recorded(exported):
    asyncio.run(replay(2))
    assert (exported.costs, exported.reasons) == ([None, 0.072088], ["no_baseline", None])


@pytest.mark.slow
def test_damaged_messages(exported):
    rng, rounds = random.Random(3), 60

    def damage(turn):
        # The client itself gives up on an error that is no object.
        return [m for m in mutate(turn, rng, 3) if isinstance(m.get("error", {}), dict)]

    for _ in range(rounds):
        for number in (1, 2):
            asyncio.run(replay(number, damage))
    assert exported.values("agent_spend.unprompted").count(None) == 8 * rounds
    assert all(0 <= (cost or 0) < 1 for cost in exported.costs)
