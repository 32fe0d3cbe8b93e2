"""`opencode run --format json`, replayed."""

import json
import random
import signal
import sqlite3
import uuid
from contextlib import closing

import pytest

import agent_spend
from harness.recordings import case, cases
from tests.exported import TOLERANCE, is_exact_or_flagged, restart
from tests.fuzz import JUNK, mutate
from tests.opencode.stand_ins import exports, revealed_usd, write_database

RUNS = [found for found in cases("opencode") if found.name.startswith("run-")]
JSON = ["run", "--format", "json"]
# The sends that cannot be exact, and why. The subagent's own session was not recorded.
INEXACT = {
    "run-killed": ["cut_request", "cut_request", "cut_request", None],
    "run-stream-faults": ["no_usage", "no_usage", None],
    "run-subagent": ["no_usage"],
    "run-unpriced-model": ["unpriced"],
    "run-long-context": ["estimated", None],  # the output does not name the model
}


def feed(home, args, lines, exit_code=0, **env):
    with agent_spend.LineReader(["opencode", *args], env={"HOME": str(home), **env}) as reader:
        for line in lines:
            reader.feed(line if isinstance(line, str) else json.dumps(line))
        reader.close(exit_code)


def renamed(lines):
    """The same output from another session, whose requests were paid for again."""
    return json.loads(json.dumps(lines).replace('"ses_', f'"ses_{uuid.uuid4().hex}'))


def replay(home, recorded, change=lambda lines: lines):
    for run in recorded.meta["invocations"]:
        code = -getattr(signal, run["signal"]) if run["signal"] else run["exit_code"]
        feed(home, run["args"], change(recorded.lines(run["stdout"])), code)


def doubt(span):
    estimated = span.attributes.get("agent_spend.cost.source") == "estimated"
    return span.attributes.get("agent_spend.unmetered.reason", "estimated" if estimated else None)


@pytest.mark.parametrize("stored", [False, True], ids=["output", "database"])
@pytest.mark.parametrize("recorded", RUNS, ids=str)
def test_each_send_equals_its_bill_or_says_why_not(exported, tmp_path, recorded, stored):
    if stored:
        write_database(tmp_path, exports(recorded))
    replay(tmp_path, recorded)
    bills = [revealed_usd(run["billed"]) for run in recorded.meta["invocations"]]
    assert list(map(doubt, exported.sends)) == INEXACT.get(recorded.name, [None] * len(bills))
    for span, bill in zip(exported.sends, bills, strict=True):
        assert is_exact_or_flagged(span.attributes, bill)


def test_killed_sends_keep_their_finished_steps(exported, tmp_path):
    replay(tmp_path, case("opencode", "run-killed"))
    assert exported.costs == [0.007243, 0.015759, 0.024315, 0.032911]
    assert exported.outcomes == ["died", "cancelled", "died", "passed"]


def test_an_api_error_is_named_but_not_quoted(exported, tmp_path):
    replay(tmp_path, case("opencode", "run-failed-after-step"))
    assert exported.values("error.type") == ["APIError", None]
    assert "scripted" not in exported.sends[0].to_json()


def test_the_database_gives_the_model_and_a_fork_starts_at_nothing(exported, tmp_path):
    recorded = case("opencode", "run-session-continue-fork")
    write_database(tmp_path, exports(recorded))
    replay(tmp_path, recorded)
    assert set(exported.values("gen_ai.request.model")) == {"gpt-5.5"}
    assert exported.values("agent_spend.session.cost.usd")[2:] == [0.10021, 0.032911]
    tokens = [f"gen_ai.usage.{kind}_tokens" for kind in ("input", "output")]
    assert [exported.values(name)[0] for name in tokens] == [2004, 126]


def test_openais_long_context_rate_starts_at_272k(exported, tmp_path):
    lines = case("opencode", "run-long-context").lines("1.jsonl")
    feed(tmp_path, [*JSON, "-m", "openai/gpt-5.5"], lines)
    assert exported.costs == pytest.approx([5.003057], abs=TOLERANCE)


def test_a_zero_cost_with_tokens_is_priced_by_us(exported, tmp_path):
    lines = case("opencode", "run-unpriced-model").lines("1.jsonl")
    feed(tmp_path, [*JSON, "-m", "openai/house-model"], lines)
    feed(tmp_path, [*JSON, "--model=openai/gpt-5.4-mini"], renamed(lines))
    assert exported.costs == [None, pytest.approx(0.00281085)]
    assert list(map(doubt, exported.sends)) == ["unpriced", "estimated"]


def test_the_price_file_beats_a_list_price_but_not_a_bill(exported, tmp_path, monkeypatch):
    (tmp_path / "prices.toml").write_text('["gpt-5.5"]\ninput = 0\noutput = 1000\n')
    monkeypatch.setenv("AGENT_SPEND_PRICES", str(tmp_path / "prices.toml"))
    restart()
    lines = case("opencode", "run-session-continue-fork").lines("1.jsonl")
    for provider in ("openai", "github-copilot"):
        feed(tmp_path, [*JSON, "-m", f"{provider}/gpt-5.5"], renamed(lines))
    assert exported.costs == [0.126, 0.011496]


@pytest.fixture
def delegation():
    """The output of a run with a subagent, and its sessions."""
    stored = case("opencode", "serve-chat").json("stored.json")
    sessions = [(found["session"], found["messages"]) for found in stored]
    lines = [
        {
            "type": {"tool": "tool_use"}.get(part["type"], part["type"].replace("-", "_")),
            "timestamp": message["info"]["time"]["completed"],
            "sessionID": part["sessionID"],
            "part": part,
        }
        for message in sessions[0][1][7:9]
        for part in message["parts"]
    ]
    return lines, sessions


@pytest.mark.parametrize(
    ("name", "env"),
    [("opencode.db", {}), ("opencode-dev.db", {}), ("a?b#c.db", {"OPENCODE_DB": "a?b#c.db"})],
)
def test_a_subagent_is_read_from_the_database(exported, tmp_path, delegation, name, env):
    lines, sessions = delegation
    path = write_database(tmp_path, sessions, name)
    before = path.read_bytes()
    feed(tmp_path, JSON, lines, **env)
    assert (exported.costs, exported.reasons) == ([0.14029], [None])
    assert path.read_bytes() == before


@pytest.mark.parametrize("fault", ["junk", "schema"])
def test_without_the_database_a_subagent_makes_a_lower_bound(exported, tmp_path, delegation, fault):
    lines, sessions = delegation
    path = write_database(tmp_path, sessions)
    with closing(sqlite3.connect(path)) as other:
        if fault == "junk":
            path.write_bytes(b"junk" * 999)
        else:
            other.execute("DROP TABLE part")
        feed(tmp_path, JSON, lines)
    assert (exported.costs, exported.reasons) == ([0.070155], ["no_usage"])


def test_output_that_stops_early_or_repeats(exported, tmp_path):
    lines = case("opencode", "run-session-continue-fork").lines("2.jsonl")
    feed(tmp_path, JSON, lines[:3])
    feed(tmp_path, JSON, renamed(lines + lines))
    assert exported.costs == [0.015759, 0.060106]
    assert exported.reasons == ["no_result", None]


def test_plain_output_gives_a_hint(exported, tmp_path, caplog):
    feed(tmp_path, ["run", "Hi"], ["Hello"])
    assert (exported.costs, exported.reasons) == ([None], ["no_usage"])
    assert "--format json" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("recorded", RUNS, ids=str)
def test_damaged_output_and_databases(exported, tmp_path, recorded):
    rng, rounds = random.Random(recorded.name), 15
    for number in range(rounds):
        home = tmp_path / str(number)
        with closing(sqlite3.connect(write_database(home, exports(recorded)))) as db, db:
            for table in ("message", "part"):
                for key, data in db.execute(f"SELECT id, data FROM {table}").fetchall():
                    if rng.random() < 0.2:
                        spoilt = json.dumps(mutate([json.loads(data)], rng, 2))[1:-1]
                        spoilt = rng.choice([spoilt, spoilt, data[:30], None, b"\xff", 7])
                        db.execute(f"UPDATE {table} SET data = ? WHERE id = ?", (spoilt, key))
            db.execute(
                "UPDATE session SET cost = ?", (str(rng.choice(JUNK)).encode(errors="replace"),)
            )
        replay(home, recorded, lambda lines: mutate(lines, rng))
    assert len(exported.sends) == rounds * len(recorded.meta["invocations"])
    assert all(0 <= (cost or 0) <= 3 * recorded.meta["billed_usd"] for cost in exported.costs)


def test_output_that_is_read_twice_is_recorded_once(exported, tmp_path):
    recorded = case("opencode", "run-session-continue-fork")
    feed(tmp_path, JSON, recorded.lines("2.jsonl"))
    write_database(tmp_path, exports(recorded))
    feed(tmp_path, JSON, recorded.lines("2.jsonl"))
    assert (exported.costs, exported.reasons) == ([0.060106, 0], [None, None])
