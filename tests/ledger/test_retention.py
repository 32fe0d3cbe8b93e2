"""How long the detail is kept, among processes whose settings differ."""

import time
from contextlib import closing

import pytest

from agent_spend._ledger import open_store, retention
from agent_spend._ledger.ledger import Ledger
from tests.ledger.support import charged, costs, entry, fill, recorded, row, total

DAY = 86_400


@pytest.fixture
def process(monkeypatch):
    """One that records a send and prunes. It returns what a process with no setting then finds."""

    def run(setting):
        with monkeypatch.context() as patch, closing(open_store()) as store:
            patch.setenv("AGENT_SPEND_RETENTION_DAYS", setting)
            fill([entry(own=1)])
            retention.prune(store)
        with closing(open_store()) as store:
            return retention.days(store)

    return run


@pytest.fixture
def old_sends(shared_ledger, monkeypatch):
    """Of 500, 300, 100 and 2 days ago. Each cost its age in dollars."""
    with monkeypatch.context() as patch:
        patch.setattr(retention, "prune", lambda _: False)
        fill(entry(sent=aged(age), own=age * 10**9) for age in (500, 300, 100, 2))


def aged(days, session_id="s"):
    return row(session_id, ended_ns=time.time_ns() - days * DAY * 10**9)


def ages_kept():
    return [cost for cost in recorded() if cost >= 1]


@pytest.mark.usefixtures("old_sends")
def test_a_year_is_dropped_only_on_purpose(process, warnings):
    assert (process("400"), ages_kept()) == (400, [300, 100, 2])
    assert (process(""), ages_kept(), warnings()) == (400, [300, 100, 2], [])
    assert (process("40"), ages_kept()) == (400, [300, 100, 2])
    assert "AGENT_SPEND_RETENTION_DAYS='40 shorten'" in warnings()[0]
    assert (process("200 shorten"), ages_kept()) == (200, [100, 2])


@pytest.mark.usefixtures("old_sends")
def test_by_default_it_is_90_days(process):
    assert (process(""), ages_kept()) == (90, [2])


@pytest.mark.parametrize("typed", ["365", " '365' ", "365d", "365 Days"])
def test_the_setting_as_it_is_typed(process, typed):
    assert process(typed) == 365


@pytest.mark.parametrize("typed", ["0", "401", "1y", "-5", "36.5"])
def test_a_bad_setting_is_named_and_ignored(process, warnings, typed):
    assert process(typed) == 90
    assert f"must be 1 to 400 days, not '{typed}'" in warnings()[0]


def test_keys_and_running_totals_outlast_the_detail(store, monkeypatch):
    def prune_after(days):
        with monkeypatch.context() as clock:
            clock.setattr(time, "time_ns", lambda now=time.time_ns: now() + days * DAY * 10**9)
            costs(ledger, entry(sent=aged(2, None)))
            retention.prune(store)

    with closing(Ledger(store)) as ledger:
        ledger.post([charged("a", "request"), charged("open", "open/0")])
        costs(ledger, total(7, send_id="a"), entry("plain", own=1))
        prune_after(91)
        assert [it.cost for it in store.history()] == [7, 1, None]
        prune_after(93)
        assert [it.cost for it in store.history()] == [None, None]
    assert [len(it) for it in store.charges_of(["a", "open"]).values()] == [0, 1]
    with closing(Ledger(store)) as ledger:
        assert (ledger.session("acme", "s").total, ledger.session("acme", "plain")) == (7, None)
        assert ledger.post([charged("b", "request")])[0].taken == {"request"}
