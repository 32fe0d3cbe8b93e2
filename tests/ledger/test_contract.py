"""What every kind of ledger does alike."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_spend._ledger.entries import Account
from agent_spend._model.totals import MAX_SEND_COST, UnsettledCost, settle
from tests.core.support import spend
from tests.exported import restart
from tests.ledger.support import USD, costs, entry, row, spent, total

EVER = 0, 2**63 - 1


def test_an_empty_ledger_knows_nothing(store, ledger):
    assert ledger.session("acme", "s") is None
    assert spent(ledger) == (0, True)
    assert list(store.history(*EVER)) == []


def test_a_total_that_grows_repeats_and_restarts(ledger):
    assert costs(ledger, total(10), total(25), total(25), total(4)) == [10, 15, 0, 4]
    assert ledger.session("acme", "s")[:2] == (29, 4)


def test_an_inherited_total_only_sets_the_baseline(store, ledger):
    assert costs(ledger, total(50, resumed=True), total(57, resumed=True)) == [None, 7]
    assert [found.reason for found in store.history(*EVER)] == ["no_baseline", None]


def test_what_was_recorded_without_a_total_is_taken_off_the_next(store, ledger):
    first, killed = total(10), entry(own=3, ahead=3, ahead_estimated=True, reason="no_result")
    assert costs(ledger, first, killed, total(20), total(21)) == [10, 3, 7, 1]
    assert [found.estimated for found in store.history(*EVER)] == [False, False, True, False]


def test_a_late_send_that_was_overtaken_is_counted_once(ledger):
    first, late, overtaking = total(10), entry(own=5, last=15)._replace(late=True), total(22)
    entries = [one._replace(at_us=at) for one, at in [(first, 1), (overtaking, 3), (late, 2)]]
    assert sum(costs(ledger, *entries, total(30))) == 30


def test_sessions_are_apart_whatever_their_names(ledger):
    names = [
        ("a", "b:c"),
        ("a:b", "c"),
        ("b", "b:c"),
        ("a", "{é}\"'%_ 猫"),
        ("a", "1"),
        ("a", "01"),
    ]
    for amount, (runtime, session_id) in enumerate(names, 1):
        costs(ledger, total(amount, sent=row(session_id, runtime=runtime)))
    assert [ledger.session(*name).spent for name in names] == [1, 2, 3, 4, 5, 6]


def test_sends_without_a_session_share_no_baseline(ledger):
    assert costs(ledger, total(5, None), total(7, None)) == [5, 7]


def test_saved_state_stays_until_it_is_replaced(ledger):
    states = []
    for saved_state in (None, '{"é": null}', None, "", "null"):
        costs(ledger, entry(own=1, saved_state=saved_state))
        states.append(ledger.session("acme", "s").saved_state)
    assert states == [None, '{"é": null}', '{"é": null}', "", "null"]


def test_a_row_comes_back_as_it_went_in(store, ledger):
    labels = ("empty", ""), ("team", 'a\0"\\\n猫')
    weights = {"big": 2**53 + 1, "free": 0}
    full = row(phase="plan", labels=labels, weights=weights, outcome="died", reason="no_result")
    wanted = [full._replace(unprompted=True, estimated=True, cost=MAX_SEND_COST - 1), row(None)]
    for one in wanted:
        costs(ledger, entry(sent=one._replace(cost=None), own=one.cost))
    assert [it._replace(send_id=None) for it in store.history()] == wanted


@pytest.mark.slow
def test_history_includes_its_start_and_not_its_end(store, ledger):
    start = row().ended_ns
    ledger.post([entry(sent=row(ended_ns=start + offset), own=offset) for offset in range(2500)])
    assert sorted(found.cost for found in store.history(start + 1, start + 2499)) == [
        *range(1, 2499)
    ]


def test_accounts_get_the_cost_or_what_is_assumed(store, ledger):
    accounts = Account("plain"), Account("assumed", None, 100)
    costs(ledger, entry(own=1, accounts=accounts))
    costs(ledger, entry(own=2, reason="no_result", accounts=accounts))
    costs(ledger, entry(own=400, reason="no_result", accounts=accounts))
    costs(ledger, total(9000, "other", resumed=True, accounts=accounts))
    assert [spent(ledger, name)[0] for name in ("plain", "assumed", "untouched")] == [403, 198, 0]


def test_it_can_be_used_after_closing(store, ledger):
    costs(ledger, total(10))
    store.close()
    assert costs(ledger, total(12)) == [2]


def random_claim(chance, scale):
    def amount():
        return chance.randrange(8) * scale + chance.randrange(2)

    def sometimes():
        return chance.choice([None, amount(), amount()])

    first = sometimes()
    return UnsettledCost(
        own=sometimes(),
        first=first,
        growth=chance.choice([0, amount()]),
        floor=chance.choice([0, amount()]),
        fallback=sometimes(),
        last=sometimes() if first is None else amount(),
        ahead=chance.choice([0, amount()]),
        ahead_estimated=chance.random() < 0.3,
        resumed=chance.random() < 0.5,
        restarts=chance.random() < 0.7,
        saved_state=chance.choice([None, None, "", str(amount())]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, USD // 3, MAX_SEND_COST // 5])
def test_every_store_settles_as_the_rule_does(store, ledger, scale):
    chance, sessions, charged = random.Random(scale), {}, 0
    charge = Account("all")
    for step in range(400):
        name = f"s{step // 12 + chance.randrange(2)}"
        at_us, late = 1_700_000_000_000_000 + step - chance.randrange(6), chance.random() < 0.2
        sent = row(name, reason=chance.choice([None, None, "no_result"]))
        unsettled = random_claim(chance, scale)
        wanted = settle(sessions.get(name), unsettled, at_us, late)
        one = entry(sent=sent, accounts=(charge,))._replace(
            unsettled=unsettled, at_us=at_us, late=late
        )
        assert ledger.post([one])[0].settlement == wanted, (step, unsettled)
        assert ledger.session("acme", name) == wanted.session
        sessions[name] = wanted.session
        charged += wanted.cost or 0
    # Beyond $9 million in one row, Redis rounds the last nanodollars.
    assert spent(ledger, "all")[0] == pytest.approx(charged, rel=1e-13, abs=0)


@pytest.mark.slow
@pytest.mark.usefixtures("any_ledger")
def test_threads_do_not_mix_their_sessions(exported):
    def converse(number):
        for step in range(1, 21):
            spend(f"s{number}", session_cost_usd=number * step)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(converse, range(1, 9)))
    sessions = exported.values("gen_ai.conversation.id")
    assert exported.costs == [int(name[1:]) for name in sessions]
    assert len(sessions) == 160


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ledger")
def test_a_resume_in_a_new_process_has_its_baseline(exported):
    spend("s", session_cost_usd=0.0405199)
    restart()
    spend("s", session_cost_usd=0.0585011)
    assert exported.costs == [0.0405199, 0.0179812]
