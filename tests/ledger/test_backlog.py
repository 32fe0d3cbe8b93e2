"""A `Ledger` over a store that is locked, failing or forgetful, without the engine."""

import sqlite3
import threading
import time
from contextlib import closing
from functools import partial

import pytest

from agent_spend._ledger import backlog, open_store, retries
from agent_spend._ledger.entries import Account, Counted, Exported
from agent_spend._ledger.ledger import Ledger
from agent_spend._ledger.posting import Posting, Selection
from agent_spend._ledger.store import StoreBusyError
from tests.ledger.servers import PATIENT
from tests.ledger.support import (
    USD,
    charged,
    costs,
    entry,
    finish,
    hear,
    held,
    locked,
    opened,
    recorded,
    rows,
    spent,
    start_owner,
    stored,
    tell,
    total,
)
from tests.run.runner import until

TEAM = Account("team")


@pytest.fixture
def ledger():
    with closing(Ledger(open_store())) as opened_ledger:
        yield opened_ledger


@pytest.fixture(params=["locked", "redis stopped", "redis full", "redis replica"])
def fault(request):
    """Ask for it before `ledger`."""
    if request.param == "locked":
        return locked
    return getattr(request.getfixturevalue("server"), request.param.removeprefix("redis "))


def catch_up(ledger):
    recovered = []
    until(lambda: recovered.extend(ledger.upkeep()) or spent(ledger, prove=True)[1])
    return recovered + ledger.upkeep()


@pytest.mark.slow
def test_what_waits_is_counted_answered_and_written_once(fault, ledger):
    ledger.post([charged("a", "early"), opened("a", 5, TEAM)])
    end = entry(send_id="a", own=9, accounts=(TEAM,))
    with fault():
        _, taken = ledger.post(
            [charged("a", "late", place=1), charged("b", "early", "late", "own")]
        )
        assert (taken.again, taken.taken) == (True, {"early", "late"})
        ledger.post([charged("b", "own"), opened("a", 7, TEAM), opened("b", 10, TEAM)])
        ledger.post([opened("b", 20, TEAM)])
        assert spent(ledger)[0] == 27
        first, again, *_ = ledger.post([end, end, Counted("b", "m"), Exported("a")])
        assert (first.settlement, first.settlement.cost) == (again.settlement, 9)
        assert (ledger.waiting("a"), ledger.waiting("b"), ledger.busy) == (True, False, True)
        assert spent(ledger, prove=True) == (29, False)
    [recovered] = catch_up(ledger)
    assert (recovered.send_id, recovered.row.cost, recovered.left_out) == ("a", 9, 0)
    assert (held("team"), spent(ledger)[0], len(rows())) == ([29], 29, 1)
    ledger.close()
    with closing(Ledger(open_store())) as adopter:
        [left] = adopter.adopt()
    assert (left.row.cost, left.progress) == (20, "m")
    assert [it.event.key for it in left.charges] == ["own"]


@pytest.mark.slow
def test_a_long_backlog_is_no_reason_to_doubt_a_store_that_takes_writes(ledger):
    costs(ledger, entry(own=1))
    with locked():
        ledger.post([entry(own=1, accounts=(TEAM,)) for _ in range(5000)])
    assert (spent(ledger, prove=True), held("team")) == ((5000, True), [5000])


def test_a_batch_that_was_overtaken_gets_a_turn_in_which_others_wait(server, monkeypatch):
    def interrupted(page):
        try:
            quick.update("quick", wanted, partial(spend_one, "quick"))
        except StoreBusyError:
            waited.append(True)
        spend_one("slow", page)

    def spend_one(owner, page):
        Posting(page, owner).post(entry(own=1))

    monkeypatch.setattr("agent_spend._ledger.redis_server._TURN_MS", 600_000)
    wanted, waited = Selection(sessions=(("acme", "s"),)), []
    with closing(open_store()) as slow, closing(open_store()) as quick:
        with pytest.raises(StoreBusyError):
            slow.update("slow", wanted, interrupted)
        slow.update("slow", wanted, interrupted)
        quick.update("quick", wanted, partial(spend_one, "quick"))
    assert (waited, stored("s").spent) == ([True], 3)


def test_a_total_that_was_in_doubt_is_recovered(server, ledger):
    costs(ledger, total(1, saved_state="here"))
    with server.stopped():
        [receipt] = ledger.post([total(3)])
        assert (receipt.settlement.cost, receipt.settlement.in_doubt) == (None, True)
        assert ledger.session("acme", "s").saved_state is None
    assert [(it.left_out, it.session_cost) for it in catch_up(ledger)] == [(2, 3)]


def test_a_server_that_hangs_is_asked_once_and_then_only_by_the_probe(server, monkeypatch):
    def run(*args, real, **named):
        callers.append(threading.current_thread().name)
        return real(*args, **named)

    callers, store = [], open_store(server.url.replace(PATIENT, "socket_timeout=2"))
    with closing(Ledger(store)) as ledger:
        costs(ledger, entry(own=USD))
        real = store._server._call
        monkeypatch.setattr(store._server, "_call", partial(run, real=real))
        with server.paused():
            for _ in range(50):
                costs(ledger, entry(own=USD))
                spent(ledger, prove=True)
                ledger.session("acme", "s")
                ledger.upkeep()
                ledger.adopt()
            assert callers.count("MainThread") == 1
        assert len(catch_up(ledger)) == 50
    assert recorded() == [1] * 51


def test_a_write_whose_answer_was_lost_is_not_repeated(server, ledger, monkeypatch):
    def update(*args, real=ledger._store.update):
        real(*args)
        monkeypatch.delattr(ledger._store, "update")
        raise retries.StoreError("timed out")

    monkeypatch.setitem(vars(ledger._store), "update", update)
    assert costs(ledger, total(5, accounts=(TEAM,))) == [None]
    assert [it.left_out for it in catch_up(ledger)] == [5]
    assert (held("team"), len(rows())) == ([5], 1)


@pytest.mark.slow
def test_a_lock_is_waited_for_once(ledger, monkeypatch):
    costs(ledger, entry(own=1))
    with locked():
        costs(ledger, entry(own=1))
        spent(ledger, prove=True)
        monkeypatch.setattr(retries.time, "sleep", pytest.fail)
        for _ in range(20):
            costs(ledger, entry(own=1))
            spent(ledger, prove=True)
            ledger.upkeep()
        monkeypatch.undo()
    assert len(ledger.close()) == 21


def test_the_backlog_is_bounded_and_what_it_drops_stays_owed(ledger, monkeypatch, warnings):
    monkeypatch.setattr(backlog, "MAX_SENDS", 5)
    costs(ledger, entry(own=100 * USD))
    with locked():
        costs(ledger, *(entry(own=cost * USD, accounts=(TEAM,)) for cost in range(1, 21)))
        assert spent(ledger) == (210 * USD, True)
    ledger.close()
    assert recorded() == [100, 16, 17, 18, 19, 20]
    assert len([said for said in warnings() if "oldest will be missing" in said]) == 1
    assert "15 sends costing $120.00 could not be written" in warnings()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, float("inf")])
def test_an_exit_that_must_give_up_says_what_it_dropped(ledger, warnings, seconds):
    costs(ledger, entry(own=1))
    with locked():
        ledger.post([entry(own=2 * USD), opened("a", USD // 2)])
        ledger.close(time.monotonic() + seconds)
    assert "2 sends costing $2.50 could not be written" in warnings()[-1]


def test_an_exit_waits_as_long_as_others_get_through(ledger, path, monkeypatch, warnings):
    def update(*args, real=ledger._store.update):
        if not turns:
            return real(*args)
        other.execute("REPLACE INTO records VALUES ('other', '', ?, NULL)", (turns.pop(),))
        time.sleep(0.01)
        raise StoreBusyError("locked")

    costs(ledger, entry(own=USD))
    with locked():
        ledger.post([entry(own=USD)])
    turns = [*range(30)]
    monkeypatch.setattr(retries, "AT_EXIT", retries.Timeout(0.005, float("inf")))
    monkeypatch.setattr(ledger._store, "update", update)
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        ledger.close()
    assert (recorded(), warnings()) == ([1, 1], [])


@pytest.mark.parametrize("restart", ["empty", "from an older copy"])
def test_a_server_that_forgot_a_session_is_told_what_this_process_knew(server, ledger, restart):
    costs(ledger, total(40))
    if restart != "empty":
        server.client.save()
    costs(ledger, total(50))
    server.restart_empty()
    assert costs(ledger, total(51), total(53)) == [1, 2]
    assert [found.estimated for found in rows()[-2:]] == [True, False]


@pytest.mark.slow
def test_running_processes_all_move_to_a_new_file(service, path, ledger):
    """Only the file itself is moved, so its log and the log's index stay, and are in use."""
    source = """
        for name in map(str.strip, sys.stdin):
            ledger.post([closed(name), opened(name + "-open")])
            say(ledger.waiting(name))
    """
    others = [start_owner(service, source) for _ in range(2)]
    for turn in "ab":
        costs(ledger, entry(own=1))
        for number, other in enumerate(others):
            tell(other, f"{turn}{number}")
            assert hear(other) == "False"
        assert (len(rows()), ledger.adopt()) == (3, [])
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        path.rename(path.with_name(turn))
    finish(others)


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ledger")
def test_many_processes_on_one_session_all_get_through(service):
    source = """
        say()
        name = input()
        for number in range(100):
            ledger.post([closed(f"{name}-{number}", Account("team"))])
            ledger.upkeep()
        ledger.close()
    """
    workers = [start_owner(service, source) for _ in range(12)]
    for worker in workers:
        hear(worker)
    for number, worker in enumerate(workers):
        tell(worker, number)
    finish(workers)
    with closing(Ledger(open_store())) as ledger:
        assert [len(rows()), *held("team"), ledger.session("acme", "s").spent] == [1200] * 3
