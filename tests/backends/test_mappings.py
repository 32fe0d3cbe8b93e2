"""The backends that do not run here. Each is a function that adds spans up as its documents say."""

import json

import pytest

import agent_spend
from agent_spend.plugin import SessionTotal, Tokens, Usage
from tests.backends.support import USD, named, request, sending
from tests.core.support import Total

ITS_OWN_PRICE = 1000
ALL = "phoenix,langfuse,logfire,datadog"


def guess(span):
    """Given tokens and no cost, each works out a price of its own."""
    return ITS_OWN_PRICE if "gen_ai.usage.input_tokens" in span else 0


def langfuse(span):
    """langfuse.com/integrations/native/opentelemetry. It drops the usage of `invoke_agent`."""
    if span["gen_ai.operation.name"] == "invoke_agent":
        return 0
    if details := span.get("langfuse.observation.cost_details"):
        return json.loads(details)["total"]
    return span.get("gen_ai.usage.cost") or guess(span)


def logfire(span):
    """Its guide to tracking LLM cost: every span that has a model."""
    return span.get("operation.cost", guess(span)) if "gen_ai.request.model" in span else 0


def datadog(span):
    """Its OpenTelemetry mapping: `chat` makes an LLM span, and only those have a cost."""
    is_llm = span["gen_ai.operation.name"] == "chat"
    return span.get("gen_ai.cost.estimated_total", guess(span)) if is_llm else 0


def traffic():
    """Returns the bill. Only in the first send do the requests add up to it."""
    with sending() as tell:
        tell(request("a", 1), request("b", 2, model="acme-2", subagent="explorer"))
    with sending() as tell:  # the runtime's own figure is below our estimate
        tell(request("c", 9, cost_source="estimated"), Total(request(None, 4)))
    with sending("totals") as tell:  # and here it is all there is
        tell(request("d", None, cost_source="in_total"), SessionTotal(8 * USD))
    with sending() as tell:
        tell(request("free", 0))
    with sending() as tell:
        tell(Usage(model="acme-1", cost_usd=16))
    return 31


@pytest.mark.parametrize("detail", ["sends", "requests"])
@pytest.mark.parametrize("alone", [True, False], ids=["alone", "with-all"])
@pytest.mark.parametrize("backend", [langfuse, logfire, datadog])
def test_a_backends_total_is_the_bill(exported, monkeypatch, backend, alone, detail):
    monkeypatch.setenv("AGENT_SPEND_BACKEND", backend.__name__ if alone else ALL)
    monkeypatch.setenv("AGENT_SPEND_DETAIL", detail)
    bill = traffic()
    spans = [span.attributes for span in exported.spans]
    assert sum(map(backend, spans)) == bill
    assert sum(span.get("agent_spend.cost.usd", 0) for span in spans) == bill
    assert all(span["gen_ai.agent.name"] and span["gen_ai.conversation.id"] for span in spans)


def test_langfuse_gets_each_model_each_token_once_and_the_session(exported, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BACKEND", "langfuse")
    monkeypatch.setenv("AGENT_SPEND_DETAIL", "requests")
    with sending() as tell:
        tell(request("a", 1), request("b", 2), request("c", 4, model="acme-2", subagent="explorer"))
    first, second = named(exported.spans, "usage")
    assert (first.name, first.attributes["gen_ai.usage.cost"]) == ("usage acme-1", 3)
    assert (second.name, second.attributes["gen_ai.usage.cost"]) == ("usage acme-2", 4)
    assert first.parent == second.parent == exported.sends[0].context
    assert json.loads(first.attributes["langfuse.observation.usage_details"]) == {
        "input": 60,
        "output": 40,
        "cache_read_input_tokens": 120,
        "cache_creation_input_tokens": 20,
    }
    assert {span.attributes["session.id"] for span in exported.spans} == {"s"}
    chats = named(exported.spans, "chat")
    assert [span.attributes["agent_spend.request.input_tokens"] for span in chats] == [100] * 3


def test_a_users_own_session_label_stands(exported, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BACKEND", "langfuse")
    with agent_spend.labels(**{"session.id": "mine"}), sending() as tell:
        tell(request("a"))
    assert [span.attributes["session.id"] for span in exported.spans] == ["mine", "mine"]


def test_a_sum_that_is_cut_up_for_phoenix_loses_nothing(exported, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BACKEND", ALL)
    short, long = Tokens(99_999, 7, 90_001, 5003, 4001), Tokens(300_000, 11, 1, 2)
    with sending() as tell:
        tell(*(request(str(n), 1, tokens=short) for n in range(7)), request("long", 3, tokens=long))
    parts = [span.attributes for span in named(exported.spans, "usage")]
    inputs = sorted(part["llm.token_count.prompt"] for part in parts)
    assert (inputs[-1], inputs[-2] <= 100_000) == (300_000, True)
    assert sum(map(datadog, parts)) == pytest.approx(10, abs=1e-9)
    doubled = "llm.token_count.prompt_details.cache_write_1h_doubled"
    assert sum(part.get(doubled, 0) for part in parts) == 2 * 7 * 4001
    for name, whole in exported.sends[0].attributes.items():
        if name.startswith("gen_ai.usage."):
            assert sum(part[name] for part in parts) == whole
