"""A send keeps its one span and its cost when its process is terminated or killed."""

import os
import signal
from subprocess import DEVNULL

import pytest

from tests.codex.live import EXEC, OFTEN, PLAIN, RUN, SERVICE, SESSION, Program
from tests.live import freeze, wait_until

pytestmark = pytest.mark.live

TRACE, PARENT = "ab" * 16, "cd" * 8
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


def flush(box):
    done = box.run(["agent-spend", "flush"])
    assert done.returncode == 0, done.stderr
    return done.stdout


def kill_after_unseen_requests(box, audit, process, release):
    """The meter is frozen with two requests on its counter, and Codex makes more before it dies."""
    wait_until(lambda: len(box.provider.bill()) >= 3)
    audit.wait_for_counter()
    freeze(process, audit.sink)
    release()
    box.provider.wait_for_stall()
    audit.wait_for_records()
    os.killpg(process.pid, signal.SIGKILL)
    process.wait(120)


@pytest.fixture
def release(hold):
    return hold(3)


def check_flush(box, sink, audit, moves):
    assert sink.sends == []
    assert "1 send" in flush(box)
    send = audit.next(moves, "died", "no_result")
    assert send["error.type"] == "process_killed"
    assert (sink.sends[0].trace_id, sink.sends[0].parent_id) == (TRACE, PARENT)
    assert "No dead process" in flush(box)
    audit.close()


@pytest.mark.parametrize("run", [RUN, PLAIN], ids=["json", "plain"])
def test_sigkill_to_run(run, box, sink, audit, release):
    moves = "tool tool tool tool hang"
    process = box.popen([*run, f"play {moves}"], stdout=DEVNULL, TRACEPARENT=TRACEPARENT, **OFTEN)
    kill_after_unseen_requests(box, audit, process, release)
    check_flush(box, sink, audit, moves)


def test_sigkill_to_a_program_whose_turn_has_a_tier_of_its_own(box, sink, audit, release):
    do = Program(box, **OFTEN)
    do("from opentelemetry import context, propagate")
    do(f'context.attach(propagate.extract(dict(traceparent="{TRACEPARENT}")))')
    do('thread.turn("play tool tool tool tool hang", turn_service_tier="priority")')
    kill_after_unseen_requests(box, audit, do.process, release)
    check_flush(box, sink, audit, "tool tool tool tool hang")


def test_recovery_has_the_subagent_and_not_the_sends_before_and_after(
    box, sink, audit, monkeypatch
):
    monkeypatch.setattr("harness.providers.openai.SUBAGENT_SCRIPT", "play tool hang")
    model = ["-m", "gpt-6.1-terra"]
    assert box.run([*RUN, *model, "play answer"]).returncode == 0
    thread = audit.next("answer")[SESSION]
    process = box.popen([*RUN, "resume", thread, *model, "play delegate wait"], stdout=DEVNULL)
    box.provider.wait_for_stall()
    wait_until(lambda: sum(request["completed"] for request in box.provider.bill()) == 4)
    audit.wait_for_records()
    wait_until(lambda: thread[:8] in box.run(["agent-spend", "status"]).stdout)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait(120)
    killed = box.provider.billed_usd() - sink.sends[0].attributes["agent_spend.cost.usd"]
    assert box.run([*EXEC, "resume", thread, *model, "play answer"]).returncode == 0
    flush(box)
    assert [span.attributes["agent_spend.cost.usd"] for span in sink.sends[1:]] == pytest.approx(
        [killed]
    )


def test_sigterm_to_the_group_of_a_service_that_reads_lines_on_a_thread(box, audit):
    moves = "tool " * 30 + "hang"
    process = box.popen([*SERVICE, *EXEC, f"play {moves}"], stdout=DEVNULL)
    box.provider.wait_for_stall()
    audit.wait_for_records()
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait(120) == -signal.SIGTERM
    audit.next(moves, "died", "no_result")
    assert "No dead process" in flush(box)
    audit.close()
