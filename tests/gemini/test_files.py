"""Made-up session files and output, in the shapes that the real CLI writes."""

import json
import random
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

import agent_spend
from agent_spend.plugin import Launch, SessionLog, Usage, find_runtime
from agent_spend.plugin.tools import time_ns
from tests.fuzz import damaged_file, lengthen

MODEL = "gemini-3.1-pro-preview"
SESSION = "627ef4fa-a612-4985-876c-3eebb3f6de2e"
PRICE = (800 * 2 + 200 * 0.2 + 100 * 12) / 1e6


def message(kind, content, **fields):
    return {"id": str(uuid4()), "type": kind, "content": content, **fields}


def prompt(text="hello"):
    return message("user", [{"text": text}])


def reply(*tools, **args):
    """A reply that calls tools is written again with them, and followed by their results."""
    tokens = {"input": 1000, "cached": 200, "output": 80, "thoughts": 20, "tool": 0}
    first = message("gemini", "I will look", model=MODEL, tokens=tokens)
    again = first | {"toolCalls": [{"name": name, "args": args} for name in tools]}
    results = message("user", [{"functionResponse": {"name": name}} for name in tools])
    return [first, again, again, results] if tools else [first]


def timed(lines, seconds=1):
    start = datetime.now(UTC) + timedelta(seconds=seconds)
    times = {it["id"]: start + timedelta(milliseconds=at) for at, it in enumerate(lines)}
    return [it | {"timestamp": times[it["id"]].isoformat()} for it in lines]


@pytest.fixture
def write(tmp_path):
    def write(lines, session=SESSION, name=None):
        project = tmp_path / ".gemini/tmp/project"
        path = project / "chats" / (name or f"session-2026-12-31T04-04-{session[:8]}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        (project / ".project_root").write_text(str(tmp_path))
        header = {"sessionId": session, "startTime": datetime.now(UTC).isoformat()}
        rest = lines if isinstance(lines, bytes) else b""
        lines = [header, *([] if isinstance(lines, bytes) else lines)]
        compact = (json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        path.write_bytes("".join(compact).encode() + rest)

    return write


def run(home, output, *options, exit_code=0):
    command = ["gemini", "-p", "hello", *options]
    with agent_spend.LineReader(command, env={"HOME": str(home)}, cwd=home) as reader:
        reader.feed(output)
        reader.close(exit_code)


def json_output(requests, model=MODEL):
    tokens = {"prompt": 1000, "input": 800, "cached": 200, "candidates": 80, "thoughts": 20}
    sums = {name: count * requests for name, count in tokens.items()}
    printed = {"session_id": SESSION, "stats": {"models": {model: {"tokens": sums}}}}
    return json.dumps(printed, indent=2)


def stream_output(requests, web_tokens=0):
    tokens = {"input_tokens": 1000, "cached": 200, "output_tokens": 80, "total_tokens": 1100}
    sums = {name: count * requests for name, count in tokens.items()}
    sums["total_tokens"] += web_tokens
    lines = {"type": "init", "session_id": SESSION}, {"stats": {"models": {MODEL: sums}}}
    return "\n".join(map(json.dumps, lines))


@pytest.mark.parametrize("in_files", [0, 1, 3])
@pytest.mark.parametrize(
    ("form", "output"), [("json", json_output), ("stream-json", stream_output)]
)
def test_the_sums_add_what_the_files_lack(form, output, in_files, write, exported, tmp_path):
    if in_files:
        write(timed([prompt(), *(line for _ in range(in_files) for line in reply("ls"))]))
    run(tmp_path, output(3), "-o", form)
    assert (exported.costs, exported.reasons) == (pytest.approx([3 * PRICE]), [None])


def test_a_sum_under_another_models_name_is_not_added_twice(write, exported, tmp_path):
    write(timed([prompt(), *reply()]))
    run(tmp_path, json_output(1, "gemini-2.5-flash"), "-o", "json")
    assert (exported.costs, exported.reasons) == (pytest.approx([PRICE]), ["no_usage"])


def test_a_web_tool_makes_the_cost_a_lower_bound(write, exported, tmp_path):
    write(timed([prompt(), *reply("google_web_search"), *reply()]))
    run(tmp_path, stream_output(3, web_tokens=50_000), "-o", "stream-json")
    assert 2 * PRICE < exported.costs[0] <= 3 * PRICE
    assert exported.reasons == ["unpriced"]


@pytest.mark.parametrize(("error", "reason"), [("ApiError", None), ("TypeError", "cut_request")])
def test_a_retry_is_flagged_unless_the_api_refused_the_first_try(error, reason, exported, tmp_path):
    printed = json.loads(json_output(1))
    printed["stats"]["models"][MODEL]["api"] = {"errorsByType": {error: 1}}
    run(tmp_path, json.dumps(printed), "-o", "json")
    assert (exported.costs, exported.reasons) == (pytest.approx([PRICE]), [reason])


def test_a_plain_run_is_told_from_another_by_its_prompt(write, exported, tmp_path):
    write(timed([prompt("goodbye"), *reply("ls"), *reply()]), "another-session")
    write(timed([prompt(), *reply()]))
    run(tmp_path, "an answer")
    assert (exported.costs, exported.reasons) == (pytest.approx([PRICE]), ["no_usage"])


def turns(home):
    files, _ = find_runtime("gemini").files({"HOME": str(home)})
    return list(SessionLog(files, SESSION).read())


@pytest.mark.slow
def test_a_very_long_session_is_found(write, tmp_path):
    write(timed([prompt(), *reply()]))
    lengthen(*tmp_path.rglob("session-*.jsonl"))
    (turn,) = turns(tmp_path)
    assert [it.input_tokens for it in turn.events if isinstance(it, Usage)] == [1000]


def test_turns_have_their_subagents_and_no_compressed_copies(write, tmp_path):
    first = [prompt("<session_context>"), prompt(), *reply("invoke_agent", agent_name="helper")]
    helper = [prompt(), *reply("complete_task")]
    copies = [prompt("a summary"), message("gemini", [{"text": "Got it."}]), prompt()]
    copies += [message("gemini", [{"text": "ok"}])]
    lines = timed([*first, *helper, *reply(), *copies, prompt(), message("error", "400")])
    write([*lines[: len(first)], *lines[len(first) + len(helper) :]])
    write(lines[len(first) :][: len(helper)], "child", f"{SESSION}/child.jsonl")
    found = [
        ([it.subagent for it in turn.events if isinstance(it, Usage)], turn.events[-1].outcome)
        for turn in turns(tmp_path)
    ]
    assert found == [([None, "helper", None], "passed"), ([], "failed")]


def test_a_request_has_its_own_time(write, tmp_path):
    lines = timed([prompt(), *reply("ls"), *reply()], seconds=-86_400)
    write(lines)
    [turn] = turns(tmp_path)
    times = [it.at_ns for it in turn.events if isinstance(it, Usage)]
    assert times == [time_ns(lines[at]["timestamp"]) for at in (1, -1)]


@pytest.mark.parametrize("seed", range(20))
def test_damage_never_adds_a_request(seed, write, tmp_path):
    lines = timed([prompt(), *reply("ls"), *reply(), prompt(), *reply()])
    write(damaged_file(lines, random.Random(seed)))
    requests = [it for turn in turns(tmp_path) for it in turn.events if isinstance(it, Usage)]
    assert len({it.at_ns for it in requests} - {0}) <= 3


@pytest.mark.parametrize(
    ("options", "session"),
    [
        ("--resume", "older"),
        ("-r latest -p hi", "older"),
        ("-yr 2", "newer"),
        ("--resume=3", None),
        (f"--resume {SESSION}", SESSION),
        ("-p hi", None),
    ],
)
def test_the_plan_names_the_session_that_is_resumed(options, session, write, tmp_path):
    write(timed([prompt(), *reply()], seconds=60), "older")
    write(timed([prompt(), *reply()]), "newer")
    write(timed([prompt("<session_context>")], seconds=120), "empty")
    launch = Launch(["gemini", *options.split()], {"HOME": str(tmp_path)}, str(tmp_path), 0)
    assert find_runtime("gemini").plan(launch).session_id == session
