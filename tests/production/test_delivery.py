"""Each dollar reaches the counter once, whatever happens to the collector and to the process."""

import signal
import sys

import pytest

from harness.otlp import OtlpSink
from harness.otlp_data import decode_points
from tests.internals import COUNT_NOW, SHORTEN_LEASE
from tests.ledger.servers import Redis
from tests.ledger.support import locked
from tests.run.runner import PLUGINS, metered, until
from tests.watch.conftest import TOY, Session

pytestmark = pytest.mark.slow

COST = "agent_spend.cost"
INSTRUMENT = ["opentelemetry-instrument"]
BRIEF = {"OTEL_EXPORTER_OTLP_TIMEOUT": "0.5"}
"""The SDK's exporters retry for as long as their timeout."""
QUICK = {"OTEL_METRIC_EXPORT_INTERVAL": "100", "OTEL_BSP_SCHEDULE_DELAY": "100"}
NEVER = {"OTEL_METRIC_EXPORT_INTERVAL": "600000", "OTEL_BSP_SCHEDULE_DELAY": "600000"}


def flush(service, *options, **env):
    return service.box.run(["agent-spend", "flush", *options], **service.sink.env() | env)


def assert_delivered(service, costs, **env):
    done = flush(service, **env)
    assert (done.returncode, done.stderr) == (0, "")
    assert service.sink.total(COST) == pytest.approx(sum(costs))
    spans = {send.span_id: send.attributes[f"{COST}.usd"] for send in service.sink.sends}
    assert sorted(spans.values()) == sorted(costs)
    assert service.sink.total("agent_spend.sends") == len(costs)


def run(service, cost, **env):
    service.box.env["PYTHONPATH"] = str(PLUGINS)
    command = metered(f"""print('{{"cost": {cost}}}')""")
    return service.box.run(command, **service.sink.env() | env)


def killed(service, source, number=signal.SIGKILL, **env):
    process = service.start(f"agent_spend.configure(); {source}; wait_for_signal()", **env)
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    process.send_signal(number)
    assert process.wait(120) == -number


@pytest.fixture
def redis(service, tmp_path):
    with Redis(tmp_path / "redis") as server:
        service.box.env["AGENT_SPEND_LEDGER"] = server.url
        yield server


@pytest.mark.parametrize(
    ("launcher", "protocol", "ledger"),
    [
        ([], "http/protobuf", "sqlite"),
        (INSTRUMENT, "grpc", "sqlite"),
        pytest.param([], "grpc", "redis", marks=pytest.mark.stack),
    ],
)
def test_the_next_start_delivers_what_a_service_spent_in_an_outage(
    service, request, launcher, protocol, ledger
):
    if ledger == "redis":
        request.getfixturevalue("redis")
    sink, env = service.sink, service.sink.env(protocol)
    sink.stop()
    service.run("agent_spend.configure(); spend(1)", launcher=launcher, **env, **BRIEF)
    sink.start()
    service.run_quietly("agent_spend.configure(); spend(0.25)", launcher=launcher, **env)
    assert sink.total(COST) == 1.25
    assert_delivered(service, [1, 0.25], **env)
    assert len(sink.sends) == 2


@pytest.mark.parametrize("status", [401, 403, 500])
def test_a_run_that_is_refused_is_delivered_by_the_next(service, status):
    service.sink.status = lambda _: status
    assert f"(HTTP {status})" in run(service, 1).stderr
    service.sink.status = lambda _: 200
    run(service, 0.25)
    assert_delivered(service, [1, 0.25])


@pytest.mark.parametrize("launcher", [[], INSTRUMENT], ids=["configure", "instrument"])
def test_a_redirect_is_no_delivery(service, launcher):
    service.sink.status = lambda _: 302
    _, errors = service.run(
        "import logging; logging.basicConfig(); agent_spend.configure(); spend(1)",
        launcher=launcher,
    )
    assert "a redirect" in errors
    service.sink.status = lambda _: 200
    assert_delivered(service, [1])


def test_a_renewed_key_delivers_and_no_key_is_stored(service):
    def with_key(key):
        return {"OTEL_EXPORTER_OTLP_HEADERS": f"x-key={key}"}

    service.sink.status = lambda headers: 200 if headers["x-key"] == "hunter3" else 401
    run(service, 1, **with_key("hunter2"))
    refused = flush(service, **with_key("hunter2"))
    assert (refused.returncode, "HTTP 401" in refused.stderr) == (1, True)
    files = [path for path in service.box.home.rglob("*") if path.is_file()]
    assert files
    assert not any(b"hunter" in path.read_bytes() for path in files)
    assert_delivered(service, [1], **with_key("hunter3"))


def test_netrc_does_not_replace_the_key(service):
    (service.box.home / ".netrc").write_text("default login me password hunter2\n")
    service.sink.status = lambda headers: 200 if headers["Authorization"] == "Bearer k" else 401
    env = {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20k"}
    assert run(service, 1, **env).stderr == ""
    service.run_quietly("agent_spend.configure(); spend(2)", **env)
    service.run_quietly("spend(4)", launcher=INSTRUMENT, **env)
    assert service.sink.total(COST) == 7


def test_a_login_in_the_url_is_used(service):
    service.sink.status = lambda headers: 200 if headers["Authorization"] == "Basic YTpi" else 401
    url = service.sink.endpoint().replace("//", "//a:b@")
    assert run(service, 1, OTEL_EXPORTER_OTLP_ENDPOINT=url).stderr == ""


def test_an_offline_watcher_is_killed(service):
    box, sink, refused = service.box, service.sink, []
    session = Session(box.home, "s")
    session.path.parent.mkdir(parents=True)
    box.run([sys.executable, TOY, "watch", "--once"])  # what follows is no history
    sink.status = lambda _: refused.append(1) or 500
    watcher = box.popen([sys.executable, TOY, "watch"], **sink.env(), **QUICK)
    for total in "0.01", "0.02":
        session.turn(0.01)
        until(lambda total=total: total in box.run(["agent-spend", "report"]).stdout)
        refused.clear()
        until(lambda: len(refused) > 2)
    watcher.kill()
    watcher.wait()
    sink.status = lambda _: 200
    assert_delivered(service, [0.01, 0.01])


@pytest.mark.stack
def test_celery_prefork_children_export_at_a_warm_shutdown(service, tmp_path):
    with Redis(tmp_path / "broker") as broker:
        url = broker.url.partition("?")[0]
        service.write(f"""
            from celery import Celery

            app = Celery("app", broker={url!r}, backend={url!r})

            @app.task(name="work")
            def work():
                spend(0.25)

            if __name__ == "__main__":
                for result in [work.delay() for _ in range(8)]:
                    result.get(timeout=200)
        """)
        worker = service.box.popen(
            [*INSTRUMENT, "celery", "-A", "app", "worker", "--concurrency=2", "--without-mingle"],
            **service.sink.env(),
            **NEVER,
            AGENT_SPEND_LEDGER="memory",
        )
        assert service.box.run(["python", "app.py"]).returncode == 0
        worker.terminate()
        assert worker.wait(120) == 0
    assert (service.sink.total(COST), service.costs) == (2, [0.25] * 8)


def test_sigterm_with_more_open_sends_than_there_is_time_for(service):
    source = (
        "import contextvars; [contextvars.Context().run(leave_open, 0.02) for _ in range(4000)];"
        " spend(1); time.sleep(0.3)"
    )
    killed(service, source, signal.SIGTERM, **NEVER)
    assert_delivered(service, [0.02] * 4000 + [1])


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_a_killed_service_is_delivered_under_its_own_name(service, number):
    checkout = {"OTEL_RESOURCE_ATTRIBUTES": "service.name=checkout,zone=a"}
    killed(service, "spend(1)", number, **checkout, **NEVER)
    service.run_quietly("agent_spend.configure(); spend(2)", OTEL_SERVICE_NAME="search")
    sink = service.sink
    for found in sink.points(COST), sink.sends:
        owners = {(it.resource["service.name"], it.resource.get("zone")) for it in found}
        assert owners == {("checkout", "a"), ("search", None)}
    assert {p.resource["service.name"]: p.value for p in sink.points(COST)}["checkout"] == 1
    assert_delivered(service, [1, 2])


def test_a_killed_service_is_delivered_only_to_its_own_endpoint(service):
    killed(service, "spend(1)", **NEVER)
    address = service.sink.endpoint().removeprefix("http://")
    with OtlpSink() as other:
        service.run_quietly("agent_spend.configure(); spend(2)", **other.env())
        left = flush(service, **other.env())
        assert (left.returncode, f"1 send of $1.00, for {address}" in left.stderr) == (1, True)
        for command in "status", "doctor":
            said = service.box.run(["agent-spend", command], **other.env()).stdout
            assert any(address in line and "$1.00" in line for line in said.splitlines()), said
        assert (other.total(COST), len(other.sends)) == (2, 1)
    assert_delivered(service, [1])


def test_flush_gives_up_what_waits_for_an_endpoint_that_is_gone(service):
    source = "[spend(1) for _ in range(30)]; leave_open(2); time.sleep(0.5)"
    with OtlpSink() as gone:
        killed(service, source, **gone.env(), **NEVER)
        address = gone.endpoint().removeprefix("http://")
        assert flush(service, "--discard", "another:4317").returncode == 1
        assert flush(service).returncode == 1
        done = flush(service, "--discard", address, **gone.env())
        assert done.stdout == f"Gave up delivering 31 sends of $32.00 to {address}.\n"
        assert (gone.spans, gone.total(COST)) == ([], 0)
    assert_delivered(service, [])
    assert "$32.00" in service.box.run(["agent-spend", "report"]).stdout


def test_flush_fails_only_while_a_running_process_cannot_deliver(service):
    refusals = []
    service.sink.status = lambda _: refusals.append(1) or 500
    source = """
        import logging

        logging.disable()
        agent_spend.configure()
        spend(1)
        print("ready", flush=True)
        while True:
            spend(0)
            time.sleep(0.1)
    """
    assert service.start(source, **QUICK).stdout.readline() == "ready\n"
    refusals.clear()
    until(lambda: len(refusals) > 3)
    refused = flush(service)
    assert (refused.returncode, "sends of $1.00 to 127.0.0.1" in refused.stderr) == (1, True)
    service.sink.status = lambda _: 200
    service.sink.wait_for(lambda: 1 in service.costs)
    assert flush(service).returncode == 0


@pytest.mark.parametrize("ledger", [pytest.param("redis", marks=pytest.mark.stack), "sqlite"])
def test_the_ledger_stalls_while_a_service_ends_a_send_and_exits(service, request, ledger):
    server = request.getfixturevalue("redis") if ledger == "redis" else None
    path = service.box.home / "ledger.sqlite3"
    service.box.env.setdefault("AGENT_SPEND_LEDGER", str(path))
    process = service.start(
        f"""
        {SHORTEN_LEASE}
        agent_spend.configure()
        with agent_spend.send("acme") as send:
            send.report(Usage(cost_usd=0.75))
            while not os.path.exists("go"):
                time.sleep(0.01)
            send.report(Usage(cost_usd=0.25))
        """,
        **NEVER,
    )
    until(lambda: "0.75" in service.box.run(["agent-spend", "status"]).stdout)
    with server.paused() if server else locked(path):
        (service.box.cwd / "go").touch()
        assert process.wait(200) == 0
    until(lambda: "1 send" in flush(service).stdout)
    assert service.sink.total(COST) == 1
    assert service.sink.total("agent_spend.sends") == 1


def test_an_export_is_recorded_although_its_send_has_been_counted_again_since(service):
    source = f"""
        from opentelemetry.metrics import get_meter_provider

        agent_spend.configure()
        with agent_spend.send("acme") as send:
            send.report(Usage(cost_usd=0.75))
            (export := threading.Thread(target=get_meter_provider().force_flush)).start()
            while not os.path.exists("arrived"):
                time.sleep(0.01)
            send.report(Usage(cost_usd=0.25))
        {COUNT_NOW}
        open("counted", "w").close()
        export.join()
        os._exit(0)
    """

    def answer_late(_):
        (service.box.cwd / "arrived").touch()
        until((service.box.cwd / "counted").exists)
        return 200

    service.sink.status = answer_late
    service.run(source, OTEL_EXPORTER_OTLP_TIMEOUT="120", **NEVER)
    assert service.sink.total(COST) == 0.75
    assert_delivered(service, [1])


@pytest.mark.parametrize("temporality", ["cumulative", "delta"])
def test_a_live_service_catches_up_after_an_outage(service, temporality):
    sink, refused = service.sink, []
    sink.status = lambda _: refused.append(1) or 500
    process = service.start(
        """
        agent_spend.configure()
        with agent_spend.phase("work"):
            for cost in 1, 2:
                spend(cost)
                time.sleep(0.3)
        wait_for_signal()
        """,
        **QUICK,
        OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE=temporality,
    )

    def total():
        points = (point for body in sink.requests["metrics"] for point in decode_points(body))
        deltas = sum(point.value for point in points if point.metric == COST)
        return deltas if temporality == "delta" else sink.total(COST)

    assert process.stdout.readline() == "ready\n"
    refused.clear()
    until(lambda: len(refused) > 3)
    sink.status = lambda _: 200
    sink.wait_for(lambda: len(sink.spans) == 3 and total() == 3)
    process.terminate()
    process.wait(60)
    assert "No dead process" in flush(service).stdout
    assert (len(sink.spans), total()) == (3, 3)


def test_spans_that_the_sdks_queue_drops_are_sent_again(service):
    service.sink.answer_delay = 0.2
    tiny = {"OTEL_BSP_MAX_QUEUE_SIZE": "4", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4"}
    source = "agent_spend.configure(); [spend(1) for _ in range(20)]; wait_for_signal()"
    process = service.start(source, **tiny, **QUICK)
    assert "Queue full" in process.stderr.readline()
    service.sink.answer_delay = 0
    service.sink.wait_for(lambda: len(service.sink.sends) == 20, 120)
    assert len({send.span_id for send in service.sink.sends}) == 20


def test_exporters_that_a_program_makes_itself_are_used_with_their_headers(service):
    source = f"""
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
        from opentelemetry.sdk.metrics import MeterProvider, export

        url = "{service.sink.endpoint()}/v1/metrics"
        exporter = OTLPMetricExporter(url, headers={{"x-key": os.environ["KEY"]}})
        reader = export.PeriodicExportingMetricReader(exporter)
        agent_spend.instrument(meter_provider=MeterProvider([reader]))
        spend(1)
    """
    service.sink.status = lambda headers: 200 if headers["x-key"] == "new" else 401
    for key in "old", "new":
        service.run(source, KEY=key, OTEL_EXPORTER_OTLP_ENDPOINT="")
    assert service.sink.total(COST) == 2


@pytest.mark.parametrize("set_up", ["", "agent_spend.configure()"], ids=["no SDK", "console"])
def test_a_program_without_otlp_leaves_nothing_for_a_collector(service, set_up):
    console = {"OTEL_TRACES_EXPORTER": "console", "OTEL_METRICS_EXPORTER": "console"}
    service.run_quietly(f"{set_up}\nspend(1)\nleave_open(2)", **console)
    assert_delivered(service, [])
