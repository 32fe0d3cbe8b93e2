"""A service is killed together with the real CLI, in the middle of a send."""

import os
import signal

import pytest

from harness.providers.anthropic import wait_until_hung_and_written
from tests.claude.support import JSON, STREAM, ending, exactly, go_on, run, serve, settings, values
from tests.live import freeze

pytestmark = pytest.mark.live


def flush(box, sink):
    done = box.run(["agent-spend", "flush"], **settings(sink))
    assert (done.returncode, done.stderr) == (0, "")


def kill_after_unseen_requests(box, sink, process):
    """The meter is frozen in the held tool, so what follows is only in the session files."""

    def caught_up():
        held = any(r["step"] == "hold" and r["completed"] for r in box.provider.bill())
        return held and sink.total("agent_spend.cost") == exactly(box.provider.billed_usd())

    sink.wait_for(caught_up)
    freeze(process, sink)
    (box.cwd / "released").touch()
    wait_until_hung_and_written(box.provider, box.home)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def test_flush_exports_the_send_once_in_its_trace(box, sink):
    service = serve(box, sink, "by_client", "script: say", "script: hold agent:tool+say tool hang")
    assert ending(service) == "ResultMessage"
    earlier = box.provider.billed_usd()
    go_on(service)
    kill_after_unseen_requests(box, sink, service)
    bill = box.provider.billed_usd()
    assert sink.total("agent_spend.cost") < bill

    for _ in range(2):
        flush(box, sink)
        # A span that had only just ended can be delivered again, under the same id.
        first, killed = {span.span_id: span for span in sink.sends}.values()
        assert [span.span_id for span in sink.sends].count(killed.span_id) == 1
        assert (killed.trace_id, killed.parent_id) == (first.trace_id, first.parent_id)
        assert killed.attributes["agent_spend.outcome"] == "died"
        assert killed.attributes["agent_spend.unmetered"]
        assert killed.attributes["agent_spend.cost.usd"] == exactly(bill - earlier)
        assert sink.total("agent_spend.cost") == exactly(bill)


def test_a_later_send_of_the_session_is_left_out(box, sink):
    process = run(box, sink, "script: hold tool hang", *JSON)
    kill_after_unseen_requests(box, sink, process)
    bill = box.provider.billed_usd()
    unmetered = ["claude", "-p", "script: agent:say say", "--continue"]
    assert box.run(unmetered).returncode == 0

    flush(box, sink)
    assert (values(sink, "outcome"), values(sink, "cost.usd")) == (["died"], exactly([bill]))
    assert sink.total("agent_spend.cost") == exactly(bill)


def test_sigterm_to_the_whole_group_leaves_one_span_with_the_bill(box, sink):
    service = serve(box, sink, "by_line_reader", f"script: {'tool ' * 25}hang", *STREAM)
    wait_until_hung_and_written(box.provider, box.home)
    os.killpg(service.pid, signal.SIGTERM)
    assert service.wait() == -signal.SIGTERM
    assert values(sink, "cost.usd") == exactly([box.provider.billed_usd()])
    assert values(sink, "unmetered.reason") == ["no_result"]
    assert sink.total("agent_spend.cost") == exactly(box.provider.billed_usd())
