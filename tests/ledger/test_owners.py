"""Who is alive, with real processes: only a dead owner's sends are adopted, and only once."""

import signal
from contextlib import closing

import pytest

from agent_spend._ledger import open_store
from agent_spend._ledger import store as limits
from agent_spend._ledger.entries import Exported
from agent_spend._ledger.ledger import Ledger
from tests.ledger.support import costs, entry, finish, hear, opened, recorded, start_owner, tell
from tests.run.runner import state, until


@pytest.fixture
def adopter():
    with closing(Ledger(open_store())) as ledger:
        yield ledger


def names(pending):
    return sorted(send.send_id for send in pending)


def test_a_stopped_process_keeps_its_sends_and_a_killed_one_loses_them(service, adopter):
    owner = start_owner(service, "ledger.post([opened('a')]); ledger.disconnect(); say(); input()")
    hear(owner)
    owner.send_signal(signal.SIGSTOP)
    until(lambda: state(owner.pid) == "T")
    assert adopter.adopt() == []
    owner.kill()
    owner.wait()
    assert names(adopter.adopt()) == ["a"]


def test_looking_at_an_owner_in_the_same_process_does_not_end_it(service, adopter):
    with closing(Ledger(open_store())) as owner:
        owner.post([opened("a")])
        assert adopter.adopt() == []
        assert hear(start_owner(service, "say(len(ledger.adopt()), ledger.failure)")) == "0 None"


def test_a_fork_neither_ends_its_parent_nor_keeps_it_alive(service, adopter):
    source = """
        ledger.post([opened("parent")])
        ledger.disconnect()
        if (pid := os.fork()) == 0:
            del ledger
            other = Ledger(open_store())
            say(len(other.adopt()))
            other.close()
            sys.exit()
        os.waitpid(pid, 0)
        if os.fork() == 0:
            say("forked")
        time.sleep(600)
    """
    parent = start_owner(service, source)
    assert [hear(parent), hear(parent), adopter.adopt()] == ["0", "forked", []]
    parent.kill()
    parent.wait()
    assert names(adopter.adopt()) == ["parent"]


@pytest.mark.usefixtures("shared_ledger")
def test_adopters_at_once_share_no_send(service):
    with closing(Ledger(open_store())) as dead:
        dead.post([opened(f"send-{number}") for number in range(300)])
    source = """
        say()
        input()
        mine = []
        while open_store().orphans():
            mine += ledger.adopt(limit=7)
        say(*(send.send_id for send in mine))
        input()
    """
    adopters = [start_owner(service, source) for _ in range(4)]
    for each in adopters:
        hear(each)
    for each in adopters:
        tell(each, "go")
    got = [name for each in adopters for name in hear(each).split()]
    assert len(got) == len(set(got)) == 300


def test_a_paused_process_whose_lease_ran_out_counts_nothing_twice(service, server, adopter):
    source = """
        ledger.post([opened("a")])
        say()
        input()
        say(ledger.post([closed("a")])[0].lost)
    """
    owner = start_owner(service, source)
    hear(owner)
    assert adopter.adopt() == []
    [lease] = server.client.keys("*:owner:*")
    assert 0 < server.client.ttl(lease) <= 30
    server.client.pexpire(lease, 1)
    assert names(until(adopter.adopt)) == ["a"]
    costs(adopter, entry(send_id="a", own=10**9))
    tell(owner, "wake")
    assert (hear(owner), recorded()) == ("True", [1])
    finish([owner])


def test_after_an_outage_the_living_get_time_to_renew_their_leases(server, adopter, monkeypatch):
    monkeypatch.setattr(limits, "LEASE_SECONDS", 3600)
    with closing(Ledger(open_store())) as owner:
        owner.post([opened("a")])
        server.client.delete(*server.client.keys("*:owner:*"))
        with server.stopped():
            assert (adopter.adopt(), bool(adopter.failure)) == ([], True)
        until(lambda: adopter.upkeep() or not adopter.busy)
        assert (adopter.adopt(), adopter.failure) == ([], None)
        monkeypatch.setattr(limits, "LEASE_SECONDS", 0.03)
        assert names(until(adopter.adopt)) == ["a"]


def test_upkeep_renews_a_lease_while_a_send_is_pending(server, adopter, monkeypatch):
    adopter.post([opened("a")])
    [lease] = server.client.keys("*:owner:*")
    server.client.delete(lease)
    monkeypatch.setattr(limits, "LEASE_SECONDS", 3)
    until(lambda: adopter.busy and not adopter.upkeep() and server.client.exists(lease))
    adopter.post([entry(send_id="a"), Exported("a")])
    adopter.upkeep()  # which prunes
    assert not adopter.busy


def test_adopting_makes_no_file_and_names_a_failure(path, adopter):
    assert (adopter.adopt(), adopter.failure, list(path.parent.iterdir())) == ([], None, [])
    path.write_text("notes\n" * 100)
    assert adopter.adopt() == []
    assert "not a database" in str(adopter.failure)


def test_a_dead_owners_file_is_swept_even_if_it_left_no_send(service, path, adopter):
    owner = start_owner(service, "ledger.post([closed('a'), Exported('a')]); os._exit(0)")
    finish([owner])
    folder = path.with_name(f"{path.name}-owners")
    assert len(list(folder.iterdir())) == 1
    assert (adopter.adopt(), list(folder.iterdir())) == ([], [])
