"""What `agent-spend watch` and `report` make of session files with copies and gaps in them."""

import shutil

import pytest

from harness.sandbox import Sandbox
from tests.claude.support import exactly
from tests.claude.test_turns import Watch
from tests.claude.written import SECRET, Session, usd
from tests.fuzz import lengthen
from tests.watch.support import once, report

ANTHROPIC_ID = "msg_01" + "a" * 22


@pytest.fixture
def box():
    with Sandbox() as made:
        yield made


@pytest.fixture
def typed(box):
    return lambda folder="-app": Session(box.home / ".claude", folder=folder, entrypoint="cli")


@pytest.fixture
def costs(box, sink):
    """Read the files, and return each session's cost. One that is "at least" comes in a list."""

    def read():
        once(box, sink)
        rows = report(box, "--by", "session")["rows"]
        found = {row["session"]: (round(row["cost_usd"], 9), row["lower_bound"]) for row in rows}
        return {name: [cost] if is_low else cost for name, (cost, is_low) in found.items()}

    return read


def turn(session, tokens_in):
    session.type()
    session.reply(tokens_in)


@pytest.mark.slow
def test_replies_that_are_copied_without_a_mark_stay_in_the_session_that_paid(typed, costs):
    original, copy = typed(), typed()
    turn(original, 1000)
    copy.copy(original, requestId="new")
    turn(copy, 2000)
    original.path.touch()
    assert costs() == {original.id: usd(1000), copy.id: usd(2000)}


@pytest.mark.slow
def test_they_count_once_even_if_nothing_shows_which_session_is_the_copy(typed, costs):
    original, copy = typed(), typed()
    turn(original, 1000)
    copy.copy(original)
    turn(copy, 2000)
    turn(original, 4000)
    assert sum(costs().values()) == exactly(usd(1000) + usd(2000) + usd(4000))


def test_a_watcher_waits_to_see_whether_a_total_comes_from_a_move_to_the_background(typed):
    session = typed()
    session.type()
    session.reply(1000, "tool_use")
    session.save()
    watch = Watch(session)
    assert watch.read() == [(1000,)]
    session.write({"type": "continued-in", "continuedInSessionId": typed().id})
    assert watch.read() == [(1000, "passed")]


@pytest.mark.slow
def test_a_turn_that_goes_on_in_the_background_is_exact_in_both_sessions(typed, costs):
    original, copy = typed(), typed()
    turn(original, 1000)
    original.type()
    original.reply(2000, "tool_use")
    original.tool_result()
    copy.copy(original, sessionKind="bg")
    copy.reply(4000)
    original.age(hours=2)
    copy.age(hours=2)
    assert costs() == {original.id: exactly(usd(1000) + usd(2000)), copy.id: usd(4000)}


@pytest.mark.slow
def test_a_copy_is_recognised_if_the_first_prompt_was_written_after_its_reply(box, typed, costs):
    original, copy = typed(), typed()
    original.type()
    original.reply(1000, "tool_use")
    original.tool_result()
    copy.copy(original, sessionKind="bg")
    copy.reply(4000)
    original.delay_first_lines(2)
    original.age(hours=2)
    copy.age(hours=2)
    assert costs() == {original.id: usd(1000), copy.id: usd(4000)}
    assert report(box)["total"]["sends"] == 1


@pytest.mark.slow
def test_a_very_long_transcript_keeps_the_turns_before_a_compaction(typed, costs):
    session = typed()
    turn(session, 1000)
    lengthen(session.path)
    session.type()
    session.message("system", subtype="compact_boundary", parentUuid=None)
    session.reply(2000)
    assert costs() == {session.id: exactly([usd(1000) + usd(2000)])}


@pytest.mark.slow
def test_a_very_long_file_of_a_subagent_is_read_from_its_start(typed, costs):
    session = typed()
    turn(session, 1000)
    session.reply(2000, agent="long")
    lengthen(session.log[-1][0])
    session.reply(4000, agent="long")
    assert costs() == {session.id: exactly(usd(1000) + usd(2000) + usd(4000))}


@pytest.mark.slow
def test_the_copy_of_a_very_long_transcript_is_recognised(typed, costs):
    original, copy = typed(), typed()
    turn(original, 1000)
    lengthen(original.path)
    copy.copy(original, sessionKind="bg")
    turn(copy, 2000)
    original.path.touch()
    assert costs() == {original.id: usd(1000), copy.id: usd(2000)}


@pytest.mark.slow
def test_a_copy_in_another_project_counts_once_and_its_own_turns_count(typed, costs):
    original, copy = typed(), typed("-other")
    turn(original, 1000)
    copy.copy(original)
    turn(copy, 2000)
    assert costs() == {original.id: usd(1000), copy.id: usd(2000)}


@pytest.mark.slow
@pytest.mark.parametrize("read_before", [False, True])
def test_a_session_that_goes_on_in_two_folders_has_the_turns_of_both(typed, costs, read_before):
    session = typed()
    turn(session, 1000)
    if read_before:
        costs()
    first, second = session.path, session.path.parent.with_name("-other") / session.path.name
    shutil.copytree(first.parent, second.parent)
    turn(session, 2000)
    session.path = second
    turn(session, 4000)
    session.path = first.parent.with_name("-stub") / first.name
    session.write({"type": "custom-title", "customTitle": SECRET})
    assert costs() == {session.id: exactly(usd(1000) + usd(2000) + usd(4000))}


@pytest.mark.slow
@pytest.mark.parametrize("read_before", [False, True])
@pytest.mark.parametrize("reply_id", [ANTHROPIC_ID, "from-a-gateway"])
def test_a_subagent_that_repeats_its_parent_adds_only_its_own_reply(
    typed, costs, reply_id, read_before
):
    session = typed()
    session.type()
    session.reply(1000, id=reply_id)
    if read_before:
        costs()
    session.copy(session, "aside", isSidechain=True, requestId="new")
    session.reply(2000, agent="aside")
    assert costs() == {session.id: exactly(usd(1000) + usd(2000))}


@pytest.mark.slow
def test_paid_requests_with_one_id_and_the_same_counts_are_each_counted(typed, costs):
    one, other = typed(), typed()
    for session in one, one, other:
        session.type()
        session.reply(1000, "tool_use", id="same")
        session.tool_result()
        session.reply(2000, id="same")
    each = usd(1000) + usd(2000)
    assert costs() == {one.id: exactly(2 * each), other.id: exactly(each)}


@pytest.mark.slow
def test_a_reply_without_a_stop_reason_has_its_input_and_is_flagged(typed, costs):
    last, middle = typed(), typed()
    last.type()
    last.reply(1000, "tool_use")
    last.tool_result()
    last.reply(2000, None)
    last.age(hours=2)
    middle.type()
    middle.reply(3000, None)
    middle.tool_result()
    middle.reply(4000)
    assert costs() == {
        last.id: exactly([usd(1000) + usd(2000, 1)]),
        middle.id: exactly([usd(3000, 1) + usd(4000)]),
    }


@pytest.mark.slow
def test_nothing_is_left_out_without_a_flag(typed, costs):
    no_prompt, damaged, no_subagent = typed(), typed(), typed()
    no_prompt.reply(1000)
    damaged.type()
    damaged.write({"type": "assistant", "message": {"usage": {"input_tokens": "many"}}})
    damaged.reply(2000)
    no_subagent.type()
    no_subagent.reply(3000, "tool_use")
    no_subagent.tool_result(agentId="a1", status="completed")
    no_subagent.reply(4000)
    assert costs() == {
        no_prompt.id: usd(1000),
        damaged.id: [usd(2000)],
        no_subagent.id: exactly([usd(3000) + usd(4000)]),
    }


@pytest.mark.slow
def test_the_folders_of_xcode_and_claude_desktop_are_read(box, costs):
    desktop = "Claude/local-agent-mode-sessions/account/org/local_1/.claude"
    configs = [
        "Library/Developer/Xcode/CodingAssistant/ClaudeAgentConfig",
        f"Library/Application Support/{desktop}",
        f"Roaming/{desktop}",
        f"Local/Packages/Claude_pzs8sxrjxfjjc/LocalCache/Roaming/{desktop}",
    ]
    box.env |= {"APPDATA": str(box.home / "Roaming"), "LOCALAPPDATA": str(box.home / "Local")}
    sessions = [Session(box.home / config) for config in configs]
    for session in sessions:
        turn(session, 1000)
        shutil.copy(session.path, session.path.parents[3] / "audit.jsonl")
    assert costs() == {session.id: usd(1000) for session in sessions}


@pytest.mark.slow
def test_a_new_ledger_reads_the_history_again_and_exports_none_of_it(box, sink, typed, costs):
    """This is the way that the changelog gives to correct an old ledger."""
    once(box, sink)
    session = typed()
    turn(session, 1000)
    assert costs() == {session.id: usd(1000)}
    state = next(box.home.rglob("ledger.sqlite3")).parent
    old = state.rename(state.with_name("agent-spend.old")) / "ledger.sqlite3"
    assert costs() == {session.id: usd(1000)}
    assert (len(sink.sends), sink.total("agent_spend.cost")) == (1, usd(1000))
    assert report(box, AGENT_SPEND_LEDGER=str(old))["total"]["cost_usd"] == usd(1000)
    kept = b"".join(path.read_bytes() for path in state.rglob("*") if path.is_file())
    assert SECRET.encode() not in kept
