"""`agent_spend.testing.isolated`, as a user's tests would use it."""

import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import agent_spend
from agent_spend import BudgetExceeded, Usage
from agent_spend.plugin import Decoder, Ended, Run, connect
from agent_spend.testing import RecordedSend, isolated
from harness.sandbox import Sandbox
from tests.clients.support import CHAT, question
from tests.exported import Exported, restart


def spend_a_dollar():
    with agent_spend.send("acme") as send:
        send.report(Usage(cost_usd=1))


def test_it_meters_a_program_that_is_not_instrumented_and_then_stops(client, provider, tmp_path):
    with agent_spend.testing.isolated(labels="env=test") as spend:
        with agent_spend.phase("ask"), Run("framework", agent_name="support", session_id="s1"):
            client.post(CHAT, json=question())
        (billed,) = provider.bill()
        assert spend.cost_usd == pytest.approx(billed["usd"])
    client.post(CHAT, json=question())
    (send,) = spend.sends
    names = "framework", "support", "s1", "gpt-5.4", "ask", {"env": "test"}, "passed"
    read = billed["fresh"] + billed["read"]
    assert send == RecordedSend(*names, spend.cost_usd, None, None, read, billed["out"])
    restart()
    assert list(tmp_path.iterdir()) == []


def test_each_block_starts_with_an_empty_ledger_on_every_thread():
    for _ in range(2):
        with isolated(budgets="total=1/month") as spend, ThreadPoolExecutor() as pool:
            pool.submit(spend_a_dollar).result()
            with pytest.raises(BudgetExceeded):
                pool.submit(spend_a_dollar).result()
        assert spend.cost_usd == 1


def test_the_programs_own_ledger_settings_and_telemetry_are_left_alone(exported, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "total=2/month")
    monkeypatch.setenv("AGENT_SPEND_LABELS", "env=prod")
    restart()
    before = dict(os.environ)
    with agent_spend.phase("real") as real, agent_spend.send("acme") as open_send:
        open_send.report(Usage(cost_usd=1))
        with pytest.raises(ZeroDivisionError), isolated() as spend:  # noqa: PT012
            for _ in range(3):
                spend_a_dollar()
            raise ZeroDivisionError
    assert [send.labels for send in spend.sends] == [{}] * 3
    assert dict(os.environ) == before
    spend_a_dollar()
    with pytest.raises(BudgetExceeded, match=r"\$2.00 spent"):
        spend_a_dollar()
    assert (exported.costs, exported.reasons, real.summary.cost_usd) == ([1, 1], [None] * 2, 1)
    assert exported.total("agent_spend.cost", {"env": "prod"}) == 2


def test_a_program_that_instruments_itself_inside_the_block_exports_nothing():
    found = Exported()
    with isolated() as spend:
        agent_spend.instrument(
            tracer_provider=found.tracer_provider, meter_provider=found.meter_provider
        )
        with agent_spend.phase("work"):
            spend_a_dollar()
    assert (spend.cost_usd, found.spans, found.total("agent_spend.cost")) == (1, [], 0)


def test_blocks_nest_and_a_connection_follows_the_innermost(exported):
    channel = connect(lambda _: Decoder())

    def prompt(usd):
        channel.post(channel.begin("acme", None).report, Usage(cost_usd=usd), Ended("passed"))

    prompt(1)
    with isolated() as outer:
        prompt(2)
        with isolated() as inner:
            prompt(4)
        prompt(8)
    prompt(16)
    assert (outer.cost_usd, inner.cost_usd, exported.costs) == (10, 4, [1, 16])


def test_a_send_that_is_left_open_ends_with_the_block(client, tmp_path):
    with isolated() as spend:
        request = client.build_request("POST", CHAT, json=question(stream=True))
        reply = client.send(request, stream=True)
        assert spend.sends == []
    reply.close()
    assert [send.unmetered_reason for send in spend.sends] == ["no_result"]
    restart()
    assert list(tmp_path.iterdir()) == []


def test_a_block_leaves_no_thread_behind():
    before = set(threading.enumerate())
    with isolated():
        channel = connect(lambda _: Decoder())

        async def read_a_file():
            await channel.in_thread(time.time)

        channel.post(read_a_file)
        channel.wait()
        started = set(threading.enumerate()) - before
    assert len(started) == 2
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()


def test_a_price_file_applies_only_inside_and_a_wrong_budget_raises(tmp_path):
    (path := tmp_path / "prices.toml").write_text("[house]\ninput = 2\noutput = 2\n")
    for prices, cost in (path, 2), ("", None):
        with isolated(prices=prices) as spend, agent_spend.send("acme") as send:
            send.report(Usage(model="house", input_tokens=1_000_000, output_tokens=0))
        assert spend.sends[0].cost_usd == cost
    with pytest.raises(ValueError, match="five"), isolated(budgets="total=five"):
        pass


@pytest.mark.slow
def test_the_example_in_the_docs_passes():
    page = (Path(__file__).parents[2] / "docs/testing.md").read_text()
    with Sandbox() as box:
        (box.cwd / "test_it.py").write_text("".join(re.findall(r"(?s)```python\n(.*?)```", page)))
        done = box.run([sys.executable, "-m", "pytest", "test_it.py"])
        assert "1 passed" in done.stdout, done.stdout
        assert not list(box.home.parent.rglob("ledger*"))
