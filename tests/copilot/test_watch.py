"""`agent-spend watch` on the real UI, and beside `run` and the SDK's hooks."""

from itertools import islice

import pytest

from harness.terminal import CTRL_C, Terminal
from harness.toolchain import COPILOT
from tests.copilot.live import (
    CLI,
    both_versions,
    counted,
    finish,
    ledger_agents,
    newest_version,
    paid,
    start,
    values,
)
from tests.watch import support

pytestmark = pytest.mark.live


def sends(sink):
    return [span.attributes for span in sink.sends]


def bills(box, counts):
    requests = iter([it["usd"] for it in box.provider.bill()])
    found = [sum(islice(requests, count)) for count in counts]
    assert list(requests) == []
    return pytest.approx(found)


def check_the_books(box, sink):
    billed = pytest.approx(box.provider.billed_usd())
    assert sink.total("agent_spend.cost") == billed
    assert support.report(box)["total"]["cost_usd"] == billed
    assert "play" not in repr([span.attributes for span in sink.spans])


@newest_version
def test_a_person_at_the_terminal(box, sink):
    def enter(line):
        """And wait for its send."""
        before = len(sink.sends)
        screen.enter(line)
        sink.wait_for(lambda: len(sink.sends) > before, timeout=120)

    with (
        support.watching(box, sink, "--label", "project={project}"),
        Terminal(box, ["copilot", "--screen-reader"], COPILOT_ALLOW_ALL="true") as screen,
    ):
        screen.wait_for("? help")
        enter("play tool delegate answer")
        enter("play tool fail")
        enter("/compact")
        screen.enter("play tool hang")
        box.provider.wait_for_stall()
        counted(sink, sum(paid(box)))  # while the turn runs
        screen.press(CTRL_C)
        sink.wait_for(lambda: len(sink.sends) == 4, timeout=120)
        screen.enter("/fork")
        screen.wait_for("Forked from")
        enter("play answer")
        screen.enter("/clear")
        screen.wait_for("fresh session")
        enter("play answer")
        enter("/ask why")

    found = sends(sink)
    assert [it["agent_spend.cost.usd"] for it in found] == bills(box, [5, 2, 1, 2, 1, 1, 1])
    outcomes = ["passed", "failed", "passed", "cancelled", "passed", "passed", "passed"]
    assert [it["agent_spend.outcome"] for it in found] == outcomes
    assert [at for at, it in enumerate(found) if it["agent_spend.unmetered"]] == [3]
    assert [at for at, it in enumerate(found) if it.get("agent_spend.unprompted")] == [2, 6]
    assert len({it["gen_ai.conversation.id"] for it in found}) == 3
    assert {(it["agent_spend.billing"], it["project"]) for it in found} == {("api", "project")}
    check_the_books(box, sink)


@both_versions
def test_one_session_alternates_between_watched_and_hooked_sends(box, sink, version):
    run = ["agent-spend", "run", "--label", "by=hook", "--"]
    plain = ["copilot", "--allow-all-tools", "--continue", "-p"]
    with support.watching(box, sink, "--label", "by=watcher"):
        assert box.run([*CLI, "play delegate answer"]).returncode == 0
        sink.wait_for(lambda: sink.sends, timeout=120)
        [session] = values(sink, "gen_ai.conversation.id")
        assert box.run([*run, *CLI, "play delegate answer", f"-r{session}"]).returncode == 0
        assert box.run([*plain, "play tool fail"]).returncode == 1
        expected = [("watcher", 4), ("hook", 4), ("watcher", 2)]
        if version == COPILOT:
            assert box.run([*run, *plain, "play answer"]).returncode == 0
            finish(start(box, "answer", session, AGENT_SPEND_LABELS="by=hook"))
            expected += [("hook", 1), ("hook", 1)]

    found = sends(sink)
    assert [it["by"] for it in found] == [who for who, _ in expected]
    assert [it["agent_spend.cost.usd"] for it in found] == bills(box, [n for _, n in expected])
    assert {(it["gen_ai.conversation.id"], it["agent_spend.unmetered"]) for it in found} == {
        (session, False)
    }
    assert ledger_agents(box, sink) == {"main": len(paid(box)) - 4, "general-purpose": 4}
    check_the_books(box, sink)
