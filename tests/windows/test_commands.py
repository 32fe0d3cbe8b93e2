"""The API and the other commands on Python for Windows, under Wine."""

import json
import shutil
from functools import partial
from subprocess import PIPE

import pytest

from tests.claude.written import Session
from tests.run.file_plugin.notes_runtime import Notes
from tests.run.runner import until

pytestmark = [pytest.mark.stack, pytest.mark.xdist_group("wine")]

COMMAND = ["python", "-m", "agent_spend"]
QUICKLY = {"OTEL_METRIC_EXPORT_INTERVAL": "200", "OTEL_BSP_SCHEDULE_DELAY": "200"}
PROGRAM = """
import os, sys, agent_spend
agent_spend.configure()
with agent_spend.labels(team="café"), agent_spend.send("acme", session_id="s") as send:
    send.report(agent_spend.Usage(cost_usd=1.25))
    if sys.stdin.readline():
        os._exit(1)
"""


def output(windows, *args, **env):
    done = windows.run([*COMMAND, *args], **env)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def test_a_program_exports_is_reported_and_is_held_to_its_budget(windows, sink):
    env = sink.env() | {"AGENT_SPEND_BUDGETS": "total=1/day"}
    first, second = (windows.run(["python", "-c", PROGRAM], **env) for _ in range(2))
    assert (first.returncode, first.stderr) == (0, "")
    assert "BudgetExceeded" in second.stderr
    assert sink.total("agent_spend.cost", team="café") == 1.25
    assert json.loads(output(windows, "report", "--json"))["total"]["cost_usd"] == 1.25
    assert "$1.25" in output(windows, "report")
    assert (windows.profile / "AppData/Local/agent-spend/ledger.sqlite3").exists()


def test_status_shows_a_send_and_flush_exports_it_after_a_crash(windows, sink):
    def open_sends():
        return json.loads(output(windows, "status", "--json"))["open_sends"]

    env = sink.env() | {"OTEL_METRIC_EXPORT_INTERVAL": "600000"}
    process = windows.popen(["python", "-c", PROGRAM], stdin=PIPE, **env)
    until(lambda: [send["cost_usd"] for send in open_sends()] == [1.25])
    process.communicate("crash\n")
    output(windows, "flush", **sink.env())
    assert sink.total("agent_spend.cost") == 1.25
    assert [send.attributes["agent_spend.outcome"] for send in sink.sends] == ["died"]
    assert open_sends() == []


def test_watch_catches_up_and_follows(windows, sink):
    session = Notes(windows.cwd / "notes")
    session.turn(8, typed=True)
    output(windows, "watch", "--once", **sink.env())
    session.turn(1, 2, typed=True)
    output(windows, "watch", "--once", **sink.env())
    assert sink.total("agent_spend.cost") == 3
    assert json.loads(output(windows, "report", "--json"))["total"]["cost_usd"] == 11

    watcher = windows.popen([*COMMAND, "watch"], **sink.env() | QUICKLY)
    session.turn(4, typed=True)
    sink.wait_for(lambda: sink.total("agent_spend.cost") == 7)
    session.turn(16, typed=True)
    sink.wait_for(lambda: sink.total("agent_spend.cost") == 23)
    watcher.kill()


def test_a_watcher_leaves_a_slow_run_its_turn(windows, sink):
    output(windows, "watch", "--once", **sink.env())
    agent = ["python", "-c", "print(flush=True); input()"]
    command = [*COMMAND, "run", "--runtime", "notes", "--label", "team=own", "--", *agent]
    process = windows.popen(command, stdin=PIPE, WAIT_FOR="go", **sink.env())
    process.stdout.readline()
    Notes(windows.cwd / "notes").turn(1, 2)
    output(windows, "watch", "--once", **sink.env())
    (windows.cwd / "go").touch()
    assert process.communicate("\n") == ("", "")
    assert sink.total("agent_spend.cost") == sink.total("agent_spend.cost", team="own") == 3


def test_doctor_finds_no_problem(windows, sink):
    (windows.bin / "acme.cmd").touch()
    windows.run(["python", "-c", PROGRAM], **sink.env())
    found = json.loads(windows.run([*COMMAND, "doctor", "--json"], **sink.env()).stdout)
    assert [it for it in found["findings"] if it["level"] == "problem"] == []
    assert {"acme", "ledger"} <= {it["subject"] for it in found["findings"] if it["level"] == "ok"}


def test_a_hook_reads_the_settings_file_records_in_the_background_and_refuses(windows, request):
    def hook(moment):
        done = windows.run([*COMMAND, "hook", "claude", moment], input="{}")
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    for folder in "AppData/Roaming/agent-spend", ".claude":
        request.addfinalizer(partial(shutil.rmtree, windows.profile / folder))
    output(windows, "setup", "hooks", "claude", AGENT_SPEND_BUDGETS="total=0.05/month")
    assert hook("prompt") == ""
    session = Session(windows.profile / ".claude", entrypoint="cli")
    session.prompt()
    session.reply(99_500)
    assert hook("end") == ""
    assert "is used up: $0.10 spent" in hook("prompt")
    assert output(windows, "statusline").startswith("today $0.10 |")
    until(lambda: not [*windows.profile.glob("AppData/Local/agent-spend/*-hooks/*.[rs]*")])
