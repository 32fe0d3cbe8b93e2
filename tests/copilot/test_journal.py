"""The turns that the watcher finds in made-up journals."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from agent_spend.plugin import SendInfo, SessionLog, Unmetered, Usage, find_runtime
from agent_spend.plugin.tools import time_ns
from harness.sandbox import Sandbox
from tests.copilot import events as e
from tests.copilot.replay import CLI_CASES, Machine, cli_session, jsonl
from tests.watch import support

BEGUN = e.event("assistant.turn_start")
HOSTED = e.step(isByok=False)
"""A step on one of GitHub's models that has no credits."""


def reader(machine, session=e.SESSION):
    [files] = find_runtime("copilot").files(machine.env)
    return SessionLog(files, session)


def summary(turn):
    """Its credits in dollars, its outcome and its first gap. A `+` marks an unprompted one."""
    charges = {it.request_id: it for it in turn.events if isinstance(it, Usage)}
    gaps = [it.reason for it in turn.events if isinstance(it, Unmetered)]
    cost = sum(charge.cost or 0 for charge in charges.values()) / 1e9
    outcome = turn.events[-1].outcome if turn.ended else "open"
    return " ".join([f"{'+' * turn.unprompted}{cost:g}", outcome, *gaps[:1]])


def turns_of(machine, events, session=e.SESSION):
    """They must be the same when the journal is read as it grows, half a line at a time."""
    following, grown = reader(machine, session), {}
    machine.append(b"", session)
    (lock := machine.home / f"session-state/{session}/inuse.{os.getpid()}.lock").touch()
    for line in jsonl(events).splitlines(keepends=True):
        for part in (line[:30], line[30:]):
            machine.append(part, session)
            grown |= dict.fromkeys(following.read())
    lock.unlink()
    grown |= dict.fromkeys(following.read())
    at_once = list(reader(machine, session).read())
    assert list(map(vars, grown)) == list(map(vars, at_once))
    assert "secret" not in repr(at_once)
    return at_once


def shutdown(usd=None, **data):
    return e.event("session.shutdown", totalNanoAiu=usd and e.aiu(usd), **data)


def compaction(usd):
    return e.event("session.compaction_complete", success=True, compactionTokensUsed=e.usage(usd))


def side_call(usd, initiator=None):
    used = {"prompt_tokens": 1000, "completion_tokens": 100}
    call = {"model": "gpt-4.1", "initiator": initiator}
    data = e.usage(usd, modelCall=call, responseUsage=used, toolCount=0)
    return e.event("model.model_call_success", **data)


def spawn(agent):
    return [*e.step(1, tools=True), e.subagent("started", agent)]


STORIES = {
    "a background subagent outlasts the next prompt, and wakes the main agent": (
        [*spawn("a"), *e.step(2), e.prompt(), *e.step(8), *e.step(4, agent="a"), *e.step(16)],
        ["7 passed", "8 passed", "+16 passed"],
    ),
    "steering and a batch join their turn": (
        [e.prompt(), *e.step(1, tools=True), e.prompt(delivery="steering"), *e.step(2)],
        ["3 passed"],
    ),
    "a refused tool ends a turn without an answer": (
        [*e.step(1, tools=True), e.prompt(), *e.step(2, tools=True), shutdown()],
        ["1 passed", "2 passed"],
    ),
    "a kill shows at the next opening": (
        [*e.step(1, tools=True), e.resume(), e.prompt(), *e.step(2)],
        ["1 died no_result", "2 passed"],
    ),
    "an exit in mid-step": (
        [*e.step(1, tools=True), BEGUN, shutdown()],
        ["1 cancelled cut_request"],
    ),
    "an interrupt during a tool cuts no request": (
        [*e.step(1, tools=True)[:-1], e.event("abort"), e.event("assistant.turn_end")],
        ["1 cancelled"],
    ),
    "a step that a subagent announces after an interrupt is never made": (
        [
            *spawn("worker"),
            *e.step(2, tools=True, agent="worker"),
            e.event("abort"),
            e.event("assistant.turn_start", "worker"),
            e.subagent("completed", "worker"),
        ],
        ["3 cancelled"],
    ),
    "a subagent's reply without a record or an announced step": (
        [*spawn("a"), e.step(agent="a")[2], e.subagent("completed", "a"), *e.step(2)],
        ["3 passed no_usage"],
    ),
    "a reply without a record": ([*e.step(recorded=False)], ["0 passed no_usage"]),
    "a compaction counts once, and so does a side question": (
        [*e.step(1), side_call(2, "agent"), compaction(2), e.resume(), side_call(4)],
        ["1 passed", "+2 passed", "+4 passed"],
    ),
    "what only the total shows is unprompted": (
        [*e.step(1), shutdown(3), e.resume(), e.prompt(), *e.step(4), shutdown(7)],
        ["1 passed", "+2 passed", "4 passed"],
    ),
    "a checkpoint has the cost of the steps that have no record": (
        [*e.step(recorded=False), e.checkpoint(1), e.prompt(), *HOSTED, e.checkpoint(3)],
        ["1 passed", "2 passed"],
    ),
    "a checkpoint after a gap does not put the gap on its turn": (
        [*e.step(recorded=False), e.prompt(), *e.step(recorded=False), e.checkpoint(3)],
        ["0 passed no_usage", "0 passed no_usage", "+3 passed"],
    ),
    "a checkpoint does not add what was estimated": (
        [*HOSTED, e.prompt(), *e.step(2), e.checkpoint(3), e.prompt(), *HOSTED, e.checkpoint(7)],
        ["0 passed", "2 passed", "4 passed"],
    ),
    "a total does not record again what a rewind erased": (
        [*e.step(1), e.event("session.info", infoType="rewind"), shutdown(3)],
        ["1 passed"],
    ),
    "autopilot goes on until its task is complete": (
        [
            *e.step(1),
            e.prompt(agentMode="autopilot"),
            *e.step(2),
            e.prompt(isAutopilotContinuation=True),
            *e.step(4, tools=True)[:-1],
            e.event("session.task_complete"),
            e.event("assistant.turn_end"),
        ],
        ["1 passed", "6 passed"],
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_each_dollar_is_on_its_turn(story, machine):
    events, expected = STORIES[story]
    turns = turns_of(machine, e.timed([e.start(), e.prompt(), *events], ago=60))
    assert list(map(summary, turns)) == expected


def test_what_a_fork_copied_is_left_out(machine):
    opening, *copied = e.timed([e.start(), e.prompt(), *e.step(1), shutdown(1)], ago=60)
    opening, *own = e.timed([opening, e.resume(), e.prompt(), *e.step(2), shutdown(3)], ago=30)
    [turn] = turns_of(machine, [opening, *copied, *own])
    assert (summary(turn), turn.events.count(SendInfo(resumed=True))) == ("2 passed", 1)


@pytest.mark.parametrize(
    ("was_replaced", "earlier"), [(False, []), (True, ["1 passed"])], ids=["grown", "replaced"]
)
def test_a_later_watcher_goes_on_from_the_last_exit(was_replaced, earlier, machine):
    def first_run():
        return e.timed([e.start(), e.prompt(), *e.step(1), shutdown(1)], ago=60)

    machine.append(old := first_run())
    list((first := reader(machine)).read())
    if was_replaced:
        (machine.home / f"session-state/{e.SESSION}/events.jsonl").unlink()
        machine.append(old := first_run())
    opening = e.resume() | {"parentId": old[-1]["id"]}
    machine.append(e.timed([opening, e.prompt(), *HOSTED, shutdown(3)], ago=30))
    (later := reader(machine)).parser.restore(first.parser.save())
    turns = list(later.read())
    assert list(map(summary, turns)) == [*earlier, "2 passed"]
    assert vars(turns[-1]) == vars(list(reader(machine).read())[-1])


def test_a_turn_is_at_work_while_a_live_process_holds_its_session(machine):
    [turn] = turns_of(machine, e.timed([e.start(), e.prompt(), BEGUN]))
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        pass
    found = []
    for pid in (gone.pid, os.getpid()):
        (machine.home / f"session-state/{e.SESSION}/inuse.{pid}.lock").touch()
        found.append(reader(machine).files.is_running(turn))
    assert found == [False, True]


def test_only_a_sessions_own_journal_is_watched_in_either_home(machine, tmp_path):
    chosen, default = find_runtime("copilot").files(
        machine.env | {"COPILOT_HOME": str(tmp_path / "chosen")}
    )
    assert chosen.roots == (tmp_path / "chosen/session-state",)
    names = "s/events.jsonl", "s/files/events.jsonl", "s/session.db"
    found = [default.is_session_file(f"{machine.home}/session-state/{name}") for name in names]
    assert found == [True, False, False]


@pytest.mark.slow
def test_recorded_sessions_come_to_what_their_journals_hold(sink):
    """They have only their accounting lines. On CLI 1.0.80 those are sums."""
    wanted = ("cli-resume", "cli-subagent", "cli-anthropic-cache", "cli-1-0-80-sigterm-then-resume")
    with Sandbox() as box:
        machine, cases = Machine(box.home), [case for case in CLI_CASES if case.name in wanted]
        for case in cases:
            runs = [case.lines(run["journal"]) for run in case.meta["invocations"]]
            events = [event for run in runs for event in run]
            machine.append(e.timed(events, ago=3600), cli_session(case))
        support.once(box, sink)
        total = support.report(box)["total"]["cost_usd"]
    assert (total, sink.sends) == (pytest.approx(sum(it.meta["billed_usd"] for it in cases)), [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "usd"), [("copilot_no_shutdown", 0.2), ("copilot_compaction", 0.3)]
)
def test_an_older_journal_comes_to_its_credits_and_is_not_flagged(name, usd, sink):
    lines = Path(__file__).with_name("journals").joinpath(f"{name}.jsonl").read_text().splitlines()
    with Sandbox() as box:
        support.once(box, sink)
        Machine(box.home).append(e.timed(list(map(json.loads, lines))))
        for _ in range(2):
            support.once(box, sink)
        support.assert_recorded(box, sink, *[0.1] * round(usd / 0.1))
    assert not any(support.values(sink, "unmetered"))


def test_a_request_has_its_own_time_in_each_source(machine):
    events = [*e.step(1), e.prompt(), *e.step(recorded=False), e.checkpoint(3), shutdown(7)]
    events = e.timed([e.start(), e.prompt(), *events], ago=86_400)
    reports = [report for turn in turns_of(machine, events) for report in turn.events]
    times = [it.at_ns for it in reports if isinstance(it, Usage)]
    assert times == [time_ns(events[at]["timestamp"]) for at in (3, -2, -1)]


def test_the_store_is_read_in_place_and_erased_rows_are_left_out(machine, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(machine.home / "missing"))  # no copy can be made
    old = [*e.step(recorded=False)]
    events = e.timed([e.start(), e.prompt(), *old, e.prompt(), *old, e.prompt(), BEGUN], ago=60)
    at = [event["timestamp"] for event in events]
    machine.home.mkdir()
    with closing(sqlite3.connect(machine.home / "session-store.db", timeout=0)) as store:
        columns = "session_id, created_at, input_tokens, output_tokens, total_nano_aiu"
        store.executescript(
            "PRAGMA journal_mode = WAL;"
            f"CREATE TABLE assistant_usage_events (id INTEGER PRIMARY KEY, {columns})"
        )
        rows = [(at[2], 1), (at[4], 100), (at[6], 2), (at[10], 4)]
        store.executemany(
            f"INSERT INTO assistant_usage_events VALUES (NULL, '{e.SESSION}', ?, 10, 1, ?)",
            [(moment, e.aiu(usd)) for moment, usd in rows],
        )
        store.commit()
        machine.append(events)
        expected = ["1 passed", "2 passed", "4 open"]
        assert list(map(summary, reader(machine).read())) == expected  # from its log
    assert list(map(summary, reader(machine).read())) == expected
    assert sorted(path.name for path in machine.home.iterdir()) == [
        "session-state",
        "session-store.db",
    ]
