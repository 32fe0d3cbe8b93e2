"""A budget stops a loop of the real OpenCode, whose replies take a second."""

import time

import pytest

from harness.providers import openai
from harness.terminal import Terminal
from tests.exported import TOLERANCE
from tests.opencode.live import LIMIT, LOOP, OFTEN, RUN, Server, alone, both_releases
from tests.opencode.stand_ins import revealed_usd

pytestmark = pytest.mark.live


@pytest.fixture(autouse=True)
def _slow_replies(box):
    box.provider.reply_seconds = 1


@pytest.mark.parametrize("attached", [False, True], ids=["alone", "attached"])
def test_under_run(box, bill, attached):
    options = ["--title=work"]
    if attached:
        server = Server(box, password="dummy")
        box.env["OPENCODE_SERVER_PASSWORD"] = "dummy"
        options += ["--attach", server.url]
    stopped = box.run([*RUN, LOOP, *options], AGENT_SPEND_BUDGETS=LIMIT)
    assert stopped.returncode == 77, stopped.stderr
    bill.expect_stop()

    [session] = bill.values("gen_ai.conversation.id")
    assert box.run([*RUN, "play answer", "-s", session, *options]).returncode == 0
    bill.expect()
    bill.check()


@pytest.mark.parametrize(
    ("way", "remote", "script"),
    [("sync", False, LOOP), ("async", True, "play delegate")],
    ids=["local", "remote-subagent"],
)
def test_through_the_sdk(box, bill, tmp_path, monkeypatch, way, remote, script):
    monkeypatch.setattr(openai, "SUBAGENT_SCRIPT", LOOP)
    server = Server(box)
    home = str(tmp_path if remote else box.home)
    session = server.new_session()
    program = server.program(
        way, HOME=home, AGENT_SPEND_BUDGETS=LIMIT, OTEL_BSP_SCHEDULE_DELAY="50"
    )
    assert program(session, script) == "BudgetExceeded"
    bill.expect_stop()
    assert server.ask("GET", "/session/status") == {}

    assert program(session, "play answer")["finish"] == "stop"
    bill.expect()
    program.finish()
    bill.check()


def test_a_queued_prompt_and_a_subagent_in_the_background_end_too(box, sink, gate):
    box.env["OPENCODE_EXPERIMENTAL_BACKGROUND_SUBAGENTS"] = "true"
    server = Server(box)
    session = server.new_session()
    program = server.program("async", AGENT_SPEND_BUDGETS=LIMIT)
    program.start(session, "play background" + " tool" * 30)
    box.provider.wait_for_stall()
    program.start(session, LOOP)
    answers = [program.answer(), program.answer()]
    requests = len(box.provider.bill())
    gate.touch()
    time.sleep(2 * box.provider.reply_seconds)  # in which either would have gone on
    assert (len(box.provider.bill()), server.ask("GET", "/session/status")) == (requests, {})
    program.finish()
    assert "BudgetExceeded" in answers
    assert [span.attributes["agent_spend.outcome"] for span in sink.sends] == ["cancelled"] * 2


@both_releases
def test_the_ui_is_stopped_at_its_limit(box, bill, sink):
    box.env |= OFTEN
    command = ["agent-spend", "run", "--max-cost", "0.4", "--", "opencode", *alone(box)]
    with Terminal(box, command) as screen:
        screen.wait_for("GPT-5.5")
        screen.enter("play answer")
        sink.wait_for(lambda: sink.total("agent_spend.cost"))
        screen.enter("/new")
        screen.wait_for("Ask anything")
        screen.enter(LOOP)
        sink.wait_for(lambda: sink.sends)
        requests = box.provider.bill()
        time.sleep(2 * box.provider.reply_seconds)  # in which the loop would have gone on
    assert len(box.provider.bill()) == len(requests)
    [span] = sink.sends
    assert 0.4 < span.attributes["agent_spend.cost.usd"] <= revealed_usd(requests) + TOLERANCE < 1
    assert span.attributes["agent_spend.stopped_by"]


@both_releases
def test_continue_is_checked_against_the_session_that_it_resumes(box, bill):
    box.provider.reply_seconds = 0
    (box.cwd / "other").mkdir()
    box.env["AGENT_SPEND_BUDGETS"] = "session=0.001"
    plain = [
        "agent-spend",
        "run",
        "--",
        "opencode",
        "run",
        *alone(box),
        "--continue",
        "play answer",
    ]
    assert box.run(plain).returncode == 0
    bill.expect()
    assert box.run(plain).returncode == 77
    # Another folder has no session to continue, so OpenCode starts one.
    elsewhere = box.run(["sh", "-c", 'cd other && exec "$@"', "sh", *plain])
    assert elsewhere.returncode == 0
    bill.expect()
    bill.check()
    assert len(set(bill.values("gen_ai.conversation.id"))) == 2
    ours = list(box.home.parent.rglob("agent-spend*/**/*"))
    assert ours
    assert not [path for path in ours if path.is_file() and b"play answer" in path.read_bytes()]
