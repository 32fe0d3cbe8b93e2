"""Every recorded run, against its bill: with the rollouts, and with only what Codex printed."""

import pytest

from harness.recordings import case, cases
from tests.codex import bills
from tests.codex.replay import Replay, as_file
from tests.exported import TOLERANCE, restart

every_case = pytest.mark.parametrize("recorded", cases("codex"), ids=str)

# By the send's position. All other sends are metered and exact.
UNMETERED = {
    "exec-sigint-sigterm": {0: "no_result", 1: "no_result"},
    "exec-sigkill-during-tool": {0: "no_result"},
    "exec-sigkill-then-resume": {1: "no_result"},
    "exec-stream-faults": {0: "cut_request", 1: "no_usage"},
    "sdk-async": {2: "cut_request"},
    "sdk-failures": {3: "cut_request", 4: "no_usage"},
    "sdk-interrupt": {0: "cut_request", 1: "cut_request"},
    "sdk-raw-events": {1: "no_usage"},
    "sdk-resume-without-turns": {3: "no_usage"},
    "sdk-sigkill-then-resume": {0: "no_result"},
    "sdk-stopped-during-tool": {0: "cut_request", 1: "no_result"},
}
ALSO_WITHOUT_ROLLOUTS = {
    "exec-compact-openai-provider": {0: "no_usage"},
    "exec-context-overflow": {1: "no_usage"},
    "exec-failed-after-step": {1: "no_usage", 2: "no_baseline"},
    "exec-long-context": {0: "no_usage", 1: "no_usage"},
    "exec-model-switch": {1: "no_usage", 2: "no_usage"},
    "exec-sigint-sigterm": {2: "no_baseline"},
    "exec-sigkill-during-tool": {1: "no_baseline"},
    "exec-sigkill-then-resume": {2: "no_baseline"},
    "exec-stream-faults": {2: "no_usage", 3: "no_baseline"},
    "exec-subagent": {0: "no_usage"},
    "sdk-auto-review": {0: "no_usage"},
    "sdk-compact-openai-provider": {1: "no_usage", 3: "no_usage"},
    "sdk-raw-events": {3: "no_usage", 4: "no_usage"},
}
OUTCOMES = {
    "exec-context-overflow": {1: "failed"},
    "exec-failed-after-step": {1: "failed"},
    "exec-sigint-sigterm": {0: "cancelled", 1: "died"},
    "exec-sigkill-during-tool": {0: "died"},
    "exec-sigkill-then-resume": {1: "died"},
    "exec-stream-faults": {2: "failed"},
    "sdk-context-overflow": {1: "failed"},
    "sdk-failures": {1: "failed", 2: "failed", 5: "failed"},
    "sdk-interrupt": {0: "cancelled", 1: "cancelled"},
    "sdk-sigkill-then-resume": {0: "died"},
    "sdk-stopped-during-tool": {0: "cancelled", 1: "died"},
}


def billed(recorded):
    """Each send's billed requests. A send that joins a turn leaves its own to the turn's first."""
    sends = []
    for run in recorded.meta["invocations"]:
        for send in run.get("sends") or [{"call": "", "requests": [r["n"] for r in run["billed"]]}]:
            sends.append([])
            owner = sends[-2 if send["call"].startswith("joined") else -1]
            owner += [request for request in run["billed"] if request["n"] in send["requests"]]
    return sends


def prompted(exported):
    return [s.attributes for s in exported.sends if "agent_spend.unprompted" not in s.attributes]


def check_exact_or_a_lower_bound(exported, recorded):
    for send, requests in zip(prompted(exported), billed(recorded), strict=True):
        shortfall = bills.usd(requests) - send.get("agent_spend.cost.usd", 0)
        assert shortfall >= -TOLERANCE
        assert shortfall <= TOLERANCE or send["agent_spend.unmetered"]
    whole = sum(map(bills.usd, billed(recorded)))
    assert exported.total("agent_spend.cost") <= whole + TOLERANCE


@every_case
@pytest.mark.parametrize("ledger", ["kept", "empty"])
def test_each_send_has_every_request_that_reported_usage(
    recorded, ledger, exported, tmp_path, monkeypatch
):
    if ledger == "empty":
        monkeypatch.setenv("AGENT_SPEND_LEDGER", "memory")
    Replay(recorded, tmp_path / "codex").play(restart)
    sends = [[r for r in requests if r["move"] != "silent"] for requests in billed(recorded)]
    reasons, outcomes = UNMETERED.get(recorded.name, {}), OUTCOMES.get(recorded.name, {})
    if (recorded.name, ledger) == ("exec-stream-faults", "empty"):
        reasons = reasons | {1: "no_baseline"}  # a turn without records falls back on the total
    costs = [
        None if at in reasons and not requests else bills.usd(requests)
        for at, requests in enumerate(sends)
    ]
    assert exported.costs == pytest.approx(costs, abs=TOLERANCE)
    assert exported.reasons == [reasons.get(at) for at in range(len(sends))]
    assert exported.outcomes == [outcomes.get(at, "passed") for at in range(len(sends))]
    assert [count or 0 for count in exported.values("gen_ai.usage.input_tokens")] == [
        sum(request["input_tokens"] for request in requests) for requests in sends
    ]
    requests = [request for requests in sends for request in requests]
    for model in {request["model"] for request in requests}:
        own = bills.usd(request for request in requests if request["model"] == model)
        counted = exported.total("agent_spend.cost", {"gen_ai.request.model": model})
        assert counted == pytest.approx(own, abs=TOLERANCE)


@every_case
def test_without_rollouts_a_send_is_exact_or_says_why_not(recorded, exported, tmp_path):
    Replay(recorded, tmp_path / "codex", save=None).play(restart)
    check_exact_or_a_lower_bound(exported, recorded)
    found = [send.get("agent_spend.unmetered.reason") for send in prompted(exported)]
    expected = UNMETERED.get(recorded.name, {}) | ALSO_WITHOUT_ROLLOUTS.get(recorded.name, {})
    assert found == [expected.get(at) for at in range(len(found))]


@every_case
def test_with_no_rollouts_and_no_ledger_an_inherited_total_is_never_recorded(
    recorded, exported, tmp_path, monkeypatch
):
    monkeypatch.setenv("AGENT_SPEND_LEDGER", "memory")
    Replay(recorded, tmp_path / "codex", save=None).play(restart)
    check_exact_or_a_lower_bound(exported, recorded)


@every_case
def test_rollouts_whose_records_have_a_new_name_are_passed_over(recorded, exported, tmp_path):
    def save(lines):
        return as_file(lines).replace(b"token_usage_record", b"usage_v2")

    Replay(recorded, tmp_path / "codex", save=save).play(restart)
    check_exact_or_a_lower_bound(exported, recorded)


def test_a_total_that_two_runs_share_is_recorded_on_neither(exported, tmp_path):
    recorded = case("codex", "exec-failed-after-step")
    Replay(recorded, tmp_path / "codex", save=None).play(restart)
    assert exported.costs == pytest.approx([0.007243, None, None, 0.011496 + 0.020032])
    assert exported.values("agent_spend.unprompted") == [None, None, None, True]
    assert exported.total("agent_spend.sends") == 3


def test_a_new_thread_is_found_though_codexs_clock_is_behind_ours(exported, tmp_path):
    class Behind(Replay):
        def _exec(self, run, started_ms, ended_ms):
            super()._exec(run, started_ms + 60_000, ended_ms)

    recorded = case("codex", "exec-subagent")
    Behind(recorded, tmp_path / "codex").play()
    assert exported.costs == pytest.approx([recorded.meta["billed_usd"]])
    assert exported.reasons == [None]


def test_a_fork_is_a_session_that_starts_at_zero(exported, tmp_path):
    Replay(case("codex", "exec-fork"), tmp_path / "codex").play(restart)
    parent, fork, again = exported.values("gen_ai.conversation.id")
    assert parent == again != fork
    assert exported.values("agent_spend.session.cost.usd") == pytest.approx(
        [0.018739, 0.015759, 0.018739 + 0.020032]
    )


def test_a_failed_turn_has_the_kind_of_its_error(exported, tmp_path):
    Replay(case("codex", "sdk-context-overflow"), tmp_path / "codex").play()
    assert exported.values("error.type") == [None, "contextWindowExceeded", None, None]
