"""OpenCode 2, plain runs, wrappers, tiers and clouds, on recorded databases."""

import json
import time
from contextlib import closing

import pytest

import agent_spend
from agent_spend.plugin import Launch, find_runtime
from tests.opencode import databases
from tests.opencode.databases import connect, recorded, write
from tests.opencode.test_run import JSON, doubt, feed

FIRST_TURN = 0.10034516
"""Of the recording `runs`: the title, three steps and a subagent's two."""
MESSAGE = "play tool delegate answer"


@pytest.fixture
def first_run():
    """The tables after the first of OpenCode 2's runs."""
    tables = recorded("runs")
    tables = databases.at(tables, tables["session_message"][8]["time_created"])
    del tables["session_message"][9:]  # a later fork's copies
    return tables


def output(tables):
    """What OpenCode 2 prints of the main session."""
    main, lines = tables["session_v2"][0]["id"], []
    for row in tables["session_message"]:
        if row["session_id"] == main and row["type"] == "assistant":
            data, part = row["data"], {"messageID": row["id"]}
            usage = {"reason": data["finish"], "cost": data["cost"], "tokens": data["tokens"]}
            parts = {
                "step_start": {"id": f"{row['id']}a", "type": "step-start"},
                "step_finish": {"id": f"{row['id']}b", "type": "step-finish", **usage},
            }
            for call in data["content"]:
                state = {"metadata": call["state"]}
                parts["tool_use"] = {"partID": "c", "tool": call["name"], "state": state}
            line = {"timestamp": data["time"]["completed"], "sessionID": main}
            lines += [line | {"type": kind, "part": part | it} for kind, it in parts.items()]
    return lines


def test_opencode_2_has_its_subagent_and_its_title(exported, tmp_path, first_run):
    write(tmp_path, first_run)
    feed(tmp_path, JSON, output(first_run))
    assert (exported.costs, exported.reasons) == ([FIRST_TURN], [None])
    assert exported.values("gen_ai.request.model") == ["gpt-5.5"]


def test_a_run_that_ends_before_any_poll_leaves_each_request_in_the_ledger(
    exported, tmp_path, first_run
):
    """So whoever reads the same steps again adds nothing."""
    write(tmp_path, first_run)
    for _ in range(2):
        feed(tmp_path, JSON, output(first_run))
    assert exported.costs == [FIRST_TURN, 0]


@pytest.mark.parametrize("database", ["none", "newer", "other rows"])
def test_steps_that_cannot_be_checked_are_a_lower_bound(exported, tmp_path, first_run, database):
    lines = output(first_run)[-2:]  # nothing in them tells of a subagent, or of the release
    args = [*JSON, "--standalone"] if database == "none" else JSON
    if database != "none":
        write(tmp_path, first_run)
        with closing(connect(tmp_path)) as other, other:
            other.execute("DELETE FROM session_message")
            if database == "newer":
                other.executescript("DELETE FROM session_v2; CREATE TABLE session_v3 (id)")
    feed(tmp_path, args, lines)
    assert (exported.costs, exported.reasons) == ([0.028608], ["no_usage"])


@pytest.mark.parametrize(
    ("provider", "model", "tier", "length", "theirs", "expected"),
    [
        ("openai", "gpt-5.5", "default", 50_000, 0.25, (0.25, None)),
        ("openai", "gpt-5.5", "priority", 50_000, 0.25, (0.625, "estimated")),
        ("openai", "gpt-5.5", "flex", 50_000, 0.25, (0.125, "estimated")),
        ("openai", "gpt-5.5", "unheard-of", 50_000, 0.25, (None, "unpriced")),
        ("openai", "gpt-5.5-fast", "priority", 50_000, 0.625, (0.625, None)),
        ("openai", "gpt-5.5-fast", "default", 50_000, 0.625, (0.25, "estimated")),
        ("openai", "gpt-5.5-fast", None, 50_000, 0, (0.625, "estimated")),
        ("openai", "gpt-5.5-fast", None, 250_000, 2.5, (3.125, "estimated")),
        ("openai", "gpt-5.5", None, 250_000, 1.25, (1.25, None)),
        ("amazon-bedrock", "anthropic.{}", None, 50_000, 0.15, (0.165, "estimated")),
        ("amazon-bedrock", "us.anthropic.{}", None, 50_000, 0.165, (0.165, None)),
        ("amazon-bedrock", "global.anthropic.{}", None, 50_000, 0.15, (0.15, None)),
        ("togetherai", "openai/gpt-oss-120b", None, 140_000, 0, (0.021, "estimated")),
        ("ollama", "deepseek-r1", None, 50_000, 0, (None, "unpriced")),
    ],
)
def test_what_changes_a_requests_price(
    exported, tmp_path, first_run, provider, model, tier, length, theirs, expected
):
    step = first_run["session_message"][7]
    step["data"] |= {
        "model": {"providerID": provider, "id": model.format("claude-sonnet-4-5-20250929-v1:0")},
        "native": {"serviceTier": tier},
        "cost": theirs,
        "tokens": databases.NO_TOKENS | {"input": length},
    }
    first_run["session_message"] = [step]
    write(tmp_path, first_run)
    feed(tmp_path, JSON, output(first_run))
    assert (*exported.costs, *map(doubt, exported.sends)) == expected


def test_a_wrappers_flags_are_not_opencodes(exported, tmp_path, first_run):
    wrapper = ["docker", "run", "-m", "a/b", "--attach", "stdout", "-s", "x", "image"]
    command = [*wrapper, "opencode", *JSON, "-m", "openai/gpt-5.5#high"]
    with agent_spend.LineReader(command, runtime="opencode", env={"HOME": str(tmp_path)}) as reader:
        for line in output(first_run)[-2:]:
            reader.feed(json.dumps(line))
        reader.close(0)
    assert exported.values("gen_ai.request.model") == ["gpt-5.5"]
    assert (exported.costs, exported.reasons) == ([0.028608], [None])


@pytest.fixture
def plain(tmp_path, monkeypatch, first_run):
    """Launches a plain run, during which the first turn is stored once for each of `sessions`."""
    monkeypatch.chdir(tmp_path)

    def launch(args, *sessions, code=0):
        with agent_spend.LineReader(["opencode", *args], env={"HOME": str(tmp_path)}) as reader:
            start, tables = time.time_ns() // 10**6 + 1, {name: [] for name in first_run}
            now = databases.shifted(first_run, start - first_run["session_v2"][0]["time_created"])
            for number, (folder, message) in enumerate(sessions):
                text = json.dumps(now).replace("/workspace", str(tmp_path / folder))
                for old, new in (("ses_", f"ses_{number}"), ("msg_", f"msg_{number}")):
                    text = text.replace(old, new)
                for name, rows in json.loads(text.replace(MESSAGE, message)).items():
                    tables[name] += rows
            write(tmp_path, tables)
            monkeypatch.setattr(time, "time_ns", lambda: (start + 10_000) * 10**6)
            reader.close(code)

    return launch


@pytest.mark.parametrize(
    "args",
    [["run", MESSAGE], ["--log-level", "info", "run", "--title", "a b", *MESSAGE.split()]],
)
def test_a_plain_run_is_told_from_others_by_folder_and_message(exported, plain, caplog, args):
    plain(args, ("elsewhere", MESSAGE), (".", "another task"), (".", MESSAGE))
    assert (exported.costs, exported.reasons) == ([FIRST_TURN], [None])
    assert exported.values("gen_ai.conversation.id")[0].startswith("ses_2")
    assert caplog.text == ""


def test_twins_in_one_folder_are_flagged_and_get_the_hint(exported, plain, caplog):
    plain(["run", MESSAGE], (".", MESSAGE), (".", MESSAGE))
    assert (exported.costs, exported.reasons) == ([None], ["no_usage"])
    assert "--format json" in caplog.text


@pytest.mark.parametrize(("code", "cost"), [(0, FIRST_TURN), (1, None)])
def test_with_its_message_on_stdin_only_a_run_that_passed_is_matched(exported, plain, code, cost):
    plain(["run", "--dir", "sub"], ("sub", MESSAGE), code=code)
    assert exported.costs == [cost]


def test_a_ui_has_the_sessions_of_its_folder(exported, plain):
    plain(["sub"], ("sub", MESSAGE), ("elsewhere", MESSAGE))
    assert (exported.costs, exported.reasons) == ([FIRST_TURN], [None])


def plan(home, *args):
    return find_runtime("opencode").plan(
        Launch(["opencode", *args], {"HOME": str(home)}, "/workspace", 0)
    )


def test_continue_resumes_the_folders_latest_main_session(tmp_path):
    tables = recorded("runs")
    main, child, fork = (session["id"] for session in tables["session_v2"])
    write(tmp_path, tables)
    with closing(connect(tmp_path)) as database, database:
        for at, key in enumerate([fork, main, child], 1):
            database.execute("UPDATE session_v2 SET time_updated = ? WHERE id = ?", (at, key))
    for args in ["-c"], ["run", "--continue", "hi"], [*JSON, "-c", "hi"]:
        assert plan(tmp_path, *args).session_id == main
    for args in ["-c", "--fork"], ["run", "-c", "--dir", "other", "hi"], ["run", "hi"]:
        assert plan(tmp_path, *args).session_id is None


def test_a_plan_says_when_no_limit_can_stop_the_command(tmp_path, first_run):
    assert plan(tmp_path).cannot_stop is plan(tmp_path, "run", "hi").cannot_stop is None
    assert "--format json" in plan(tmp_path, "run").cannot_stop
    assert "--format json" in plan(tmp_path, "attach", "http://127.0.0.1").hint
    write(tmp_path, first_run)
    assert "--standalone" in plan(tmp_path).cannot_stop
    assert plan(tmp_path, "--standalone").cannot_stop is None
