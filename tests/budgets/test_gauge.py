"""The gauge of each shared budget's use."""

import pytest

from agent_spend import budget, labels
from tests.budgets.support import admitted, set_calendar
from tests.core.support import spend
from tests.exported import restart
from tests.ledger.support import USD, spend_under_key

GAUGE = "agent_spend.budget.utilization"
MAX_BUDGETS = 200


def shown(exported):
    return {tuple(point.attributes.values()): point.value for point in exported.points(GAUGE)}


def test_there_is_none_without_a_shared_budget(exported):
    with budget(max_cost_usd=5):
        spend("s", cost_usd=1)
    assert shown(exported) == {}


@pytest.mark.usefixtures("any_ledger")
def test_it_follows_the_period(exported, monkeypatch):
    set_calendar(monkeypatch, "2027-03-01T12:00Z")
    with budget(max_cost_usd=4, key="ci", per="day"):
        spend(cost_usd=5)
    [point] = exported.points(GAUGE)
    assert point.value == 1.25
    assert point.attributes == {"agent_spend.budget.key": "ci", "agent_spend.budget.period": "day"}
    set_calendar(monkeypatch, "2027-03-02T00:00Z")
    assert shown(exported) == {("ci", "day"): 0}


@pytest.mark.usefixtures("shared_ledger")
def test_it_includes_what_others_spend_while_this_process_is_idle(exported):
    with budget(max_cost_usd=4, key="ci"):
        spend(cost_usd=1)
    spend_under_key("ci", 2 * USD)
    assert shown(exported) == {("ci", "lifetime"): 0.75}


def test_the_last_collection_has_the_last_send(exported):
    with budget(max_cost_usd=4, key="ci"):
        spend(cost_usd=1)
        spend(cost_usd=2)
    restart()
    assert shown(exported) == {("ci", "lifetime"): 0.75}


def test_a_process_that_is_only_refused_shows_why(exported):
    with budget(max_cost_usd=0, key="frozen"):
        assert admitted() == 0
    assert shown(exported) == {("frozen", "lifetime"): 1}


def test_each_label_value_has_a_series_and_all_sessions_share_one(exported, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "session=4, team=10/month, total=100/month")
    set_calendar(monkeypatch, "2027-03-01T12:00Z")
    for team, cost in (("search", 3), ("ads", 1)):
        with labels(team=team):
            spend(f"of-{team}", cost_usd=cost)
    assert shown(exported) == {
        ("session", "session"): 0.75,
        ("team", "month", "search"): 0.3,
        ("team", "month", "ads"): 0.1,
        ("total", "month"): 0.04,
    }


@pytest.mark.slow
def test_with_too_many_budgets_it_shows_the_fullest(exported, warnings):
    for number in range(1000):
        with budget(max_cost_usd=1000, key=f"user-{number}"):
            spend(cost_usd=number * 7 % 1000)
    assert sorted(shown(exported).values()) == [n / 1000 for n in range(1000 - MAX_BUDGETS, 1000)]
    assert len(warnings()) == 1
