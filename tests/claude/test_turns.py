"""The turns that the watcher's reader finds in made-up files."""

import json
import os
import random
from pathlib import Path

import pytest

from agent_spend.plugin import Ended, SessionLog, Unmetered, Usage, find_runtime
from tests.claude.written import SECRET, Session
from tests.fuzz import damaged_file

NAMESPACE = Path("/proc/self/ns/pid")


class Watch:
    def __init__(self, session):
        config = str(session.path.parents[2])
        self.files = find_runtime("claude").files({"CLAUDE_CONFIG_DIR": config, "HOME": config})[0]
        self._log, self.turns = SessionLog(self.files, session.id), {}

    def read(self):
        self.turns |= {turn.id: turn for turn in self._log.read()}
        return [summary(turn) for turn in self.turns.values()]


def summary(turn):
    """Its requests' input tokens, and then its gaps and outcome."""
    requests = {it.request_id: it for it in turn.events if isinstance(it, Usage) and it.request_id}
    paid = sorted(it.input_tokens for it in requests.values())
    words = dict.fromkeys(it[0] for it in turn.events if isinstance(it, Unmetered | Ended))
    return (*paid, *words, *["unprompted"] * turn.unprompted)


def turns_of(session):
    """They must be the same whether the files are read at once or as they grow."""
    at_once = Watch(session)
    found = at_once.read()
    facts = [fact for turn in at_once.turns.values() for fact in turn.events]
    assert all(fact.at_ns for fact in facts if isinstance(fact, Usage | Ended))
    assert SECRET not in repr(at_once.turns)
    for path, _ in session.log:
        path.unlink(missing_ok=True)
    growing = Watch(session)
    for path, text in session.log:
        for part in text[:20], text[20:]:
            with path.open("a") as file:
                file.write(part)
            growing.read()
    assert (growing.read(), list(growing.turns)) == (found, list(at_once.turns))
    return found


@pytest.fixture
def session(tmp_path):
    return Session(tmp_path)


def test_a_background_subagent_is_on_the_turn_that_started_it(session):
    session.prompt()
    session.reply(1, "tool_use")
    session.user(SECRET, "a1")
    session.tool_result(agentId="a1", status="async_launched")
    session.reply(2)
    session.prompt()
    session.reply(3, "tool_use", "a1")
    session.tool_result("a1")
    session.reply(4)
    session.reply(5, agent="a1")
    session.finish("a1")
    session.reply(6)
    session.hide(7)
    session.save()
    session.save()
    late = [(6, "passed", "unprompted"), (7, "passed", "unprompted")]
    assert turns_of(session) == [(1, 2, 3, 5, "passed"), (4, "passed"), *late]


@pytest.mark.parametrize("begin", [Session.type, Session.prompt])
@pytest.mark.parametrize("stop", ["end_turn", "tool_use"])
def test_a_first_prompt_that_is_written_after_its_reply_is_in_that_turn(session, begin, stop):
    begin(session)
    session.reply(1, stop)
    session.delay_first_lines(2)
    if stop == "tool_use":
        session.tool_result()
        session.reply(2)
    begin(session)
    session.reply(3)
    first = (1, 2, "passed") if stop == "tool_use" else (1, "passed")
    assert turns_of(session) == [first, (3, "passed")]


def test_turns_that_are_cut_short(session):
    session.prompt()
    session.reply(1, "tool_use")
    session.prompt()
    session.reply(2, None)
    session.user([{"type": "text", "text": "[Request interrupted by user]"}])
    session.prompt()
    session.reply(3, "tool_use")
    session.user([{"type": "text", "text": "[Request interrupted by user for tool use]"}])
    session.prompt()
    session.message("assistant", isApiErrorMessage=True)
    session.prompt()
    session.reply(4, "tool_use")
    session.total.clear()  # the first process was killed, and saved nothing
    session.hide(4)
    session.save()
    assert turns_of(session) == [
        (1, "no_result", "died"),
        (2, "cut_request", "cancelled"),
        (3, "cancelled"),
        ("failed",),
        (4, "no_result", "died"),
    ]


def test_requests_whose_usage_is_not_in_the_files_are_flagged(session):
    session.prompt()
    session.reply(0)
    session.message("system", subtype="compact_boundary", compactMetadata={"trigger": "manual"})
    session.prompt()
    session.reply(1, "tool_use")
    session.reply(2, None, "a1")
    session.tool_result("a1")
    session.reply(3)
    assert turns_of(session) == [("no_usage", "passed")] * 2 + [(1, 2, 3, "no_usage", "passed")]


def test_two_processes_on_one_session_reveal_nothing_twice(session):
    for tokens in 9000, 10:
        session.prompt()
        session.reply(tokens)
    for tokens in 10, 9000:
        session.total.clear()
        session.hide(tokens)
        session.save()
    assert turns_of(session) == [(9000, "passed"), (10, "passed")]


def test_a_subagent_of_the_session_before_is_not_taken_for_hidden_spend(session):
    session.hide(9000)
    session.finish("a1")
    session.reply(1)
    session.save()
    assert turns_of(session) == [(1, "passed", "unprompted")]


@pytest.mark.parametrize("opening", ["queue-operation", "file-history-snapshot"])
def test_a_fork_has_only_its_own_turns_and_hidden_spend(session, tmp_path, opening):
    session.prompt()
    session.reply(1)
    fork = Session(tmp_path)
    fork.total = session.total
    fork.enqueue(SECRET)
    if opening == "file-history-snapshot":
        snapshot = json.loads(fork.log.pop()[1])
        fork.path.unlink()
        fork.write({"type": opening, "messageId": "own", "snapshot": snapshot})
    for _, copied in session.log[1:]:
        fork.write(json.loads(copied))
    fork.user(SECRET, promptSource="typed", uuid="own")
    fork.reply(2)
    fork.save()
    fork.hide(3)
    fork.save()
    assert turns_of(fork) == [(2, "passed"), (3, "passed", "unprompted")]


@pytest.mark.skipif(not NAMESPACE.exists(), reason="only Linux tells")
def test_whether_a_process_has_the_session(session, tmp_path):
    session.prompt()
    watch = Watch(session)
    watch.read()
    (turn,) = watch.turns.values()
    assert watch.files.is_running(turn) is None
    (tmp_path / "sessions").mkdir()
    here, gone = NAMESPACE.readlink(), 2**31
    for pid, domain, at_work in (os.getpid(), here, True), (gone, here, False), (gone, "x", True):
        entry = {"pid": pid, "sessionId": session.id, "pidDomain": f"linux:machine:{domain}"}
        (tmp_path / "sessions/1.json").write_text(json.dumps(entry))
        assert watch.files.is_running(turn) is at_work


@pytest.mark.parametrize("seed", range(3))
def test_damage_raises_nothing_and_ends_no_turn_twice(session, seed):
    test_a_background_subagent_is_on_the_turn_that_started_it(session)
    rng = random.Random(seed)
    lines = [json.loads(text) for path, text in session.log if path == session.path]
    for _ in range(30):
        session.path.write_bytes(damaged_file(lines, rng))
        watch = Watch(session)
        watch.read()
        for turn in watch.turns.values():
            assert not any(isinstance(fact, Ended) for fact in turn.events[:-1])
