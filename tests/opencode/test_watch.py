"""`agent-spend watch` beside the real OpenCode."""

import pytest

from harness.terminal import ESC, Terminal
from tests.acp.conftest import start  # noqa: F401
from tests.opencode.live import Server, alone, both_releases
from tests.watch.support import assert_recorded, report, values, watching

pytestmark = pytest.mark.live


@both_releases
def test_a_person_types_into_the_ui(box, bill, sink):
    def turn(line, *how):
        count = len(sink.sends)
        screen.enter(line)
        sink.wait_for(lambda: len(sink.sends) > count)
        bill.expect(*how)

    with (
        watching(box, sink, "--label", "project={project}"),
        Terminal(box, ["opencode", *alone(box)]) as screen,
    ):
        screen.wait_for("GPT-5.5")
        turn("play tool delegate answer")

        screen.enter("play tool hang")
        box.provider.wait_for_stall()
        spent = sum(values(sink, "cost.usd")) + bill.expect("cancelled", "cut_request")
        sink.wait_for(lambda: sink.total("agent_spend.cost") == pytest.approx(spent))  # it is live
        screen.press(ESC)
        screen.wait_for("again to interrupt")
        screen.press(ESC)
        sink.wait_for(lambda: len(sink.sends) == 2)

        # OpenCode 2 wants a summary in a form of its own, and pays for a second try.
        turn("/compact", "failed" if alone(box) else "passed")
        screen.enter("/new")
        screen.wait_for("Ask anything")
        turn("play tool tool answer")
    bill.check()
    sessions = bill.values("gen_ai.conversation.id")
    assert [found == sessions[0] for found in sessions] == [1, 1, 1, 0]
    assert bill.values("project") == ["project"] * 4
    assert bill.values("gen_ai.request.model")[0] == "gpt-5.5"


def test_one_session_that_is_watched_run_and_hooked_in_turn(box, bill, sink, start):  # noqa: F811
    box.env["AGENT_SPEND_LEDGER"] = str(box.home / "ledger")  # for a program with another home
    server, costs = Server(box), []
    session = server.new_session()

    def unhooked(script):
        parts = [{"type": "text", "text": script}]
        return server.ask("POST", f"/session/{session}/message", parts=parts)["info"]

    def sent():
        costs.append(bill.take())
        sink.wait_for(lambda: len(sink.sends) >= len(costs))

    with watching(box, sink, "--label", "team=watched"):
        unhooked("play tool answer")
        sent()
        run = ["agent-spend", "run", "--label", "team=run", "--", "opencode", "run"]
        box.run([*run, "--format=json", "--attach", server.url, "-s", session, "play delegate"])
        sent()
        undone = unhooked("play answer")
        sent()
        server.ask("POST", f"/session/{session}/revert", messageID=undone["parentID"])

        program = server.program("sync", AGENT_SPEND_LABELS="team=sdk")
        program(session, "play delegate answer")
        program.finish()
        sent()

        # Without the database, this hook has only a total, and so no request's key.
        program = start(database=False, AGENT_SPEND_LABELS="team=acp")
        other = program("new")
        program("prompt", other, "play tool tool tool tool tool tool tool answer")
        program.finish()
        sent()
        unhooked("play tool answer")
        sent()
    teams = ["watched", "run", "watched", "sdk", "acp", "watched"]
    assert [span.attributes["team"] for span in sink.sends] == teams
    assert values(sink, "unmetered") == [False] * 6
    assert_recorded(box, sink, *costs)
    assert report(box)["total"]["sends"] == 6
