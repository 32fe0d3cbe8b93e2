"""Whole programs on the real libraries: the FastAPI example, and other instrumentations."""

import csv
import json
import time
from contextlib import suppress

import httpx
import pytest

from harness import libraries

pytestmark = [pytest.mark.live, pytest.mark.xdist_group("clients-openai3")]


@pytest.fixture
def box():
    with libraries.sandbox("openai3") as opened:
        yield opened


def test_the_fastapi_example_limits_each_tenant_and_charges_the_month_back(box, sink):
    port = box.reserve_port()
    command = ["opentelemetry-instrument", "uvicorn", "examples.fastapi_service:app"]
    server = box.popen(
        [*command, f"--port={port}"], AGENT_SPEND_BUDGETS="tenant=0.005/day", **sink.env()
    )

    def ask(path, key):
        url, body = f"http://127.0.0.1:{port}/{path}", {"question": "Hello"}
        return httpx.post(url, json=body, headers={"x-api-key": key}, timeout=60, trust_env=False)

    def is_up():
        assert server.poll() is None, server.stderr.read()
        with suppress(httpx.ConnectError):
            return ask("answer", "wrong").status_code == 401

    sink.wait_for(is_up, 120)
    if (until_midnight := -time.time() % 86_400) < 60:
        time.sleep(until_midnight + 1)
    allowed = [ask("answer", "key-1"), ask("stream", "key-1")]
    refused = [ask("answer", "key-1"), ask("stream", "key-1")]
    allowed.append(ask("stream", "key-2"))
    server.terminate()
    server.wait(60)

    first, second, third = (request["usd"] for request in box.provider.bill())
    assert [reply.text for reply in allowed] == ['"ok"', "ok", "ok"]
    for reply in refused:
        assert reply.status_code == 429
        assert reply.json() == {"spent_usd": pytest.approx(first + second), "limit_usd": 0.005}
        assert int(reply.headers["retry-after"]) == pytest.approx(-time.time() % 86_400, abs=200)
    owed = pytest.approx({"acme": first + second, "globex": third}, abs=1e-6)
    assert {it: sink.total("agent_spend.cost", tenant=it) for it in ("acme", "globex")} == owed
    report = ["report", "--by", "month", "--by", "label:tenant", "--csv"]
    rows = csv.DictReader(box.run(["python", "-m", "agent_spend", *report]).stdout.splitlines())
    assert {row["label:tenant"]: float(row["cost_usd"]) for row in rows} == owed


BESIDE_OTHERS = """
import json, logfire, agent_spend
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from tests.clients.apps import anthropic_app, openai_app, pydantic_ai_app
from tests.exported import catch_up

spans = InMemorySpanExporter()
logfire.configure(additional_span_processors=[SimpleSpanProcessor(spans)], console=False)
logfire.instrument_openai()
agent_spend.instrument()
OpenAIInstrumentor().instrument()
logfire.instrument_pydantic_ai()
openai_app.run("say", "chat")
openai_app.run("say", "chat-stream")
anthropic_app.run("say", "stream")
pydantic_ai_app.run("script: helper say", "responses-stream")
catch_up()
ended = spans.get_finished_spans()
print(json.dumps([(it.instrumentation_scope.name, dict(it.attributes)) for it in ended]))
"""


def test_beside_other_instrumentations_our_spans_add_nothing_that_a_backend_sums(box):
    done = box.run(
        ["python", "-c", BESIDE_OTHERS],
        AGENT_SPEND_BACKEND="phoenix,langfuse,logfire,datadog",
        AGENT_SPEND_DETAIL="requests",
    )
    assert done.returncode == 0, done.stderr
    assert "agent-spend" not in done.stderr, done.stderr
    spans = json.loads(done.stdout)
    summed = ("gen_ai.usage.", "llm.", "operation.cost", "langfuse.", "gen_ai.cost.")
    with_usage = {scope for scope, names in spans if any(it.startswith(summed) for it in names)}
    assert len(with_usage) >= 3
    assert "agent_spend" not in with_usage
    costs = [it["agent_spend.cost.usd"] for _, it in spans if "agent_spend.cost.usd" in it]
    assert len(costs) == 4
    assert sum(costs) == pytest.approx(box.provider.billed_usd())


def test_doctor_lists_the_model_libraries(box, sink):
    done = box.run(
        ["python", "-m", "agent_spend", "doctor"], AGENT_SPEND_DISABLE="langgraph", **sink.env()
    )
    said = " ".join(done.stdout.split())
    for name in ("openai 3.76.1", "anthropic 2.25.0", "botocore 1.45.10", "strands-agents 1.70.0"):
        assert f"{name} is metered" in said
    assert "langgraph 1.3.6 is turned off by AGENT_SPEND_DISABLE" in said
    assert done.returncode == 0, done.stdout
