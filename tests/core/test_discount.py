"""The price file's `discount` comes off list prices once, and never off a real bill."""

import json

import pytest

import agent_spend
from agent_spend import Usage
from agent_spend.plugin import SendInfo, SessionTotal
from harness.recordings import case
from tests.acp.agent import done, linked, on_loop, total, update
from tests.claude.replay import output_of, replay
from tests.claude.test_recordings import play
from tests.core.support import spend, tell
from tests.exported import TOLERANCE, restart
from tests.opencode import test_run as opencode
from tests.opencode.stand_ins import exports, revealed_usd, write_database

HAIKU = "claude-haiku-4-5"  # $1 for a million input tokens
FIFTH_OFF = '["*"]\ndiscount = 0.2\n'
USD = 10**9


def exactly(amounts):
    return pytest.approx(amounts, abs=TOLERANCE)


def test_a_discount_needs_no_rates(exported, use_prices, warnings):
    use_prices(FIFTH_OFF)
    spend(model=HAIKU, input_tokens=100_000)
    assert (exported.costs, exported.total("agent_spend.cost")) == ([0.08], 0.08)
    assert not warnings()


def test_a_discount_gives_no_price_to_a_model_that_has_none(exported, use_prices):
    use_prices(FIFTH_OFF)
    spend(model="acme-coder", input_tokens=100_000)
    assert (exported.costs, exported.reasons) == ([None], ["unpriced"])


def test_only_the_best_heading_applies(exported, use_prices):
    use_prices(
        FIFTH_OFF + '["claude-*"]\ndiscount = 0.5\n[claude-sonnet-4-5]\ndiscount = 0\n'
        "[agreed]\ninput = 2\noutput = 2\n[both]\ninput = 2\noutput = 2\ndiscount = 0.1\n"
    )
    for model in HAIKU, "claude-sonnet-4-5", "agreed", "both":
        spend(model=model, input_tokens=100_000)
    tell("acme", Usage(model="both", input_tokens=100_000, cost_usd=9, cost_source="listed"))
    assert exported.costs == [0.05, 0.3, 0.2, 0.18, 0.18]


def test_dollars_that_are_the_bill_are_left_alone(exported, use_prices):
    use_prices(FIFTH_OFF)
    spend(model=HAIKU, input_tokens=100_000, cost_usd=1)
    spend("s", model=HAIKU, session_cost_usd=2)
    tell("acme", Usage(model=HAIKU, cost_usd=3, cost_source="negotiated"))
    assert exported.costs == [1, 2, 3]


def test_live_cost_and_budgets_have_it(exported, use_prices):
    use_prices(FIFTH_OFF)
    with agent_spend.budget(max_cost_usd=0.09, stop=True), agent_spend.send("acme") as send:
        send.report(Usage(model=HAIKU, input_tokens=100_000))
        assert exported.total("agent_spend.cost") == 0.08
        with pytest.raises(agent_spend.BudgetExceeded):
            send.report(Usage(model=HAIKU, input_tokens=100_000))
    assert (exported.costs, exported.total("agent_spend.cost")) == ([0.16], 0.16)


def test_an_estimate_that_a_later_total_covers_is_discounted_once(exported, use_prices):
    use_prices(FIFTH_OFF)
    tell("acme", Usage(model=HAIKU, input_tokens=10**6), session_id="s")
    totals = SessionTotal(3 * USD, listed=True), SessionTotal(4 * USD, listed=True)
    tell("acme", SendInfo(model=HAIKU), *totals, session_id="s")
    assert exported.costs == [0.8, 2.4]


@on_loop
async def test_a_running_total_is_discounted_by_its_growth(exported, use_prices):
    async with linked() as link:
        await link.new()
        await link.prompt(total(10), done())
    use_prices(FIFTH_OFF)  # the baseline is from before the discount
    async with linked() as link:
        await link.reopen()
        await link.prompt(total(11), total(15), done())
        await link.prompt(total(16), done())
    assert exported.costs == [10, 4, 0.8]
    assert exported.values("agent_spend.session.reported_cost.usd") == [10, 15, 16]
    assert exported.values("agent_spend.session.cost.usd") == [10, 14, 14.8]


@on_loop
async def test_copilots_bill_is_left_alone_when_another_agent_passes_it_on(exported, use_prices):
    use_prices(FIFTH_OFF)
    option = {"id": "model", "name": "Model", "category": "model", "type": "select", "options": []}
    async with linked() as link:
        await link.new()
        for amount, model in (1, "github-copilot/gpt-5.5"), (2, "openai/gpt-5.5"):
            options = [option | {"currentValue": model}]
            chosen = update("config_option_update", configOptions=options)
            await link.prompt(chosen, total(amount), done())
    assert exported.costs == [1, 0.8]


@pytest.mark.parametrize(
    "name",
    [
        "resume-v283",  # the saved total has no models
        "resume-with-subagent",
        "subagent-background-streaming",
        "web-search",
    ],
)
def test_claudes_sends_equal_the_discounted_bill(exported, use_prices, tmp_path, name):
    use_prices(FIFTH_OFF)
    sends = list(play(case("claude", name), exported, tmp_path, files=True))
    bills = [bill * 0.8 for _, bill, _, _ in sends]
    assert exported.costs == exactly(bills)
    assert exported.total("agent_spend.cost") == exactly(sum(bills))
    assert set(exported.values("agent_spend.cost.source")) == {"reported"}


def test_a_killed_sends_requests_and_the_next_total_add_up(
    exported, use_prices, tmp_path, monkeypatch
):
    recorded = case("claude", "sigterm-in-tool-resume")
    list(play(recorded, exported, tmp_path, files=False))
    listed = exported.costs
    monkeypatch.setenv("AGENT_SPEND_LEDGER", str(tmp_path / "second.sqlite3"))
    use_prices(FIFTH_OFF)
    list(play(recorded, exported, tmp_path, files=False))
    assert all(listed)
    assert exported.costs[len(listed) :] == exactly([cost * 0.8 for cost in listed])


def test_claudes_dollars_at_an_organisations_own_rates_are_left_alone(
    exported, use_prices, tmp_path
):
    use_prices(FIFTH_OFF)
    recorded = case("claude", "three-sends-one-process")
    [run] = recorded.meta["invocations"]
    output = json.loads(json.dumps(output_of(recorded, run)).replace('"list"', '"managed"'))
    replay(run, output, recorded.lines(run["stdin"]), tmp_path)
    restart()
    assert sum(exported.costs) == exactly(sum(request["usd"] for request in run["billed"]))


def test_opencodes_sends_equal_the_discounted_bill(exported, use_prices, tmp_path):
    use_prices(FIFTH_OFF)
    recorded = case("opencode", "run-session-continue-fork")
    write_database(tmp_path, exports(recorded))
    opencode.replay(tmp_path, recorded)
    bills = [revealed_usd(run["billed"]) * 0.8 for run in recorded.meta["invocations"]]
    assert exported.costs == exactly(bills)


def test_a_price_that_a_runtime_takes_from_us_is_discounted_once(exported, use_prices, tmp_path):
    use_prices(FIFTH_OFF)
    lines = case("opencode", "run-long-context").lines("1.jsonl")
    opencode.feed(tmp_path, [*opencode.JSON, "-m", "openai/gpt-5.5"], lines)
    assert exported.costs == exactly([5.003057 * 0.8])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        *(
            (f'["*"]\ndiscount = {value}', "such as 0.15 for 15% off")
            for value in ("15", "1", "-0.15", '"15%"', "nan", "true")
        ),
        ("discount = 0.15", '["*"]'),
        ('["*"]\ndiscount = 15%', "line 2"),
        ('["*"]\ndiscont = 0.15', "'discont'"),
        ('["*"]\ndiscount = 0.15\ninput = 1', "lacks output"),
    ],
)
def test_a_mistyped_discount_is_named_and_list_prices_stay(
    exported, use_prices, warnings, text, said
):
    use_prices(text)
    spend(model=HAIKU, input_tokens=100_000)
    [warning] = warnings()
    assert said in warning
    assert exported.costs == [0.1]
