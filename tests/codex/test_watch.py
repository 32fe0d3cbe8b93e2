"""`agent-spend watch` on Codex's rollouts: the real UI, hooked sends beside it, and recordings."""

import json
from itertools import groupby
from pathlib import Path
from subprocess import DEVNULL

import pytest

from agent_spend._model.events import Charge, SendInfo, Unmetered
from agent_spend._pricing import prices
from agent_spend._runtimes.codex import RUNTIME
from harness.recordings import case, cases
from harness.terminal import ESC, Terminal
from tests.codex import bills
from tests.codex.live import EXEC, RUN, SESSION, Program
from tests.codex.replay import as_file, rollout_path, written_ms
from tests.live import wait_until
from tests.watch.support import assert_booked, once, values, watching


def commands_in(box):
    """Of the processes that were started from the sandbox's home."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command = (process / "cmdline").read_text()
        except (OSError, ValueError):
            continue
        if command.startswith(str(box.home)):
            yield command


@pytest.mark.live
def test_a_persons_session(box, sink):
    config = box.home / ".codex/config.toml"
    trusted = f'\n[projects."{box.cwd}"]\ntrust_level = "trusted"\n'
    config.write_text(config.read_text().replace("gpt-5.5", "gpt-6.1-terra") + trusted)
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
    assert_booked(box, sink, *costs)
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
    assert_booked(box, sink, *costs)
    teams = [span.attributes["team"] for span in sink.sends]
    assert teams == ["watched", "run", "watched", "sdk", "watched", "run", "run"]


def turns_of(recorded, home, *, growing=False, save=as_file):
    """With `growing`, the files are read after each millisecond's lines."""
    [folder] = RUNTIME.folders({"HOME": str(home)})
    lines = [
        (written_ms(line), rollout_path(home / ".codex", rollout[0]["payload"]["id"]), line)
        for rollout in map(recorded.lines, recorded.meta["rollout_excerpts"])
        for line in rollout
    ]
    lines.sort(key=lambda it: it[0])
    readers, turns = {}, {}
    for _, written in groupby(lines, lambda it: growing and it[0]):
        for _, path, line in written:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(save([line]))
        files = sorted(home.rglob("*.jsonl"), key=folder.group_of)
        for name, paths in groupby(files, folder.group_of):
            reader = readers.setdefault(name, folder.reader(name, 0))
            turns |= {turn.id: turn for turn in reader.read([*paths])}
    return [turns[name] for name in sorted(turns)]


def facts(turn, kind):
    return [fact for fact in turn.events if isinstance(fact, kind)]


def cost(turns):
    charges = (charge for turn in turns for charge in facts(turn, Charge))
    return sum(prices.quote(charge, None).cost for charge in charges) / 1e9


def summary(turn):
    last = turn.events[-1] if turn.ended else None
    return turn.id, turn.unprompted, {*facts(turn, Charge | Unmetered)}, last


@pytest.mark.parametrize("recorded", cases("codex"), ids=str)
def test_recorded_files_give_the_bill_however_they_are_read(recorded, tmp_path):
    turns = turns_of(recorded, tmp_path / "whole")
    grown = turns_of(recorded, tmp_path / "grown", growing=True)
    assert [*map(summary, turns)] == [*map(summary, grown)]
    billed = [it for run in recorded.meta["invocations"] for it in run["billed"]]
    with_usage = [request for request in billed if request["move"] != "silent"]
    if not any(request["service_tier"] for request in billed):  # one turn's own tier is unseen
        assert cost(turns) == pytest.approx(bills.usd(with_usage))
    assert sum(len(facts(turn, Charge)) for turn in turns) >= len(with_usage)
    assert all(charge.at_ns for turn in turns for charge in facts(turn, Charge))
    assert not any(turn.unprompted for turn in turns)


def test_a_turn_that_the_next_one_overtakes_has_died(tmp_path):
    turns = turns_of(case("codex", "exec-sigkill-then-resume"), tmp_path)
    assert [turn.events[-1].outcome for turn in turns] == ["passed", "died", "passed"]
    assert facts(turns[1], Unmetered)[0] == Unmetered("no_result")


@pytest.mark.parametrize(
    ("name", "agent"), [("exec-subagent", "subagent"), ("sdk-auto-review", "guardian")]
)
def test_a_charge_names_the_subagent_that_made_it(name, agent, tmp_path):
    turn = turns_of(case("codex", name), tmp_path)[0]
    assert {charge.agent for charge in facts(turn, Charge)} == {None, agent}


@pytest.mark.parametrize(
    ("plan", "billing"),
    [("pro", "subscription"), ("enterprise_cbp_usage_based", None), (None, None)],
)
def test_a_plan_in_the_rate_limits_is_a_subscription(plan, billing, tmp_path):
    def save(lines):
        limits = json.dumps({"plan_type": plan})
        return as_file(lines).replace(b'"info":', f'"rate_limits":{limits},"info":'.encode())

    turn = turns_of(case("codex", "exec-resume"), tmp_path, save=save)[0]
    assert {about.billing for about in facts(turn, SendInfo)} - {None} == {billing} - {None}


@pytest.mark.parametrize(
    ("unknown", "flagged"),
    [(["token_usage_record"], False), (["token_usage_record", "task_"], True)],
)
def test_a_format_that_is_not_known_is_read_by_its_counts(unknown, flagged, tmp_path):
    def save(lines):
        data = as_file(lines)
        for name in unknown:
            data = data.replace(name.encode(), b"other")
        return data

    recorded = case("codex", "exec-resume")
    turns = turns_of(recorded, tmp_path, save=save)
    assert cost(turns) == pytest.approx(recorded.meta["billed_usd"])
    assert all(turn.ended and not facts(turn, Unmetered) for turn in turns) != flagged


def test_what_no_prompt_caused_is_unprompted(tmp_path):
    def for_a_goal(lines):
        return as_file(lines).replace(b'"turn_trigger":"exec"', b'"turn_trigger":"goal"')

    def woken_later(lines):
        if lines[0]["payload"].get("turn_id") != lines[0]["payload"].get("root_turn_id"):
            lines[0]["timestamp"] = "2027" + lines[0]["timestamp"][4:]
        return as_file(lines)

    recorded = case("codex", "exec-subagent")
    for save, unprompted in [(for_a_goal, [True]), (woken_later, [False, True])]:
        turns = turns_of(recorded, tmp_path / save.__name__, save=save)
        assert [turn.unprompted for turn in turns] == unprompted
        assert cost(turns) == pytest.approx(recorded.meta["billed_usd"])


def test_the_configured_folder_is_watched_beside_the_default_one(tmp_path):
    folders = RUNTIME.folders({"HOME": str(tmp_path), "CODEX_HOME": str(tmp_path / "work")})
    assert [root.relative_to(tmp_path).parts for it in folders for root in it.roots] == [
        (home, name) for home in ("work", ".codex") for name in ("sessions", "archived_sessions")
    ]
