"""A budget stops a prompt with `session/cancel`."""

import pytest

import agent_spend
from tests.acp.agent import CHUNK, done, linked, on_loop, total
from tests.opencode.live import LIMIT, LOOP


@on_loop
async def test_the_agent_is_cancelled_and_its_last_total_counts(exported):
    async with linked() as link:
        await link.new()
        with agent_spend.budget(max_cost_usd=2, stop=True):
            task = await link.start_prompt(total(1), total(2.5))
            assert await link.agent.notified("session/cancel") == {"sessionId": "s"}
            link.answer_prompt(total(3), done("cancelled"))
            with pytest.raises(agent_spend.BudgetExceeded):
                await task
        [span] = exported.spans_so_far
        assert span.attributes["agent_spend.stopped_by"]
        await link.prompt(total(4), done())
    assert (exported.costs, exported.outcomes) == ([3, 1], ["cancelled", "passed"])


@pytest.mark.slow
@on_loop
async def test_an_agent_that_goes_on_is_left_and_its_spend_recorded(exported):
    async with linked() as link:
        await link.new()
        with (
            agent_spend.budget(max_cost_usd=2, stop=True),
            pytest.raises(agent_spend.BudgetExceeded),
        ):
            await link.prompt(total(3), CHUNK)
        await link.agent.notified("$/cancel_request")
        await link.new("other", total(5))
    assert (exported.costs, exported.reasons) == ([3, 2], ["no_result", None])
    assert exported.values("agent_spend.unprompted") == [None, True]


@on_loop
async def test_opencode_without_its_database_cannot_be_stopped_in_time(exported, caplog):
    async with linked("OpenCode") as link:
        await link.new()
        with agent_spend.budget(max_cost_usd=2, stop=True):
            await link.prompt(total(1), done())
    assert "a budget cannot stop sends of 'acp' in time" in caplog.text


@pytest.mark.live
def test_a_loop_of_opencodes(box, bill, start):
    box.provider.reply_seconds = 1
    program = start(database=True, AGENT_SPEND_BUDGETS=LIMIT, OTEL_BSP_SCHEDULE_DELAY="50")
    session = program("new")
    assert program("prompt", session, LOOP) == "BudgetExceeded"
    bill.expect_stop()
    assert program("prompt", session, "play answer") == "end_turn"
    bill.expect()
    program.finish()
    bill.check()
