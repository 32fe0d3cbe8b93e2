"""Real processes on one ledger."""

import random
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.ledger.support import USD, WORKERS, finish, held, rows, start_workers, stored, tell

COST = "agent_spend.cost.usd"


@pytest.mark.slow
def test_a_session_that_moves_between_six_workers_sums_to_its_total(service, shared_ledger):
    source = """
        agent_spend.configure()
        print("ready", flush=True)
        for total in sys.stdin:
            with agent_spend.send("acme", session_id="s") as send:
                send.report(Usage(session_cost_usd=int(total) / 100))
            print("done", flush=True)
    """
    workers, chance = start_workers(service, source, shared_ledger), random.Random(6)
    cents = [chance.randrange(50) for _ in range(120)]
    for step in range(len(cents)):
        worker = chance.choice(workers)
        tell(worker, sum(cents[: step + 1]))
        assert worker.stdout.readline() == "done\n"
    finish(workers)
    assert service.costs == [cost / 100 for cost in cents]
    assert service.values("agent_spend.session.cost.usd")[-1] == sum(cents) / 100
    assert round(service.sink.total("agent_spend.cost") * 100) == sum(cents)


@pytest.mark.slow
def test_six_processes_at_once_on_a_new_ledger_lose_nothing(service, shared_ledger):
    """Half are on an event loop, where a send does not wait for a lock."""
    source = """
        import asyncio

        def work(number):
            for step in range(1, 251):
                spend(0.25, "everyone")
                with agent_spend.send("acme", session_id=f"s{number}") as send:
                    send.report(Usage(session_cost_usd=number * step))

        async def on_a_loop(number):
            work(number)

        agent_spend.configure()
        print("ready", flush=True)
        number = int(input())
        work(number) if number % 2 else asyncio.run(on_a_loop(number))
    """
    workers = start_workers(service, source, shared_ledger)
    for number, worker in enumerate(workers, 1):
        tell(worker, number)
    finish(workers)
    bill = {f"s{number}": number * 250 for number in range(1, 7)} | {"everyone": 375}
    assert len(rows()) == len(service.sink.sends) == WORKERS * 500
    assert sum(found.cost for found in rows()) == sum(bill.values()) * USD
    assert {name: stored(name).spent / USD for name in bill} == bill
    exported = dict.fromkeys(bill, 0)
    for span in service.sink.sends:
        exported[span.attributes["gen_ai.conversation.id"]] += span.attributes.get(COST, 0)
    assert exported == bill


@pytest.mark.slow
@pytest.mark.parametrize("key", ["all", None], ids=["shared budget", "no budget"])
def test_after_sigkill_the_ledger_is_whole_with_every_finished_send(service, path, key):
    source = f"""
        for total in range(int(os.environ["START"]), 10**6):
            with agent_spend.budget(max_cost_usd=10**6, key={key!r}):
                with agent_spend.send("acme", session_id="s") as send:
                    send.report(Usage(session_cost_usd=total))
            os.write(1, b"%d\\n" % total)
    """
    kept = 0
    for sends in (1, 37, 390, 401):  # the last two are killed about when upkeep starts
        process = service.start(source, AGENT_SPEND_LEDGER=str(path), START=str(kept + 1))
        said = [process.stdout.readline() for _ in range(sends)]
        process.kill()
        said += process.stdout.readlines()
        assert process.wait() == -signal.SIGKILL
        found = rows()
        kept = len(found)
        assert int(said[-1]) <= kept <= int(said[-1]) + 1
        assert {one.cost for one in found} == {USD}
        assert stored("s")[:2] == (kept * USD, kept * USD)
        assert held("key:None:all") == [kept * USD if key else 0]
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
