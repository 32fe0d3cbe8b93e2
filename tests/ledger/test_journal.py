"""Open sends, charges, adoption and new accounts, on every kind of ledger."""

import time
from contextlib import closing

import pytest

from agent_spend._ledger import memory, sqlite
from agent_spend._ledger import store as limits
from agent_spend._ledger.entries import Account, Charged, Counted, Exported, Pending, Receipt
from agent_spend._ledger.ledger import Ledger
from agent_spend._model.events import Charge, Numbered
from agent_spend._model.record import Tokens
from tests.ledger.support import charged, costs, entry, opened, row, total

EVER = 0, 2**63 - 1
HOUR_NS = 3600 * 10**9
YEAR_NS = 365 * 24 * HOUR_NS
TEAM = Account("team", 3600)


@pytest.fixture
def other(store):
    """A second owner."""
    with closing(Ledger(store)) as second:
        yield second


def test_an_account_holds_an_open_send_until_its_end_replaces_that(store, ledger):
    used = []
    for one in (
        opened("a", 5, TEAM),
        opened("a", 9, TEAM),
        opened("a", 9, TEAM),
        entry(send_id="a", own=7, accounts=(TEAM,)),
        opened("a", 9, TEAM),
    ):
        ledger.post([one])
        used += store.spent(["team"])
    assert used == [5, 9, 9, 7, 7]
    assert (ledger.last_known("team"), ledger.spent([TEAM])) == (7, ([7], True))


def test_an_open_send_moves_to_the_next_period_whole(store, ledger):
    ledger.post([opened("a", 5, Account("monday", 60)), opened("b", 1, Account("monday", 60))])
    ledger.post([opened("a", 6, Account("tuesday", 60))])
    assert store.spent(["monday", "tuesday"]) == [1, 6]


def test_a_sessions_account_holds_a_send_only_while_it_is_open(ledger):
    account = Account("session", 60, surplus_only=True)
    costs(ledger, entry(own=2))
    assert ledger.post([opened("a", 5, account)])[0].session.spent == 2
    assert ledger.spent([account]) == ([5], True)
    costs(ledger, entry(send_id="a", own=6, accounts=(account,)))
    assert (ledger.spent([account]), ledger.session("acme", "s").spent) == (([0], True), 8)


def test_open_sends_are_apart_from_the_history(store, ledger):
    first = opened("a", 5, TEAM._replace(label=("k", "v")), notes="é", labels=(("k", "v"),))
    second = opened("b")
    ledger.post([second, first, opened("c", 1), entry(send_id="c", own=2)])
    assert store.open_sends() == [first, second]
    assert [found.cost for found in store.history(*EVER)] == [2]


def test_a_repeated_closing_gets_the_first_answer_even_after_its_export(store, ledger):
    once = total(10, accounts=(TEAM,))
    first, again = ledger.post([once, once])
    costs(ledger, total(15))
    ledger.post([Exported(once.send_id)])
    assert first == again == ledger.post([once._replace(late=True)])[0]
    assert (ledger.session("acme", "s").spent, store.spent(["team"])) == (15, [10])
    assert len(list(store.history(*EVER))) == 2


def test_a_key_belongs_to_the_first_send_that_posts_it(ledger, other):
    assert ledger.post([charged("a", "x", "y"), charged("b", "y", "z")]) == [
        Receipt(),
        Receipt(taken={"y"}),
    ]
    ledger.post([entry(send_id="a"), Exported("a")])
    assert other.post([charged("c", "x", "z", "new")]) == [Receipt(taken={"x", "z"})]
    assert ledger.post([charged("a", "x")]) == [Receipt()]


@pytest.mark.parametrize("key", ["lone \ud800", "nul \0 byte", "猫 '\" %s"])
def test_no_text_keeps_a_batch_out(store, ledger, key):
    one = entry(key, own=3, accounts=(Account(key, 60),), saved_state=key)
    ledger.post([charged("a", key, model=key), one])
    assert ledger.post([charged("b", key, key + "2")]) == [Receipt(taken={key})]
    assert (ledger.session("acme", key).spent, store.spent([key])) == (3, [3])


def test_an_adopter_gets_all_that_a_dead_owner_wrote(ledger, other):
    tokens = Tokens(9, 8, 3, 2, 1, 4)
    full = Charge("x", 5, "m", tokens, 2**53 + 1, "listed", "fast", "helper", True, False, True)
    partial, bare = full._replace(final=False, cost=None), Charge("y")
    start, end = opened("a", 5, TEAM, notes="n"), entry(send_id="b", own=2)._replace(notes="m")
    ledger.post([start, Charged("a", (Numbered(3, partial), Numbered(4, bare))), Counted("a", "1")])
    ledger.post([Charged("a", (Numbered(7, full),)), Charged("a", (Numbered(8, partial),))])
    settlement = ledger.post([end, Counted("a", "2")])[0].settlement
    costs(ledger, entry(own=1))
    assert other.adopt() == ledger.adopt() == []
    ledger.close()
    assert sorted(other.adopt()) == [
        Pending("a", start.row, "n", (TEAM,), (Numbered(3, full), Numbered(4, bare)), "2", None),
        Pending("b", end.row._replace(cost=2), "m", (), (), None, settlement),
    ]
    assert (other.adopt(), other.failure) == ([], None)


def test_an_owner_that_comes_back_has_lost_its_send_for_good(store, ledger, other):
    ledger.post([opened("a", 5, TEAM)])
    ledger.close()
    other.adopt()
    late = [opened("a", 6, TEAM), charged("a", "x"), entry(send_id="a", own=8, accounts=(TEAM,))]
    late += [Counted("a", "1"), Exported("a")]
    assert ledger.post(late) == [Receipt(lost=True)] * 5
    assert costs(other, entry(send_id="a", own=7, accounts=(TEAM,))) == [7]
    assert ledger.post(late) == [Receipt(lost=True)] * 5
    assert (store.spent(["team"]), other.post([charged("b", "x")])) == ([7], [Receipt()])
    assert [found.cost for found in store.history(*EVER)] == [7]


def test_an_adopter_that_dies_is_adopted_from_and_a_limit_leaves_the_rest(ledger, other, store):
    ledger.post([opened(name) for name in "abc"])
    ledger.close()
    assert len(other.adopt(limit=2)) == 2
    with closing(Ledger(store)) as third:
        assert len(third.adopt()) == 1
        other.close()
        assert len(third.adopt()) == 2


def test_of_two_adopters_that_saw_the_same_send_one_gets_it(store, ledger, other, monkeypatch):
    ledger.post([opened("a")])
    ledger.close()
    seen = store.orphans(10)
    monkeypatch.setattr(store, "orphans", lambda _: seen)
    with closing(Ledger(store)) as third:
        assert [len(other.adopt()), len(third.adopt())] == [1, 0]


@pytest.fixture
def few_charges(monkeypatch):
    monkeypatch.setattr(limits, "RETENTION_CHARGES", 100)
    monkeypatch.setattr(memory, "MAX_CHARGES", 100)
    monkeypatch.setattr(sqlite, "ROWS_PER_PRUNING", 100)


def crowd_out(ledger):
    for number in range(12):
        name = f"crowd-{number}"
        keys = (f"request-{number}-{it}" for it in range(100))
        ledger.post([charged(name, *keys), entry(send_id=name), Exported(name)])
        ledger.upkeep()


@pytest.mark.usefixtures("few_charges")
def test_a_pruned_key_is_never_booked_again(ledger, other):
    past = time.time_ns() - HOUR_NS
    ledger.post([opened("open"), charged("open", "held", at_ns=past - 1)])
    ledger.post([charged("a", "old", at_ns=past), entry(send_id="a"), Exported("a")])
    crowd_out(ledger)
    again = charged("b", "old", "held", "b/1", at_ns=past)
    fresh = charged("b", "new", at_ns=time.time_ns() + 10**7)
    assert other.post([again, fresh]) == [Receipt(taken={"held"}, expired={"old"}), Receipt()]
    ledger.close()
    assert [told.event.key for told in other.adopt()[0].charges] == ["held"]


@pytest.mark.parametrize("any_ledger", ["sqlite", "redis"], indirect=True)
def test_a_charge_is_kept_for_ninety_days(store, ledger):
    old, newer, yesterday = (time.time_ns() - days * 24 * HOUR_NS for days in (92, 89, 1))
    ledger.post([charged("a", "old", at_ns=old), charged("a", "newer", at_ns=newer)])
    costs(ledger, entry(send_id="a", sent=row(ended_ns=yesterday)))
    store.prune()
    assert ledger.post([charged("b", "old", at_ns=old), charged("b", "newer", at_ns=newer)]) == [
        Receipt(expired={"old"}),
        Receipt(taken={"newer"}),
    ]


@pytest.mark.usefixtures("few_charges")
def test_a_charge_from_next_year_does_not_expire_todays(ledger):
    ahead = charged("a", "ahead", at_ns=time.time_ns() + YEAR_NS)
    ledger.post([ahead, entry(send_id="a"), Exported("a")])
    crowd_out(ledger)
    today = charged("b", "today", "ahead", at_ns=time.time_ns() + 10**7)
    assert ledger.post([today]) == [Receipt(taken={"ahead"})]


def test_a_total_from_next_year_does_not_overtake_later_sends(ledger):
    ahead = total(10)._replace(at_us=(time.time_ns() + YEAR_NS) // 1000)
    assert costs(ledger, ahead, entry(own=2, credit=2), total(15), total(4)) == [10, 2, 3, 4]


def test_a_new_account_starts_from_its_period_and_label_once(store, ledger, other):
    now = time.time_ns()
    since, search = now - HOUR_NS, (("team", "search"),)
    costs(
        ledger,
        entry(own=1, sent=row(labels=search, ended_ns=since - 1)),
        entry(own=2, sent=row(labels=search, ended_ns=since)),
        entry(own=4, sent=row(labels=(("team", "ads"),))),
        entry(own=8, sent=row(labels=search, reason="no_result")),
        entry(own=16, sent=row(labels=search, ended_ns=now + YEAR_NS)),
    )
    accounts = (
        Account("total", 60, since_ns=since),
        Account("search", 60, since_ns=since, label=search[0]),
        Account("wary", 60, 100, since_ns=since, label=search[0]),
        Account("key", 60),
    )
    assert other.spent(accounts[:1]) == ([14], True)
    ledger.post([opened("a", 32, *accounts, labels=search)])
    costs(ledger, entry(send_id="a", own=64, sent=row(labels=search), accounts=accounts))
    assert other.spent(accounts) == ([78, 74, 166, 64], True)
    assert store.spent([account.name for account in accounts]) == [78, 74, 166, 64]


def test_new_accounts_read_each_send_of_the_history_once(store, ledger, monkeypatch):
    def costs_after(*args, real=store.costs_after):
        cursor, sends = real(*args)
        read.extend(sends)
        return cursor, sends

    read = []
    monkeypatch.setattr(store, "costs_after", costs_after)
    ledger.post([entry(own=1, sent=row(labels=(("job", str(n % 50)),))) for n in range(100)])
    for job in map(str, range(50)):
        account = Account(job, 60, since_ns=1, label=("job", job))
        assert ledger.spent([account]) == ([2], True)
        costs(ledger, entry(own=1, sent=row(labels=(("job", job),)), accounts=(account,)))
        assert ledger.spent([account]) == ([3], True)
    assert len(read) < 150
