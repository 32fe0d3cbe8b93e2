"""The parser of the database, on recorded databases."""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing

import pytest

from agent_spend.plugin import Ended, SessionLog, Unmetered, Usage, find_runtime
from tests.fuzz import mutate
from tests.opencode import databases
from tests.opencode.databases import connect, messages, moments, recorded, write

KILLED = "died", "cut_request", "no_result"
# Each turn's bill and how it ended, with what else is to be said of it.
TURNS = {
    "serve-chat": [
        (0.011496, "passed"),
        (0.060106, "passed"),
        (0.14029, "passed"),
        (0.04588, "passed"),
        (0.00753345, "passed"),
    ],
    "serve-error-abort": [
        (0.007243, "failed"),
        (0.015759, "cancelled", "cut_request"),
        (0, "cancelled", "cut_request"),
        (0.028608, "passed"),
    ],
    # The client posted one prompt three times, and the server merged them.
    "serve-client-timeout": [
        (0.007243, "passed"),
        (0.011496, "passed"),
        (0, "passed"),
        (0.035791, "passed"),
    ],
    "run-killed": [
        (0.007243, *KILLED),
        (0.015759, *KILLED),
        (0.024315, *KILLED),
        (0.032911, "passed"),
    ],
    "run-auto-compaction": [(9.180036, "passed")],
    "run-session-continue-fork": [
        (0.011496, "passed"),
        (0.060106, "passed"),
        (0.028608, "passed"),
        (0.032911, "passed"),
    ],
    "runs": [
        (0.10034516, "passed"),  # with the title and the subagent
        (0.032911, "failed"),
        (0.041547, "cancelled", "cut_request"),
        (20.099106, "failed"),  # a fork, whose compaction was paid for and failed
    ],
    "acp": [
        (1.34032516, "passed"),
        (0, "passed", "no_usage"),
        (0.041547, "passed", "cut_request"),
        (0.04588, "passed"),  # /compact
        (0.294745, "passed"),  # with a subagent in the background...
        (0.072088, "passed", "unprompted"),  # ...whose end wakes the session
        (0.076491, "passed"),
    ],
}


class Follower:
    def __init__(self, home, since_ns=0):
        [self.folder] = find_runtime("opencode").files({"HOME": str(home)})
        self.reader, self.turns = SessionLog(self.folder, "database", since_ns), {}

    def read(self):
        found = list(self.reader.read([path for path in self.folder.roots if path.exists()]))
        for turn in found:
            assert self.turns.setdefault(turn.id, turn) is turn
        return found

    def summary(self):
        self.read()
        return [summary(turn) for turn in sorted(self.turns.values(), key=lambda t: t.started_ns)]


def of_kind(turn, kind):
    return [event for event in turn.events if isinstance(event, kind)]


def summary(turn):
    cost = sum(charge.cost or 0 for charge in of_kind(turn, Usage)) / 1e9
    outcomes = [ended.outcome for ended in of_kind(turn, Ended)]
    reasons = sorted(gap.reason for gap in of_kind(turn, Unmetered))
    return (round(cost, 8), *outcomes, *reasons, *["unprompted"] * turn.unprompted)


def recent(name):
    tables = recorded(name)
    return databases.shifted(tables, time.time_ns() // 10**6 - moments(tables)[-1])


@pytest.mark.parametrize("name", TURNS)
def test_turns_equal_the_bill_whether_read_at_once_or_as_they_grow(tmp_path, name):
    tables, growing = recent(name), Follower(tmp_path)
    with closing(connect(tmp_path)):
        for now in moments(tables):
            write(tmp_path, tables, now)
            growing.read()
    at_once = Follower(tmp_path)
    assert at_once.summary() == growing.summary() == TURNS[name]
    for key, turn in at_once.turns.items():
        assert Counter(turn.events) == Counter(growing.turns[key].events)
        assert turn.cwd == "/workspace"
        paid = [charge.at_ns for charge in of_kind(turn, Usage) if charge.request_id]
        assert all(turn.started_ns <= at <= turn.events[-1].at_ns for at in paid)
    assert at_once.read() == []
    assert "play" not in repr(at_once.turns)


@pytest.mark.parametrize(
    ("name", "agents"),
    [
        (
            "serve-chat",
            {(None, "gpt-5.5"): 7, (None, "gpt-5.4-mini"): 1, ("general", "gpt-5.5"): 2},
        ),
        ("runs", {(None, "gpt-5.5"): 6, (None, "unknown"): 1, (None, None): 1}),
    ],
)
def test_requests_name_their_subagent_and_model(tmp_path, name, agents):
    write(tmp_path, recorded(name))
    charges = [
        it for turn in Follower(tmp_path).read() for it in of_kind(turn, Usage) if it.request_id
    ]
    found = Counter((charge.subagent, charge.model) for charge in charges)
    assert found == agents | {("general", "gpt-5.5"): 2}


def test_an_undone_turn_stays_and_is_not_taken_for_a_title(tmp_path):
    tables, follower = recent("runs"), Follower(tmp_path)
    write(tmp_path, tables)
    before = follower.summary()
    main = tables["session_v2"][0]["id"]
    rows = tables["session_message"]
    rows[:] = [row for row in rows if row["session_id"] != main or not 26 < row["seq"] < 42]
    write(tmp_path, tables)
    assert follower.summary() == before
    assert Follower(tmp_path).summary() == [(0.10021, "passed"), *before[2:]]


def test_an_upgrade_copies_steps_that_count_once(tmp_path):
    tables = recorded("run-auto-compaction")
    [session] = tables["session"]
    tables["session_v2"] = [session | {"version": "1.19.5"}]
    copies = [row for row in tables["message"] if not row["data"].get("summary")]
    later = [row for row in recorded("runs")["session_message"] if 26 < row["seq"] < 42][:4]
    tables["session_message"] = [
        *(row | {"type": row["data"]["role"], "seq": at} for at, row in enumerate(copies)),
        *(row | {"session_id": session["id"]} for row in later),
    ]
    write(tmp_path, tables)
    assert Follower(tmp_path).summary() == [(9.180036, "passed"), (0.032911, "failed")]


def test_a_shell_command_is_no_turn_and_a_refused_tool_ends_one(tmp_path):
    tables = recorded("run-session-continue-fork")
    prompt, reply, _, step = tables["message"][:4]
    tables["message"] = tables["message"][:4]
    reply["data"] |= {"finish": None, "cost": 0, "tokens": databases.NO_TOKENS}
    shell = {
        "type": "text",
        "text": "The following tool was executed by the user",
        "synthetic": True,
    }
    error = "The user rejected permission to use this specific tool call."
    refused = {"type": "tool", "tool": "bash", "state": {"status": "error", "error": error}}
    tables["part"] = [
        *(row for row in tables["part"] if row["message_id"] == step["id"]),
        {"id": "a", "message_id": prompt["id"], "data": shell},
        {"id": "b", "message_id": step["id"], "data": refused},
    ]
    write(tmp_path, tables)
    assert Follower(tmp_path).summary() == [(0.015759, "passed")]


def test_a_prompt_whose_late_parts_show_it_to_be_automatic_leaves_no_turn_open(tmp_path):
    tables, follower = recent("run-session-continue-fork"), Follower(tmp_path)
    prompt, reply = tables["message"] = tables["message"][:2]
    write(tmp_path, tables, reply["time_created"] - 1)
    assert follower.summary() == [(0,)]
    part = {"type": "compaction", "auto": True}
    tables["part"].append({"id": "a", "message_id": prompt["id"], "data": part})
    write(tmp_path, tables)
    assert follower.summary() == [(0.011496, "passed")]


def test_sessions_that_were_last_used_long_ago_are_not_read(tmp_path):
    tables = recorded("runs")
    write(tmp_path, tables)
    forked = tables["session_v2"][2]["time_created"]
    assert Follower(tmp_path, forked * 10**6).summary() == TURNS["runs"][3:]


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


@pytest.mark.parametrize("opencode", ["gone", "running", "killed"])
def test_nothing_is_written_beside_the_database(tmp_path, opencode):
    path = write(tmp_path, recorded("runs"))
    program = (
        "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]);"
        "db.execute('DELETE FROM session_message WHERE seq > 57'); db.commit();"
        "print(flush=True); sys.stdin.read(); db.close()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, path], **pipes) as writer:
        writer.stdout.readline()
        if opencode != "running":
            writer.kill() if opencode == "killed" else writer.stdin.close()
            writer.wait()
        before, follower = snapshot(path.parent), Follower(tmp_path)
        assert follower.summary() == TURNS["runs"][:3]
        assert snapshot(path.parent) == before
        assert follower.folder.is_running(None) is (False if opencode == "gone" else None)


@pytest.mark.parametrize("change", ["CREATE TABLE session_v3 (id)", "DROP TABLE session_message"])
def test_a_schema_that_we_do_not_know_gets_a_warning(tmp_path, caplog, change):
    write(tmp_path, recorded("runs"))
    with closing(connect(tmp_path)) as database:
        database.execute(change)
    assert len(Follower(tmp_path).read()) == (4 if "v3" in change else 0)
    assert caplog.text.count("does not know") == 1


def test_every_channels_database_is_found_and_nothing_else(tmp_path):
    (tmp_path / "data/opencode").mkdir(parents=True)
    (tmp_path / "data/opencode/opencode-dev.db").touch()
    (tmp_path / "data/opencode/mine.db").symlink_to(tmp_path / "real.db")
    env = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path / "data"), "OPENCODE_DB": "mine.db"}
    roots = [
        [str(it.relative_to(tmp_path)) for it in f.roots]
        for f in find_runtime("opencode").files(env)
    ]
    names = ["real.db", "data/opencode/opencode.db", "data/opencode/opencode-dev.db"]
    names += [".local/share/opencode/mine.db", ".local/share/opencode/opencode.db"]
    assert roots == [[name, f"{name}-wal"] for name in names]


@pytest.mark.parametrize("name", ["serve-chat", "acp"])
def test_a_damaged_row_flags_its_turn_and_spoils_no_other(tmp_path, name):
    tables, rng = recorded(name), random.Random(name)
    table, expected = list(tables)[1], TURNS[name]
    step = next(row for row in messages(tables) if row["data"].get("finish") == "tool-calls")
    write(tmp_path, tables)
    with closing(connect(tmp_path)) as database, database:
        database.execute(f"UPDATE {table} SET data = '{{' WHERE id = ?", (step["id"],))
    [changed] = [it for it in Follower(tmp_path).summary() if it not in expected]
    assert changed[1:] == ("passed", "invalid")
    for _ in range(30):
        write(tmp_path, tables)
        with closing(connect(tmp_path)) as database, database:
            for row in rng.sample(messages(tables), 5):
                data = json.dumps(mutate([row["data"]], rng, 2))[1:-1]
                database.execute(f"UPDATE {table} SET data = ? WHERE id = ?", (data, row["id"]))
        assert len(Follower(tmp_path).read()) >= len(expected) - 5
