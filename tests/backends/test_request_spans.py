"""AGENT_SPEND_DETAIL=requests: one span for each request, as it happens."""

import sys
import time
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import SpanKind

import agent_spend
from agent_spend.plugin import FREE, SendInfo, Usage
from harness.sandbox import PIPE
from tests.backends.support import named, request, request_costs, sending, summed
from tests.core.support import Total
from tests.internals import stop_request_span_clock
from tests.watch.support import once

DETAIL = {"AGENT_SPEND_DETAIL": "requests"}
HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _detail(_clean_process, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_DETAIL", "requests")


def test_a_request_has_its_span_while_its_send_runs(exported):
    with agent_spend.labels(team="search"), agent_spend.phase("plan"), sending() as tell:
        paid = time.time_ns()
        tell(FREE, SendInfo(provider="acme.ai"), request("a", at_ns=paid, service_tier="flex"))
        [span] = exported.spans
    [send] = exported.sends
    assert (span.name, span.kind) == ("chat acme-1", SpanKind.CLIENT)
    assert (span.parent, span.start_time, span.end_time) == (send.context, paid, paid)
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": "acme",
        "gen_ai.conversation.id": "s",
        "gen_ai.provider.name": "acme.ai",
        "gen_ai.request.model": "acme-1",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.cache_write.input_tokens": 10,
        "agent_spend.runtime": "acme",
        "agent_spend.phase.name": "plan",
        "agent_spend.request.cost.usd": 1,
        "agent_spend.request.tier": "flex",
        "agent_spend.cost.source": "reported",
        "team": "search",
    }
    assert summed(exported.spans, "agent_spend.cost.usd") == 1


def test_a_subagents_requests_are_under_its_span(exported):
    with sending() as tell:
        tell(
            request("a", 1, subagent="explorer"),
            request("b", 2),
            request("c", 4, subagent="tester"),
        )
        tell(request("d", 8, subagent="explorer"))
    names = {span.context.span_id: span.name for span in exported.spans}
    chats = named(exported.spans, "chat")
    parents = [names[span.parent.span_id].removeprefix("invoke_agent ") for span in chats]
    assert parents == ["explorer", "acme", "tester", "explorer"]
    assert [span.attributes["gen_ai.agent.name"] for span in chats] == parents
    [explorer], [send] = named(exported.spans, "invoke_agent explorer"), exported.sends
    assert (explorer.parent, explorer.attributes["agent_spend.subagent.cost.usd"]) == (
        send.context,
        9,
    )
    assert (explorer.start_time, explorer.end_time) == (chats[0].end_time, chats[3].end_time)
    assert summed(exported.spans, "agent_spend.cost.usd") == 15


def test_a_placeholder_waits_for_its_fuller_copy_and_no_copy_gets_a_second_span(exported):
    with sending() as tell:
        tell(request("a", 1, is_final=False), request("never replaced", 4, is_final=False))
        assert not exported.spans
        tell(request("a", 2))
        tell(request("a", 2), request("a", 3))
        assert request_costs(exported.spans) == [2]
    assert request_costs(exported.spans) == [2, 4]
    flags = [
        s.attributes.get("agent_spend.request.provisional") for s in named(exported.spans, "chat")
    ]
    assert flags == [None, True]


def test_a_runaway_of_placeholders_shows_before_it_ends(exported, monkeypatch):
    clock = stop_request_span_clock(monkeypatch)
    with sending() as tell:
        tell(request("a", 1, is_final=False))
        clock.now = 10
        tell(request("b", 2, is_final=False))
        assert request_costs(exported.spans) == [1]
        tell(request("a", 3))
    assert (request_costs(exported.spans), exported.costs) == ([1, 2], [5])


def test_a_request_that_another_send_has_gets_no_span_here(exported):
    with sending() as first, sending() as second:
        first(request("a", 1))
        second(request("a", 1, subagent="explorer"), request("b", 2))
    assert (request_costs(exported.spans), exported.costs) == ([1, 2], [1, 2])
    assert not named(exported.spans, "invoke_agent explorer")


def test_a_sends_own_total_is_no_request(exported):
    with sending() as tell:
        tell(request("a", 1), Total(request("a", 1), Usage(cost_usd=2)))
    assert (request_costs(exported.spans), exported.costs) == ([1], [3])


def test_a_request_without_a_price_is_not_free(exported):
    with agent_spend.send("acme") as send:
        for model in "acme-1", "claude-haiku-4-5":
            send.report(agent_spend.Usage(model=model, input_tokens=100_000))
    assert request_costs(exported.spans) == [None, 0.1]


def test_a_send_that_is_not_sampled_has_none(exported):
    provider = TracerProvider(
        ALWAYS_OFF, active_span_processor=exported.tracer_provider._active_span_processor
    )
    agent_spend.instrument(tracer_provider=provider)
    with sending() as tell:
        tell(request("a"))
    assert (exported.spans, exported.total("agent_spend.cost")) == ([], 1)


def test_a_burst_cannot_push_sends_out_of_the_sdks_queue(exported, warnings, monkeypatch):
    stop_request_span_clock(monkeypatch)
    with sending() as tell:
        tell(*(Usage(request_id=f"r{n}", input_tokens=1, cost_usd=1) for n in range(1100)))
    assert (len(request_costs(exported.spans)), exported.costs) == (1000, [1100])
    [warning] = warnings()
    assert "over 1,000 requests" in warning


@pytest.mark.slow
def test_a_watcher_exports_each_new_request_once_and_none_of_history(box, sink, session):
    file = session()
    file.turn(100, ago=3600)
    once(box, sink, **DETAIL)
    file.begin()
    file.pay(1)
    once(box, sink, **DETAIL)
    assert request_costs(sink.spans) == [1]
    for _ in range(2500):  # more than the SDK's queue holds
        file.pay(2)
    file.end()
    once(box, sink, **DETAIL)
    [send] = sink.sends
    assert request_costs(sink.spans) == [1] + [2] * 2500
    assert {span.parent_id for span in named(sink.spans, "chat")} == {send.span_id}


@pytest.mark.slow
def test_an_adopter_completes_the_tree_of_a_killed_send(box, sink):
    env = sink.env() | DETAIL | {"AGENT_SPEND_BACKEND": "langfuse"}
    env["OTEL_METRICS_EXPORTER"] = "none"  # it takes only traces
    command = ["opentelemetry-instrument", sys.executable, HERE / "service.py"]
    service = box.popen(command, stdin=PIPE, PYTHONPATH=str(HERE.parents[1]), **env)
    assert service.stdout.readline() == "recorded\n"
    service.kill()
    service.wait()
    assert request_costs(sink.spans) == [1]

    assert box.run(["agent-spend", "flush"], **env | {"OTEL_TRACES_EXPORTER": "none"}).returncode
    assert box.run(["agent-spend", "flush"], **env).returncode == 0
    [send], [explorer] = sink.sends, named(sink.spans, "invoke_agent explorer")
    assert sorted(request_costs(sink.spans)) == [1, 2]
    assert {span.parent_id for span in named(sink.spans, "chat")} == {explorer.span_id}
    assert explorer.parent_id == send.span_id
    assert summed(sink.spans, "gen_ai.usage.cost") == 3
