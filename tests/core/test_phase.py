import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

import agent_spend
from agent_spend import PhaseSummary, Usage, phase
from tests.core.support import cancel_when_idle, no_context, pause, spend
from tests.exported import restart

OUTCOMES = ["passed", "failed", "died", "aborted", "cancelled", "ceiling", "send_budget"]


def outcomes(exported):
    return [span.attributes["agent_spend.phase.outcome"] for span in exported.phases]


def costs(exported):
    return {s.name: s.attributes.get("agent_spend.phase.cost.usd") for s in exported.phases}


def test_a_phase_is_the_parent_and_the_sum_of_its_sends(exported):
    with agent_spend.labels(team="search"), phase("implement") as implement:
        spend(cost_usd=0.1, input_tokens=100, output_tokens=5, cache_read_tokens=60)
        assert (implement.summary.cost_usd, implement.summary.outcome) == (0.1, None)
        spend(cost_usd=0.2, input_tokens=10, cache_write_tokens=7)
        spend()

    (span,) = exported.phases
    assert [send.parent for send in exported.sends] == [span.context] * 3
    assert exported.values("agent_spend.phase.name") == ["implement"] * 3
    assert implement.summary == PhaseSummary("implement", "passed", 0.3, 3, 1, 110, 5, 60, 7)
    assert dict(span.attributes) == {
        "team": "search",
        "agent_spend.phase.name": "implement",
        "agent_spend.phase.outcome": "passed",
        "agent_spend.phase.cost.usd": 0.3,
        "agent_spend.phase.sends": 3,
        "agent_spend.phase.unmetered_sends": 1,
        "agent_spend.phase.input_tokens": 110,
        "agent_spend.phase.output_tokens": 5,
        "agent_spend.phase.cache_read_tokens": 60,
        "agent_spend.phase.cache_write_tokens": 7,
    }


def test_an_empty_phase_is_free_and_an_unmetered_one_is_unknown(exported):
    with phase("empty"):
        pass
    with phase("unknown"):
        spend()
    assert costs(exported) == {"phase empty": 0, "phase unknown": None}


def throw(error):
    raise error


def die():
    with agent_spend.send("acme"):
        raise ConnectionError


def exceed(**limit):
    with agent_spend.budget(**limit):
        spend(cost_usd=1)
        spend(cost_usd=1)


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        (lambda: None, "passed"),
        (lambda: throw(ValueError()), "failed"),
        (die, "died"),
        (lambda: throw(KeyboardInterrupt()), "aborted"),
        (lambda: throw(SystemExit()), "aborted"),
        (lambda: throw(asyncio.CancelledError()), "cancelled"),
        (lambda: throw(BaseExceptionGroup("", [asyncio.CancelledError()])), "cancelled"),
        (lambda: throw(BaseExceptionGroup("", [asyncio.CancelledError(), OSError()])), "failed"),
        (lambda: exceed(max_cost_usd=1), "ceiling"),
        (lambda: exceed(max_seconds=0), "ceiling"),
        (lambda: exceed(max_sends=1), "send_budget"),
        (restart, "died"),
    ],
)
def test_the_outcome_follows_from_the_way_out(exported, body, outcome):
    with suppress(BaseException), phase("work") as work:
        body()
    assert outcomes(exported) == [work.summary.outcome] == [outcome]
    assert exported.phases[0].status.is_ok == (outcome in ("passed", "cancelled"))
    (point,) = exported.points("agent_spend.phases")
    assert point.value == 1
    assert point.attributes == {
        "agent_spend.phase.name": "work",
        "agent_spend.phase.outcome": outcome,
    }
    assert no_context()


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_an_outcome_that_was_set_holds(exported, outcome):
    with suppress(OSError), phase("work") as work:
        spend(cost_usd=2)
        work.set_outcome(outcome)
        raise OSError
    assert outcomes(exported) == [outcome]
    assert exported.total("agent_spend.phase.cost", {"agent_spend.phase.outcome": outcome}) == 2


def test_a_cancelled_phase(exported, run):
    async def work():
        async with phase("work"):
            await pause(60)

    run(lambda: cancel_when_idle(work))
    assert outcomes(exported) == ["cancelled"]


def test_an_outer_phase_includes_the_inner_and_metrics_count_each_dollar_once(exported):
    with phase("outer"):
        spend(cost_usd=1)
        with phase("inner"):
            spend(cost_usd=2)
    inner, outer = exported.phases
    assert inner.parent == outer.context
    assert costs(exported) == {"phase inner": 2, "phase outer": 3}
    for metric in "agent_spend.cost", "agent_spend.phase.cost":
        by_phase = {
            p.attributes["agent_spend.phase.name"]: p.value for p in exported.points(metric)
        }
        assert by_phase == {"outer": 1, "inner": 2}


def test_a_decorator_makes_a_phase_of_each_whole_call(exported, run):
    class Steps:
        @phase("function")
        def function(self, depth):
            spend(cost_usd=1)
            return depth and self.function(depth - 1)

        @phase("class method")
        @classmethod
        def class_method(cls):
            spend(cost_usd=1)

        @phase("coroutine")
        async def coroutine(self):
            await pause()
            spend(cost_usd=1)

        @phase("generator")
        def generator(self):
            yield
            spend(cost_usd=1)

        @phase("async generator")
        async def async_generator(self):
            yield
            spend(cost_usd=1)

    async def main():
        steps = Steps()
        steps.function(1)
        Steps.class_method()
        await steps.coroutine()
        for _ in steps.generator():
            assert no_context()
        async for _ in steps.async_generator():
            assert no_context()
        next(steps.generator())

    run(main)
    found = [span.attributes["agent_spend.phase.cost.usd"] for span in exported.phases]
    assert found == [1, 2, 1, 1, 1, 1, 0]
    assert outcomes(exported) == ["passed"] * 6 + ["cancelled"]


def test_a_phase_inside_a_context_manager_of_the_users(exported):
    @contextmanager
    def step(name):
        with phase(name):
            yield

    with step("work"):
        spend(cost_usd=1)
    assert costs(exported) == {"phase work": 1}
    assert no_context()


def test_a_generator_that_is_closed_late_does_not_bring_an_old_phase_back(exported):
    def steps():
        with agent_spend.labels(step="one"):
            yield

    with phase("first"):
        stream = steps()
        next(stream)
    with phase("second"):
        stream.close()
        spend(cost_usd=1)
    assert costs(exported) == {"phase first": 0, "phase second": 1}
    assert no_context()


def test_tasks_that_share_one_phase_object_each_get_their_own(exported):
    shared = phase("work")

    async def work(cost):
        async with shared as mine:
            for _ in range(cost % 3):
                await pause()
            spend(cost_usd=cost)
        assert (mine.summary.cost_usd, mine.summary.outcome) == (cost, "passed")
        assert no_context()

    async def main():
        await asyncio.gather(*map(work, range(20)))

    asyncio.run(main())
    assert outcomes(exported) == ["passed"] * 20


def test_a_phase_follows_the_context_into_tasks_and_threads(exported):
    async def in_task():
        spend(cost_usd=1)

    async def main():
        with phase("work"), ThreadPoolExecutor() as pool:
            await asyncio.create_task(in_task())
            await asyncio.to_thread(spend, cost_usd=2)
            pool.submit(contextvars.copy_context().run, spend, cost_usd=4).result()
            bare = threading.Thread(target=spend, kwargs={"cost_usd": 8})
            bare.start()
            bare.join()

    asyncio.run(main())
    assert costs(exported) == {"phase work": 7}


def test_a_send_that_outlives_its_phase_is_unmetered_there_and_counted_later(exported):
    async def slow():
        with agent_spend.send("acme") as send:
            await pause()
            send.report(Usage(cost_usd=1))

    async def main():
        with phase("work") as work:
            task = asyncio.create_task(slow())
            await pause()
        await task
        return work.summary

    summary = asyncio.run(main())
    assert (summary.sends, summary.unmetered_sends, summary.cost_usd) == (1, 1, None)
    assert exported.total("agent_spend.phase.cost") == exported.total("agent_spend.phases") == 1
