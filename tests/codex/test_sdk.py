"""The real SDK's client, with a made-up app-server behind it."""

import json
import logging

import pytest
from openai_codex._message_router import _TurnSubscription
from openai_codex.client import CodexClient
from openai_codex.errors import TransportClosedError

import agent_spend
from agent_spend.plugin import find_runtime
from tests.codex.wire import THREAD, Server
from tests.internals import break_codex_hook
from tests.live import wait_until

both_kinds_of_subagent = pytest.mark.parametrize("older_tools", [False, True])


@pytest.fixture
def server(exported):
    opened = Server()
    opened.open()
    return opened


def test_a_turn_can_end_before_the_reply_that_names_it(server, exported):
    call = server.call("turn/start", threadId=THREAD)
    server.begin("a")
    bill = server.spend("a", 100)
    server.end("a")
    server.reply(call, turn={"id": "a"})
    server.client.close()
    assert (exported.costs, exported.reasons) == (pytest.approx([bill]), [None])


def test_a_steering_prompt_keeps_its_span_and_the_first_has_the_cost(server, exported):
    server.send("a")
    server.reply(server.call("turn/steer", threadId=THREAD), turnId="a")
    bill = server.spend("a", 100)
    server.end("a")
    assert (exported.costs, exported.reasons) == (pytest.approx([bill, 0]), [None, None])
    assert exported.total("agent_spend.sends") == 2


@both_kinds_of_subagent
def test_a_send_waits_for_its_subagent_while_the_next_send_runs(older_tools, server, exported):
    server.send("a")
    first = server.spend("a", 100)
    server.spawn("a", "child", older_tools=older_tools)
    server.end("a")
    server.send("b")
    server.begin("a2", "child", root="a")
    second = server.spend("b", 20)
    first += server.spend("a2", 3, "child")
    server.end("b")
    assert exported.costs == pytest.approx([second])
    server.end("a2", "child")
    assert exported.costs == pytest.approx([first, second])
    assert exported.values("gen_ai.conversation.id") == [THREAD, THREAD]


@both_kinds_of_subagent
def test_a_subagent_that_starts_before_it_is_announced_has_its_own_model(
    older_tools, server, exported
):
    server.send("a")
    server.begin("a2", "child", root="a")
    server.spawn("a", "child", model="gpt-5.4", older_tools=older_tools)
    bill = server.spend("a", 100) + server.spend("a2", 1000, "child") / 2
    server.end("a2", "child")
    server.end("a")
    assert (exported.costs, exported.reasons) == (pytest.approx([bill]), [None])


def test_a_subagent_that_wakes_after_its_send_is_unprompted_spend_of_the_session(server, exported):
    server.send("a")
    server.spawn("a", "child")
    server.begin("a2", "child", root="a")
    first = server.spend("a", 100) + server.spend("a2", 20, "child")
    server.end("a2", "child")
    server.end("a")
    server.begin("a3", "child", root="a")
    late = server.spend("a3", 3, "child")
    server.end("a3", "child")
    assert exported.costs == pytest.approx([first, late])
    assert exported.values("agent_spend.unprompted") == [None, True]
    assert exported.values("gen_ai.conversation.id") == [THREAD, THREAD]


def test_a_subagent_that_is_still_running_at_close_makes_its_send_unmetered(server, exported):
    server.send("a")
    server.spawn("a", "child")
    server.begin("a2", "child", root="a")
    bill = server.spend("a", 100) + server.spend("a2", 3, "child")
    server.end("a")
    server.client.close()
    assert exported.costs == pytest.approx([bill])
    assert (exported.outcomes, exported.reasons) == (["passed"], ["cut_request"])


def test_a_turn_that_nobody_asked_for_has_the_labels_of_the_last_caller(server, exported):
    with agent_spend.labels(team="search"):
        server.reply(server.call("thread/goal/set", threadId=THREAD))
    server.begin("a")
    bill = server.spend("a", 100)
    server.end("a")
    assert exported.values("agent_spend.unprompted") == [True]
    assert exported.total("agent_spend.cost", {"team": "search"}) == pytest.approx(bill)
    assert exported.total("agent_spend.sends") == 0


def test_a_request_whose_news_an_interrupt_swallowed_is_not_the_next_sends(server, exported):
    server.send("a")
    first = server.spend("a", 100)
    server.totals[THREAD] += 20
    server.end("a", status="interrupted")
    server.send("b")
    second = server.spend("b", 3)
    server.end("b")
    assert exported.costs == pytest.approx([first, second])
    assert exported.reasons == ["cut_request", "no_baseline"]


def test_requests_with_the_same_counts_are_each_charged(server, exported):
    server.send("a")
    bill = server.spend("a", 100) + server.spend("a", 100)
    server.end("a")
    assert exported.costs == pytest.approx([bill])


def test_a_stop_interrupts_a_subagent_that_begins_after_it(server, exported):
    def interrupted():
        written = map(json.loads, server.written.getvalue().splitlines())
        return [m["params"]["turnId"] for m in written if m["method"] == "turn/interrupt"]

    server.send("other", "another thread")
    with agent_spend.budget(max_cost_usd=0.001, stop=True):
        server.send("a")
    server.spawn("a", "child")
    bill = server.spend("a", 100)
    wait_until(interrupted)
    server.end("a", status="interrupted")
    server.begin("a2", "child", root="a")
    wait_until(lambda: "a2" in interrupted())
    server.end("a2", "child", "interrupted")
    assert set(interrupted()) == {"a", "a2"}
    assert (exported.costs, exported.outcomes) == (pytest.approx([bill]), ["cancelled"])


@pytest.mark.slow
def test_a_stopped_send_does_not_wait_for_ever_for_a_subagent_to_begin(server, exported):
    with agent_spend.budget(max_cost_usd=0.001, stop=True):
        server.send("a")
    server.spawn("a", "child")
    bill = server.spend("a", 100)
    wait_until(lambda: "turn/interrupt" in server.written.getvalue())
    server.end("a", status="interrupted")
    wait_until(lambda: exported.sends)
    assert (exported.costs, exported.outcomes) == (pytest.approx([bill]), ["cancelled"])


def test_a_resume_with_no_baseline_is_unmetered_once(exported):
    server = Server({THREAD: 5000})
    server.open(method="thread/resume")
    server.send("a")
    server.spend("a", 100)  # it could as well be a repeat of the last process's request
    known = server.spend("a", 20)
    server.end("a")
    server.send("b")
    bill = server.spend("b", 3)
    server.end("b")
    assert exported.costs == pytest.approx([known, bill])
    assert exported.reasons == ["no_baseline", None]


@pytest.mark.parametrize(
    "method", ["turn/start", "turn/steer", "thread/compact/start", "review/start"]
)
def test_a_refused_send_is_never_written(method, server, exported):
    written = server.written.getvalue()
    with agent_spend.budget(max_sends=0), pytest.raises(agent_spend.BudgetExceeded):
        server.client._request_raw(method, {"threadId": THREAD})
    assert server.written.getvalue() == written
    server.client.close()
    assert exported.sends == []


def test_a_used_up_budget_still_lets_a_turn_be_interrupted(server):
    with agent_spend.budget(max_sends=0):
        server.call("turn/interrupt", threadId=THREAD)
    assert "turn/interrupt" in server.written.getvalue()


def test_a_send_to_a_closed_client_fails_and_is_free(server, exported):
    server.client.close()
    with pytest.raises(TransportClosedError):
        server.client.turn_start(THREAD, "hello")
    assert (exported.outcomes, exported.costs, exported.reasons) == (["failed"], [0], [None])


def test_a_send_that_codex_never_answered_is_unmetered(server, exported):
    server.call("turn/start", threadId=THREAD)
    server.die()
    assert (exported.outcomes, exported.costs) == (["died"], [None])


def test_a_fault_of_ours_does_not_end_the_connection(server, exported, monkeypatch, caplog):
    server.send("a")
    break_codex_hook(monkeypatch)
    assert server.read({"method": "turn/completed"}) == {"method": "turn/completed"}
    assert "internal error" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("hook", find_runtime("codex").sdk.hooks(), ids=lambda hook: hook.name)
def test_a_missing_private_name_warns_once_and_hooks_nothing(hook, monkeypatch, caplog, request):
    owner, name = hook.name.split(".")
    monkeypatch.delattr(
        {"CodexClient": CodexClient, "_TurnSubscription": _TurnSubscription}[owner], name
    )
    before = dict(vars(CodexClient))
    request.getfixturevalue("exported")
    agent_spend.instrument()
    [warning] = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert "codex is not metered: openai-codex 0." in warning
    assert name in warning
    assert dict(vars(CodexClient)) == before
