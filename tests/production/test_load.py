import json
from collections import Counter

import pytest


def assert_no_cross_talk(service, *, workers, sends):
    """Worker n spends n dollars a send, in a session, a phase and a label of its own."""
    found = Counter(
        (a["gen_ai.conversation.id"], a["agent_spend.phase.name"], a["worker"], cost)
        for span, cost in zip(service.sink.sends, service.costs, strict=True)
        for a in [span.attributes]
    )
    assert found == {(str(n), str(n), str(n), n): sends for n in range(workers)}
    phases = {span.span_id: span.name for span in service.sink.spans}
    for span in service.sink.sends:
        assert phases[span.parent_id] == f"phase {span.attributes['worker']}"
    bill = sum(range(workers)) * sends
    for metric in "cost", "phase.cost", "send.cost", "session.cost":
        assert service.sink.total(f"agent_spend.{metric}") == bill
    assert service.sink.total("agent_spend.sends", unmetered=False) == workers * sends


@pytest.mark.slow
def test_64_threads(service):
    service.run_quietly("""
        def work(n):
            together.wait()
            with agent_spend.labels(worker=n), agent_spend.phase(str(n)):
                for count in range(1, 26):
                    with agent_spend.send("acme", session_id=str(n)) as send:
                        send.report(Usage(session_cost_usd=n * count))

        agent_spend.configure()
        sys.setswitchinterval(1e-4)
        together = threading.Barrier(64)
        for n in range(64):
            threading.Thread(target=work, args=[n]).start()
    """)
    assert_no_cross_talk(service, workers=64, sends=25)


@pytest.mark.slow
def test_1000_concurrent_asyncio_sends(service):
    service.run("""
        import asyncio

        class Adapter:
            async def send(self, n):
                await together.wait()
                return Usage(session_id=str(n), session_cost_usd=n)

        async def work(n):
            async with agent_spend.labels(worker=n), agent_spend.phase(str(n)):
                await Adapter().send(n)

        async def main():
            await asyncio.gather(*map(work, range(1000)))

        agent_spend.configure()
        agent_spend.wrap(Adapter, "send", runtime="acme", usage=lambda usage: usage)
        together = asyncio.Barrier(1000)
        asyncio.run(main())
    """)
    assert_no_cross_talk(service, workers=1000, sends=1)


@pytest.mark.slow
def test_a_label_with_unbounded_values(service):
    source = """
        agent_spend.configure()
        for number in range(5000):
            with agent_spend.labels(team="search", request=number):
                spend(0.01)
    """
    _, errors = service.run(source, OTEL_BSP_MAX_QUEUE_SIZE="5000")
    (warning,) = errors.splitlines()
    assert "'request' has more than 200 values" in warning
    assert len(service.sink.points("agent_spend.cost")) == 201
    assert service.sink.total("agent_spend.cost", team="search") == pytest.approx(50)
    assert service.sink.total("agent_spend.cost", request="_other") == 48
    assert len(set(service.values("request"))) == 5000


@pytest.mark.slow
def test_streams_that_are_left(service):
    service.run_quietly("""
        import asyncio, contextlib, gc
        from opentelemetry.context import get_current

        class Adapter:
            async def stream(self):
                try:
                    yield 1
                    await asyncio.sleep(600)
                finally:
                    await asyncio.sleep(0)

        async def read(then):
            async for _ in Adapter().stream():
                if then():
                    break

        async def main():
            await read(lambda: True)
            with contextlib.suppress(ZeroDivisionError):
                await read(lambda: 1 / 0)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(read(lambda: False), 0.01)
            cycle = [Adapter().stream()]
            cycle.append(cycle)
            await anext(cycle[0])
            del cycle
            gc.collect()
            await anext(kept)
            assert not get_current()
            while len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0)

        agent_spend.configure()
        agent_spend.wrap(Adapter, "stream", runtime="acme", usage=lambda n: Usage(cost_usd=n))
        kept = Adapter().stream()
        asyncio.run(main())
    """)
    assert service.costs == [1] * 5
    assert service.values("agent_spend.unmetered") == [True] * 5
    assert [span.parent_id for span in service.sink.spans] == [None] * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("filler", "megabytes"),
    [(b'{"text":"' + b"x" * 116 + b'"}\n', 500), (b"\n", 500), (b'{"cost":"x', 100)],
    ids=["500 MB", "500 MB of empty lines", "one line of 100 MB"],
)
def test_a_huge_session_file_is_read_whole_in_bounded_memory(service, filler, megabytes):
    with (service.box.cwd / "session.jsonl").open("wb") as file:
        file.write(b'{"cost":1}\n')
        for _ in range(megabytes):
            file.write(filler * (2**20 // len(filler)))
        file.write(b'\n{"cost":2}\n')
    output = service.run_quietly("""
        import json, pathlib, tracemalloc
        from agent_spend.plugin.tools import Tail, read_backwards

        tracemalloc.start()
        tail = Tail(pathlib.Path("session.jsonl"))
        found = [list(tail.read(b'"cost"')), list(read_backwards(tail.path, b'"cost"'))[::-1]]
        print(json.dumps([found, tracemalloc.get_traced_memory()[1]]))
    """)
    found, peak_bytes = json.loads(output)
    assert found == [[{"cost": 1}, {"cost": 2}]] * 2
    assert peak_bytes < 150 * 2**20
