"""Requests and runs inside a program: what is metered, under which send, and what is refused."""

import asyncio
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context

import httpx
import pytest
import requests
from copilot.copilot_request_handler import CopilotRequestHandler
from opentelemetry import baggage, context

import agent_spend
from agent_spend import BudgetExceeded, Usage
from agent_spend.plugin import Run
from harness.ports import reserved_port
from tests.clients.support import CHAT, SONNET, play_whole, question
from tests.exported import restart

STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def billed(provider):
    return pytest.approx([request["usd"] for request in provider.bill()])


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("https://sms.test/sms/messages", {"to": "1", "model": "phone"}),
        ("https://forms.test/surveys/1/responses", {"answer": 1}),
        ("https://shop.test/v1/batches", {"model": "bicycle"}),
        ("https://tools.test/model/churn/invoke", {"input": 1}),
        ("https://api.anthropic.com/v1/messages/count_tokens", question()),
        ("https://api.openai.com/v1/files", question()),
    ],
)
def test_other_requests_are_untouched_even_by_a_budget(exported, url, body):
    with agent_spend.budget(max_cost_usd=0):
        assert play_whole(url, {"usage": {"cost": 1}}, body=body)[0] == body
    assert exported.spans == []


def test_a_request_is_a_send_with_our_own_token_names(exported, client, provider):
    with agent_spend.labels(team="search"), agent_spend.phase("ask") as phase:
        client.post(CHAT, json=question("say secret"))
    assert [phase.summary.cost_usd] == billed(provider)
    (send,) = exported.sends
    assert send.name == "invoke_agent openai-api"
    assert (send.attributes["team"], send.attributes["agent_spend.billing"]) == ("search", "api")
    assert send.attributes["agent_spend.output_tokens"] == provider.bill()[0]["out"]
    assert "gen_ai.usage" not in str(send.attributes)
    assert "secret" not in str(send.attributes)


def test_the_usual_token_names_are_there_on_request(exported, client, provider, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_DETAIL", "usage")
    client.post(CHAT, json=question())
    assert exported.values("gen_ai.usage.output_tokens") == [provider.bill()[0]["out"]]


def test_requests_meters_whole_and_streamed_replies(exported, provider):
    with requests.Session() as session:
        session.trust_env = False
        session.post(provider.url + CHAT, json=question("gzip say"))
        with session.post(provider.url + CHAT, json=question(**STREAM), stream=True) as reply:
            assert b"data: [DONE]" in reply.iter_lines()
    assert exported.costs == billed(provider)


def test_async_requests_on_each_kind_of_loop(exported, provider, run_loop):
    async def main():
        async with httpx.AsyncClient(base_url=provider.url, trust_env=False) as client:
            with agent_spend.budget(max_cost_usd=0.001):
                await client.post(CHAT, json=question("gzip say", **STREAM))
                with pytest.raises(BudgetExceeded):
                    await client.post(CHAT, json=question())

    run_loop(main)
    assert exported.costs == billed(provider)


def test_a_request_that_never_connects_or_gets_an_error_is_free(exported, client):
    with reserved_port() as port, requests.Session() as session:
        session.trust_env = False
        for post in (client.post, session.post):
            with pytest.raises((httpx.ConnectError, requests.ConnectionError)):
                post(f"http://127.0.0.1:{port}{CHAT}", json=question())
    client.post(CHAT, json=question("429"))
    assert (exported.costs, exported.reasons) == ([0] * 3, [None] * 3)
    assert exported.values("error.type") == ["ConnectError", "ConnectionError", "429"]


@pytest.mark.slow
def test_a_cancelled_request_and_a_dropped_stream_are_flagged(exported, client, provider):
    async def main():
        async with httpx.AsyncClient(base_url=provider.url, trust_env=False, timeout=60) as client:
            task = asyncio.create_task(client.post(CHAT, json=question("late")))
            await asyncio.to_thread(provider.wait_for_stall)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    client.send(client.build_request("POST", CHAT, json=question("hang", **STREAM)), stream=True)
    gc.collect()
    assert (exported.reasons, exported.outcomes) == (["cut_request"] * 2, ["cancelled"] * 2)


@pytest.mark.parametrize("includes_nested", [None, True, False])
def test_a_program_that_wraps_its_client_keeps_its_figures(
    exported, client, warnings, includes_nested
):
    def usage(reply):
        return Usage(cost_usd=0.5)

    agent_spend.wrap(client, "post", runtime="mine", usage=usage, includes_nested=includes_nested)
    with agent_spend.budget(max_sends=3):
        client.post(CHAT, json=question())
        with Run("framework"):
            client.post(CHAT, json=question())
        with agent_spend.send("mine", includes_nested=includes_nested) as send, Run("framework"):
            send.report(usage(client.request("POST", CHAT, json=question())))
    assert (exported.costs, exported.reasons) == ([0.5] * 3, [None] * 3)
    assert warnings() == []


def test_requests_that_copilots_sdk_forwards_are_left_to_that_runtime(exported, client, provider):
    class Handler(CopilotRequestHandler):
        async def _handle_http(self, exchange, ctx):
            client.post(CHAT, json=question())

    class Exchange:
        transport = "http"

        def __getattr__(self, name):
            return None

    asyncio.run(Handler()._dispatch(Exchange()))
    assert (len(provider.bill()), exported.sends) == (1, [])


def test_parallel_requests_of_a_run_make_one_send(exported, client, provider):
    with (
        agent_spend.budget(max_sends=1),
        Run("framework", session_id=7),
        ThreadPoolExecutor() as pool,
    ):
        jobs = [
            pool.submit(copy_context().run, client.post, CHAT, json=question()) for _ in range(8)
        ]
        assert [job.result().status_code for job in jobs] == [200] * 8
    assert exported.costs == [pytest.approx(provider.billed_usd())]
    assert exported.values("gen_ai.conversation.id") == ["7"]


def test_each_request_of_a_run_is_priced_by_its_own_provider(exported, client, provider):
    with Run("framework"):
        client.post(f"/model/{SONNET}/converse", json=question(model=SONNET))
        client.post(CHAT, json=question())
        client.post("/v1beta/models/gemini-2.5-flash:generateContent", json={"contents": []})
    assert (exported.costs, exported.reasons) == ([pytest.approx(provider.billed_usd())], [None])


def test_a_stream_that_outlives_its_run_counts_for_it(exported, client, provider):
    with Run("framework"):
        later = copy_context()
        reply = client.send(
            client.build_request("POST", CHAT, json=question(**STREAM)), stream=True
        )
    later.run(client.post, CHAT, json=question())
    reply.read()
    assert exported.costs == billed(provider)
    assert exported.values("agent_spend.runtime") == ["framework", "openai-api"]


def test_a_phase_inside_a_run_gets_its_requests(exported, client, provider):
    with Run("framework", session_id="s1"):
        client.post(CHAT, json=question())
        with agent_spend.phase("review") as review:
            client.post(CHAT, json=question())
    assert exported.costs == billed(provider)
    assert review.summary.cost_usd == exported.costs[1]
    assert exported.values("gen_ai.conversation.id") == ["s1", "s1"]


@pytest.mark.parametrize("setting", ["send=0.006", "session=0.006", "total=0.006/month stop"])
def test_each_kind_of_budget_ends_a_loop(exported, client, provider, monkeypatch, setting):
    def framework():
        for _ in range(10):
            try:
                client.post(CHAT, json=question())
            except Exception as error:
                last = error
        raise RuntimeError("the model failed") from last

    monkeypatch.setenv("AGENT_SPEND_BUDGETS", setting)
    restart()
    with pytest.raises(BudgetExceeded) as caught:
        Run("framework", session_id="s1").call(framework, (), {})
    assert (len(provider.bill()), exported.reasons) == (2, [None])
    assert exported.costs == [pytest.approx(provider.billed_usd())]
    assert (caught.value.spent_usd, caught.value.limit_usd) == (exported.costs[0], 0.006)
    assert exported.values("agent_spend.stopped_by") == [caught.value.budget]


def test_check_budgets_raises_the_figures_and_makes_no_send(exported, client, provider):
    with (
        agent_spend.budget(max_cost_usd=0.001, key="acme", per="month"),
        agent_spend.budget(max_sends=1),
    ):
        agent_spend.check_budgets()
        client.post(CHAT, json=question())
        with pytest.raises(BudgetExceeded) as checked:
            agent_spend.check_budgets()
        with pytest.raises(BudgetExceeded) as refused:
            client.post(CHAT, json=question())
    assert len(exported.sends) == 1
    for error in (checked.value, pickle.loads(pickle.dumps(refused.value))):
        assert (error.budget, error.limit_usd) == ("acme=$0.001/month", 0.001)
        assert error.spent_usd == pytest.approx(provider.billed_usd())
        assert error.resets_at.isoformat().endswith("-01T00:00:00+00:00")


@contextmanager
def with_baggage(**values):
    current = None
    for name, value in values.items():
        current = baggage.set_baggage(name, value, current)
    token = context.attach(current)
    yield
    context.detach(token)


def test_chosen_baggage_becomes_labels_below_the_programs_own(
    exported, client, monkeypatch, warnings
):
    monkeypatch.setenv("AGENT_SPEND_BAGGAGE", '"tenant, env,gen_ai.system"')
    monkeypatch.setenv("AGENT_SPEND_LABELS", "env=prod")
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "tenant=0.001/month")
    restart()
    with with_baggage(tenant="acme", env="test", user="u1"), agent_spend.phase("outer"):
        client.post(CHAT, json=question())
        with pytest.raises(BudgetExceeded):
            client.post(CHAT, json=question())
        with with_baggage(tenant="globex"):
            client.post(CHAT, json=question())
        with agent_spend.labels(tenant="own"):
            client.post(CHAT, json=question())
    assert exported.values("tenant") == ["acme", "globex", "own"]
    assert (exported.values("env"), exported.values("user")) == (["prod"] * 3, [None] * 3)
    (warning,) = warnings()
    assert "gen_ai.system" in warning


@pytest.mark.parametrize(
    ("setting", "sends"), [("clients", 0), ("'claude, HTTPX'", 0), ("claude", 1)]
)
def test_hooks_can_be_turned_off(request, client, monkeypatch, setting, sends):
    monkeypatch.setenv("AGENT_SPEND_DISABLE", setting)
    exported = request.getfixturevalue("exported")
    client.post(CHAT, json=question())
    assert len(exported.sends) == sends


def test_a_release_that_lacks_a_hooked_name_gives_one_warning(request, monkeypatch, warnings):
    monkeypatch.delattr(httpx.AsyncClient, "_send_single_request")
    request.getfixturevalue("exported")
    (warning,) = warnings()
    assert "httpx is not metered" in warning
    assert "AsyncClient._send_single_request" in warning


def test_requests_that_start_together_each_get_their_own_answer(exported, provider, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "tenant=1/month, tenant:spent=0/month")
    restart()

    async def ask(client, tenant):
        with agent_spend.labels(tenant=tenant):
            await client.post(CHAT, json=question())

    async def main():
        async with httpx.AsyncClient(base_url=provider.url, trust_env=False, timeout=60) as client:
            with agent_spend.budget(max_sends=3):
                asks = [ask(client, tenant) for tenant in ["spent", "acme"] * 4]
                return await asyncio.gather(*asks, return_exceptions=True)

    limits = [refusal and refusal.limit for refusal in asyncio.run(main())]
    assert limits == ["cost", None] * 3 + ["cost", "sends"]
    assert exported.values("tenant") == ["acme"] * 3
