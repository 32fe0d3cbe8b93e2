"""What predates the first watch goes into the ledger alone."""

from datetime import UTC, datetime, timedelta

import pytest

from harness.terminal import Terminal
from tests.runaway.support import status
from tests.watch.conftest import DAY
from tests.watch.support import assert_recorded, once, report, values

on_both_stores = pytest.mark.usefixtures("_shared_ledger")


@pytest.mark.slow
@on_both_stores
def test_history_is_recorded_on_its_days_and_never_exported(box, sink, session):
    one, killed = session(), session("killed")
    for days, usd in (200, 64), (40, 1), (3, 2):
        one.turn(usd, ago=days * DAY)
    killed.begin(ago=2 * DAY)
    killed.pay(4, ago=2 * DAY)
    once(box, sink, "--since", "10d")
    assert report(box)["total"]["cost_usd"] == 6
    once(box, sink)
    once(box, sink)
    rows = report(box, TZ="UTC")["rows"]
    days = [str((datetime.now(UTC) - timedelta(ago)).date()) for ago in (200, 40, 3, 2)]
    assert [(row["day"], row["cost_usd"]) for row in rows] == [
        *zip(days, (64, 1, 2, 4), strict=True)
    ]
    assert [row["unmetered_sends"] for row in rows] == [0, 0, 0, 1]
    assert box.run(["agent-spend", "flush"], **sink.env()).returncode == 0
    assert (sink.spans, sink.points("agent_spend.cost")) == ([], [])

    one.turn(8)
    once(box, sink)
    assert_recorded(box, sink, 8, history=71)
    assert values(sink, "session.cost.usd") == [75]


@pytest.mark.slow
def test_a_turn_under_way_at_the_first_watch_exports_only_its_rest(box, sink, session):
    one = session()
    one.begin(ago=60)
    one.pay(1, ago=50)
    once(box, sink)
    one.pay(2)
    one.end()
    once(box, sink)
    assert_recorded(box, sink, 2, history=1)
    assert report(box)["total"]["sends"] == 1


@pytest.mark.slow
@on_both_stores
@pytest.mark.parametrize("set_first", [True, False])
def test_history_counts_towards_the_periods_that_it_falls_in(box, sink, session, set_first):
    budgets = {"AGENT_SPEND_BUDGETS": "team=10/month"}
    one = session()
    one.turn(1, ago=40 * DAY)
    one.turn(2)
    once(box, sink, "--label", "team=search", **(budgets if set_first else {}))
    shown = status(box, **budgets, AGENT_SPEND_LABELS="team=search")
    assert [budget["used_usd"] for budget in shown["budgets"]] == [2]


@pytest.mark.slow
def test_a_newcomer_sees_progress_and_needs_no_collector(box, session):
    with Terminal(box, ["agent-spend", "watch", "--once"], AGENT_SPEND_LEDGER="memory") as screen:
        screen.wait_for("No session files yet in:", "toy:")
    session().turn(1, 2, ago=DAY)
    with Terminal(box, ["agent-spend", "watch", "--once"]) as screen:
        screen.wait_for("Recorded 1 send of $3.00 from before the first watch")
        assert "100%" in screen.text
        assert screen.process.wait() == 0
        assert "cannot" not in screen.text


@pytest.mark.slow
def test_project_and_branch_are_kept_and_not_exported(box, sink, session):
    box.env["AGENT_SPEND_LEDGER"] = str(box.cwd / "ledger.sqlite3")
    once(box, sink)
    session().turn(1, cwd=str(box.home / "secret-project"), branch="secret-branch")
    once(box, sink)
    (row,) = report(box, "--by", "branch")["rows"]
    assert (row["project"], row["branch"]) == ("~/secret-project", "secret-branch")
    assert "secret" not in repr([*sink.sends, *sink.points("agent_spend.cost")])
    kept = b"".join(path.read_bytes() for path in box.cwd.glob("ledger.sqlite3*") if path.is_file())
    assert b"toy-model" in kept
    assert str(box.home).encode() not in kept
