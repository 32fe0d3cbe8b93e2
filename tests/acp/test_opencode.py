"""An agent that says it is OpenCode, beside a database with a recorded session."""

import asyncio
import time

import pytest

import agent_spend
from harness.recordings import case
from tests.acp.agent import done, linked, on_loop, total
from tests.opencode.stand_ins import write_database

WHOLE_COST = 0.14029


@pytest.fixture(autouse=True)
def _delegation(monkeypatch, tmp_path):
    """The session "s" has one prompt with a subagent, and the clock stands just before it."""
    parent, child = case("opencode", "serve-chat").json("stored.json")[:2]
    messages = parent["messages"][6:9]
    sessions = [
        (parent["session"] | {"id": "s", "cost": 0.070155}, messages),
        (child["session"] | {"parentID": "s"}, child["messages"]),
    ]
    write_database(tmp_path, sessions)
    monkeypatch.setattr(time, "time_ns", lambda: messages[0]["info"]["time"]["created"] * 10**6)


@pytest.mark.parametrize("env", [{}, {"XDG_DATA_HOME": "data", "OPENCODE_DB": "other.db"}])
@on_loop
async def test_steps_and_tokens_come_from_the_database(exported, monkeypatch, tmp_path, env):
    for name, value in env.items():  # the client does not pass these on to the agent
        monkeypatch.setenv(name, str(tmp_path / value))
    async with linked("OpenCode") as link:
        await link.reopen()
        await link.prompt(total(0.070155), done())
    assert (exported.costs, exported.reasons) == ([WHOLE_COST], [None])
    assert exported.values("gen_ai.usage.output_tokens") == [790]
    assert exported.values("agent_spend.session.reported_cost.usd") == [0.070155]


@on_loop
async def test_another_agent_is_not_looked_up(exported):
    async with linked() as link:
        await link.new()
        await link.prompt(total(0.07), done())
    assert exported.costs == [0.07]


@on_loop
async def test_a_database_that_is_behind_the_agent_is_not_believed(exported):
    async with linked("OpenCode") as link:
        await link.reopen()
        await link.prompt(total(5), done())
    assert (exported.costs, exported.reasons) == ([None], ["no_usage"])


@on_loop
async def test_a_cancelled_task_keeps_its_finished_steps(exported):
    async with linked("OpenCode") as link:
        await link.reopen()
        task = await link.start_prompt()
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()
    assert (exported.costs, exported.reasons) == ([WHOLE_COST], ["no_result"])


@on_loop
async def test_a_refused_send_never_reaches_the_agent(exported):
    async with linked("OpenCode") as link:
        await link.reopen()
        with agent_spend.budget(max_sends=0), pytest.raises(agent_spend.BudgetExceeded):
            await link.prompt(done())
    assert "session/prompt" not in [request["method"] for request in link.agent.requests]
    assert exported.sends == []
