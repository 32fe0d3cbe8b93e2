"""The real clients and frameworks under `opentelemetry-instrument`, compared with the bill."""

import json
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from harness import libraries
from harness.otlp import OtlpSink
from harness.sandbox import PIPE

pytestmark = pytest.mark.live

NEW, OLD = libraries.SETS


def combined(names, ways):
    return " ".join(name + way for name in names.split() for way in ("", *ways.split()))


OPENAI = "chat chat-stream chat-stream-no-usage responses responses-stream raw streaming-response"
OPENAI += " async-stream embeddings flex azure websocket websocket-async"
CLIENTS = [
    (NEW, "openai", f"{OPENAI} aiohttp"),
    (NEW, "anthropic", "create stream raw async-stream tool-runner"),
    (NEW, "anthropic", combined("vertex bedrock", "-stream")),
    (NEW, "genai", "sync stream async async-stream vertex"),
    (NEW, "bedrock", "converse stream invoke invoke-stream"),
    (OLD, "openai", OPENAI),
    (OLD, "litellm", combined("openai anthropic gemini bedrock", "-stream -async")),
    (OLD, "litellm", "openai-router"),
]
FRAMEWORKS = [
    (NEW, "agents", "run sync stream websocket"),
    (NEW, "pydantic_ai", combined("responses chat anthropic google bedrock", "-stream")),
    (NEW, "pydantic_ai", "chat-text"),
    (NEW, "langgraph", combined("openai anthropic", "-stream -async")),
    (NEW, "langgraph", "openai-events"),
    (NEW, "strands", "bedrock openai anthropic"),
    (OLD, "adk", "async stream sync litellm"),
    (OLD, "crewai", "kickoff stream async async-task crew-stream"),
]
RUNTIMES = {"agents": "openai-agents", "pydantic_ai": "pydantic-ai", "adk": "google-adk"}


def case(libs, *values):
    name = "-".join(map(str, (libs, *values)))
    return pytest.param(libs, *values, id=name, marks=pytest.mark.xdist_group(f"clients-{libs}"))


def each_mode(table):
    cases = [case(libs, app, mode) for libs, app, modes in table for mode in modes.split()]
    return pytest.mark.parametrize(("libs", "app", "mode"), cases)


class Result(NamedTuple):
    bill: list
    spans: list
    warnings: list
    refused: str | None
    attempts: int
    """How many requests the client tried to make, including those that were refused."""

    @property
    def sends(self):
        return [
            span.attributes for span in self.spans if "agent_spend.unmetered" in span.attributes
        ]

    @property
    def subagents(self):
        cost, spans = "agent_spend.subagent.cost.usd", (it.attributes for it in self.spans)
        return {span["gen_ai.agent.name"]: span[cost] for span in spans if cost in span}

    @property
    def reasons(self):
        return [send.get("agent_spend.unmetered.reason") for send in self.sends]

    @property
    def cost(self):
        return sum(send.get("agent_spend.cost.usd", 0) for send in self.sends)

    def assert_exact(self):
        assert self.cost == pytest.approx(sum(it["usd"] for it in self.bill), abs=1e-9)
        assert not any(self.reasons)
        assert not self.warnings


class Driver:
    def __init__(self, stack, libs):
        self._sink = stack.enter_context(OtlpSink())
        self._box = box = stack.enter_context(libraries.sandbox(libs))
        self._log = box.cwd / "log"
        self._process = box.popen(
            ["opentelemetry-instrument", "python", "-m", "tests.clients.driver"],
            stdin=PIPE,
            stderr=stack.enter_context(self._log.open("w")),
            AGENT_SPEND_DETAIL="requests",
            AGENT_SPEND_STREAM_USAGE="always",  # the loopback provider is no known host
            **self._sink.env(),
        )

    def run(self, app, mode, script, budget=None, **env):
        requests, spans = len(self._box.provider.bill()), {it.span_id for it in self._sink.spans}
        asked = {"app": app, "mode": mode, "prompt": f"script: {script}", "budget": budget}
        print(json.dumps({**asked, "env": env}), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, self._log.read_text()
        answer = json.loads(line)
        assert "error" not in answer, answer["error"]
        new = [span for span in self._sink.spans if span.span_id not in spans]
        bill = self._box.provider.bill()[requests:]
        return Result(bill, new, answer["warnings"], answer.get("refused"), answer["attempts"])


@pytest.fixture(scope="module")
def drivers():
    with ExitStack() as stack:
        started = {}
        yield lambda libs: started.get(libs) or started.setdefault(libs, Driver(stack, libs))


@pytest.fixture
def run(drivers, libs):
    return drivers(libs).run


@each_mode(CLIENTS)
def test_each_request_of_a_client_is_a_send_that_equals_the_bill(run, app, mode):
    result = run(app, mode, "tool say")
    result.assert_exact()
    assert len(result.sends) == len(result.bill) > 0


@each_mode(FRAMEWORKS)
def test_a_run_is_one_send_that_equals_the_bill(run, app, mode):
    result = run(app, mode, "tool helper say")
    result.assert_exact()
    (send,) = result.sends
    assert len(result.bill) == 4
    assert send["agent_spend.runtime"] == RUNTIMES.get(app, app)
    assert send["gen_ai.agent.name"] == "outer"
    assert send.get("gen_ai.conversation.id") == (None if app == "crewai" else "s1")
    assert send["agent_spend.outcome"] == "passed"
    inner = "helper" if app == "adk" else "inner"
    assert result.subagents == {inner: pytest.approx(result.bill[2]["usd"])}


@each_mode([(NEW, "strands", "graph swarm")])
def test_the_agents_of_a_team_are_its_subagents(run, app, mode):
    result = run(app, mode, "say")
    result.assert_exact()
    (send,) = result.sends
    assert (send["gen_ai.agent.name"], send["gen_ai.conversation.id"]) == ("outer", "s1")
    assert result.subagents == {"inner": pytest.approx(result.cost)}


@each_mode([(NEW, "wrapped", "wrap wrap-stream send")])
def test_a_program_that_meters_its_own_calls_keeps_its_figures(run, app, mode):
    result = run(app, mode, "say")
    assert (len(result.bill), result.cost) == (1, 0.5)
    assert (result.reasons, result.warnings) == ([None], [])


@each_mode(CLIENTS)
def test_a_client_raises_the_refusal_itself_and_pays_nothing(run, app, mode):
    result = run(app, mode, "say", {"max_cost_usd": 0})
    assert "is used up" in result.refused
    assert result.bill == result.sends == result.warnings == []
    assert result.attempts == (2 if "router" in mode else 1)  # a router tries its fallback


@each_mode([(OLD, "litellm", "openai-router")])
def test_refusals_do_not_close_a_router_to_callers_that_have_budget_left(run, app, mode):
    for _ in range(12):
        assert run(app, mode, "say", {"max_cost_usd": 0}).refused
    assert [request["api"] for request in run(app, mode, "say").bill] == ["chat"]


@each_mode(FRAMEWORKS)
def test_a_loop_ends_at_the_request_that_crossed_its_limit(run, app, mode):
    result = run(app, mode, "loop", {"max_cost_usd": 0.000_001})
    assert "is used up" in result.refused
    result.assert_exact()
    (send,) = result.sends
    assert len(result.bill) == 1
    assert result.attempts == 2
    assert send["agent_spend.outcome"] == "cancelled"
    assert "$0.000001" in send["agent_spend.stopped_by"]


@pytest.mark.parametrize(
    ("libs", "app", "mode", "script"),
    [
        case(NEW, "openai", "chat", "429"),
        case(NEW, "anthropic", "stream", "500"),
        case(NEW, "bedrock", "converse", "500"),
        case(NEW, "openai", "aiohttp-raising", "529"),
        case(NEW, "openai", "chat-stream-no-usage", "gzip say"),
        case(OLD, "openai", "chat-stream-no-usage", "gzip say"),
        case(OLD, "litellm", "anthropic-async", "gzip say"),
        case(NEW, "genai", "async-stream", "gzip say"),
        case(NEW, "openai", "responses-stream", "search"),
        case(NEW, "anthropic", "stream", "search"),
        case(NEW, "openai", "chat-stream", "cost say"),
        case(NEW, "openai", "chat", "header say"),
    ],
)
def test_retries_compression_searches_and_gateway_prices_equal_the_bill(run, app, mode, script):
    result = run(app, mode, script)
    result.assert_exact()
    assert result.cost > 0


@pytest.mark.parametrize(
    ("libs", "app", "mode", "script", "reasons"),
    [
        case(NEW, "openai", "chat", "late", ["cut_request", None]),
        case(NEW, "anthropic", "left", "hang", ["cut_request"]),
        case(NEW, "openai", "image", "say", ["unpriced"]),
        case(NEW, "openai", "realtime", "say", ["unpriced"]),
    ],
)
def test_a_paid_call_that_cannot_be_priced_is_flagged(run, app, mode, script, reasons):
    result = run(app, mode, script)
    assert result.reasons == reasons
    assert result.cost < sum(request["usd"] for request in result.bill)


@pytest.mark.parametrize("libs", [case(NEW)])
def test_a_chat_stream_on_an_unknown_host_is_flagged_and_the_warning_names_the_setting(run):
    result = run("langgraph", "openai-stream", "tool say", AGENT_SPEND_STREAM_USAGE="")
    assert result.reasons == ["no_usage"]
    (warning,) = result.warnings
    assert "AGENT_SPEND_STREAM_USAGE=always" in warning
