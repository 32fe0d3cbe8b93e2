"""A real Phoenix server's own totals, against the bill."""

import time

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from agent_spend.plugin import Ended, Tokens, Usage
from demo.__main__ import run_app
from harness.phoenix import Phoenix
from harness.sandbox import Sandbox
from tests.backends.support import named, request_costs, sending
from tests.exported import TOLERANCE

pytestmark = [pytest.mark.stack, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def phoenix():
    with Phoenix() as server:
        yield server


def cost(node):
    return pytest.approx(node["costSummary"]["total"]["cost"], abs=TOLERANCE)


@pytest.mark.live
def test_it_gives_the_demos_bill(phoenix, sink):
    with Sandbox("claude") as box:
        box.env |= {"AGENT_SPEND_BACKEND": "phoenix", "AGENT_SPEND_DETAIL": "requests"}
        bill = sum(usd for _, usd in run_app(box, sink))
    assert request_costs(sink.spans)
    project = phoenix.take(sink.requests["traces"], "demo")
    [session] = project["sessions"]["edges"]
    assert (cost(project), cost(session["node"])) == (bill, bill)


@pytest.mark.parametrize("detail", ["sends", "requests"])
def test_only_long_requests_get_the_long_rate_and_a_second_copy_adds_nothing(
    phoenix, exported, monkeypatch, detail
):
    monkeypatch.setenv("AGENT_SPEND_BACKEND", "phoenix,langfuse,logfire,datadog")
    monkeypatch.setenv("AGENT_SPEND_DETAIL", detail)
    lengths = 90_000, 90_000, 90_000, 150_000, 300_000
    with sending(detail) as tell:
        for key, length in enumerate(lengths):
            tell(Usage.of(Tokens(length, 1000, 50_000), request_id=str(key), model="gpt-5.5"))
    short = (220_000 * 5 + 200_000 * 0.5 + 4000 * 30) / 1e6
    long = (250_000 * 10 + 50_000 * 1 + 1000 * 45) / 1e6
    assert exported.costs == [pytest.approx(short + long)]

    copies = named(exported.spans, "usage"), exported.spans
    project = phoenix.take([encode_spans(some).SerializeToString() for some in copies], detail)
    assert cost(project) == short + long
    assert project["costSummary"]["total"]["tokens"] == sum(lengths) + 5000


def test_it_takes_a_send_that_is_a_week_old(phoenix, exported, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BACKEND", "phoenix")
    then = time.time_ns() - 7 * 86_400 * 10**9
    with sending("late", then) as tell:
        tell(Usage(model="claude-haiku-4-5", input_tokens=50_000), Ended("passed", None, then))
    assert cost(phoenix.take([encode_spans(exported.spans).SerializeToString()], "late")) == 0.05
