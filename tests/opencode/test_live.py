"""The real CLI through `agent-spend run`, and the real SDK through `opentelemetry-instrument`."""

import signal
from subprocess import DEVNULL

import pytest

from harness.providers import openai
from tests.opencode.live import RUN, Server, alone, both_releases, kill_opencode, opencode_2

pytestmark = pytest.mark.live
both_clients = pytest.mark.parametrize("way", ["sync", "async"])


def test_runs_of_the_cli(box, bill):
    assert box.run([*RUN, "play tool delegate answer"]).returncode == 0
    assert len(box.provider.bill()) == 6  # with the title and the subagent's two
    bill.expect()
    [session] = bill.values("gen_ai.conversation.id")
    failed = box.run([*RUN, "play tool fail", "-s", session], AGENT_SPEND_LEDGER="memory")
    assert failed.returncode == 1
    bill.expect("failed")
    box.run([*RUN, "play tool@250000 answer", "--continue", "-m", "openai/gpt-5.4"])
    bill.expect()
    box.run([*RUN, "play answer", f"--session={session}", "--fork"])
    forked = bill.expect()

    bill.check()
    assert [found == session for found in bill.values("gen_ai.conversation.id")] == [1, 1, 1, 0]
    assert bill.values("agent_spend.session.cost.usd")[3] == pytest.approx(forked)
    assert bill.values("gen_ai.request.model")[:3] == ["gpt-5.5", "gpt-5.5", "gpt-5.4"]
    assert bill.values("agent_spend.cost.source")[:3] == ["reported", "reported", "estimated"]


@opencode_2
def test_runs_of_opencode_2(box, bill):
    assert box.run([*RUN, "--standalone", "play tool delegate answer"]).returncode == 0
    assert len(box.provider.bill()) == 6
    assert bill.expect() == pytest.approx(box.provider.billed_usd())  # the title too
    fork = [*RUN, "--standalone", "--continue", "--fork"]
    run = box.popen([*fork, "play tool@250000 hang"], stdout=DEVNULL)
    box.provider.wait_for_stall()
    run.send_signal(signal.SIGINT)
    run.wait(120)
    bill.expect("cancelled", "cut_request")
    bill.check()
    assert bill.values("agent_spend.cost.source") == ["reported", "reported"]


@both_releases
def test_a_plain_run(box, bill):
    done = box.run([*RUN[:-2], *alone(box), 'say "hi" and', "play delegate fail"])
    assert (done.returncode, "agent-spend" in done.stderr) == (1, False)
    assert bill.expect("failed") > 0.04
    bill.check()


def test_killed_runs_keep_their_completed_steps(box, bill, monkeypatch):
    monkeypatch.setattr(openai, "SUBAGENT_SCRIPT", "play tool hang")
    run = box.popen([*RUN, "play tool tool hang"], stdout=DEVNULL)
    box.provider.wait_for_stall()
    run.terminate()
    assert run.wait(120) == -signal.SIGTERM
    bill.expect("died", "cut_request")

    run = box.popen([*RUN, "play tool delegate", "--continue"], stdout=DEVNULL)
    box.provider.wait_for_stall()
    kill_opencode(run)
    assert run.wait(120) == -signal.SIGKILL
    # OpenCode records a step only when its tools have finished.
    bill.expect("died", "cut_request", bill.take(without=["delegate"]))

    assert box.run([*RUN, "play answer", "--continue"]).returncode == 0
    bill.expect()
    bill.check()


def test_runs_that_attach_to_a_server(box, bill, sink):
    server = Server(box)
    session = server.new_session()
    attach = ["--attach", server.url, "--session", session]
    assert box.run([*RUN, "play delegate answer", *attach]).returncode == 0
    bill.expect()
    run = box.popen([*RUN, "play tool hang", *attach], stdout=DEVNULL)
    box.provider.wait_for_stall()
    kill_opencode(run)
    run.wait(120)
    bill.expect("died", "cut_request")
    server.abort(session)
    assert box.run([*RUN, "play answer", *attach]).returncode == 0
    bill.expect()
    bill.check()


@both_clients
def test_everyday_sends_to_a_server_on_another_machine(box, bill, way, tmp_path):
    server = Server(box)
    session, program = server.new_session(), server.program(way, HOME=str(tmp_path))

    reply = program(session, "play" + " tool" * 22)  # more than one page
    assert reply["cost"] == pytest.approx(box.provider.bill()[-1]["usd"])
    bill.expect()
    program(session, "play delegate answer")
    bill.expect()
    assert program(session, "play tool fail")["error"]["name"] == "APIError"
    bill.expect("failed")

    program.start(session, "play tool hang")
    box.provider.wait_for_stall()
    server.abort(session)
    program.answer()
    bill.expect("cancelled", "cut_request")

    assert program(session, "summarize") is True
    bill.expect()
    assert program(server.new_session(), "init") is True
    assert bill.expect() > 0
    reverted = program(server.ask("POST", f"/session/{session}/fork")["id"], "play answer")
    bill.expect()
    server.ask("POST", f"/session/{reverted['sessionID']}/revert", messageID=reverted["parentID"])
    program(reverted["sessionID"], "play answer")
    bill.expect()

    program(session, "play tool@2000000 answer")
    assert "aside" in [request["move"] for request in box.provider.bill()[-3:]]  # it compacted
    bill.expect()
    program(session, "play answer", model="house-model")
    assert bill.take() > 0
    bill.expect("passed", "unpriced", None)
    assert program("ses_missing", "play answer") == "NotFoundError"
    bill.expect("failed", None, 0)

    program.finish()
    bill.check()


@both_clients
def test_kills_and_resumes_of_the_sdk(box, bill, way):
    server = Server(box)
    session, program = server.new_session(), server.program(way)
    program(session, "play answer")
    bill.expect()
    program.start(session, "play tool hang")
    box.provider.wait_for_stall()
    program.terminate()
    bill.expect("died", "no_result")
    server.abort(session)

    program = server.program(way)
    program.start(session, "play tool tool hang")
    box.provider.wait_for_stall()
    server.process.kill()
    successor = Server(box)
    assert successor.url != server.url
    assert program.answer() == "APIConnectionError"
    bill.expect("died", "no_result")
    program.finish()

    program = successor.program(way, AGENT_SPEND_LEDGER="memory")
    program(session, "play tool answer")
    bill.expect()
    program.finish()
    bill.check()


def test_prompts_that_overlap_and_work_that_outlasts_a_timeout(box, bill, sink, gate):
    server = Server(box)
    session, program = server.new_session(), server.program("async")
    program.start(session, "play tool gated answer")
    box.provider.wait_for_stall()
    program.start(session, "play tool answer")
    sink.wait_for(lambda: len(server.ask("GET", f"/session/{session}/message")) == 4)
    gate.touch()
    assert program.answer() == program.answer()
    merged = bill.take()

    gate.unlink()
    assert program(session, "play gated answer", timeout=1, max_retries=0) == "APITimeoutError"
    box.provider.wait_for_stall()
    gate.touch()
    sink.wait_for(lambda: session not in server.ask("GET", "/session/status"))
    late = bill.take()
    program(session, "play answer")
    last = bill.take()
    program.finish()

    spans = [span.attributes for span in sink.sends]
    costs = [found.get("agent_spend.cost.usd") for found in spans]
    assert costs == pytest.approx([merged, 0, None, last, late])
    assert [found["agent_spend.unmetered"] for found in spans] == [0, 0, 1, 0, 0]
    assert spans[-1]["agent_spend.unprompted"]


def test_a_subagent_in_the_background_is_recorded_once(box, sink, gate):
    box.env["OPENCODE_EXPERIMENTAL_BACKGROUND_SUBAGENTS"] = "true"
    server = Server(box)
    session, program = server.new_session(), server.program("sync")

    def woken():
        last = server.ask("GET", f"/session/{session}/message")[-1]["info"]
        return last["id"] != reply and "completed" in last["time"]

    for send in (
        lambda: program(session, "play background answer"),
        lambda: box.run([*RUN, "play background answer", "--attach", server.url, "-s", session]),
    ):
        gate.unlink(missing_ok=True)
        send()
        reply = server.ask("GET", f"/session/{session}/message")[-1]["info"]["id"]
        gate.touch()
        sink.wait_for(woken)
    program(session, "play answer")
    program.finish()

    assert [request["move"] for request in box.provider.bill()].count("gated") == 2
    spans = [span.attributes for span in sink.sends]
    assert [found["agent_spend.unmetered"] for found in spans] == [1, 1, 0, 0, 0]
    assert [found.get("agent_spend.unprompted", 0) for found in spans] == [0, 0, 1, 0, 1]
    assert spans[3]["agent_spend.cost.usd"] == pytest.approx(box.provider.bill()[-1]["usd"])
    assert sink.total("agent_spend.cost") == pytest.approx(box.provider.billed_usd())
