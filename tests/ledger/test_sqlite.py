"""A file that is locked, full, read-only or damaged."""

import math
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import msgpack

from agent_spend._ledger import backlog, retries
from agent_spend._ledger.ledger import Ledger
from tests.core.support import spend
from tests.exported import restart
from tests.ledger.support import FORMAT_1, UNPRIVILEGED, locked, make, recorded
from tests.run.runner import until


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ({}, ".local/state/agent-spend/ledger.sqlite3"),
        ({"AGENT_SPEND_LEDGER": " "}, ".local/state/agent-spend/ledger.sqlite3"),
        ({"XDG_STATE_HOME": "{home}/state"}, "state/agent-spend/ledger.sqlite3"),
        ({"AGENT_SPEND_LEDGER": "~/new folder/a?b#é%20.db"}, "new folder/a?b#é%20.db"),
        ({"AGENT_SPEND_LEDGER": "here.db"}, "here.db"),
    ],
)
def test_where_the_file_goes(exported, tmp_path, monkeypatch, env, place):
    monkeypatch.delenv("AGENT_SPEND_LEDGER")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    for name, value in (env | {"HOME": "{home}"}).items():
        monkeypatch.setenv(name, value.format(home=tmp_path))
    spend(cost_usd=1)
    assert recorded(tmp_path / place) == [1]


@pytest.mark.parametrize("setting", ["memory", "MEMORY", ":memory:"])
def test_a_ledger_in_memory_makes_no_file(exported, tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AGENT_SPEND_LEDGER", setting)
    spend(cost_usd=1)
    assert list(tmp_path.iterdir()) == []


def test_a_locked_file_does_not_hold_up_an_event_loop(exported, run, monkeypatch):
    """The worker would wait for the lock for ever, and the lock outlasts the sends."""
    spend("s", session_cost_usd=1)
    restart()

    async def main():
        for total in range(2, 50):
            spend("s", session_cost_usd=total)

    for name in ("BRIEF", "FIRST"):
        monkeypatch.setattr(retries, name, retries.Timeout(math.inf, math.inf))
    with locked():
        run(main)
        assert (recorded(), len(exported.spans_so_far)) == ([1], 1)
    assert exported.costs == [1] * 49
    until(lambda: recorded() == [1] * 49)


@pytest.mark.slow
def test_a_long_lock_gets_one_warning_and_the_baseline_moves_on(exported, warnings):
    spend("s", session_cost_usd=1)
    with locked():
        spend("s", session_cost_usd=3)
        spend("s", session_cost_usd=7)
        until(warnings)
    restart()
    spend("s", session_cost_usd=15)
    assert exported.costs == recorded() == [1, 2, 4, 8]
    [warning] = warnings()
    assert "database is locked" in warning


def test_a_baseline_that_cannot_even_be_read_is_flagged_and_made_up_for(exported, path):
    spend("s", session_cost_usd=1)
    restart()
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("REPLACE INTO records VALUES ('x', '', '', NULL)")
        spend("s", session_cost_usd=3)
    until(lambda: len(exported.sends) == 3)
    assert exported.costs == [1, None, 2]
    assert exported.reasons == [None, "ledger_unavailable", None]
    assert exported.values("agent_spend.unprompted") == [None, None, True]
    assert recorded() == [1, 2]


def test_the_backlog_is_bounded(exported, monkeypatch, warnings):
    monkeypatch.setattr(backlog, "MAX_SENDS", 5)
    spend(cost_usd=100)
    with locked():
        for cost in range(1, 21):
            spend(cost_usd=cost)
    until(lambda: recorded() == [100, 16, 17, 18, 19, 20])
    assert exported.total("agent_spend.cost") == 310
    assert len([said for said in warnings() if "oldest will be missing" in said]) == 1


def test_sends_work_off_a_backlog_that_upkeep_gets_no_time_for(exported, monkeypatch):
    monkeypatch.setattr(Ledger, "upkeep", lambda _: [])
    spend("s", session_cost_usd=1)
    with locked():
        for total in range(2, 30):
            spend("s", session_cost_usd=total)
    for total in range(30, 41):
        spend("s", session_cost_usd=total)
    assert exported.costs == recorded() == [1] * 40


@pytest.mark.slow
def test_a_long_backlog_is_written_at_exit(monkeypatch, warnings):
    monkeypatch.setattr(Ledger, "upkeep", lambda _: [])
    spend(cost_usd=1)
    with locked():
        for _ in range(2999):
            spend(cost_usd=1)
    restart()
    assert recorded() == [1] * 3000
    assert not [said for said in warnings() if "missing" in said]


@pytest.mark.slow
def test_a_full_disk_loses_nothing_if_room_is_made(service, path):
    source = """
        import resource
        agent_spend.configure()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for total in range(1, 201):
            if total in (10, 190):
                resource.setrlimit(resource.RLIMIT_FSIZE, limits if total > 10 else (65536, -1))
            with agent_spend.send("acme", session_id="s") as send:
                send.report(Usage(session_cost_usd=total))
    """
    _, errors = service.run(source, AGENT_SPEND_LEDGER=str(path), PYTHONDONTWRITEBYTECODE="1")
    [warning] = errors.splitlines()
    assert "cannot be written" in warning
    assert service.costs == recorded() == [1] * 200


@pytest.mark.slow
@pytest.mark.parametrize("closed", ["file", "folder", "both"])
def test_a_read_only_file_still_gives_its_baselines(exported, service, path, closed):
    spend("s", session_cost_usd=1)
    restart()
    before = path.read_bytes()
    source = """
        agent_spend.configure()
        for total in (3, 7):
            with agent_spend.send("acme", session_id="s", resumed=True) as send:
                send.report(Usage(session_cost_usd=total))
    """
    path.chmod(0o644 if closed == "folder" else 0o444)
    path.parent.chmod(0o700 if closed == "file" else 0o500)
    try:
        _, errors = service.run(source, launcher=UNPRIVILEGED, AGENT_SPEND_LEDGER=str(path))
    finally:
        path.parent.chmod(0o700)
    warning, at_exit = errors.splitlines()
    assert str(path) in warning
    assert "2 sends costing $6.00 could not be written" in at_exit
    assert (service.costs, path.read_bytes()) == ([2, 4], before)
    path.chmod(0o644)
    service.run_quietly("spend(5)", launcher=UNPRIVILEGED, AGENT_SPEND_LEDGER=str(path))
    assert recorded() == [1, 5]


@pytest.mark.parametrize("place", ["", "file/ledger"], ids=["a folder", "under a file"])
def test_a_path_that_cannot_be_a_file(exported, tmp_path, monkeypatch, warnings, place):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AGENT_SPEND_LEDGER", str(tmp_path / place))
    spend("s", session_cost_usd=1)
    spend("s", session_cost_usd=3)
    assert (exported.costs, len(warnings())) == ([1, 2], 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"my notes\n" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
    ],
    ids=["text", "cut", "overwritten"],
)
def test_a_damaged_file_is_kept_and_may_be_moved_aside(exported, path, warnings, damage):
    for number in range(50):
        spend(f"old-{number}", cost_usd=1)
    restart()
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    spend("s", session_cost_usd=2)
    spend("s", session_cost_usd=5)
    assert (exported.costs[50:], len(warnings())) == ([2, 3], 1)
    restart()
    assert path.read_bytes() == damaged
    path.rename(path.with_name("aside"))
    spend("s", cost_usd=4)
    assert recorded() == [4]


@pytest.mark.slow
def test_no_damage_reaches_the_program_or_records_an_absurd_cost(exported, path):
    for number in range(30):
        spend(f"s{number}", session_cost_usd=1000)
    restart()
    whole, chance = path.read_bytes(), random.Random(5)
    for _ in range(60):
        damaged = bytearray(whole)
        for _ in range(chance.choice([1, 10, 100])):
            damaged[chance.randrange(len(whole))] = chance.randrange(256)
        for left in filter(Path.is_file, path.parent.iterdir()):
            left.unlink()
        path.write_bytes(damaged)
        for number in range(0, 30, 3):
            spend(f"s{number}", session_cost_usd=1001)
        restart()
    assert len(exported.costs) == 30 + 600
    assert all(cost is None or 0 <= cost <= 1001 for cost in exported.costs)


@pytest.mark.parametrize("value", [[1, -(10**13)], [1, 1, -5], ["x"], b"junk"])
def test_a_damaged_baseline_is_not_believed(exported, path, value):
    spend("s", session_cost_usd=1)
    restart()
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("UPDATE records SET value = ? WHERE tbl = 'sessions'", (msgpack.encode(value),))
    spend("s", session_cost_usd=3)
    spend("s", session_cost_usd=7)
    assert (exported.costs, exported.reasons) == ([1, None, 4], [None, "no_baseline", None])


def test_a_ledger_that_an_earlier_release_left_is_found(exported, tmp_path, monkeypatch):
    """On macOS the state folder is not where that release put it."""
    monkeypatch.delenv("AGENT_SPEND_LEDGER")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "earlier"))
    spend(cost_usd=1)
    restart()
    monkeypatch.setattr("platformdirs.user_state_dir", lambda *_, **__: str(tmp_path / "now"))
    assert recorded() == [1]


@pytest.mark.parametrize(
    ("script", "says"),
    [
        (FORMAT_1 + "PRAGMA user_version = 4;", "format 4 needs a newer agent-spend"),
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
