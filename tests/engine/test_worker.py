"""What callers can count on while one worker records the sends."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

import agent_spend
from agent_spend import Usage
from agent_spend.plugin import Decoder, connect
from tests.core.support import meter, spend
from tests.exported import restart
from tests.internals import shorten_queue
from tests.ledger.support import recorded


@contextmanager
def worker_stuck():
    """As on a ledger that hangs, or while the price list loads."""
    stuck, free = threading.Event(), threading.Event()

    def hang():
        stuck.set()
        free.wait()

    connect(lambda _: Decoder()).post(hang)
    stuck.wait()
    try:
        yield
    finally:
        free.set()


class Adapter:
    def call(self):
        return 1

    def stream(self):
        yield 1

    async def call_async(self):
        return 1

    async def stream_async(self):
        yield 1


meter(Adapter, "call", "stream", "call_async", "stream_async")


def test_a_send_is_exported_and_in_the_ledger_when_its_call_returns(exported):
    for count, call in enumerate([Adapter().call, lambda: list(Adapter().stream())], 1):
        call()
        assert (len(exported.spans_so_far), recorded()) == (count, [1] * count)


def test_so_is_one_that_is_awaited(exported, run):
    async def stream():
        return [item async for item in Adapter().stream_async()]

    async def block():
        async with agent_spend.send("acme") as send:
            send.report(Usage(cost_usd=1))

    async def main():
        for count, call in enumerate([Adapter().call_async, stream, block], 1):
            await call()
            assert (len(exported.spans_so_far), recorded()) == (count, [1] * count)

    run(main)


def test_a_loop_runs_on_while_its_sends_wait_for_the_worker(exported):
    async def awaited():
        async with agent_spend.send("acme") as send:
            send.report(Usage(model="claude-haiku-4-5", input_tokens=1000))

    async def main():
        with worker_stuck():
            tasks = [asyncio.create_task(awaited()) for _ in range(200)]
            for _ in range(10):
                await asyncio.sleep(0)
                spend(cost_usd=1)  # blocking code, which must not block
            assert not any(task.done() for task in tasks)
            assert exported.spans_so_far == []
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert exported.total("agent_spend.cost") == pytest.approx(10.2)
    assert exported.reasons == [None] * 210


def test_a_span_that_ends_late_has_its_true_end(exported):
    async def main():
        with worker_stuck():
            spend(cost_usd=1)
            exported.tracer_provider.get_tracer("test").start_span("afterwards").end()

    asyncio.run(main())
    afterwards, send = exported.spans
    assert send.end_time <= afterwards.start_time


def test_a_report_that_finds_the_queue_full_makes_its_send_unmetered(
    exported, monkeypatch, warnings
):
    async def main():
        with worker_stuck(), agent_spend.send("acme") as send:
            for _ in range(500):
                send.report(Usage(cost_usd=1))

    shorten_queue(monkeypatch, 100)
    asyncio.run(main())
    assert (exported.reasons, exported.costs[0] <= 100) == (["no_usage"], True)
    assert ["unmetered" in warning for warning in warnings()] == [True]


def test_a_thread_that_outruns_the_worker_loses_nothing(exported, monkeypatch):
    shorten_queue(monkeypatch, 100)
    with agent_spend.send("acme") as send:
        for _ in range(2000):
            send.report(Usage(cost_usd=1))
    assert (exported.reasons, exported.costs) == ([None], [2000])


@pytest.mark.slow
def test_budgets_phases_and_collections_in_every_order_do_not_deadlock(service):
    service.run_quietly("""
        import faulthandler, itertools
        from contextlib import ExitStack
        from opentelemetry import metrics

        def work(order):
            for _ in range(20):
                with ExitStack() as stack:
                    blocks = [stack.enter_context(make()) for make in order]
                    spend(1, "s")
                    [getattr(block, "summary", None) for block in blocks]
                    metrics.get_meter_provider().force_flush()

        faulthandler.dump_traceback_later(200, exit=True)
        agent_spend.configure()
        sys.setswitchinterval(1e-5)
        for order in itertools.permutations([
            lambda: agent_spend.phase("work"),
            lambda: agent_spend.budget(max_cost_usd=999, key="k"),
            lambda: agent_spend.budget(max_sends=9),
        ]):
            threading.Thread(target=work, args=[order]).start()
    """)
    assert service.sink.total("agent_spend.cost") == 120


@pytest.mark.slow
def test_generators_left_in_cycles_do_not_crash_the_process(service):
    source = """
        import gc

        class Adapter:
            def stream(self):
                yield 0.01
                yield 0.01

        agent_spend.configure()
        agent_spend.wrap(Adapter, "stream", runtime="acme", usage=lambda usd: Usage(cost_usd=usd))
        for number in range(3000):
            gc.set_threshold(number % 97 + 1)
            with agent_spend.labels(team="search"), agent_spend.phase("work"):
                cycle = [Adapter().stream()]
                next(cycle[0])
                cycle.append(cycle)
                del cycle
    """
    service.run_quietly(source, OTEL_BSP_MAX_QUEUE_SIZE="10000")
    assert service.sink.total("agent_spend.cost") == pytest.approx(30)
    assert len(service.sink.sends) == 3000


@pytest.mark.stack
def test_spend_that_an_outage_hid_reaches_its_phase_too(exported, server):
    spend("s", session_cost_usd=1)
    with server.stopped(), agent_spend.phase("work"):
        spend("other", session_cost_usd=2)
    restart()
    assert exported.total("agent_spend.cost") == 3
    assert exported.total("agent_spend.phase.cost", {"agent_spend.phase.name": "work"}) == 2
