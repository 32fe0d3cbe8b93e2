"""Budgets without a key, which last as long as their block."""

import asyncio
import contextvars
import math
import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import agent_spend
from agent_spend import BudgetExceeded, Usage, budget
from tests.budgets.support import admitted, die
from tests.core.support import spend
from tests.internals import stop_budget_clock
from tests.ledger.support import rows


def test_a_refused_send_is_no_send(exported):
    with budget(max_sends=2):
        assert admitted(cost_usd=1) == 2
        with pytest.raises(BudgetExceeded, match="2 sends") as refusal, agent_spend.send("acme"):
            pytest.fail("the body ran")
    assert refusal.value.limit == "sends"
    assert len(exported.spans) == exported.total("agent_spend.sends") == len(rows()) == 2
    assert admitted(cost_usd=1) == 20


@pytest.mark.parametrize(
    ("limit", "cost", "sends"),
    [
        (1, 0.1, 10),
        (0.3, 0.1, 3),
        (Decimal("0.25"), 0.1, 3),
        (1, 5, 1),
        (0, 1, 0),
        (math.inf, 9, 20),
    ],
)
def test_cost_is_added_up_exactly(limit, cost, sends):
    with budget(max_cost_usd=limit):
        assert admitted(cost_usd=cost) == sends


def test_only_the_growth_of_a_total_counts():
    spend("s", session_cost_usd=100)
    with budget(max_cost_usd=2):
        spend("s", session_cost_usd=101)
        spend("s", session_cost_usd=102.5)
        with pytest.raises(BudgetExceeded, match=r"\$2.00 is used up: \$2.50 spent"):
            spend("s")


def test_time_runs_from_the_entry_and_never_stops_a_send(exported, monkeypatch):
    clock, limit = stop_budget_clock(monkeypatch), budget(max_seconds=60)
    clock.now = 1000
    with limit:
        clock.now = 1059
        with agent_spend.send("acme") as send:
            clock.now = 1060
            send.report(Usage(cost_usd=1))
        with pytest.raises(BudgetExceeded, match="60 s") as refusal:
            spend()
    assert (refusal.value.limit, exported.outcomes) == ("seconds", ["passed"])


def test_nested_budgets_all_apply_and_a_refusal_counts_in_none():
    with budget(max_sends=5):
        with budget(max_cost_usd=2):
            assert admitted(cost_usd=1) == 2
        with budget(max_cost_usd=0, key="empty"):
            assert admitted(cost_usd=1) == 0
        with budget(max_sends=100):
            assert admitted(cost_usd=1) == 3


@pytest.mark.slow
def test_random_nestings_admit_what_a_model_does():
    chance = random.Random(2)

    def block(around, depth):
        left = {"sends": chance.randrange(8), "cents": chance.randrange(40)}
        with budget(max_sends=left["sends"], max_cost_usd=left["cents"] / 100):
            for _ in range(6):
                if depth and chance.random() < 0.3:
                    block([*around, left], depth - 1)
                    continue
                cents = chance.randrange(10)
                allowed = all(min(one.values()) > 0 for one in [*around, left])
                assert admitted(tries=1, cost_usd=cents / 100) == allowed
                for one in [*around, left] * allowed:
                    one.update(sends=one["sends"] - 1, cents=one["cents"] - cents)

    for _ in range(60):
        block([], 3)


def test_each_call_of_a_decorated_function_starts_afresh(run):
    @budget(max_sends=2)
    async def work():
        assert admitted(cost_usd=1) == 2

    run(work)
    run(work)


def test_tasks_and_threads_draw_on_the_budget_that_they_started_in():
    async def task():
        await asyncio.sleep(0)
        return admitted(cost_usd=1)

    async def main():
        async with budget(max_sends=30):
            inside = [asyncio.create_task(task()) for _ in range(5)]
        outside = asyncio.create_task(task())
        return sum(await asyncio.gather(*inside)), await outside

    assert asyncio.run(main()) == (30, 20)
    with budget(max_sends=100), ThreadPoolExecutor(16) as pool:
        jobs = [pool.submit(contextvars.copy_context().run, admitted) for _ in range(16)]
    assert sum(job.result() for job in jobs) == 100


@pytest.mark.parametrize("key", [None, "k"])
def test_an_assumed_cost_stops_sends_that_die_and_is_never_exported(exported, key):
    with budget(max_cost_usd=1, unmetered_cost_usd=0.4, key=key):
        spend(cost_usd=0.1)
        for _ in range(3):
            die()
        with pytest.raises(BudgetExceeded, match=r"\$1.30 spent"):
            die()
    assert exported.costs == [0.1, None, None, None]
    assert exported.total("agent_spend.cost") == 0.1


@pytest.mark.parametrize("key", [None, "only warns"])
def test_warn_only_warns_once(warnings, key):
    with budget(max_cost_usd=2, warn_only=True, key=key):
        assert (admitted(tries=2, cost_usd=1), warnings()) == (2, [])
        assert admitted(cost_usd=1) == 20
    [warning] = warnings()
    assert "$2.00 spent" in warning


@pytest.mark.parametrize(
    ("arguments", "error", "says"),
    [
        ({"key": "k"}, ValueError, "needs max_sends"),
        ({"max_cost_usd": "5"}, TypeError, "max_cost_usd must be a number"),
        ({"max_cost_usd": math.nan}, ValueError, "zero or more"),
        ({"max_cost_usd": 1, "per": "day"}, ValueError, "give it a key"),
        ({"max_cost_usd": 1, "fail_closed": True}, ValueError, "give it a key"),
        ({"max_cost_usd": 1, "key": "k", "per": "week"}, ValueError, "'hour', 'day' or 'month'"),
        ({"max_cost_usd": 1, "key": "k", "max_sends": 3}, ValueError, "only max_cost_usd"),
        ({"max_cost_usd": 1, "key": ""}, ValueError, "key must be"),
        ({"max_cost_usd": 1, "key": 7}, TypeError, "key must be a string"),
        ({"max_cost_usd": math.inf, "key": "k"}, ValueError, "finite"),
        ({"max_cost_usd": 1, "unmetered_cost_usd": -1}, ValueError, "zero or more"),
        ({"max_cost_usd": 1, "unmetered_cost_usd": math.inf}, ValueError, "at most"),
        ({"max_sends": 1, "unmetered_cost_usd": 1}, ValueError, "needs max_cost_usd"),
    ],
)
def test_a_bad_argument_is_named_at_once(arguments, error, says):
    with pytest.raises(error, match=says):
        budget(**arguments)
