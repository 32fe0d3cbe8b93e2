"""Random sends, kills, resumes and restarts against a runtime whose true bill is known."""

import random
from collections import Counter
from contextlib import nullcontext, suppress

import pytest

import agent_spend
from agent_spend import Usage
from tests.exported import restart

STYLES = ["own cost", "running total", "both", "tokens, then a total"]


class Session:
    """Money is in millionths of a dollar, the price of one of this model's input tokens."""

    def __init__(self, name, rng):
        self.name, self.style = name, rng.choice(STYLES)
        self.resumed = rng.random() < 0.3
        self.total = rng.randrange(10**7) if self.resumed else 0
        self.billed = 0

    def request(self, cost):
        """What the runtime says after a paid request."""
        self.billed += cost
        self.total += cost
        if self.style == "tokens, then a total":
            return Usage(model="claude-haiku-4-5", input_tokens=cost)
        return Usage(
            cost_usd=None if self.style == "running total" else cost / 1e6,
            session_cost_usd=None if self.style == "own cost" else self.total / 1e6,
        )

    def result(self):
        return Usage() if self.style in STYLES[::2] else Usage(session_cost_usd=self.total / 1e6)


def one_send(session, rng, *, ending, through_facade):
    def start(runtime):
        return agent_spend.send(runtime, session_id=session.name, resumed=session.resumed)

    facade = start("acme") if through_facade else nullcontext()
    with suppress(OSError, KeyboardInterrupt), facade as outer, start("acme") as inner:
        reports = [session.request(rng.randrange(1, 10**5)) for _ in range(rng.randint(1, 3))]
        if ending == "result":
            reports += [session.result()] * rng.randint(1, 2)
        else:
            reports = reports[: rng.randrange(len(reports)) if ending != "crash" else 0]
        for report in reports:
            for send in filter(None, (inner, outer)):
                send.report(report)
        if ending == "exit":
            restart()
        elif ending != "result":
            raise OSError if ending == "crash" else KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_the_books_balance(exported, seed):
    rng = random.Random(seed)
    sessions = [Session(f"s{number}", rng) for number in range(4)]
    faults = ["crash", "cancel", "exit"] * (seed % 3)
    sends = 0
    for _ in range(40):
        through_facade = rng.random() < 0.2
        sends += 1 + through_facade
        with agent_spend.phase(rng.choice("abc")):
            ending = rng.choice(["result"] * 12 + faults)
            one_send(rng.choice(sessions), rng, ending=ending, through_facade=through_facade)
        if rng.random() < 0.1:
            restart()

    flags = Counter(exported.values("agent_spend.unmetered"))
    assert sends == flags[True] + flags[False] == exported.total("agent_spend.sends")
    assert flags[True] == exported.total("agent_spend.sends", {"agent_spend.unmetered": True})
    assert all(cost is None or cost >= 0 for cost in exported.costs)

    recorded = pytest.approx(sum(filter(None, exported.costs)))
    assert exported.total("agent_spend.cost") == recorded
    assert exported.total("agent_spend.phase.cost") == recorded
    assert exported.total("agent_spend.session.cost") == recorded
    assert (
        sum(p.attributes.get("agent_spend.phase.cost.usd", 0) for p in exported.phases) == recorded
    )

    for session in sessions:
        own = [s.attributes for s in exported.sends]
        own = [a for a in own if a["gen_ai.conversation.id"] == session.name]
        cost = round(sum(a.get("agent_spend.cost.usd", 0) for a in own) * 1e6)
        assert cost <= session.billed
        assert cost == session.billed or any(a["agent_spend.unmetered"] for a in own)
