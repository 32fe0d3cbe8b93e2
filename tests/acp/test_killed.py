"""The client gets SIGKILL in the middle of a prompt."""

import sys
from pathlib import Path

import pytest

from harness.sandbox import Sandbox
from tests.opencode.live import OFTEN, flush_twice, freeze_and_kill, kill_all, wait_until_recorded

CLIENT = """
import asyncio, sys, agent_spend
from tests.acp.agent import done, linked, total

async def main(part):
    async with linked() as link:
        if part == "first":
            await link.new()
            await link.prompt(total(1), done())
        elif part == "killed":
            await link.reopen()
            await link.prompt(total(2), total(3))
        else:
            await link.reopen()
            await link.prompt(total(7), done())

agent_spend.configure()
agent_spend.instrument()
asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("flushed_first", [True, False])
def test_totals_add_up_whether_the_session_goes_on_before_the_flush_or_after(sink, flushed_first):
    with Sandbox() as box:
        box.env |= sink.env() | {"PYTHONPATH": str(Path(__file__).parents[2])}
        client = [sys.executable, "-c", CLIENT]
        assert box.run([*client, "first"]).returncode == 0
        killed = box.popen([*client, "killed"], OTEL_METRIC_EXPORT_INTERVAL="600000")
        wait_until_recorded(box, 2)
        kill_all(killed)
        if flushed_first:
            assert flush_twice(box, sink).attributes["agent_spend.cost.usd"] == 2
        assert box.run([*client, "last"]).returncode == 0
        assert box.run(["agent-spend", "flush"]).returncode == 0
    assert sum(span.attributes.get("agent_spend.cost.usd", 0) for span in sink.sends) == 7
    assert sink.total("agent_spend.cost") == 7


@pytest.mark.live
def test_flush_finds_opencodes_steps(box, bill, sink, start, gate):
    program = start(database=True, **OFTEN)
    program.start("prompt", program("new"), "play tool gated tool hang")
    freeze_and_kill(box, bill, gate, program.process)
    assert flush_twice(box, sink).attributes["agent_spend.runtime"] == "acp"
    bill.check()
