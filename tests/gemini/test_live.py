"""The real Gemini CLI, against the provider's bill."""

import os
import signal
from subprocess import DEVNULL

import pytest

from harness.sandbox import Sandbox
from harness.terminal import ESC, Terminal
from tests.live import folders_that_have, freeze
from tests.watch import support
from tests.watch.support import values

pytestmark = pytest.mark.live

RUN = ["agent-spend", "run"]
CLI = ["gemini", "--yolo"]
ONE_MODEL = ["--model", "gemini-3.1-pro-preview"]
UI = [*CLI, *ONE_MODEL, "--screen-reader"]


@pytest.fixture
def box(sink):
    with Sandbox("gemini") as started:
        started.env |= sink.env()
        yield started


def paid(box, *, routing=True):
    bill = [it for it in box.provider.bill() if routing or "lite" not in it["model"]]
    return [request["usd"] for request in bill if request["completed"]]


def test_json_output_gives_the_bill_with_routing_and_a_subagent(box, sink):
    bills = []
    with support.watching(box, sink):
        for options in (["-o", "json"], ["-o", "stream-json", "--resume", "latest"]):
            done = box.run([*RUN, "--", *CLI, *options, "-p", "script: helper say"])
            assert done.returncode == 0, done.stderr
            bills.append(box.provider.billed_usd() - sum(bills))
    assert len(paid(box)) > len(paid(box, routing=False))
    support.assert_recorded(box, sink, *bills)
    assert values(sink, "unmetered") == [False, False]
    assert len({span.attributes["gen_ai.conversation.id"] for span in sink.sends}) == 1

    again = [*RUN, "--", *CLI, "--resume", "-p", "script: say"]
    assert box.run(again, AGENT_SPEND_BUDGETS="session=0.001").returncode == 77
    assert box.provider.billed_usd() == pytest.approx(sum(bills))
    assert folders_that_have(box, "script: helper say") == {".gemini"}


def test_a_plain_run_is_flagged_for_the_routing_that_its_files_leave_out(box, sink):
    done = box.run([*RUN, "--", *CLI, "-p", "script: tool say"])
    assert (done.returncode, done.stdout.strip()) == (0, "ok")
    support.assert_recorded(box, sink, sum(paid(box, routing=False)))
    assert (values(sink, "outcome"), values(sink, "unmetered")) == (["passed"], [True])


def test_a_failed_run_costs_the_requests_before_the_error(box, sink):
    options = [*ONE_MODEL, "-o", "stream-json", "-p", "script: tool 400"]
    assert box.run([*RUN, "--", *CLI, *options]).returncode != 0
    support.assert_recorded(box, sink, box.provider.billed_usd())
    assert (values(sink, "outcome"), values(sink, "unmetered")) == (["failed"], [False])


@pytest.mark.parametrize("form", ["json", "stream-json"])
def test_a_reply_that_breaks_off_is_flagged(form, box, sink, monkeypatch):
    def hang_up(handler):
        handler.close_connection = True

    monkeypatch.setattr(box.provider.RequestHandlerClass, "_wait_for_client_to_leave", hang_up)
    box.run([*RUN, "--", *CLI, *ONE_MODEL, "-o", form, "-p", "script: tool hang"])
    support.assert_recorded(box, sink, sum(paid(box)))
    assert (values(sink, "outcome"), values(sink, "unmetered")) == (["failed"], [True])


def test_flush_finishes_a_killed_run(box, sink):
    options = [*ONE_MODEL, "-o", "json", "-p", "script: tool tool hang"]
    run = box.popen([*RUN, "--", *CLI, *options], stdout=DEVNULL, OTEL_METRIC_EXPORT_INTERVAL="200")
    box.provider.wait_for_stall()
    sink.wait_for(lambda: sink.total("agent_spend.cost") == pytest.approx(sum(paid(box))))
    freeze(run, sink)
    os.killpg(run.pid, signal.SIGKILL)
    run.wait(120)
    assert box.run(["agent-spend", "flush"]).returncode == 0
    support.assert_recorded(box, sink, box.provider.billed_usd())
    assert (values(sink, "outcome"), values(sink, "unmetered")) == (["died"], [True])


def test_the_ui_is_stopped_at_its_limit(box, sink):
    box.provider.reply_seconds = 0.5
    with Terminal(box, [*RUN, "--max-cost", "0.01", "--", *UI]) as screen:
        screen.wait_for("Type your message")
        screen.enter("script: loop")
        assert screen.process.wait(120) == 77
    assert len(paid(box)) < 10  # the third reaches the limit, and the script has 41
    [cost] = values(sink, "cost.usd")
    # The fake provider charges for a reply that the stop cuts off.
    assert cost in (pytest.approx(sum(paid(box))), pytest.approx(sum(paid(box)[:-1])))


def test_a_watcher_has_each_turn_of_the_ui_once(box, sink):
    def enter(line):
        before = len(sink.sends)
        screen.enter(line)
        sink.wait_for(lambda: len(sink.sends) > before, timeout=120)

    with support.watching(box, sink), Terminal(box, UI) as screen:
        screen.wait_for("Type your message")
        enter("script: tool say")
        enter("script: say")
        screen.enter("/compress")
        screen.wait_for("\u2726 Model:")  # all that a screen reader gets of its result
        screen.enter("script: tool hang")
        box.provider.wait_for_stall()
        screen.press(ESC)
        sink.wait_for(lambda: len(sink.sends) == 3, timeout=120)
    tool, answer, second, *compression, before_cancel = paid(box)
    assert compression
    support.assert_recorded(box, sink, tool + answer, second, before_cancel)
    assert values(sink, "outcome") == ["passed", "passed", "cancelled"]
    assert values(sink, "unmetered") == [True] * 3
    assert "script" not in repr([span.attributes for span in sink.spans])
