"""Every recorded run of the real CLI, against its provider's bill."""

import pytest

from harness.recordings import case, cases
from tests.claude.replay import output_of, replay, save_total
from tests.exported import TOLERANCE, is_exact_or_flagged, restart

# The requests of each span, for runs where they do not simply follow the prompts.
SPANS = {
    ("clear-after-side-call", 0): [[1], [2], [3]],
    ("compact", 0): [[1, 2], [3, 4], [5]],
    ("queued-during-tool", 0): [[1, 2], []],
    ("queued-during-turn", 0): [[1], [2], []],
    ("queued-prompts", 0): [[1], [2], []],
    ("queued-prompts-v222", 0): [[1], [2], []],
    ("subagent-background-streaming", 0): [[1, 2, 3], [4, 5], [6]],
    ("subagent-spend-after-result", 0): [[1, 2, 3], [4]],
    ("subagent-spend-after-result-v283", 0): [[1, 2, 3], [4]],
    # No output shows these: the request that checks a model, and a title made after the last
    # result. The second is in the saved total, which a live test covers.
    ("model-switch", 0): [[1], [3]],
    ("side-call", 1): [[2, 3]],
    ("side-call-v283", 1): [[2, 3]],
}


def requests_by_span(recorded, number, run, output):
    billed = {int(request["message_id"][4:]): request for request in run["billed"]}
    if spans := SPANS.get((recorded.name, number)):
        return [[billed[n] for n in span] for span in spans]
    prompts = recorded.lines(run["stdin"]) if run["stdin"] else [{"type": "user"}]
    spans = [[] for prompt in prompts if prompt["type"] == "user"]
    turn, turn_of = 0, {}
    for line in output:
        if line["type"] == "assistant":
            turn_of[line["message"]["id"]] = turn
        turn += line["type"] == "result" and not line.get("origin")
    turn = 0
    for request in billed.values():
        turn = min(turn_of.get(request["message_id"], turn), len(spans) - 1)
        spans[turn].append(request)
    return spans


def play(recorded, exported, config, *, files, keep_uuids=True):
    """Each span beside its bill, and whether the run had a request cut off."""
    for number, run in enumerate(recorded.meta["invocations"]):
        output = output_of(recorded, run)
        before = len(exported.sends)
        if files:
            save_total(config, run, output)
        prompts = recorded.lines(run["stdin"]) if run["stdin"] else []
        replay(run, output, prompts, config, keep_uuids=keep_uuids)
        restart()
        expected = requests_by_span(recorded, number, run, output)
        # The real API bills the input of a request that is cut off, and some CLIs count it.
        begun = sum(request["start_usd"] for request in run["in_flight"])
        spans = exported.sends[before:]
        if not files and output[0].get("subtype") == "task_notification" and spans[1:]:
            expected.append([])  # the rest of the killed subagent's spend, known only now
        for span, requests in zip(spans, expected, strict=True):
            yield span.attributes, sum(request["usd"] for request in requests), begun, run


def was_cut_short(run):
    return bool(run["in_flight"]) or run["signal"] is not None


@pytest.mark.slow
@pytest.mark.parametrize("keep_uuids", [True, False], ids=["named", "anonymous"])
@pytest.mark.parametrize("recorded", cases("claude"), ids=str)
def test_every_whole_send_equals_its_bill(recorded, keep_uuids, exported, tmp_path):
    for span, bill, begun, run in play(
        recorded, exported, tmp_path, files=True, keep_uuids=keep_uuids
    ):
        if span["agent_spend.unmetered"]:
            assert was_cut_short(run) or recorded.name.startswith("unknown-model")
            assert span.get("agent_spend.cost.usd", 0) <= bill + begun + TOLERANCE
        else:
            assert span["agent_spend.cost.usd"] == pytest.approx(bill, abs=TOLERANCE)
            assert span["agent_spend.cost.source"] == "reported"
    assert exported.total("agent_spend.cost") == pytest.approx(sum(filter(None, exported.costs)))


@pytest.mark.parametrize("recorded", cases("claude"), ids=str)
def test_without_session_files_a_send_is_exact_or_says_so(recorded, exported, tmp_path):
    billed = 0
    for span, bill, begun, _ in play(recorded, exported, tmp_path, files=False):
        assert is_exact_or_flagged(span, bill + (begun if span["agent_spend.unmetered"] else 0))
        billed += bill + begun
    unseen = 0.003 if recorded.name.startswith("side-call") else 0  # lands on the next send
    assert exported.total("agent_spend.cost") <= billed + unseen + TOLERANCE


@pytest.mark.parametrize("name", ["resume-v283", "fork-v283", "json-output-resume"])
def test_the_ledger_alone_makes_a_plain_resume_exact(name, exported, tmp_path):
    for span, bill, _, _ in play(case("claude", name), exported, tmp_path, files=False):
        assert span["agent_spend.cost.usd"] == pytest.approx(bill, abs=TOLERANCE)
        assert span["agent_spend.cost.source"] == "reported"
        assert not span["agent_spend.unmetered"]


def test_a_resume_with_no_baseline_anywhere_never_books_the_inherited_total(exported, tmp_path):
    recorded = case("claude", "json-output-resume")
    for run in recorded.meta["invocations"][1:]:
        replay(run, output_of(recorded, run), [], tmp_path)
    assert exported.reasons == ["no_baseline", None]
    assert exported.costs == [0.00276905, 0.0029454]


@pytest.mark.parametrize(
    ("name", "reasons", "outcomes"),
    [
        ("stream-dropped", ["cut_request"], ["passed"]),
        ("interrupt-streaming", ["cut_request", None], ["cancelled", "passed"]),
        ("interrupt-subagent", ["cut_request", None], ["cancelled", "passed"]),
        ("interrupt-tool", [None, None], ["cancelled", "passed"]),
        ("api-errors", [None] * 3, ["failed"] * 3),
        ("sigterm-resume", [None, "no_result", None], ["passed", "died", "passed"]),
        ("unknown-model-v283", ["unpriced"] * 2, ["passed"] * 2),
    ],
)
def test_how_sends_end(name, reasons, outcomes, exported, tmp_path):
    list(play(case("claude", name), exported, tmp_path, files=True))
    assert (exported.reasons, exported.outcomes) == (reasons, outcomes)


def test_partial_messages_give_a_killed_send_its_whole_completed_requests(exported, tmp_path):
    played = play(case("claude", "sigkill-resume-partial"), exported, tmp_path, files=False)
    span, bill, _, _ = next(found for found in played if found[0]["agent_spend.unmetered"])
    assert span["agent_spend.cost.usd"] == pytest.approx(bill, abs=TOLERANCE)


def test_cost_is_counted_by_model(exported, tmp_path):
    list(play(case("claude", "model-switch"), exported, tmp_path, files=True))
    by_model = {
        point.attributes["gen_ai.request.model"]: point.value
        for point in exported.points("agent_spend.cost")
    }
    assert by_model == {"claude-haiku-4-5": 0.00244635, "claude-sonnet-4-6": 0.00830715}


def test_a_fork_starts_at_zero_and_keeps_the_raw_total(exported, tmp_path):
    list(play(case("claude", "fork-v283"), exported, tmp_path, files=True))
    fork = exported.sends[1].attributes
    assert fork["agent_spend.session.cost.usd"] == 0.00276905
    assert fork["agent_spend.session.reported_cost.usd"] == 0.0078181


def test_late_background_spend_has_a_span_but_is_no_send(exported, tmp_path):
    list(play(case("claude", "subagent-background-streaming"), exported, tmp_path, files=True))
    assert exported.values("agent_spend.unprompted") == [None, True, None]
    assert exported.total("agent_spend.sends") == 2


@pytest.mark.parametrize("name", ["unknown-model", "unknown-model-v283"])
def test_the_price_file_replaces_the_clis_guess(name, exported, tmp_path, monkeypatch):
    prices = tmp_path / "prices.toml"
    prices.write_text(
        '["acme-coder-1"]\ninput = 0.5\noutput = 2\n'
        "cache_read = 0.05\ncache_write = 0.625\ncache_write_1h = 1\n"
    )
    monkeypatch.setenv("AGENT_SPEND_PRICES", str(prices))
    restart()
    for span, bill, _, _ in play(case("claude", name), exported, tmp_path, files=False):
        assert span["agent_spend.cost.usd"] == pytest.approx(bill, abs=TOLERANCE)
        assert not span["agent_spend.unmetered"]
