"""Seeded damage to the recordings, seeded histories of a connection, and huge rollouts."""

import random
import tracemalloc

import pytest

from harness.recordings import case, cases
from tests.codex.replay import Replay, as_file
from tests.codex.wire import Server
from tests.exported import TOLERANCE, restart
from tests.fuzz import damaged_file, mutate
from tests.live import wait_until

SEEDS = range(4)


def check_all(exported, folder, **damage):
    """No damage loses a send, raises, or books an absurd cost."""
    for recorded in cases("codex"):
        before = len(exported.sends), exported.total("agent_spend.sends")
        spent = exported.total("agent_spend.cost")
        Replay(recorded, folder / recorded.name, **damage).play(restart)
        sends = sum(len(run.get("sends") or [run]) for run in recorded.meta["invocations"])
        assert exported.total("agent_spend.sends") == before[1] + sends, recorded
        assert 0 <= exported.total("agent_spend.cost") - spent < 5, recorded
    for cost, reason in zip(exported.costs, exported.reasons, strict=True):
        assert cost is not None or reason is not None


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_rollouts(seed, exported, tmp_path):
    rng = random.Random(seed)
    check_all(exported, tmp_path, save=lambda lines: damaged_file(lines, rng))


@pytest.mark.slow
@pytest.mark.parametrize("save", [as_file, None], ids=["rollouts", "no rollouts"])
@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_output(seed, save, exported, tmp_path):
    rng = random.Random(seed)

    def spoil(lines):
        return mutate(lines, rng, 2) if len(lines) > 1 or rng.random() < 0.2 else lines

    check_all(exported, tmp_path, save=save, spoil=spoil)


@pytest.mark.parametrize("fault", ["lost", "repeated"])
@pytest.mark.parametrize(
    "name", ["exec-resume", "exec-subagent", "sdk-auto-review", "sdk-subagent"]
)
def test_no_one_faulty_record_gives_a_wrong_metered_cost(
    name, fault, exported, tmp_path, monkeypatch
):
    recorded = case("codex", name)
    for request in (r for run in recorded.meta["invocations"] for r in run["billed"]):

        def save(lines, response=f"resp_{request['n']}"):
            hit = [line["payload"].get("response_id") == response for line in lines]
            times = [1 if not is_hit else 0 if fault == "lost" else 2 for is_hit in hit]
            return as_file(line for line, n in zip(lines, times, strict=True) for _ in range(n))

        # A ledger books each request once, so each replay needs its own.
        monkeypatch.setenv("AGENT_SPEND_LEDGER", str(tmp_path / f"{request['n']}.sqlite3"))
        restart()
        done = len(exported.spans)
        Replay(recorded, tmp_path / str(request["n"]), save=save).play(restart)
        sends = [span.attributes for span in exported.spans[done:]]
        missing = recorded.meta["billed_usd"] - sum(s.get("agent_spend.cost.usd", 0) for s in sends)
        assert missing >= -TOLERANCE
        assert missing <= TOLERANCE or any(send["agent_spend.unmetered"] for send in sends)


@pytest.mark.slow
def test_a_huge_rollout_is_read_in_bounded_memory(exported, tmp_path):
    class Huge(Replay):
        def write_rollout(self, path, lines):
            with path.open("wb") as file:
                file.write(as_file(lines[:1]))
                file.seek(500 << 20)
                file.write(b"\n" + as_file(lines[1:]))

    recorded = case("codex", "exec-compact-openai-provider")
    tracemalloc.start()
    try:
        Huge(recorded, tmp_path).play()
        wait_until(lambda: exported.sends)  # `close` waits only for a while
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert exported.costs == pytest.approx([recorded.meta["billed_usd"]])
    assert peak < 150 << 20


def turn_of(server, rng, thread, turn, bills):
    """One send, a step at a time, with subagents that may outlive its turn."""
    server.send(turn, thread, reply_first=rng.random() < 0.5)
    bills[turn] = server.spend(turn, rng.randint(1, 999), thread)
    running = [(thread, turn)]
    while running:
        yield
        actor, own = rng.choice(running)
        roll = rng.random()
        if roll < 0.4:
            bills[turn] += server.spend(own, rng.randint(1, 999), actor)
        elif roll < 0.6:
            child = f"child-{rng.random()}"
            server.spawn(own, child, actor, older_tools=roll < 0.5)
            server.begin(f"turn-{child}", child, root=turn)
            bills[turn] += server.spend(f"turn-{child}", rng.randint(1, 999), child)
            running.append((child, f"turn-{child}"))
        else:
            server.end(own, actor, rng.choice(["completed", "completed", "failed", "interrupted"]))
            running.remove((actor, own))


@pytest.mark.parametrize("seed", range(8))
def test_each_dollar_lands_once_on_the_send_that_spent_it(seed, exported):
    """Three threads at once, through kills, closes and restarts."""
    rng, totals, bills = random.Random(seed), {}, {}
    for _ in range(4):
        server, turns = Server(totals), dict.fromkeys(["x", "y", "z"])
        for thread in turns:
            server.open(thread, "thread/resume" if thread in totals else "thread/start")
            if thread in totals and rng.random() < 0.5:
                server.spend("an old turn", 0, thread)  # the replay of the stored total
        for _ in range(40):
            thread = rng.choice(list(turns))
            turns[thread] = turns[thread] or turn_of(server, rng, thread, f"t{len(bills)}", bills)
            if next(turns[thread], "ended") == "ended":
                turns[thread] = None
        rng.choice([server.die, server.client.close])()
        restart()
    assert exported.costs == pytest.approx(list(bills.values()))
