"""One session's facts in any order, from two sources, with repeats and crashes, come to its bill.

A process is a recorder that the test drives by hand, so that it can die before any one of its
writes. The engine then finishes its work from the ledger and the session file.
"""

import random
import time
from contextlib import suppress
from unittest import mock

import pytest
from opentelemetry.context import Context

from agent_spend._engine import writer
from agent_spend._engine.recorder import Recorder
from agent_spend._engine.send import TrackedSend, new_id
from agent_spend._engine.worker import JobQueue
from agent_spend._export import telemetry
from agent_spend._export.telemetry import engine
from agent_spend._ledger import open_store
from agent_spend._model.events import (
    Charge,
    Ended,
    Location,
    SendInfo,
    SendTotal,
    SessionTotal,
    Started,
    request_key,
)
from agent_spend._model.record import Tokens
from agent_spend._sources.recovery import Recovery
from tests.exported import restart

MODEL = "claude-haiku-4-5"
INPUT, OUTPUT = 1000, 5000  # its nanodollars for a token


class Killed(BaseException):
    pass


class Process:
    def __init__(self, writes_left):
        self.recorder, self.is_counting = Recorder(telemetry.current), False
        ledger = self.recorder.writer.ledger
        post = ledger.post

        def post_or_die(entries):
            nonlocal writes_left
            # These counters outlive the process, so it must not die with their dollars unrecorded.
            if (writes_left := writes_left - 1) < 0 and not self.is_counting:
                raise Killed
            return post(entries)

        ledger.post = post_or_die

    def count(self):
        self.is_counting = True
        self.recorder.outbox.count()
        self.is_counting = False

    def begin(self):
        started = Started(new_id(), "acme", time.time_ns())
        send = TrackedSend(
            started, Context(), telemetry.current(), self.recorder.changed, JobQueue()
        )
        send.start_span()
        self.recorder.enter(send)
        return send

    def vanish(self):
        self.recorder.writer.close(0)


class Session:
    def __init__(self, rng):
        self.rng, self.file = rng, []
        self.ending = rng.choice(["requests alone", "own total", "running total"])

    @property
    def bill(self):
        return sum(map(cost, self.file))

    def pay(self):
        tokens = Tokens(self.rng.randrange(1, 9000), self.rng.randrange(2, 900))
        key = request_key("acme", "s", len(self.file))
        self.file.append(Charge(key, time.time_ns(), MODEL, tokens))
        return self.file[-1]

    def facts(self):
        """Of one more send. Its reader may go over the earlier sends' requests again."""
        rng, earlier = self.rng, list(self.file)
        paid = [self.pay() for _ in range(rng.randint(1, 4))]
        stream = [placeholder(charge) if rng.random() < 0.5 else charge for charge in paid]
        facts = [*stream, *paid, *rng.sample(earlier, rng.randint(0, len(earlier)))]
        facts += rng.choices(facts, k=rng.randrange(4))
        if self.ending == "own total":
            facts += [SendTotal((Charge(model=MODEL, cost=sum(map(cost, paid))),))] * 2
        rng.shuffle(facts)
        if self.ending == "running total":  # it says that it covers what has been seen
            seen = max(min(i for i, f in enumerate(facts) if f.key == one.key) for one in facts)
            for _ in range(2):
                facts.insert(rng.randint(seen + 1, len(facts)), SessionTotal(self.bill))
        return facts, SendInfo("s", resumed=bool(earlier), location=Location({}, "s", len(earlier)))

    def recover(self, runtime, info):
        return self.file[info.location[2] :]


def cost(charge):
    return charge.tokens.uncached * INPUT + charge.tokens.output * OUTPUT


def placeholder(charge):
    return charge._replace(tokens=Tokens(charge.tokens.uncached, 1), final=False)


def one_send(session, rng):
    """Its first write comes before its first request, which takes far longer than a tick."""
    process = Process(writes_left=rng.choice([999, rng.randint(1, 9)]))
    recorder, send = process.recorder, process.begin()
    facts, about = session.facts()
    with suppress(Killed):
        send.report(about)
        recorder.write_all()
        for fact in [*facts, Ended("passed")]:
            send.report(fact)
            if rng.random() < 0.3:
                recorder.write_all()
            if rng.random() < 0.2:
                process.count()
        recorder.write_all()
        process.count()
        recorder.outbox.finish(0)
    process.vanish()


def recover(session):
    worker = engine().worker
    with mock.patch("agent_spend._sources.recovery.recover", session.recover):
        worker.post(queue := JobQueue(), Recovery(engine()).round)
        assert worker.wait_fully(queue, 60)
    restart()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_the_bill_is_recorded_once(exported, any_ledger, monkeypatch, seed):
    store = open_store()
    if any_ledger == "memory":  # so that it outlives its processes
        monkeypatch.setattr(writer, "open_store", lambda: store)
    rng = random.Random(seed)
    session, bills = Session(rng), []
    for _ in range(5):
        one_send(session, rng)
        for _ in range(rng.randint(1, 2)):
            recover(session)
        bills.append(session.bill - sum(bills))
        assert exported.total("agent_spend.cost") == pytest.approx(session.bill / 1e9, abs=1e-12)

    assert [row.cost for row in store.history(0, 2**62)] == bills
    assert (store.open_sends(), store.orphans()) == ([], {})
    store.close()
    copies = {(s.context.span_id, s.attributes["agent_spend.cost.usd"]) for s in exported.sends}
    assert sorted(usd for _, usd in copies) == sorted(bill / 1e9 for bill in bills)
    assert exported.total("agent_spend.sends") == 5
