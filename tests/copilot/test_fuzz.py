"""Seeded damage to the recordings, and seeded histories of a session."""

import asyncio
import os
import random
import re
import tracemalloc

import pytest

from tests.copilot import events as e
from tests.copilot.replay import CLI_CASES, SDK_CASES, Machine, Runtime, replay_sdk
from tests.exported import restart
from tests.fuzz import damaged_file, mutate
from tests.live import wait_until

SEEDS = range(4)
UNREAD = re.compile(r"^tool\.|^system\.|_(delta|loaded|updated|changed|result|success)$|message_")


def read(events):
    """Only what a reader looks at, so that the damage lands there."""
    return [event for event in events if not UNREAD.search(event["type"])]


def check_sanity(exported, sends):
    assert exported.values("agent_spend.unprompted").count(None) == sends
    assert exported.total("agent_spend.sends") == sends
    assert all(0 <= cost < 1 for cost in exported.costs if cost is not None)
    for cost, reason in zip(exported.costs, exported.reasons, strict=True):
        assert cost is not None or reason is not None


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_output_and_journals(seed, exported, tmp_path):
    rng, sends = random.Random(seed), 0
    for case in CLI_CASES:
        machine = Machine(tmp_path / case.name)
        for run in case.meta["invocations"] * 2:
            machine.replay(case, run, spoil=lambda events: damaged_file(read(events), rng))
            sends += 1
    check_sanity(exported, sends)


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_sdk_events(seed, exported):
    rng, sends = random.Random(seed), 0
    for case in SDK_CASES:
        for run in case.meta["invocations"]:
            asyncio.run(replay_sdk(case, run, lambda events: mutate(read(events), rng)))
            sends += len(run["sends"])
    check_sanity(exported, sends)


@pytest.mark.slow
def test_a_huge_journal_is_read_in_bounded_memory(exported, machine):
    machine.append([e.start()])
    os.truncate(next(machine.home.glob("session-state/*/events.jsonl")), 200 << 20)
    asked = e.prompt()
    journal = [{}, e.resume(), asked, e.record(1)]
    tracemalloc.start()
    try:
        machine.run([asked, *e.printed_call(), e.result()], journal=journal)
        wait_until(lambda: exported.sends)  # `close` waits only for a while
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (exported.costs, exported.reasons) == ([1], [None])
    assert peak < 150 << 20


async def live_through(rng):
    """Random sends, gaps, queues, kills and restarts. Returns each send's bill."""
    runtime, total, bills = Runtime(), 0, []
    runtime.emit(e.start())
    for _ in range(30):
        queue = [await runtime.session.send("hello") for _ in range(rng.choice([1, 1, 3]))]
        for message_id in queue:
            charges = [rng.randint(1, 99) / 100 for _ in range(rng.randint(1, 3))]
            runtime.emit(e.prompt(message_id))
            for charge in charges:
                total += charge
                runtime.emit(*e.call(charge), *([e.checkpoint(total)] * rng.choice([0, 0, 1, 2])))
            bills.append(sum(charges))
        ending = rng.choice(["idle", "idle", "kill", "exit"])
        if ending == "idle":
            runtime.emit(*e.idle())
            continue
        if ending == "kill":
            await runtime.die()
        restart()
        total += rng.choice([0, 5])  # used elsewhere, without us
        runtime = Runtime()
        runtime.emit(e.resume())
    return bills


@pytest.mark.parametrize("seed", range(10))
def test_each_dollar_lands_once_on_the_send_that_spent_it(seed, exported):
    bills = asyncio.run(live_through(random.Random(seed)))
    assert exported.costs == pytest.approx(bills)
