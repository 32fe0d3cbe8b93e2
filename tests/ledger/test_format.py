"""Files that were there before: an earlier release's, a later one's, and another program's."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import agent_spend
from agent_spend._ledger import open_store
from agent_spend._ledger.entries import Account, Row
from agent_spend._ledger.ledger import Ledger
from agent_spend._model.events import Charge, Numbered
from agent_spend._model.parts import Part
from agent_spend._model.record import Tokens
from tests.core.support import spend
from tests.exported import restart
from tests.ledger.support import USD, booked, charged, held, rows, stored

FORMAT_1 = Path(__file__).with_name("format-1.sql").read_text("utf-8")
FORMAT_2 = Path(__file__).with_name("format-2.sql").read_text("utf-8")


def make(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_format_1_opens_whole(path):
    make(path, FORMAT_1)
    at = [(1_790_000_000 + second) * 10**9 for second in range(4)]
    team, one, two = (("team", "búsqueda"),), {"acme-large": 1}, {"acme-large": 3, "acme-small": 1}
    assert [found._replace(cost=None) for found in rows()] == [
        Row(at[0], "acme", "resumable", "plan", team, two, "passed", False, None, False),
        Row(at[1], "acme", "resumable", "implement", (), one, "died", False, "no_result", True),
        Row(at[2], "other", "inherited", None, (), one, "passed", False, "no_baseline", False),
        Row(at[3], "other", None, None, (), one, "passed", True, None, False),
    ]
    assert booked() == [2, 0.5, None, 0.25]
    assert stored("resumable").saved_state == '{"offset":512}'
    assert stored("inherited", "other")[:2] == (0, 9 * USD)


def test_sessions_and_budgets_of_format_1_carry_on(exported, path, warnings):
    make(path, FORMAT_1)
    with agent_spend.budget(max_cost_usd=4, key="release"):
        spend("resumable", session_cost_usd=4)
        with pytest.raises(agent_spend.BudgetExceeded, match=r"\$4.00 spent"):
            spend("resumable", session_cost_usd=5)
    assert (exported.costs, booked()[4:], warnings()) == ([1.5], [1.5], [])
    assert exported.values("agent_spend.cost.source") == ["estimated"]
    assert exported.values("agent_spend.session.cost.usd") == [4]


def test_format_2_opens_whole(exported, path):
    make(path, FORMAT_2)
    assert booked() == [2, 0.5]
    done = rows()[0]
    assert (done.send_id, done.billing, done.provider) == ("done", "api", "acme.ai")
    assert done.parts == (
        Part(5, "m", "main", USD * 3 // 2, 1, 2, 3, 4),
        Part(0, "m", None, USD // 2),
    )
    with closing(open_store()) as store:
        assert (store.places("folder"), store.retention_days()) == ({"s": "place"}, 400)
    with closing(Ledger(open_store())) as ledger:
        found = {send.send_id: send for send in ledger.adopt()}
        assert ledger.post([charged("new", "msg_0", "msg_2")])[0].taken == {"msg_0"}
    left, closed = found.pop("open"), found.pop("unexported")
    assert (left.row.cost, left.notes, left.mark, left.settlement) == (USD, "notes", "mark", None)
    assert left.accounts == (Account("ever:key:release=", 3600, 5, False, 1, ("team", "a"), True),)
    assert left.row.parts == (Part(0, "m", "scout", USD, 1, 2, 3, 4),)
    assert left.charges == (Numbered(4, Charge("msg_1", 7, "m", Tokens(1, 2, 3, 4, 5, 6), USD)),)
    assert (closed.settlement.cost, closed.settlement.session.spent) == (USD // 2, USD * 5 // 2)
    assert (found, held("ever:key:release=")) == ({}, [USD])
    spend("s", session_cost_usd=4)
    assert exported.costs == [1.5]


@pytest.mark.parametrize("before", ["", FORMAT_1], ids=["new", "upgraded"])
def test_a_ledger_is_written_in_format_2(exported, path, tmp_path, before):
    """A change to the tables needs a new format number, and a fixture beside this one."""

    def layout(file):
        query = "SELECT name, coalesce(sql, '') FROM sqlite_master ORDER BY name"
        with closing(sqlite3.connect(file)) as db:
            marks = db.execute("SELECT * FROM pragma_application_id, pragma_user_version")
            return marks.fetchall(), [(name, sql.split()) for name, sql in db.execute(query)]

    make(path, before)
    spend(cost_usd=1)
    make(tmp_path / "fixture", FORMAT_2)
    assert layout(path) == layout(tmp_path / "fixture")


@pytest.mark.parametrize(
    ("script", "says"),
    [
        (FORMAT_1 + "PRAGMA user_version = 3;", "format 3 needs a newer agent-spend"),
        ("CREATE TABLE sends (address TEXT);", "another program's database"),
    ],
    ids=["newer", "foreign"],
)
def test_a_file_that_is_not_ours_to_write_is_left_as_it_is(exported, path, warnings, script, says):
    make(path, script)
    before = path.read_bytes()
    spend("s", session_cost_usd=1)
    spend("s", session_cost_usd=3)
    restart()
    assert exported.costs == [1, 2]
    warning, at_exit = warnings()
    assert says in warning
    assert "2 sends costing $3.00 could not be written" in at_exit
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
