"""The real client through `opentelemetry-instrument`, talking to `opencode acp`."""

import pytest

from tests.opencode.live import kill_opencode, opencode_2

pytestmark = pytest.mark.live


def hang(box, program, session):
    program.start("prompt", session, "play tool hang")
    box.provider.wait_for_stall()


@pytest.mark.parametrize("database", [False, True], ids=["totals", "database"])
def test_everyday_prompts(box, bill, start, database):
    program = start(database=database)
    session = program("new")
    assert program("prompt", session, "play tool tool answer") == "end_turn"
    bill.expect()

    program("prompt", session, "play delegate answer")
    if database:
        bill.expect()
    else:
        subagent = sum(request["usd"] for request in box.provider.bill()[-3:-1])
        bill.expect("passed", "no_usage", bill.take() - subagent)

    assert program("prompt", session, "play tool fail") == "RequestError"
    bill.expect("failed")
    hang(box, program, session)
    assert {program("cancel", session), program.answer()} == {None, "cancelled"}
    bill.expect("cancelled", "cut_request")
    program("prompt", session, "/compact")
    assert bill.expect() > 0
    program("prompt", program("fork", session), "play answer")
    bill.expect()
    program.finish()

    program = start(database=database)
    program("load", session)
    program("model", session, "openai/gpt-5.4")
    program("prompt", session, "play tool answer")
    bill.expect()
    program("model", session, "openai/house-model")
    program("prompt", session, "play answer")
    assert bill.take() > 0
    bill.expect("passed", "unpriced" if database else "no_usage", None)
    program.finish()

    bill.check()
    assert bill.values("gen_ai.request.model") == ["gpt-5.5"] * 6 + ["gpt-5.4", "house-model"]
    assert set(bill.values("agent_spend.runtime")) == {"acp"}
    assert set(bill.values("gen_ai.agent.name")) == {"OpenCode"}


@opencode_2
@pytest.mark.parametrize("database", [False, True], ids=["totals", "database"])
def test_opencode_2(box, bill, start, database):
    program = start(database=database)
    session = program("new")
    program("prompt", session, "play tool tool answer")
    assert bill.expect() == pytest.approx(box.provider.billed_usd())  # the title too
    program("prompt", session, "play delegate answer")
    if database:
        bill.expect()
    else:
        subagent = sum(request["usd"] for request in box.provider.bill()[-3:-1])
        bill.expect("passed", "no_usage", bill.take() - subagent)
    program("prompt", program("fork", session), "play answer")
    bill.expect()
    program.finish()
    bill.check()


def test_with_the_database_killed_prompts_keep_their_completed_steps(box, bill, start):
    program = start(database=True)
    session = program("new")
    hang(box, program, session)
    kill_opencode(program.process)
    assert program.answer() == "ConnectionError"
    bill.expect("died", "no_result")
    program.finish()

    program = start(database=True, AGENT_SPEND_LEDGER="memory")
    program("resume", session)
    program("prompt", session, "play answer")
    bill.expect()
    hang(box, program, session)
    program.terminate()
    bill.expect("died", "no_result")
    bill.check()


def test_by_totals_a_killed_prompt_is_recorded_later_and_on_no_other(box, bill, start, sink):
    program = start(database=False)
    session = program("new")
    hang(box, program, session)
    kill_opencode(program.process)
    program.answer()
    bill.expect("died", "no_result", None)
    program.finish()

    program = start(database=False)
    program("load", session)
    program("prompt", session, "play answer")
    bill.expect()  # unprompted: both prompts' cost, which the total does not tell apart
    bill.expect("passed", "no_baseline", None)
    program.finish()

    program = start(database=False, AGENT_SPEND_LEDGER="memory")
    program("resume", session)
    program("prompt", session, "play answer")
    assert bill.take() > 0
    bill.expect("passed", "no_baseline", None)
    program("prompt", session, "play tool answer")
    bill.expect()
    hang(box, program, session)
    program.terminate()
    assert bill.take() > 0
    bill.expect("died", "no_result", None)
    bill.check()
    assert bill.values("agent_spend.unprompted").index(True) == 1
