"""A run's turn is told from those that other processes make in the same rollout."""

import json

import pytest

from tests.codex.made_up import Thread, usage
from tests.live import wait_until


@pytest.fixture
def thread(tmp_path):
    return Thread(tmp_path)


def counter_reaches(exported, usd):
    wait_until(lambda: exported.total("agent_spend.cost") >= usd - 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("exit_code", [0, -9])
def test_turns_just_before_and_just_after_are_left_out(exit_code, thread, exported):
    for _ in range(300):  # more than the first step from the end of the file
        thread.whole_turn(1)
    with thread.resume() as reader:
        thread.whole_turn(5000)
        thread.begin(reader)
        bill = thread.spend(100) + thread.spend(100)
        counter_reaches(exported, bill)
        if exit_code == 0:
            thread.end()
            reader.feed(json.dumps({"type": "turn.completed", "usage": usage(thread.total)}))
        thread.whole_turn(7000)
        reader.close(exit_code)
    assert exported.costs == pytest.approx([bill])
    assert exported.reasons == ["no_result" if exit_code else None]
    assert exported.total("agent_spend.cost") == pytest.approx(bill)


def test_a_rollout_that_stops_short_of_the_printed_total_is_a_lower_bound(thread, exported):
    with thread.resume() as reader:
        thread.begin(reader)
        known = thread.spend(100)
        counter_reaches(exported, known)
        reader.feed(json.dumps({"type": "turn.completed", "usage": usage(thread.total + 20)}))
        reader.close(0)
    assert (exported.costs, exported.reasons) == (pytest.approx([known]), ["no_usage"])
