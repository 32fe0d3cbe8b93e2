"""`agent-spend watch` beside the real UI and beside hooked sends."""

from subprocess import DEVNULL

import psutil
import pytest

from harness.terminal import ESC, Terminal
from tests.codex import bills
from tests.codex.live import EXEC, RUN, SESSION, Program, trust_the_folder
from tests.live import wait_until
from tests.watch.support import assert_recorded, once, values, watching


def commands_in(box):
    """Of the processes that were started from the sandbox's home."""
    commands = (" ".join(it.info["cmdline"] or ()) for it in psutil.process_iter(["cmdline"]))
    return [command for command in commands if command.startswith(str(box.home))]


@pytest.mark.live
def test_a_persons_session(box, sink):
    trust_the_folder(box)
    costs = []

    def ended():
        """Titles are asked for on threads that have no rollout."""
        sink.wait_for(lambda: len(sink.sends) > len(costs))
        threads = " ".join(path.name for path in box.home.rglob("rollout-*"))
        recorded = (it for it in box.provider.bill() if it["session"] in threads)
        costs.append(bills.usd(recorded) - sum(costs))

    with watching(box, sink, "--label", "project={project}"), Terminal(box, ["codex"]) as screen:
        screen.wait_for("GPT-6.1 Terra")
        screen.enter("play answer")
        ended()
        screen.enter("/rename named")  # or each prompt would be played again for a title
        screen.wait_for("named")
        for line in ("play delegate wait answer", "/compact"):
            screen.enter(line)
            ended()
        screen.enter("play tool hang")
        box.provider.wait_for_stall()
        screen.press(ESC)
        ended()
        screen.wait_for("interrupted")
        for key, shown in [(ESC, "esc"), (ESC, "rewind"), ("\r", "\u203aplay tool hang")]:
            screen.press(key)
            screen.wait_for(shown)
        wait_until(lambda: any(box.home.rglob("rollout-*_*")))
        screen.press("\x15")  # clears the prompt that came back
        screen.enter("play answer")
        ended()
        screen.enter("/new")
        screen.wait_for("GPT-6.1 Terra")
        screen.enter("play answer")
        ended()
        assert any(commands_in(box))
        assert not any("update" in command for command in commands_in(box))
        thread = sink.sends[0].attributes[SESSION]
        screen.enter("/quit")
        screen.process.wait(120)
        for verb in ("archive", "unarchive"):
            assert box.run(["codex", verb, thread]).returncode == 0
            once(box, sink)
        assert len([*box.home.rglob(f"rollout-*{thread}*")]) == 2
        assert box.run([*RUN, "resume", thread, "play tool answer"]).returncode == 0
        ended()
    assert_recorded(box, sink, *costs)
    assert values(sink, "unmetered.reason") == [None] * 3 + ["cut_request"] + [None] * 3
    assert values(sink, "outcome") == ["passed"] * 3 + ["cancelled"] + ["passed"] * 3
    assert values(sink, "origin") == ["watch"] * 6 + ["run"]
    assert [span.attributes[SESSION] == thread for span in sink.sends].index(False) == 5
    assert sink.sends[0].attributes["project"] == box.cwd.name
    assert "play" not in repr([span.attributes for span in sink.spans])
    box.__exit__()
    wait_until(lambda: not any(commands_in(box)))  # the UI's background server


@pytest.mark.live
def test_a_session_that_alternates_between_watched_and_hooked_sends(box, sink, audit):
    costs = []

    def ended(*expected):
        send = audit.next(*expected)
        costs.append(send["agent_spend.cost.usd"])
        return send[SESSION]

    with watching(box, sink, "--label", "team=watched"):
        box.run([*EXEC, "play tool answer"])
        thread = ended("tool answer")
        hooked = [*RUN[:2], "--label", "team=run", *RUN[2:], "resume", thread]
        box.run([*hooked, "play delegate wait answer"])
        ended(None)
        process = box.popen([*EXEC, "resume", thread, "play tool hang"], stdout=DEVNULL)
        box.provider.wait_for_stall()
        audit.wait_for_counter()
        once(box, sink)  # a Codex that is quiet has not died
        assert len(sink.sends) == 2
        process.kill()
        ended("tool hang", "died", "no_result")
        do = Program(box, f"codex = Codex(); thread = codex.thread_resume({thread!r})")
        do("import agent_spend")
        do('with agent_spend.labels(team="sdk"): thread.run("play tool answer")')
        ended("tool answer")
        do("codex.close()")
        do.finish()
        box.run([*EXEC, "resume", thread, "play answer"])
        ended("answer")
        box.run([*hooked, "play answer"], CODEX_HOME=str(box.home / ".codex"))
        ended("answer")
        box.run([arg for arg in hooked if arg != "--json"] + ["play answer"])
        ended("answer")
    assert_recorded(box, sink, *costs)
    teams = [span.attributes["team"] for span in sink.sends]
    assert teams == ["watched", "run", "watched", "sdk", "watched", "run", "run"]
