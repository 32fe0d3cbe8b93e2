import asyncio
import signal
import threading
import uuid
from decimal import Decimal

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import Sampler

import agent_spend
from agent_spend import Usage
from tests.core.support import cancel_when_idle, no_context, pause, spend
from tests.exported import restart


def test_the_span_of_a_send(exported):
    with agent_spend.send("acme", session_id="s1", agent_name="reviewer") as send:
        send.report(
            Usage(
                session_cost_usd=1.25,
                model="acme-1",
                input_tokens=100,
                output_tokens=20,
                cache_read_tokens=60,
                cache_write_tokens=10,
            )
        )

    (span,) = exported.spans
    assert span.name == "invoke_agent reviewer"
    assert span.status.is_ok
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "reviewer",
        "gen_ai.conversation.id": "s1",
        "gen_ai.request.model": "acme-1",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.cache_write.input_tokens": 10,
        "agent_spend.runtime": "acme",
        "agent_spend.origin": "hook",
        "agent_spend.billing": "unknown",
        "agent_spend.outcome": "passed",
        "agent_spend.unmetered": False,
        "agent_spend.cost.usd": 1.25,
        "agent_spend.cost.source": "reported",
        "agent_spend.session.cost.usd": 1.25,
        "agent_spend.session.reported_cost.usd": 1.25,
    }


def test_the_span_is_current_in_the_block_only(exported):
    with agent_spend.send("acme"):
        inside = trace.get_current_span().get_span_context()
    assert exported.sends[0].name == "invoke_agent acme"
    assert exported.sends[0].context == inside
    assert no_context()


@pytest.mark.parametrize(
    ("totals", "costs"),
    [
        ([0.0405199, 0.0585011], [0.0405199, 0.0179812]),
        ([0.04407415, 0.04407415], [0.04407415, 0]),
        ([0.0110936, 0.015707], [0.0110936, 0.0046134]),
        ([24.79, 117.62, 1.08], [24.79, 92.83, 1.08]),
    ],
)
@pytest.mark.parametrize("new_process", [False, True])
def test_running_totals_of_real_runs(exported, totals, costs, new_process):
    for total in totals:
        spend("s", session_cost_usd=total)
        if new_process:
            restart()
    assert exported.costs == costs
    assert not any(exported.values("agent_spend.unmetered"))
    assert exported.values("agent_spend.session.cost.usd")[-1] == pytest.approx(sum(costs))


@pytest.mark.parametrize(
    ("reports", "cost"),
    [
        ([Usage(session_cost_usd=0.04407415)] * 2, 0.04407415),
        ([Usage(session_cost_usd=total) for total in (1, 3, 0.5)], 3.5),
        ([Usage(cost_usd=0.1), Usage(cost_usd=Decimal("0.2"))], 0.3),
        ([Usage(cost_usd=0.25), Usage(session_cost_usd=1)], 1),
        ([Usage(session_cost_usd=1), Usage(cost_usd=0.25)], 1.25),
        ([Usage(cost_usd=0.25, session_cost_usd=9), Usage(session_cost_usd=10)], 1.25),
        ([Usage(model="unheard-of", input_tokens=5), Usage(session_cost_usd=1)], 1),
        ([Usage(model="gpt-4.1", input_tokens=10**6, cost_usd=0)], 0),
    ],
)
def test_several_reports_in_one_send(exported, reports, cost):
    with agent_spend.send("acme", session_id="s") as send:
        for report in reports:
            send.report(report)
    assert exported.costs == [cost]
    assert exported.reasons == [None]
    assert exported.values("agent_spend.cost.source") == ["reported"]


def test_a_resumed_session_without_a_baseline_is_unmetered_once(exported):
    for total in (40, 41):
        with agent_spend.send("acme", session_id="old", resumed=True) as send:
            send.report(Usage(session_cost_usd=total))
    assert exported.costs == [None, 1]
    assert exported.reasons == ["no_baseline", None]


def test_an_estimate_is_taken_off_the_total_that_covers_it(exported):
    spend("s", session_cost_usd=1)
    spend("s", model="gpt-4.1", input_tokens=10**6)
    spend("s", session_cost_usd=3.5)
    assert exported.costs == [1, 2, 0.5]
    assert exported.values("agent_spend.session.reported_cost.usd") == [1, None, 3.5]


def test_sessions_of_one_name_in_two_runtimes_are_apart(exported):
    spend("s", session_cost_usd=1)
    with agent_spend.send("other", session_id="s") as send:
        send.report(Usage(session_cost_usd=3))
    assert exported.costs == [1, 3]


def test_a_total_that_arrives_late_is_no_restart(exported):
    with agent_spend.send("acme", session_id="s", includes_nested=False) as slow:
        slow.report(Usage(session_cost_usd=1))
        spend("s", session_cost_usd=3)
    spend("s", session_cost_usd=4)
    assert exported.costs == [0, 3, 1]


def test_a_total_without_a_session_is_recorded_whole_with_a_warning(exported, warnings):
    spend(session_cost_usd=1)
    spend(session_cost_usd=2)
    assert exported.costs == [1, 2]
    (warning,) = warnings()
    assert "no session_id" in warning


@pytest.mark.parametrize("given", [7, uuid.UUID(int=7)])
def test_a_session_id_may_be_a_number_or_a_uuid(exported, given):
    with agent_spend.send("acme") as send:
        send.report(Usage(session_id=given, cost_usd=1))
    assert exported.values("gen_ai.conversation.id") == [str(given)]


@pytest.mark.parametrize("given", ["", "a\0b", "x" * 10_000, "\ud800", {}], ids=range(5))
def test_the_total_of_a_session_that_has_no_usable_name_is_not_recorded(exported, given):
    with agent_spend.send("acme") as send:
        send.report(Usage(session_id=given, session_cost_usd=40))
    assert (exported.costs, exported.reasons) == ([None], ["no_baseline"])


BAD = [-0.01, float("nan"), float("inf"), "1.25", True, [1], 10**30, Decimal("sNaN"), 1j]


@pytest.mark.parametrize("field", ["cost_usd", "session_cost_usd", "input_tokens"])
@pytest.mark.parametrize("value", BAD, ids=repr)
def test_a_bad_value_makes_the_send_unmetered_and_keeps_what_is_known(exported, field, value):
    spend("a", model="gpt-4.1", **{field: value})
    with agent_spend.send("acme", session_id="b") as send:
        send.report(Usage(cost_usd=0.5))
        send.report(Usage(model="gpt-4.1", **{field: value}))
    assert exported.costs == [None, 0.5]
    assert exported.reasons == ["invalid", "invalid"]
    assert exported.total("agent_spend.cost") == 0.5


@pytest.mark.parametrize(
    "reports",
    [
        [Usage(cost_usd=900_000)],
        [Usage(session_cost_usd=900_000)],
        [Usage(session_cost_usd=0), Usage(session_cost_usd=900_000)],
        [Usage(model="gpt-4.1", input_tokens=5, cache_read_tokens=6)],
    ],
)
def test_an_absurd_report_is_not_recorded(exported, reports):
    with agent_spend.send("acme", session_id="s") as send:
        for report in reports:
            send.report(report)
    assert exported.values("agent_spend.unmetered") == [True]
    assert not exported.costs[0]


def test_a_send_that_reports_nothing_has_no_cost_rather_than_zero(exported):
    spend("s", model="gpt-4.1")
    assert (exported.costs, exported.reasons) == ([None], ["no_usage"])
    assert exported.points("agent_spend.cost") == []
    assert exported.points("agent_spend.session.cost") == []


@pytest.mark.parametrize(
    ("cost", "error", "outcome", "reason", "error_type"),
    [
        (0.5, ValueError("the prompt"), "failed", None, "ValueError"),
        (None, ValueError("the prompt"), "died", "no_result", "ValueError"),
        (0.5, KeyboardInterrupt(), "cancelled", "no_result", None),
        (0.5, SystemExit(3), "cancelled", "no_result", None),
    ],
)
def test_an_error_passes_through(exported, cost, error, outcome, reason, error_type):
    def fail():
        with agent_spend.send("acme") as send:
            send.report(Usage(cost_usd=cost))
            raise error

    with pytest.raises(type(error)) as raised:
        fail()
    assert raised.value is error
    assert (exported.costs, exported.outcomes, exported.reasons) == ([cost], [outcome], [reason])
    assert exported.values("error.type") == [error_type]
    assert exported.sends[0].status.is_ok == (error_type is None)
    assert "the prompt" not in exported.sends[0].to_json()


def test_a_cancelled_send_keeps_its_known_part(exported, run):
    async def work():
        async with agent_spend.send("acme") as send:
            send.report(Usage(cost_usd=0.5))
            await pause(60)

    run(lambda: cancel_when_idle(work))
    assert (exported.costs, exported.outcomes) == ([0.5], ["cancelled"])
    assert exported.reasons == ["no_result"]


def test_a_send_in_a_generator_leaks_no_context_to_its_consumer(exported):
    async def stream():
        async with agent_spend.send("acme") as send:
            send.report(Usage(cost_usd=0.5))
            yield

    async def main():
        async for _ in stream():
            assert trace.get_current_span() is trace.INVALID_SPAN
            break
        while not exported.sends:
            await pause()
        spend(cost_usd=1)

    asyncio.run(main())
    assert exported.costs == [0.5, 1]
    assert [span.parent for span in exported.sends] == [None, None]


def test_a_late_report_changes_nothing(exported, warnings):
    with agent_spend.send("acme") as send:
        send.report(Usage(cost_usd=1))
    send.report(Usage(cost_usd=2))
    assert exported.total("agent_spend.cost") == 1
    assert "after its send had ended" in warnings()[0]


def test_a_sampler_that_raises_does_not_reach_the_program(exported, caplog):
    class Broken(Sampler):
        def should_sample(self, *args, **kwargs):
            raise RuntimeError

        def get_description(self):
            return "broken"

    agent_spend.instrument(tracer_provider=TracerProvider(Broken(), shutdown_on_exit=False))
    with agent_spend.phase("work") as phase:
        spend(cost_usd=1)
    assert exported.total("agent_spend.cost") == phase.summary.cost_usd == 1
    assert "internal error" in caplog.text
    caplog.clear()


def test_an_interrupt_while_a_send_ends_does_not_hold_up_later_sends(exported):
    interrupts, raised = [signal.SIGINT], threading.Event()

    class Interrupting(SpanProcessor):
        def on_end(self, span):
            if interrupts:
                signal.pthread_kill(threading.main_thread().ident, interrupts.pop())
                raised.wait(30)

    exported.tracer_provider.add_span_processor(Interrupting())
    with pytest.raises(KeyboardInterrupt):
        spend(cost_usd=1)
    raised.set()
    spend(cost_usd=2)
    assert exported.costs == [1, 2]
