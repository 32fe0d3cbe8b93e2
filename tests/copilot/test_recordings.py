"""Every recording, against its bill."""

import asyncio

import pytest

from tests.copilot.replay import CLI_CASES, SDK_CASES, cli_session, replay_sdk
from tests.exported import TOLERANCE, is_exact_or_flagged, restart

# The sends, by position, whose cost the evidence cannot give, and the cost that it does give.
INEXACT = {
    ("checkpoint-gap-no-usage", 1): None,
    ("checkpoint-gap-no-usage", 2): 0.03837 + 0.01545,  # the checkpoint covers both runs
    ("cli-1-0-80-fake-credits-sigkill", 2): None,  # only session-store.db has it: see test_live
    ("cli-provider-omits-usage", 0): None,
    ("sdk-provider-omits-usage", 0): None,
}
UNMETERED = {
    ("checkpoint-gap-no-usage", 1): "no_usage",
    ("cli-1-0-80-fake-credits-sigkill", 2): "cut_request",
    ("cli-1-0-80-sigterm-then-resume", 1): "cut_request",
    ("cli-fake-credits-sigkill", 2): "cut_request",
    ("cli-provider-omits-usage", 0): "no_usage",
    ("cli-sigint-then-resume", 1): "cut_request",
    ("cli-sigkill-then-resume", 1): "cut_request",
    ("cli-sigterm-then-resume", 1): "cut_request",
    ("sdk-abort", 0): "cut_request",
    ("sdk-disconnect-mid-send", 0): "cut_request",
    ("sdk-provider-omits-usage", 0): "no_usage",
    ("sdk-sigkill-then-resume", 1): "cut_request",
}
NOT_PASSED = {
    ("cli-1-0-80-fake-credits-sigkill", 2): "died",
    ("cli-1-0-80-sigterm-then-resume", 1): "cancelled",
    ("cli-error", 0): "failed",
    ("cli-error-after-step", 0): "failed",
    ("cli-fake-credits-sigkill", 2): "died",
    ("cli-sigint-then-resume", 1): "cancelled",
    ("cli-sigkill-then-resume", 1): "died",
    ("cli-sigterm-then-resume", 1): "cancelled",
    ("sdk-abort", 0): "cancelled",
    ("sdk-disconnect-mid-send", 0): "cancelled",
    ("sdk-error", 0): "failed",
    ("sdk-error-after-step", 0): "failed",
    ("sdk-sigkill-then-resume", 1): "died",
}


def check(case, exported, bills):
    keys = [(case.name, position) for position in range(len(bills))]
    costs = [INEXACT.get(key, bill) for key, bill in zip(keys, bills, strict=True)]
    assert exported.costs == pytest.approx(costs, abs=TOLERANCE)
    assert exported.reasons == [UNMETERED.get(key) for key in keys]
    assert exported.outcomes == [NOT_PASSED.get(key, "passed") for key in keys]
    assert exported.total("agent_spend.cost") == pytest.approx(sum(filter(None, costs)))
    for span, bill in zip(exported.sends, bills, strict=True):
        assert is_exact_or_flagged(span.attributes, bill)
        assert "CASE:" not in span.to_json()
        assert "scripted failure" not in span.to_json()
    if case.meta.get("fake_credits"):
        assert "estimated" not in exported.values("agent_spend.cost.source")


@pytest.mark.parametrize("case", CLI_CASES, ids=str)
def test_a_run_costs_its_bill(case, exported, machine):
    for run in case.meta["invocations"]:
        machine.replay(case, run)
        restart()
    check(case, exported, [run["billed_usd"] for run in case.meta["invocations"]])
    assert set(exported.values("gen_ai.conversation.id")) == {cli_session(case)}


JOURNALLED = [case for case in CLI_CASES if "journal" in case.meta["invocations"][0]]


@pytest.mark.parametrize("case", JOURNALLED, ids=str)
def test_a_run_needs_no_ledger(case, exported, machine, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_LEDGER", "memory")
    for run in case.meta["invocations"]:
        restart()
        machine.replay(case, run)
    check(case, exported, [run["billed_usd"] for run in case.meta["invocations"]])


@pytest.mark.parametrize("case", JOURNALLED, ids=str)
def test_without_its_files_a_run_that_spent_is_unmetered(case, exported, machine):
    runs = case.meta["invocations"]
    for run in runs:
        machine.replay(case, run, files=False)
    assert exported.costs == [None if run["billed_usd"] else 0 for run in runs]
    assert exported.values("agent_spend.unmetered") == [run["billed_usd"] > 0 for run in runs]


@pytest.mark.parametrize("case", SDK_CASES, ids=str)
def test_an_sdk_send_costs_its_bill(case, exported):
    runs = case.meta["invocations"]
    for run in runs:
        asyncio.run(replay_sdk(case, run))
    bills = [send["billed_usd"] for run in runs for send in run["sends"]]
    if case.name == "sdk-compaction":
        bills.insert(1, case.meta["billed_usd"] - sum(bills))
        assert exported.values("agent_spend.unprompted") == [None, True, None]
    check(case, exported, bills)
