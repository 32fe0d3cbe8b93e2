"""What Codex's rollouts alone show, as the watcher, a plain run and a recovery read them."""

import json
import time
from itertools import groupby
from pathlib import Path

import pytest

from agent_spend.plugin import SendInfo, SessionLog, Unmetered, Usage, find_runtime
from agent_spend.plugin.tools import quote
from harness.recordings import case, cases
from harness.sandbox import Sandbox
from tests.codex import bills
from tests.codex.made_up import Thread, usage
from tests.codex.replay import as_file, rollout_path, written_ms
from tests.codex.wire import USD_PER_TOKEN
from tests.watch.support import once, report

SESSIONS = Path(__file__).parent / "sessions"
OLD_ROLLOUT = SESSIONS / "count_for_rate_limits.jsonl"


def files_in(home):
    return find_runtime("codex").files({"HOME": str(home), "CODEX_HOME": str(home)})[0]


def turns_of(recorded, home, *, growing=False, save=as_file):
    """With `growing`, the files are read after each millisecond's lines."""
    folder = files_in(home)
    lines = [
        (written_ms(line), rollout_path(home, rollout[0]["payload"]["id"]), line)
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
            reader = readers.setdefault(name, SessionLog(folder, name))
            turns |= {turn.id: turn for turn in reader.read([*paths])}
    return [turns[name] for name in sorted(turns)]


def events(turn, kind):
    return [event for event in turn.events if isinstance(event, kind)]


def requests(turns):
    return [it for turn in turns for it in events(turn, Usage) if it.request_id]


def cost(turns):
    return sum(quote(it).cost for it in requests(turns)) / 1e9


def summary(turn):
    last = turn.events[-1] if turn.ended else None
    return turn.id, turn.unprompted, {*events(turn, Usage | Unmetered)}, last


@pytest.mark.parametrize("recorded", cases("codex"), ids=str)
def test_recorded_files_give_the_bill_however_they_are_read(recorded, tmp_path):
    turns = turns_of(recorded, tmp_path / "whole")
    grown = turns_of(recorded, tmp_path / "grown", growing=True)
    assert [*map(summary, turns)] == [*map(summary, grown)]
    billed = [it for run in recorded.meta["invocations"] for it in run["billed"]]
    with_usage = [request for request in billed if request["move"] != "silent"]
    if not any(request["service_tier"] for request in billed):  # one turn's own tier is unseen
        assert cost(turns) == pytest.approx(bills.usd(with_usage))
    assert len(requests(turns)) >= len(with_usage)
    assert all(it.at_ns for it in requests(turns))
    assert not any(turn.unprompted for turn in turns)


def test_a_turn_that_the_next_one_overtakes_has_died(tmp_path):
    turns = turns_of(case("codex", "exec-sigkill-then-resume"), tmp_path)
    assert [turn.events[-1].outcome for turn in turns] == ["passed", "died", "passed"]
    assert events(turns[1], Unmetered)[0] == Unmetered("no_result")


@pytest.mark.parametrize(
    ("name", "agent"), [("exec-subagent", "subagent"), ("sdk-auto-review", "guardian")]
)
def test_each_request_has_its_time_and_its_subagent(name, agent, tmp_path):
    recorded = case("codex", name)
    records = {
        (
            written_ms(line) * 10**6,
            line["payload"]["usage"]["input_tokens"],
            agent if line["payload"]["thread_id"] != line["payload"]["session_id"] else None,
        )
        for lines in map(recorded.lines, recorded.meta["rollout_excerpts"])
        for line in lines
        if line["type"] == "token_usage_record"
    }
    found = requests(turns_of(recorded, tmp_path))
    assert {(it.at_ns, it.input_tokens, it.subagent) for it in found} == records


@pytest.mark.parametrize(
    ("plan", "billing"),
    [("pro", "subscription"), ("enterprise_cbp_usage_based", None), (None, None)],
)
def test_a_plan_in_the_rate_limits_is_a_subscription(plan, billing, tmp_path):
    def save(lines):
        limits = json.dumps({"plan_type": plan})
        return as_file(lines).replace(b'"info":', f'"rate_limits":{limits},"info":'.encode())

    turn = turns_of(case("codex", "exec-resume"), tmp_path, save=save)[0]
    assert {about.billing for about in events(turn, SendInfo)} - {None} == {billing} - {None}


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
    assert all(turn.ended and not events(turn, Unmetered) for turn in turns) != flagged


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", [".codex", "work", "Library/Developer/Xcode/CodingAssistant/codex"]
)
def test_an_older_releases_counts_for_rate_limits_flag_nothing_in_any_home(folder, sink):
    lines = [json.loads(line) for line in OLD_ROLLOUT.read_text().splitlines()]
    today = time.strftime("%Y-%m-%dT00", time.gmtime(time.time() - 86_400))
    with Sandbox() as box:
        path = rollout_path(box.home / folder, lines[0]["payload"]["id"])
        path.parent.mkdir(parents=True)
        path.write_text(OLD_ROLLOUT.read_text().replace("2026-12-29T03", today))
        once(box, sink, CODEX_HOME=str(box.home / "work"))
        total = report(box)["total"]
    assert (total["cost_usd"], total["sends"], total["unmetered_sends"]) == (0.4, 2, 0)


@pytest.mark.slow
def test_a_turn_has_the_price_of_its_day(sink):
    """The model's price rose on 2026-12-01, after which these requests would cost 0.200."""
    with Sandbox() as box:
        saved = SESSIONS / "price_of_its_day.jsonl"
        path = rollout_path(box.home / ".codex", "01a1f8d3-f1d0-7ac5-8f3c-fc9c209c54a8")
        path.parent.mkdir(parents=True)
        path.write_bytes(saved.read_bytes())
        once(box, sink)
        total = report(box, "--since", "2026-11-01")["total"]
    assert (total["cost_usd"], total["unmetered_sends"]) == (0.152, 0)


def test_a_subagent_on_a_local_provider_does_not_get_its_parents_price(tmp_path, exported):
    thread = Thread(tmp_path, model_provider="openai")
    with thread.resume() as reader:
        thread.begin(reader)
        own = thread.spend(100)
        child = Thread(
            tmp_path, session_id=thread.id, parent_thread_id=thread.id, model_provider="ollama"
        )
        child.whole_turn(50)
        thread.end()
        reader.feed(json.dumps({"type": "turn.completed", "usage": usage(100)}))
        reader.close(0)
    assert (exported.costs, exported.reasons) == ([pytest.approx(own)], ["unpriced"])


def count(thread, total, last):
    info = {"total_token_usage": usage(total), "last_token_usage": usage(last)}
    thread.write("event_msg", type="token_count", info=info)


@pytest.mark.parametrize(
    ("version", "counts", "tokens", "flagged"),
    [
        ("0.130.0", [(10, 10), (10, 10), (10, 10), (30, 20)], 30, False),
        ("0.130.0", [(10, 10), (10, 10)], 10, True),  # the last reply began, and left no usage
        ("0.147.0", [(10, 10), (10, 10), (30, 20)], 30, True),  # a reply was cut, and retried
        ("0.147.0", [(10, 10), (14, 10)], 14, True),  # a reply was cut at the output limit
    ],
)
def test_a_count_without_a_new_request(version, counts, tokens, flagged, tmp_path):
    thread = Thread(tmp_path, cli_version=version)
    thread.begin()
    for total, last in counts:
        count(thread, total, last)
    thread.end()
    [turn] = SessionLog(files_in(tmp_path), thread.id).read()
    assert cost([turn]) == pytest.approx(tokens * USD_PER_TOKEN)
    assert bool(events(turn, Unmetered)) == flagged


def test_a_request_that_is_written_after_its_turn_has_ended_is_not_dropped(tmp_path):
    thread = Thread(tmp_path)
    log = SessionLog(files_in(tmp_path), thread.id)
    thread.whole_turn(100)
    turns = log.try_read()
    late = thread.spend(20)
    turns += log.try_read()
    assert [(turn.unprompted, bool(turn.ended)) for turn in turns] == [(False, True), (True, True)]
    assert cost(turns[1:]) == pytest.approx(late)


def test_damage_drops_no_turn_and_flags_the_one_that_it_is_in(tmp_path):
    thread = Thread(tmp_path)
    thread.path.write_text("the first line is lost\n")
    thread.whole_turn(100)
    thread.begin()
    count(thread, 120, 20)
    with thread.path.open("a") as file:
        file.write('{"type":"event_msg","payload":{"type":"token_count","in\n')
    thread.end()
    files = files_in(tmp_path)
    turns = list(SessionLog(files, files.group_of(thread.path)).read())
    assert cost(turns) == pytest.approx(120 * USD_PER_TOKEN)
    assert [events(turn, Unmetered) for turn in turns] == [[], [Unmetered("invalid")]]


@pytest.mark.slow
def test_only_the_end_of_a_large_file_is_read_and_a_turn_that_was_running_is_whole(tmp_path):
    thread = Thread(tmp_path)
    for _ in range(400):
        thread.whole_turn(1)
    thread.begin()
    count(thread, 500, 100)  # its growth shows only against the count before it
    thread.write("response_item", type="function_call_output", output="x" * 70_000)
    since_ns = time.time_ns() + 60 * 10**9
    *earlier, running = SessionLog(files_in(tmp_path), thread.id, since_ns).read()
    assert cost([running]) == pytest.approx(100 * USD_PER_TOKEN)
    assert len(earlier) < 300
