"""Open sends, keys, adoption and what waits for delivery, on every kind of ledger."""

import time
from contextlib import closing

import pytest

from agent_spend._ledger import retention
from agent_spend._ledger.entries import (
    Account,
    Counted,
    Destination,
    Exported,
    Orphan,
    Receipt,
    Undelivered,
)
from agent_spend._ledger.ledger import Ledger
from agent_spend._model.events import Charge, Numbered
from agent_spend._model.record import Tokens
from tests.ledger.support import charged, costs, entry, opened, row, spent, total

DAY_NS = 86_400 * 10**9
TEAM = Account("team")
CHECKOUT = Destination("1", "http://checkout:4318", '{"service.name":"checkout"}')
SEARCH = Destination("2", "http://search:4318", '{"service.name":"search"}')


@pytest.fixture
def other(store):
    """A second owner."""
    with closing(Ledger(store)) as second:
        yield second


def to(destination, *entries):
    return [it._replace(destination=destination) for it in entries]


def test_an_account_holds_an_open_send_until_its_end_replaces_that(ledger, other):
    used = []
    for one in (
        opened("a", 5, TEAM),
        opened("a", 9, TEAM),
        opened("a", 9, TEAM),
        entry(send_id="a", own=7, accounts=(TEAM,)),
        opened("a", 9, TEAM),
    ):
        ledger.post([one])
        used.append(spent(other)[0])
    assert used == [5, 9, 9, 7, 7]


def test_open_sends_are_apart_from_the_history(store, ledger):
    first, second = opened("a", 5, TEAM, notes="é", labels=(("k", "v"),)), opened("b")
    ledger.post([second, first, opened("c", 1), entry(send_id="c", own=2)])
    assert store.open_sends() == [first, second]
    assert [found.cost for found in store.history()] == [2]


def test_a_repeated_closing_gets_the_first_cost_even_after_its_export(store, ledger):
    once = total(10, accounts=(TEAM,))
    first, again = ledger.post([once, once])
    costs(ledger, total(15))
    ledger.post([Exported(once.send_id)])
    assert first.settlement == again.settlement
    assert ledger.post([once._replace(late=True)])[0].settlement.cost == 10
    assert (ledger.session("acme", "s").spent, spent(ledger)[0]) == (15, 10)
    assert len(list(store.history())) == 2


def test_a_key_belongs_to_the_first_send_that_posts_it(ledger, other):
    refused = Receipt(again=True, taken={"y"})
    assert ledger.post([charged("a", "x", "y"), charged("b", "y", "z")]) == [Receipt(), refused]
    assert ledger.post([charged("b", "z"), charged("a", "x")]) == [Receipt(), Receipt()]
    ledger.post([entry(send_id="a"), Exported("a")])
    assert other.post([charged("c", "x", "z", "new")])[0].taken == {"x", "z"}


def test_so_does_one_that_is_made_from_a_sends_id(ledger, other):
    ledger.post([charged("a", "a/2", place=2)])
    assert other.post([charged("b", "a/2", "a/3")])[0].taken == {"a/2"}


def test_a_refused_send_is_not_overtaken_by_a_later_one_of_its_session(ledger):
    ledger.post([charged("a", "x")])
    first = total(10)._replace(charges=charged("b", "x").charges)
    receipts = ledger.post([first, total(15), total(3, "elsewhere")])
    assert [it.again for it in receipts] == [True, True, False]


@pytest.mark.parametrize("text", ["lone \ud800", "nul \0 byte", "猫 '\" %s"])
def test_no_text_keeps_a_batch_out(ledger, other, text):
    sent = row(text, labels=((text, text),), phase=text)
    one = entry(sent=sent, own=3, accounts=(Account(text),), saved_state=text)
    ledger.post([charged("a", text, model=text, tokens=Tokens(10**30)), one])
    assert other.post([charged("b", text, text + "2")])[0].taken == {text}
    assert (other.session("acme", text).spent, spent(other, text)) == (3, (3, True))


def test_an_adopter_gets_all_that_a_dead_owner_wrote(ledger, other):
    tokens = Tokens(9, 8, 3, 2, 1, 4)
    full = Charge("x", 5, "m", tokens, 2**53 + 1, "listed", "fast", "helper", True, False, True)
    partial, bare = Numbered(3, full._replace(final=False, cost=None)), Numbered(4, Charge("y"))
    start, end = opened("a", 5, TEAM, notes="n"), entry(send_id="b", own=2)._replace(notes="m")
    ledger.post([start._replace(charges=(partial, bare)), Counted("a", "1")])
    ledger.post([start._replace(charges=(Numbered(3, full),))])
    settlement = ledger.post([end, Counted("a", "2")])[0].settlement
    costs(ledger, entry(own=1))
    assert other.adopt() == ledger.adopt() == []
    ledger.close()
    assert other.adopt() == [
        Orphan("a", start.row, "n", (TEAM,), (Numbered(3, full), bare), "2", None),
        Orphan("b", end.row._replace(cost=2), "m", (), (), None, settlement),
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
    assert (spent(other)[0], other.post([charged("b", "x")])) == (7, [Receipt()])
    assert [found.cost for found in store.history()] == [7]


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
    seen = store.orphans()
    monkeypatch.setattr(store, "orphans", lambda: seen)
    with closing(Ledger(store)) as third:
        assert [len(other.adopt()), len(third.adopt())] == [1, 0]


def test_a_send_is_adopted_only_for_its_endpoint_and_keeps_its_resource(store, ledger, other):
    ledger.post(to(CHECKOUT, opened("a", 5), entry(send_id="b", own=2)))
    ledger.post(to(Destination(), opened("c", 1), entry(send_id="d", own=8)))
    assert store.outbox() == [Undelivered("1", CHECKOUT.name, 1, 2)]
    ledger.close()
    assert store.outbox() == [Undelivered("1", CHECKOUT.name, 1, 2, 0, 0, 2, 7)]
    other.destination = SEARCH
    assert [(it.send_id, it.destination) for it in other.adopt()] == [("c", Destination())]
    other.destination = same_endpoint = CHECKOUT._replace(resource="{}")
    assert [it.send_id for it in other.adopt()] == ["a", "b"]
    other.post([*to(same_endpoint, entry(send_id="a", own=5), entry(send_id="c")), Exported("b")])
    other.close()
    ledger.destination = same_endpoint
    assert [(it.send_id, it.destination) for it in ledger.adopt()] == [("a", CHECKOUT)]


def test_an_open_turn_is_left_to_watchers_and_holds_up_no_other_send(store, ledger, other):
    ledger.post([opened("watch-1", 1), opened("watch-2", 1), opened("z", 2)])
    ledger.close()
    assert [(it.orphaned_sends, it.orphaned_cost) for it in store.outbox()] == [(1, 2)]
    assert [it.send_id for it in other.adopt(1)] == ["z"]


def test_what_waits_is_bounded_and_what_is_given_up_is_recorded(
    store, ledger, monkeypatch, warnings
):
    monkeypatch.setattr(retention, "MAX_UNDELIVERED", 3)
    long_ago, yesterday = (time.time_ns() - days * DAY_NS for days in (100, 2))
    ledger.post(to(SEARCH, opened("left", 100, TEAM, ended_ns=long_ago)))
    costs(ledger, entry(sent=row(ended_ns=yesterday)))
    ledger.post(to(CHECKOUT, *(entry(own=cost, accounts=(TEAM,)) for cost in (1, 2, 4, 8, 16))))
    ledger.close()
    retention.prune(store)
    assert [it[1:6] for it in store.outbox()] == [
        (CHECKOUT.name, 3, 28, 2, 3),
        (SEARCH.name, 0, 0, 1, 100),
    ]
    assert (store.open_sends(), spent(ledger)[0]) == ([], 131)
    assert any("gave up delivering sends to http://checkout:4318 (2," in it for it in warnings())


def test_only_the_first_caller_gets_a_marker_until_it_expires(store):
    assert [store.is_first(name, 3600) for name in "aab"] == [True, False, True]
    assert [store.is_first("c", 0), store.is_first("c", 0)] == [True, True]


def test_a_total_from_next_year_does_not_overtake_later_sends(ledger):
    ahead = total(10)._replace(at_us=(time.time_ns() + 365 * DAY_NS) // 1000)
    assert costs(ledger, ahead, entry(own=2, ahead=2), total(15), total(4)) == [10, 2, 3, 4]
