"""Which evidence a command's cost comes from, on made-up output and files."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

import agent_spend
from tests.claude.support import JSON, exactly
from tests.claude.written import HAIKU, Session, usd
from tests.exported import restart
from tests.live import wait_until

SONNET = "claude-sonnet-4-5"  # $3 and $15, and more for a request of over 200,000 tokens


@pytest.fixture
def launch(exported, tmp_path):
    def start(*args, program="claude", cwd="/workspace", **env):
        env = {"CLAUDE_CONFIG_DIR": str(tmp_path)} | env
        return agent_spend.LineReader([program, *args], runtime="claude", env=env, cwd=cwd)

    return start


@pytest.fixture
def lists(tmp_path):
    """Gives a reader a process that lists a session, and waits until one poll has read that."""
    entry = tmp_path / "sessions/1.json"
    entry.parent.mkdir()

    def once(reader, session):
        reader.attach(process)
        fields = {
            "pid": process.pid,
            "procStart": Path(f"/proc/{process.pid}/stat").read_text().split()[21],
        }
        fields |= {"sessionId": session.id, "startedAt": time.time_ns() // 10**6}
        os.mkfifo(entry)
        with entry.open("w") as pipe:
            entry.unlink()
            json.dump(fields, pipe)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield once


def finish(reader, *lines):
    reader.feed("\n".join(map(json.dumps, lines)))
    reader.close(0)


def answered(session, prompt, tokens_in):
    session.prompt(prompt)
    session.reply(tokens_in)
    session.save()


def test_plain_commands_at_once_are_told_apart_or_flagged(launch, exported, tmp_path, caplog):
    jobs = [("a", "/one"), ("b", "/one"), ("a", "/two"), ("same", "/one"), ("same", "/one")]
    readers = [launch("-p", prompt, cwd=cwd) for prompt, cwd in jobs]
    readers.append(launch("-p", cwd="/one"))  # its prompt is piped in
    for number, (prompt, cwd) in enumerate([*jobs, ("piped", "/one")], 1):
        answered(Session(tmp_path, cwd), prompt, 1000 * number)
    for reader in readers:
        reader.close(0)
    assert exported.costs == [usd(1000), usd(2000), usd(3000), None, None, None]
    assert exported.reasons == [None] * 3 + ["no_usage"] * 3
    assert "add --output-format json" in caplog.text


@pytest.mark.slow
def test_an_id_that_continue_drops_gives_way_while_the_send_runs(launch, lists, exported, tmp_path):
    reader, session = launch("-pc", "Hi"), Session(tmp_path)
    lists(reader, Session(tmp_path))
    answered(Session(tmp_path), "Hi", 5000)  # so that only the listing tells which is its own
    answered(session, "Hi", 1000)
    lists(reader, session)
    wait_until(lambda: exported.total("agent_spend.cost"))
    reader.close(0)
    assert (exported.costs, exported.reasons) == ([usd(1000)], [None])
    assert exported.values("gen_ai.conversation.id") == [session.id]


def test_an_id_that_continue_drops_may_be_the_last_one_seen(launch, lists, exported, tmp_path):
    reader = launch("-pc", "Hi")
    lists(reader, Session(tmp_path))
    answered(Session(tmp_path), "Hi", 1000)
    reader.close(0)
    assert (exported.costs, exported.reasons) == ([usd(1000)], [None])


@pytest.mark.parametrize("saves", [True, False])
def test_a_listed_session_is_not_exchanged_for_another(launch, lists, exported, tmp_path, saves):
    reader, session = launch("-p", "Hi"), Session(tmp_path)
    lists(reader, session)
    answered(Session(tmp_path), "Hi", 5000)
    if saves:
        answered(session, "Hi", 1000)
    finish(reader, {"type": "result", "session_id": "quoted", "total_cost_usd": 5})
    assert exported.costs == [usd(1000) if saves else None]
    assert exported.values("gen_ai.conversation.id") == [session.id]


def test_json_that_an_answer_quotes_is_not_its_result(launch, exported, tmp_path):
    reader = launch("-p", "show it")
    answered(Session(tmp_path), "show it", 1000)
    finish(reader, {"type": "result", "session_id": "another", "total_cost_usd": 5})
    assert exported.costs == [usd(1000)]


def test_a_wrapper_can_name_the_config_folder_and_have_flags(launch, exported, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    reader = launch("-c", f"CLAUDE_CONFIG_DIR={elsewhere}", "claude", "-p", "Hi", program="wrap")
    answered(Session(elsewhere), "Hi", 1000)
    reader.close(0)
    assert (exported.costs, exported.reasons) == ([usd(1000)], [None])


def test_a_total_that_may_be_inherited_is_not_called_exact(launch, exported, tmp_path):
    session = Session(tmp_path)
    session.hide(1000)
    turn = session.result()["usage"]
    session.hide(70_000)
    finish(launch("-p", "Hi", *JSON), session.result() | {"usage": turn})
    assert exported.values("agent_spend.cost.source") == ["estimated"]


def test_a_total_that_its_breakdown_contradicts_is_not_called_exact(launch, exported, tmp_path):
    session = Session(tmp_path)
    session.hide(1000)
    finish(launch("-p", "Hi", *JSON), session.result() | {"total_cost_usd": 1})
    assert exported.values("agent_spend.cost.source") == ["estimated"]


@pytest.fixture
def _request_spans(_clean_process, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_DETAIL", "requests")


@pytest.mark.usefixtures("_request_spans")
def test_a_result_waits_for_the_last_reply_to_be_written(launch, exported, tmp_path):
    reader, session = launch("-p", "Hi", *JSON), Session(tmp_path)
    session.prompt("Hi")
    session.reply(1000, "tool_use")
    session.reply(2000)
    whole = session.path.read_text()
    session.path.write_text("".join(text for _, text in session.log[:-2]))
    reader.feed(json.dumps(session.result()))
    session.path.write_text(whole)
    reader.close(0)
    costs = [span.attributes.get("agent_spend.request.cost.usd") for span in exported.spans]
    assert costs == [usd(1000), usd(2000), None]


def test_a_transcript_is_followed_when_it_moves(launch, exported, tmp_path):
    session = Session(tmp_path)
    reader = launch("-p", "--session-id", session.id, *JSON)
    session.prompt()
    session.reply(1000, "tool_use")
    wait_until(lambda: exported.total("agent_spend.cost"))
    session.path = session.path.parent.rename(tmp_path / "projects/moved") / session.path.name
    session.reply(2000, "tool_use")
    reader.close(-9)
    assert exported.costs == exactly([usd(1000) + usd(2000)])


ONE_BY_ONE = 3 * (usd(150_000) + usd(150_001))
ON_VERTEX = {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "global"}


@pytest.mark.parametrize(
    ("asked", "replied", "said", "env", "cost", "source"),
    [
        (SONNET, SONNET, {}, {}, ONE_BY_ONE, "reported"),
        (SONNET, HAIKU, {}, {}, ONE_BY_ONE, "reported"),
        (SONNET, "gpt-5.4", {}, {}, (300_001 * 2.5 + 200 * 15) / 1e6, "estimated"),
        (SONNET, SONNET, {"costBasis": None}, {}, ONE_BY_ONE, "reported"),
        (SONNET, SONNET, {"costBasis": None, "costUSD": 9}, {}, ONE_BY_ONE, "estimated"),
        ("claude-next", "claude-next", {"costBasis": None, "costUSD": 9}, {}, 9, "estimated"),
        (f"global.anthropic.{SONNET}-20250929-v1:0", SONNET, {}, {}, ONE_BY_ONE, "reported"),
        (f"eu.anthropic.{SONNET}-20250929-v1:0", SONNET, {}, {}, 1.1 * ONE_BY_ONE, "estimated"),
        (
            "arn:aws:bedrock:::application-inference-profile/a",
            SONNET,
            {},
            {},
            ONE_BY_ONE,
            "estimated",
        ),
        (SONNET, SONNET, {"provider": "vertex"}, {}, ONE_BY_ONE, "estimated"),
        (SONNET, SONNET, {"provider": "vertex"}, ON_VERTEX, ONE_BY_ONE, "reported"),
        (
            SONNET,
            SONNET,
            {"provider": "vertex"},
            ON_VERTEX | {"VERTEX_REGION_CLAUDE_4_5_SONNET": "europe-west1"},
            1.1 * ONE_BY_ONE,
            "estimated",
        ),
    ],
)
def test_whose_price_counts(launch, exported, tmp_path, asked, replied, said, env, cost, source):
    reader, session = launch("-p", "Hi", *JSON, **env), Session(tmp_path)
    session.prompt("Hi")
    session.reply(150_000, "tool_use", model=replied)
    session.reply(150_001, model=replied)
    finish(reader, session.result(asked, **{"costUSD": ONE_BY_ONE} | said))
    reason = "guessed_price" if asked == "claude-next" else None
    assert (exported.costs, exported.reasons) == (exactly([cost]), [reason])
    assert exported.values("agent_spend.cost.source") == [source]


def test_a_sum_is_never_priced_as_one_long_request(launch, exported, tmp_path):
    session = Session(tmp_path)
    session.hide(300_000)
    finish(launch("-p", "Hi", *JSON), session.result("gpt-5.4", costBasis="unknown"))
    assert (exported.costs, exported.reasons) == (exactly([0.7515]), ["no_usage"])


def test_a_price_file_goes_request_by_request(launch, exported, tmp_path, monkeypatch):
    (tmp_path / "prices.toml").write_text(f'["{HAIKU}"]\ninput = 2\noutput = 10\n')
    monkeypatch.setenv("AGENT_SPEND_PRICES", str(tmp_path / "prices.toml"))
    restart()
    reader, session = launch("-p", "Hi", *JSON), Session(tmp_path)
    session.prompt("Hi")
    session.reply(1000, "tool_use", inference_geo="us")
    session.reply(2000)
    finish(reader, session.result())
    assert exported.costs == exactly([2 * (1.1 * usd(1000) + usd(2000))])


def test_a_tier_that_the_cli_does_not_price_is_flagged(launch, exported, tmp_path):
    reader, session = launch("-p", "Hi", *JSON), Session(tmp_path)
    session.prompt("Hi")
    session.reply(1000, "tool_use")
    session.reply(2000, service_tier="priority")
    finish(reader, session.result())
    assert (exported.costs, exported.reasons) == ([usd(1000)], ["unpriced"])


def test_a_killed_send_has_each_iteration_at_its_own_length(launch, exported, tmp_path):
    reader, session = launch("-p", "Hi", *JSON), Session(tmp_path)
    step = {"type": "message", "input_tokens": 150_000, "output_tokens": 100}
    steps = [step, step | {"type": "advisor_message", "model": HAIKU}, step]
    session.prompt("Hi")
    session.reply(300_000, "tool_use", model=SONNET, iterations=steps)
    reader.close(-9)
    assert exported.costs == exactly([7 * usd(150_000)])


def test_a_killed_send_has_a_finished_subagents_placeholders(launch, exported, tmp_path):
    reader, session = launch("-p", "Hi", *JSON), Session(tmp_path)
    session.prompt("Hi")
    session.reply(1000, "tool_use")
    session.reply(2000, None, "a1")
    session.tool_result("a1")
    session.reply(3000, None, "a1")
    last = {"input_tokens": 3000, "output_tokens": 100}
    session.tool_result(agentId="a1", status="completed", usage=last)
    reader.close(-9)
    assert exported.costs == exactly([usd(1000) + usd(2000, 1) + usd(3000)])
