"""The metering process is killed in mid-send, together with the agent."""

import json
import os
import signal
import sqlite3
from contextlib import closing
from subprocess import DEVNULL

import pytest

from agent_spend.plugin import Location, Usage, find_runtime
from agent_spend.plugin.tools import time_ns
from tests.copilot import events as e
from tests.copilot.live import (
    OFTEN,
    RUN,
    SERVICE,
    both_versions,
    counted,
    newest_version,
    paid,
    start,
    values,
)
from tests.live import freeze, wait_until

TRACE = "0af7651916cd43dd8448eb211c80319c"


def flush(box, sink, bills):
    """The last of the sends was killed."""
    for _ in range(2):
        flushed = box.run(["agent-spend", "flush"])
        assert flushed.returncode == 0, flushed.stderr
        spans = {span.span_id: span.attributes for span in sink.sends}.values()
        assert [span["agent_spend.cost.usd"] for span in spans] == pytest.approx(bills)
        counted(sink, box.provider.billed_usd())
    assert "No dead process" in flushed.stdout
    assert values(sink, "agent_spend.outcome").count("died") == 1
    killed = sink.sends[-1].attributes
    assert (killed["agent_spend.outcome"], killed["agent_spend.unmetered"]) == ("died", True)


def stored(box):
    with closing(sqlite3.connect(box.home / ".copilot/session-store.db")) as store:
        return store.execute("SELECT count(*) FROM assistant_usage_events").fetchone()[0]


def kill_after_an_unseen_request(process, box, sink, release):
    """The process is frozen while the held request is paid, so only the files can have that one."""
    box.provider.wait_for_stall()
    counted(sink, box.provider.billed_usd())
    seen = len(paid(box))
    freeze(process, sink)
    release.set()
    wait_until(lambda: stored(box) > seen)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait(120)


@pytest.mark.live
@both_versions
def test_flush_finishes_a_killed_run(box, sink, release):
    parent = {"TRACEPARENT": f"00-{TRACE}-b7ad6b7169203331-01"}
    run = box.popen([*RUN, "play delegate held hang"], stdout=DEVNULL, **parent, **OFTEN)
    kill_after_an_unseen_request(run, box, sink, release)
    flush(box, sink, [box.provider.billed_usd()])
    assert sink.sends[-1].trace_id == TRACE


@pytest.mark.live
@both_versions
def test_flush_finishes_a_killed_sdk_send(box, sink, release):
    program = start(box, "second_send", PROMPTS="play delegate held hang", **OFTEN)
    trace_id = program.stdout.readline().strip()
    kill_after_an_unseen_request(program, box, sink, release)
    first, *rest = paid(box)
    flush(box, sink, [first, sum(rest)])
    assert sink.sends[-1].trace_id == trace_id


@pytest.mark.live
@newest_version
def test_sigterm_to_a_service_and_its_cli_leaves_one_span_with_the_bill(box, sink):
    service = box.popen([*SERVICE, "play" + " tool" * 30 + " hang"])
    box.provider.wait_for_stall()

    def recorded():  # SIGTERM leaves too little time to read a backlog on a busy machine
        status = json.loads(box.run(["agent-spend", "status", "--json"]).stdout)
        return [send["cost_usd"] for send in status["open_sends"]]

    wait_until(lambda: recorded() == pytest.approx([box.provider.billed_usd()]))
    os.killpg(service.pid, signal.SIGTERM)
    assert service.wait(120) == -signal.SIGTERM
    assert len(paid(box)) == 30
    assert values(sink, "agent_spend.cost.usd") == pytest.approx([box.provider.billed_usd()])
    counted(sink, box.provider.billed_usd())


def timed(*events):
    """A second apart."""
    return [event | {"timestamp": f"2026-01-01T00:00:{n:02}Z"} for n, event in enumerate(events)]


def by(agent, event):
    return event | {"agentId": agent}


def at(second):
    return time_ns(f"2026-01-01T00:00:{second:02}Z")


@pytest.mark.parametrize(
    ("where", "costs"),
    [
        ({"since_ns": at(3), "prompted_ns": at(11)}, [2, 4, 8, 16, 32, 64]),
        ({"since_ns": at(6), "prompted_ns": at(6)}, [4, 8, 32]),
        ({"since_ns": 0, "turn_ids": ("run/queued",)}, [16, 64]),
        ({"since_ns": 0, "turn_ids": ("run/never taken up",)}, []),
    ],
    ids=["a run", "a send", "a queued send", "a dropped send"],
)
def test_recovery_leaves_out_earlier_and_later_sends(where, costs, machine):
    journal = timed(
        *(e.start(), e.prompt(), e.record(1)),
        *(e.resume() | {"id": "run"}, e.prompt(), e.record(2)),
        *(e.prompt(), e.record(4), e.subagent("started", "worker")),
        *(e.prompt(delivery="steering"), e.record(8)),
        *(e.prompt("queued"), e.record(16), by("worker", e.record(32)), e.record(64)),
        *(e.resume(), e.prompt(), e.record(128)),
    )
    machine.append(journal)
    [files] = find_runtime("copilot").files(machine.env)
    found = files.recover(Location(machine.env, e.SESSION, **where))
    requests = [it for it in found if isinstance(it, Usage)]
    assert sorted(it.cost_usd for it in requests) == costs
    assert len({it.request_id for it in requests}) == len(costs)
