import pytest

from agent_spend import labels
from tests.core.support import spend
from tests.exported import catch_up, restart


def test_labels_reach_spans_and_metrics_and_the_inner_wins(exported):
    with labels(team="search", env="prod"):
        with labels(team="ads", attempt=2, dry=False):
            spend("a", cost_usd=1)
        spend("b", cost_usd=2)
    spend("c", cost_usd=4)

    assert exported.values("team") == ["ads", "search", None]
    assert exported.values("env") == ["prod", "prod", None]
    ads = {"team": "ads", "env": "prod", "attempt": "2", "dry": "false"}
    for metric in "agent_spend.cost", "agent_spend.sends", "agent_spend.session.cost":
        assert exported.total(metric, ads) == 1


def test_labels_as_a_decorator(exported):
    labels(team="search")(spend)(cost_usd=1)
    assert exported.values("team") == ["search"]


def test_any_text_is_a_value_that_can_be_exported(exported):
    with labels(user="\ud800" + "é" * 10_000):
        spend(cost_usd=1)
    assert exported.values("user") == ["?" + "é" * 511]


@pytest.mark.parametrize("setting", ["team=search,env=a=b", " team = search , env=a=b,\r"])
def test_labels_from_the_environment(exported, monkeypatch, setting):
    monkeypatch.setenv("AGENT_SPEND_LABELS", setting)
    restart()
    spend(cost_usd=1)
    with labels(team="ads"):
        spend(cost_usd=1)
    assert exported.values("team") == ["search", "ads"]
    assert exported.values("env") == ["a=b", "a=b"]


@pytest.mark.parametrize(
    ("setting", "team", "env"),
    [
        ("team=search env=prod", "search", "prod"),
        ("team = search ; env = prod;", "search", "prod"),
        ("team=search\r\nenv=prod\r\n", "search", "prod"),
        ('"team=search,env=prod"', "search", "prod"),
        ("'team=search' 'env=prod'", "search", "prod"),
        ('"team"="search", env=\u2018prod\u2019', "search", "prod"),
        ("team= env=prod", "", "prod"),
        ("team=R and D; west,env=James'", "R and D; west", "James'"),
        ('team="a, b c=d" env=prod', "a, b c=d", "prod"),
    ],
)
def test_the_setting_is_read_as_people_type_it(exported, monkeypatch, warnings, setting, team, env):
    monkeypatch.setenv("AGENT_SPEND_LABELS", setting)
    restart()
    spend(cost_usd=1)
    assert (exported.values("team"), exported.values("env"), warnings()) == ([team], [env], [])


def test_a_bad_setting_is_named_and_sends_go_on(exported, monkeypatch, warnings):
    monkeypatch.setenv("AGENT_SPEND_LABELS", "team:search")
    restart()
    spend(cost_usd=1)
    spend(cost_usd=1)
    assert exported.costs == [1, 1]
    (warning,) = warnings()
    assert "'team:search' is not a label" in warning


@pytest.mark.slow
def test_too_many_combinations_keep_the_sums_right(exported, warnings):
    for number in range(2500):
        with labels(a=number % 50, b=number // 50):
            spend(cost_usd=0.001)
    exported.points("agent_spend.cost")  # a collection waits only 2 s for the sends to be counted
    catch_up()
    points = exported.points("agent_spend.cost")
    assert len(points) == 1501
    assert sum(point.value for point in points) == pytest.approx(2.5)
    assert exported.total("agent_spend.sends", {"agent_spend.unmetered": False}) == 2500
    (warning,) = warnings()
    assert "1500 combinations" in warning
