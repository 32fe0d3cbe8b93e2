"""`copilot -p` without JSON output, which is metered from the session files alone."""

import subprocess
import time

import pytest

import agent_spend
from tests.copilot import events as e
from tests.copilot.live import both_versions, paid, values

SHUTDOWN = e.event("session.shutdown")


def run(machine, journals, *flags, exit_code=0, prompt="hello"):
    """The journals are written while the command runs."""
    with agent_spend.LineReader(["copilot", "-p", prompt, *flags], env=machine.env) as reader:
        written = {session: e.timed(events) for session, events in journals.items()}
        for session, events in written.items():
            machine.append(events, session)
        reader.feed('{"type": "result", "sessionId": "an answer", "exitCode": 1}')
        time.sleep(0.002)  # so that the command ends after its opening
        reader.close(exit_code)


def whole(usd, prompt="hello", opening=e.start):
    return [opening(), e.prompt(content=prompt), *e.step(usd), SHUTDOWN]


def test_it_is_told_from_others_by_its_time_prompt_and_folder(exported, machine, caplog):
    machine.append(e.timed(whole(8), ago=1), "earlier")
    elsewhere = whole(4)
    elsewhere[0]["data"]["context"] = {"cwd": "/elsewhere"}
    run(machine, {"ours": whole(1), "beside": whole(2, "goodbye"), "elsewhere": elsewhere})
    assert (exported.costs, exported.reasons, exported.outcomes) == ([1], [None], ["passed"])
    assert (exported.values("gen_ai.conversation.id"), caplog.text) == (["ours"], "")


def test_twins_are_flagged_unless_the_command_names_its_session(exported, machine, caplog):
    run(machine, {"a": whole(1), "b": whole(2)})
    assert "same prompt; add --output-format json" in caplog.text
    time.sleep(0.02)
    run(machine, {e.SESSION: whole(4), "c": whole(8)}, "--session-id", e.SESSION)
    assert (exported.costs, exported.reasons) == ([None, 4], ["no_usage", None])


@pytest.mark.slow
def test_a_twin_that_another_child_of_ours_runs_is_not_taken(exported, machine):
    children = [
        subprocess.Popen(["sh", "-c", "read x", name, "hello"], stdin=subprocess.PIPE)
        for name in ("ours", "twin")
    ]
    with children[0], children[1] as twin:
        lock = machine.home / f"session-state/twin/inuse.{twin.pid}.lock"
        with agent_spend.LineReader(["copilot", "-p", "hello"], env=machine.env) as reader:
            machine.append(e.timed(whole(2)[:-1]), "twin")
            lock.touch()
            time.sleep(1.5)  # a chance to go wrong, at the next look
            machine.append(e.timed(whole(1), ago=1), "ours")
            reader.close(0)
    assert (exported.costs, exported.reasons) == ([1], [None])


BEGUN = [e.event("assistant.turn_start")]
REFUSED = e.event("session.error", errorType="query", statusCode=400)


@pytest.mark.parametrize(
    ("rest", "exit_code", "cost", "outcome", "reason"),
    [
        ([*e.step(2), e.checkpoint(5), SHUTDOWN], 0, 5, "passed", None),
        ([*BEGUN, REFUSED, SHUTDOWN], 1, 1, "failed", None),
        ([*BEGUN, e.event("abort"), SHUTDOWN], 0, 1, "cancelled", "cut_request"),
        ([], -9, 1, "died", "no_result"),
        ([*e.step(recorded=False), SHUTDOWN], 0, 1, "passed", "no_usage"),
        ([e.resume(), *e.step(), SHUTDOWN], 0, 1 + e.LIST_PRICE, "passed", "no_result"),
    ],
)
def test_the_journal_says_how_it_went(rest, exit_code, cost, outcome, reason, exported, machine):
    journal = [e.start(), e.prompt(), *e.step(1, tools=True), *rest]
    run(machine, {e.SESSION: journal}, exit_code=exit_code)
    assert exported.costs == pytest.approx([cost])
    assert (exported.outcomes, exported.reasons) == ([outcome], [reason])


def test_json_is_not_advised_where_it_has_no_cost_either(exported, machine, caplog):
    machine.env["COPILOT_PROVIDER_BASE_URL"] = "http://localhost"
    run(machine, {})
    assert exported.reasons == ["no_usage"]
    assert "set COPILOT_HOME" in caplog.text
    assert "json" not in caplog.text.partition("set COPILOT_HOME")[2]


@pytest.mark.live
@both_versions
def test_two_real_commands_with_one_prompt_at_once_have_each_its_own_bill(box, sink, release):
    models = ["gpt-5.4", "gpt-5.4-mini"]
    command = ["copilot", "--allow-all-tools", "-spplay held pause answer", "--model"]
    assert box.run(["copilot", "--version"]).returncode == 0  # it unpacks itself, once
    runs = [box.popen(["agent-spend", "run", "--", *command, model]) for model in models]
    for _ in runs:
        box.provider.wait_for_stall()
    release.set()
    for process in runs:
        answer, errors = process.communicate(timeout=240)
        assert (process.returncode, "answer" in answer, errors) == (0, True, "")
    bill = box.provider.bill()
    found = values(sink, "gen_ai.request.model")
    costs = zip(found, values(sink, "agent_spend.cost.usd"), strict=True)
    assert dict(costs) == pytest.approx(
        {model: sum(it["usd"] for it in bill if it["model"] == model) for model in models}
    )
    assert values(sink, "agent_spend.unmetered") == [False, False]
    assert sink.total("agent_spend.cost") == pytest.approx(sum(paid(box)))
