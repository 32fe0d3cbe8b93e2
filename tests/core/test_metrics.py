import gc
import random
import threading
import types
import weakref

import pytest
from opentelemetry.sdk.metrics import (
    AlignedHistogramBucketExemplarReservoir,
    MeterProvider,
    ObservableCounter,
)
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.metrics.view import View
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import (
    NonRecordingSpan,
    NoOpTracerProvider,
    SpanContext,
    TraceFlags,
    get_current_span,
    use_span,
)

import agent_spend
from agent_spend import Usage
from tests.core.support import meter, spend
from tests.internals import count_now, make_sessions_idle_at_once, worker_paused

RUNTIME = {"agent_spend.runtime": "acme"}


def export_to(*readers, views=()):
    provider = MeterProvider(readers, views=views, shutdown_on_exit=False)
    agent_spend.instrument(tracer_provider=NoOpTracerProvider(), meter_provider=provider)


def collect(reader):
    """One collection's points, by metric."""
    (resource,) = reader.get_metrics_data().resource_metrics
    scopes = [scope for scope in resource.scope_metrics if scope.scope.name == "agent_spend"]
    return {metric.name: metric.data.data_points for scope in scopes for metric in scope.metrics}


def sessions(reader):
    count_now()  # thousands of sends can outlast a collection's limit
    points = collect(reader).get("agent_spend.session.cost", [])
    return {point.attributes["gen_ai.conversation.id"]: point.value for point in points}


def test_the_metrics_of_a_send(exported):
    with agent_spend.phase("work"):
        spend("s", cost_usd=2, model="m", input_tokens=10, output_tokens=3, cache_read_tokens=4)

    def found(name):
        return [(point.value, dict(point.attributes)) for point in exported.points(name)]

    model, phase = {"gen_ai.request.model": "m"}, {"agent_spend.phase.name": "work"}
    source = {"agent_spend.cost.source": "reported", "agent_spend.billing": "unknown"}
    outcome = {"agent_spend.outcome": "passed", "agent_spend.unmetered": False}
    assert found("agent_spend.cost") == [(2, RUNTIME | model | source | phase)]
    assert found("agent_spend.sends") == [(1, RUNTIME | outcome | phase)]
    assert found("agent_spend.session.cost") == [(2, RUNTIME | {"gen_ai.conversation.id": "s"})]
    assert found("agent_spend.tokens") == [
        (amount, RUNTIME | model | {"gen_ai.token.type": kind})
        for kind, amount in [("input", 6), ("output", 3), ("cache_read", 4)]
    ]


@pytest.mark.slow
def test_sends_of_many_kinds_each_reach_their_own_series(exported):
    chance = random.Random(0)
    for number in range(200):
        with (
            agent_spend.labels(team=chance.choice("ab")),
            agent_spend.phase(chance.choice(["plan", "work"])),
        ):
            cost = chance.choice([None, number])
            spend(f"s{number % 7}", cost_usd=cost, model=chance.choice("mn"), output_tokens=number)
    sends = [span.attributes for span in exported.sends]

    def summed(attribute, where):
        found = [send for send in sends if where.items() <= send.items()]
        return sum(send.get(attribute, 0) if attribute else 1 for send in found)

    for name, attribute in [
        ("agent_spend.cost", "agent_spend.cost.usd"),
        ("agent_spend.session.cost", "agent_spend.cost.usd"),
        ("agent_spend.sends", None),
    ]:
        points = exported.points(name)
        assert sum(point.value for point in points) == summed(attribute, {}) > 0
        for point in points:
            where = dict(point.attributes)
            if "gen_ai.conversation.id" in where:
                del where["team"]  # the gauge has the latest send's
            assert point.value == summed(attribute, where)


def test_a_sends_cost_is_split_between_its_models(exported):
    with agent_spend.send("acme", session_id="s") as send:
        send.report(Usage(model="small", cost_usd=1))
        send.report(Usage(model="large", cost_usd=2))
    by_model = {
        point.attributes["gen_ai.request.model"]: point.value
        for point in exported.points("agent_spend.cost")
    }
    assert by_model == {"small": 1, "large": 2}


@pytest.mark.parametrize("name", ["agent_spend.send.cost", "agent_spend.send.duration"])
def test_histograms_have_exemplars_that_lead_to_the_send(exported, name):
    for count in 1, 2:
        spend(cost_usd=0.03)
        (point,) = exported.points(name)
        assert (point.count, point.attributes) == (count, RUNTIME)
        assert [e.span_id for e in point.exemplars] == [exported.sends[-1].context.span_id]
        assert point.explicit_bounds[0] < 1


def test_each_buckets_exemplar_is_its_last_sampled_send(exported):
    chance, wanted = random.Random(1), {}
    with exported.tracer_provider.get_tracer("app").start_as_current_span("no send"):
        for _ in range(100):
            cost, sampled = chance.choice([0.002, 0.03, 1, 7]), chance.random() < 0.5
            flags = TraceFlags(TraceFlags.SAMPLED if sampled else TraceFlags.DEFAULT)
            with use_span(NonRecordingSpan(SpanContext(1, 1, False, flags))):
                spend(cost_usd=cost)
            if sampled:
                wanted[cost] = exported.sends[-1].context.span_id
        (point,) = exported.points("agent_spend.send.cost")
    assert point.count == 100
    assert {exemplar.value: exemplar.span_id for exemplar in point.exemplars} == wanted


@pytest.mark.slow
def test_a_send_that_awaits_a_collection_does_not_keep_its_span(exported):
    with agent_spend.send("acme") as send:
        send.report(Usage(cost_usd=1))
        span = weakref.ref(get_current_span())
        assert span().is_recording()
    del send
    gc.collect()
    assert span() is None
    assert exported.total("agent_spend.cost") == 1


def test_metrics_do_not_depend_on_sampling(exported):
    agent_spend.instrument(tracer_provider=TracerProvider(ALWAYS_OFF, shutdown_on_exit=False))
    with agent_spend.phase("work") as work:
        spend("s", cost_usd=1)
    assert exported.spans == []
    assert work.summary.cost_usd == 1
    for name in "cost", "sends", "phases", "session.cost":
        assert exported.total(f"agent_spend.{name}") == 1


def test_delta_and_cumulative_readers_side_by_side():
    delta = InMemoryMetricReader({ObservableCounter: AggregationTemporality.DELTA})
    cumulative = InMemoryMetricReader()
    export_to(delta, cumulative)
    seen = []
    for cost in 1, 2, None, 4:
        spend("s", cost_usd=cost)
        seen.append([collect(r)["agent_spend.cost"][0].value for r in (delta, cumulative)])
    assert seen == [[1, 1], [2, 3], [0, 3], [4, 7]]
    assert sessions(delta) == sessions(cumulative) == {"s": 7}


def test_a_view_that_drops_a_label_keeps_the_sum():
    reader = InMemoryMetricReader()
    export_to(reader, views=[View(instrument_name="agent_spend.cost", attribute_keys=set(RUNTIME))])
    for team in "ab":
        with agent_spend.labels(team=team):
            spend(cost_usd=1)
    assert [point.value for point in collect(reader)["agent_spend.cost"]] == [2]


@pytest.mark.slow
def test_small_amounts_add_up_exactly():
    reader = InMemoryMetricReader()
    export_to(reader)
    for _ in range(1000):
        spend(cost_usd=0.0001)
    assert collect(reader)["agent_spend.cost"][0].value == 0.1


@pytest.mark.timeout(1200)  # about a minute of CPU
@pytest.mark.slow
def test_the_gauge_is_right_after_more_sessions_than_the_sdk_keeps():
    reader = InMemoryMetricReader()
    export_to(reader)
    spend("expensive", cost_usd=500)
    for thousand in range(4):
        costs = {f"{thousand}-{n}": (n + 1) / 10_000 for n in range(1000)}
        for session, cost in costs.items():
            spend(session, session_cost_usd=cost)
        found = sessions(reader)
        assert found.items() >= costs.items() | {("expensive", 500)}
        assert len(found) <= 1900
    assert collect(reader)["agent_spend.cost"][0].value == 700.2


@pytest.mark.slow
def test_a_burst_of_sessions_is_exported_over_the_next_collections_by_cost():
    reader = InMemoryMetricReader()
    export_to(reader)
    for number in range(4000):
        spend(str(number), cost_usd=number)
    first, *later = (sessions(reader) for _ in range(3))
    assert min(first.values()) == 2500
    assert first | later[0] | later[1] == {str(number): number for number in range(4000)}


@pytest.mark.slow
def test_a_collection_that_the_worker_is_late_for_repeats_the_one_before(exported):
    spend("s", cost_usd=1)
    assert exported.total("agent_spend.cost") == 1
    spend("s", cost_usd=2)
    count_now()
    with worker_paused():
        assert [point.value for point in exported.points_so_far("agent_spend.cost")] == [1]
    assert exported.total("agent_spend.cost") == 3


def test_an_idle_session_leaves_the_gauge_and_comes_back_with_its_total(monkeypatch):
    make_sessions_idle_at_once(monkeypatch)
    reader = InMemoryMetricReader()
    export_to(reader)
    spend("s", cost_usd=1)
    assert [sessions(reader), sessions(reader)] == [{"s": 1}, {}]
    spend("s", cost_usd=1)
    assert sessions(reader) == {"s": 2}


def test_a_stream_that_is_collected_in_the_midst_of_an_export_does_not_deadlock():
    abandoned = []

    class Reservoir(AlignedHistogramBucketExemplarReservoir):
        def collect(self, attributes):
            abandoned.clear()  # as the garbage collector might, while the SDK holds its lock
            return []

    reader = InMemoryMetricReader()
    view = View(instrument_name="*.duration", exemplar_reservoir_factory=lambda _: Reservoir)
    export_to(reader, views=[view])
    api = types.SimpleNamespace(stream=lambda: (cost for cost in (1, 2)))
    meter(api, "stream")
    spend(cost_usd=1)
    abandoned.append(api.stream())
    next(abandoned[0])

    exporter = threading.Thread(target=reader.collect, daemon=True)
    exporter.start()
    exporter.join(60)
    assert not exporter.is_alive()
    assert collect(reader)["agent_spend.send.duration"][0].count == 2
