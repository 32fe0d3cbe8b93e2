"""Wrapped generators: one span on every way out, and no context left behind."""

import asyncio
import gc
import threading
from contextlib import aclosing, closing, suppress

import pytest
from opentelemetry import trace

import agent_spend
from tests.core.support import cancel_when_idle, meter, no_context, pause, spend


@pytest.fixture
def adapter(exported):
    """Its streams hold a span of their own across their yields, as real ones often do."""
    tracer = exported.tracer_provider.get_tracer("test")

    class Adapter:
        def stream(self, *steps):
            with tracer.start_as_current_span("http") as span:
                for step in steps:
                    if isinstance(step, Exception):
                        raise step
                    yield step
                    assert trace.get_current_span() is span

        async def astream(self, *steps, seconds=0):
            with agent_spend.labels(inside="stream"):
                for step in steps:
                    if isinstance(step, Exception):
                        raise step
                    yield step
                    await pause(seconds)

        def echo(self):
            try:
                yield (yield None)
            except KeyError:
                yield 10
            return 100

        async def aecho(self):
            try:
                yield (yield None)
            except KeyError:
                yield 10

    meter(Adapter, "stream", "astream", "echo", "aecho")
    return Adapter()


ENDINGS = pytest.mark.parametrize(
    ("steps", "cost", "outcome", "reason"),
    [
        ((1, None, 2), 3, "passed", None),
        ((None,), None, "passed", "no_usage"),
        ((1, OSError()), 1, "failed", None),
        ((1, None, OSError()), 1, "died", "no_result"),
    ],
)


@ENDINGS
def test_a_stream_read_to_its_end(exported, adapter, steps, cost, outcome, reason):
    with suppress(OSError):
        for item, step in zip(adapter.stream(*steps), steps, strict=True):
            assert item is step
            assert no_context()
    assert (exported.costs, exported.outcomes, exported.reasons) == ([cost], [outcome], [reason])
    assert exported.spans[0].parent == exported.sends[0].context
    assert no_context()


@ENDINGS
def test_an_async_stream_read_to_its_end(exported, adapter, run, steps, cost, outcome, reason):
    async def main():
        with suppress(OSError):
            async for _ in adapter.astream(*steps):
                assert no_context()
        assert no_context()

    run(main)
    assert (exported.costs, exported.outcomes, exported.reasons) == ([cost], [outcome], [reason])


def leave_by_break(open_stream):
    for _ in open_stream():
        break


def leave_by_close(open_stream):
    with closing(open_stream()) as stream:
        next(stream)
    stream.close()
    assert list(stream) == []


def leave_by_error(open_stream):
    with suppress(KeyError):
        for _ in open_stream():
            raise KeyError


def leave_to_the_collector(open_stream):
    cycle = [open_stream()]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()


@pytest.mark.parametrize(
    "leave", [leave_by_break, leave_by_close, leave_by_error, leave_to_the_collector]
)
def test_a_stream_that_is_left_early(exported, adapter, leave):
    with agent_spend.phase("work") as work:
        leave(lambda: adapter.stream(1, 2))
        spend(cost_usd=4)
    assert exported.costs == [1, 4]
    assert (exported.outcomes, exported.reasons) == (["cancelled", "passed"], ["no_result", None])
    assert [span.parent for span in exported.sends] == [exported.phases[0].context] * 2
    assert work.summary.cost_usd == 5
    assert no_context()


async def aleave_by_break(open_stream):
    async for _ in open_stream():
        break


async def aleave_by_close(open_stream):
    async with aclosing(open_stream()) as stream:
        await anext(stream)
    assert await anext(stream, "over") == "over"


async def aleave_by_cancel(open_stream):
    async def read():
        async for _ in open_stream():
            pass

    await cancel_when_idle(read)


async def aleave_to_the_collector(open_stream):
    cycle = [open_stream()]
    cycle.append(cycle)
    await anext(cycle[0])
    del cycle
    gc.collect()


@pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected")
@pytest.mark.parametrize(
    "leave", [aleave_by_break, aleave_by_close, aleave_by_cancel, aleave_to_the_collector]
)
def test_an_async_stream_that_is_left_early(exported, adapter, run, leave):
    async def main():
        async with agent_spend.phase("work") as work:
            await leave(lambda: adapter.astream(1, 2, seconds=60))
            spend(cost_usd=4)
        assert work.summary.cost_usd == 5
        await pause()
        assert no_context()

    run(main)
    assert exported.costs == [1, 4]
    assert (exported.outcomes, exported.reasons) == (["cancelled", "passed"], ["no_result", None])
    assert [span.parent for span in exported.sends] == [exported.phases[0].context] * 2
    assert exported.values("inside") == [None, None]


def test_send_throw_and_the_return_value_pass_through(exported, adapter):
    def delegate():
        assert (yield from adapter.echo()) == 100

    stream = delegate()
    assert [next(stream), stream.send(1), stream.throw(KeyError())] == [None, 1, 10]
    assert list(stream) == []
    assert (exported.costs, exported.outcomes) == ([111], ["passed"])


def test_asend_and_athrow_pass_through(exported, adapter, run):
    async def main():
        stream = adapter.aecho()
        assert await anext(stream) is None
        assert await stream.asend(1) == 1
        assert await stream.athrow(KeyError()) == 10
        with pytest.raises(OSError, match="mine"):
            await stream.athrow(OSError("mine"))

    run(main)
    assert (exported.costs, exported.values("error.type")) == ([11], ["OSError"])


def test_a_stream_that_never_starts_is_no_send(exported, adapter, run):
    adapter.stream(1)
    adapter.stream(1).close()

    async def main():
        await adapter.astream(1).aclose()

    run(main)
    assert exported.spans == []


def test_each_step_may_run_in_another_task(exported, adapter):
    async def main():
        stream = adapter.astream(1, 2)
        while await asyncio.ensure_future(anext(stream, None)):
            pass

    asyncio.run(main())
    assert (exported.costs, exported.outcomes) == ([3], ["passed"])


def test_a_stream_may_be_finished_on_another_thread(exported, adapter):
    stream = adapter.echo()
    next(stream)
    thread = threading.Thread(target=list, args=[stream])
    thread.start()
    thread.join()
    assert (exported.costs, exported.outcomes) == ([100], ["passed"])


def test_a_close_that_the_generator_refuses_does_not_end_the_send(exported, adapter):
    async def main():
        stream = adapter.astream(1, 2)
        await anext(stream)
        step = asyncio.ensure_future(anext(stream))
        await pause()
        with pytest.raises(RuntimeError, match="already running"):
            await stream.aclose()
        assert [await step, await anext(stream, None)] == [2, None]

    asyncio.run(main())
    assert (exported.costs, exported.outcomes) == ([3], ["passed"])


def test_interleaved_streams_are_apart(exported, adapter):
    list(zip(adapter.stream(1, 2), adapter.stream(10, 20), strict=True))
    assert exported.costs == [3, 30]
    assert [span.parent for span in exported.sends] == [None, None]
