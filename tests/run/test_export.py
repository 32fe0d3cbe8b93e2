"""What `run` exports, and where to."""

import gzip
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AggregationTemporality

from harness.otlp_data import decode_points, decode_spans
from tests.run.collectors import (
    answering,
    answering_grpc,
    dead,
    pointing_at,
    redirecting_over_http2,
)
from tests.run.runner import COST, SPEND, metered

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
KEPT = "it is kept for a later run to deliver\n"
TRACES_ONLY = {"OTEL_METRICS_EXPORTER": "none"}
protocols = pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])


@protocols
def test_a_send_continues_the_trace_under_its_phase_and_labels(run, sink, protocol):
    command = metered(SPEND, "--phase", "review", "--label", "team=search", "--label", "n=a,b=c")
    env = {"TRACEPARENT": f"00-{TRACE}-{PARENT}-01", "AGENT_SPEND_LABELS": "team=all,env=prod"}
    assert run.finish(command, **sink.env(protocol), **env)[::2] == (0, "")
    [send] = sink.sends
    [phase] = [span for span in sink.spans if span is not send]
    assert (phase.trace_id, phase.parent_id, send.parent_id) == (TRACE, PARENT, phase.span_id)
    assert phase.start <= send.start < send.end <= phase.end
    assert phase.attributes["agent_spend.phase.cost.usd"] == send.attributes[COST] == 0.25
    assert sink.total("agent_spend.cost", team="search", env="prod", n="a,b=c") == 0.25


@pytest.mark.slow
def test_a_malformed_traceparent_starts_a_new_trace(run, sink):
    assert run.finish(metered(SPEND), **sink.env(), TRACEPARENT="00-zz")[::2] == (0, "")
    assert sink.sends[0].parent_id is None


@pytest.mark.slow
def test_each_run_is_its_own_instance(run, sink):
    inherited = {"OTEL_RESOURCE_ATTRIBUTES": "service.instance.id=pod-1,service.name=builder"}
    for env in ({}, inherited, inherited):
        run.finish(metered(SPEND), **sink.env(), **env)
    names = [send.resource["service.name"] for send in sink.sends]
    assert names == ["agent-spend-run", "builder", "builder"]
    assert len({send.resource["service.instance.id"] for send in sink.sends}) == 3
    assert sink.total("agent_spend.cost") == 0.75


@pytest.mark.slow
def test_the_command_line_is_never_exported(run, sink):
    command = metered(SPEND, flags=["--json", "a secret prompt"])
    run.finish(command, **sink.env(), OTEL_EXPERIMENTAL_RESOURCE_DETECTORS="process")
    assert "process.pid" in sink.sends[0].resource
    assert "secret" not in repr(sink.spans)


@pytest.mark.slow
def test_a_long_run_exports_as_it_goes_and_after_an_outage(run, sink):
    quick = {"OTEL_METRIC_EXPORT_INTERVAL": "200", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    command = metered("for line in sys.stdin: print(line, end='', flush=True)", runtime="toy")
    process = run.start(command, **sink.env(), **quick)

    def prompt():
        process.stdin.write(b'{"prompt": "hi", "cost": 0.25}\n')
        process.stdin.flush()
        process.stdout.readline()

    prompt()
    sink.wait_for(lambda: sink.sends and sink.total("agent_spend.cost") == 0.25)
    sink.stop()
    prompt()
    time.sleep(0.5)  # for a few exports to fail
    sink.start()
    sink.wait_for(lambda: len(sink.sends) == 2 and sink.total("agent_spend.cost") == 0.5)
    assert process.communicate() == (b"", b"")
    assert (len(sink.sends), run.undelivered()) == (2, 0)


@pytest.mark.slow
def test_metrics_go_out_every_five_seconds_unless_told_otherwise(run, sink):
    command = metered("for line in sys.stdin: print(line, end='', flush=True)", runtime="toy")
    process = run.start(command, **sink.env())
    process.stdin.write(b'{"prompt": "hi", "cost": 0.25}\n')
    process.stdin.flush()
    sink.wait_for(lambda: len(sink.requests["metrics"]) >= 2)  # two minutes by the SDK's default
    process.communicate()
    first, second = (next(decode_points(body)).time for body in sink.requests["metrics"][:2])
    assert second - first >= 4.9e9


@protocols
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer hunter2"),
        ("OTEL_CONFIG_FILE", "otel.yaml"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "0"),
    ],
)
def test_a_setting_that_is_not_followed_is_named_once(run, sink, protocol, variable, value):
    code, _, stderr = run.finish(metered(SPEND), **sink.env(protocol), **{variable: value})
    [warning] = stderr.splitlines()
    assert (code, variable in warning, "hunter2" in warning) == (0, True, False)
    assert sink.sends[0].attributes[COST] == sink.total("agent_spend.cost") == 0.25


@protocols
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ENDPOINT", "http://127.0.0.1:hunter2/x@{}"),
        ("ENDPOINT", "http://user:hunter2\u2100@{}"),
        ("ENDPOINT", "http://{}/hunter2?key=a@hunter2"),
        ("HEADERS", "x-key=a%0Ahunter2"),
        ("CLIENT_KEY", "-----BEGIN KEY hunter2"),
        ("CLIENT_CERTIFICATE", "-----BEGIN KEY hunter2"),
    ],
)
def test_no_warning_holds_a_secret(run, protocol, name, value):
    with dead(silent=False) as port:
        env = pointing_at(port, protocol, "https")
        env[f"OTEL_EXPORTER_OTLP_{name}"] = value.format(f"127.0.0.1:{port}")
        code, _, stderr = run.finish(metered(SPEND), **env)
    [warning] = stderr.splitlines()
    assert (code, "cannot export" in warning, "hunter2" in warning) == (0, True, False)


def test_the_console_exporter_keeps_off_stdout(run):
    _, stdout, stderr = run.finish(metered(SPEND), OTEL_TRACES_EXPORTER="console")
    assert stdout == b'{"session": "s1", "cost": 0.25}\n'
    assert '"agent_spend.cost.usd": 0.25' in stderr


def test_the_otlp_variables_are_followed(run):
    with answering(200) as server:
        env = pointing_at(server.server_port)
        base = env["OTEL_EXPORTER_OTLP_ENDPOINT"]
        env |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{base}/otlp/",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{base}/spans",
            "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20abc",
            "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION": "gzip",
            "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta",
        }
        assert run.finish(metered(SPEND), **env)[::2] == (0, "")
    metrics, spans = sorted(server.requests, key=lambda request: request[0])
    assert (metrics[0], spans[0]) == ("/otlp/v1/metrics", "/spans")
    assert metrics[1]["Authorization"] == spans[1]["Authorization"] == "Bearer abc"
    assert spans[1]["Content-Encoding"] == "gzip"
    assert next(decode_spans(gzip.decompress(spans[2]))).attributes[COST] == 0.25
    [resource] = ExportMetricsServiceRequest.FromString(metrics[2]).resource_metrics
    [cost] = [m for m in resource.scope_metrics[0].metrics if m.name == "agent_spend.cost"]
    assert cost.sum.aggregation_temporality == AggregationTemporality.AGGREGATION_TEMPORALITY_DELTA


@pytest.fixture
def tls(tmp_path):
    """One self-signed certificate, for the server, the client and as their authority."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -days 1"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    env = {
        "OTEL_EXPORTER_OTLP_CERTIFICATE": str(certificate),
        "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": str(certificate),
        "OTEL_EXPORTER_OTLP_CLIENT_KEY": str(key),
        "OTEL_METRICS_EXPORTER": "none",
    }
    return key, certificate, env


@pytest.mark.slow
def test_mutual_tls_over_http(run, tls):
    key, certificate, env = tls
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate, key)
    context.verify_mode = ssl.CERT_REQUIRED
    with answering(200, context) as server:
        where = pointing_at(server.server_port, scheme="https")
        assert run.finish(metered(SPEND), **where, **env)[::2] == (0, "")
        assert "SSLError" in run.finish(metered(SPEND), **where)[2]
    assert [path for path, *_ in server.requests] == ["/v1/traces"]


@pytest.mark.stack
def test_mutual_tls_and_headers_over_grpc(run, tls):
    key, certificate, env = tls
    calls = []

    def export(body, call):
        calls.append((dict(call.invocation_metadata()), *decode_spans(body)))
        return b""

    service = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.trace.v1.TraceService",
        {"Export": grpc.unary_unary_rpc_method_handler(export)},
    )
    pem = certificate.read_bytes()
    keys = grpc.ssl_server_credentials([(key.read_bytes(), pem)], pem, require_client_auth=True)
    env |= {"OTEL_EXPORTER_OTLP_HEADERS": "X-Key=abc", "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [service])
        where = pointing_at(server.add_secure_port("127.0.0.1:0", keys), "grpc", "https")
        server.start()
        done = run.finish(metered(SPEND), **where, **env)
        server.stop(None).wait()
    assert done[::2] == (0, "")
    [(metadata, span)] = calls
    assert (metadata["x-key"], span.attributes[COST]) == ("abc", 0.25)


@pytest.mark.slow
def test_without_an_endpoint_nothing_is_said_and_nothing_waits(run):
    done = run.box.run(metered(SPEND))
    assert (done.returncode, done.stderr, run.undelivered()) == (0, "", 0)
    for command in ["flush"], ["watch", "--once"], ["status"], ["doctor"]:
        done = run.box.run(["agent-spend", *command])
        assert (done.returncode, "collector" in done.stdout + done.stderr) == (0, False), done


@protocols
@pytest.mark.parametrize("silent", [False, True])
@pytest.mark.slow
def test_a_dead_collector_gives_one_warning_and_is_not_waited_for(run, protocol, silent):
    with dead(silent=silent) as port:
        # Any wait for this timeout would outlast the test's own.
        env = pointing_at(port, protocol) | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3000"}
        code, _, stderr = run.finish(metered(f"{SPEND}; sys.exit(3)"), **env)
    assert stderr.startswith(f"agent-spend: cannot export to 127.0.0.1:{port} (")
    assert (code, stderr.count("\n"), stderr.endswith(KEPT), run.undelivered()) == (3, 1, True, 1)


@pytest.mark.parametrize("ledger", ["memory", ":memory:"])
def test_with_the_memory_ledger_the_warning_says_that_it_is_lost(run, ledger):
    with dead(silent=False) as port:
        stderr = run.finish(metered(SPEND), **pointing_at(port), AGENT_SPEND_LEDGER=ledger)[2]
    assert stderr.endswith("it is lost\n")


@pytest.mark.parametrize(
    "setting",
    [{"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4096"}, {"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "4k"}],
)
def test_a_span_setting_that_the_sdk_rejects_stops_only_the_spans(run, sink, setting):
    for command in metered(SPEND), ["agent-spend", "watch", "--once"], ["agent-spend", "flush"]:
        code, _, stderr = run.finish(command, **sink.env(), **setting)
        assert (code, stderr.count("\n")) == (0, 1), stderr
        assert stderr.startswith("agent-spend: cannot export spans as the OTEL_* variables say")
    assert sink.total("agent_spend.cost") == 0.25


@protocols
@pytest.mark.slow
def test_concurrent_later_runs_deliver_it_once(run, sink, protocol):
    sink.stop()
    for _ in range(2):
        run.finish(metered(SPEND), **sink.env(protocol), OTEL_SERVICE_NAME="early")
    sink.start()
    command = metered(f"{SPEND}; sys.stdin.read()")
    later = [run.start(command, **sink.env(protocol)) for _ in range(3)]
    sink.wait_for(lambda: len(sink.sends) >= 2 and sink.total("agent_spend.cost") >= 1.25)
    assert [process.communicate()[1] for process in later] == [b""] * 3
    early = [send for send in sink.sends if send.resource["service.name"] == "early"]
    assert (len(early), len(sink.sends), sink.total("agent_spend.cost")) == (2, 5, 1.25)
    assert run.undelivered() == 0


@pytest.mark.slow
def test_a_collector_that_answers_after_the_run_has_ended_gets_each_dollar_once(run, sink):
    sink.answer_delay = 20
    for _ in range(2):  # the second also repeats the first one's export
        assert run.finish(metered(SPEND), **sink.env())[2].endswith(KEPT)
    sink.answer_delay = 0
    assert run.finish(["agent-spend", "flush"], **sink.env())[0] == 0
    assert sink.total("agent_spend.cost") == 0.5
    assert len({send.span_id for send in sink.sends}) == 2


@pytest.mark.slow
def test_a_run_that_is_delivered_later_keeps_its_phase_and_its_ci_job(run, sink):
    sink.stop()
    ci = {"GITHUB_ACTIONS": "true", "GITHUB_RUN_ID": "7"}
    run.finish(metered(SPEND, "--phase", "lint", "--ci"), **sink.env(), **ci)
    sink.start()
    assert run.finish(["agent-spend", "flush"], **sink.env())[0] == 0
    assert sink.sends[0].attributes["cicd.pipeline.run.id"] == "7"
    assert sink.total("agent_spend.phase.cost", **{"phase.outcome": "passed"}) == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_gets_no_key_and_is_no_delivery(run, status):
    with answering(200) as other:
        location = {"Location": f"http://127.0.0.1:{other.server_port}/?key=hunter2"}
        with answering(status, headers=location) as server:
            env = pointing_at(server.server_port)
            stderr = run.finish(metered(SPEND), **env, OTEL_EXPORTER_OTLP_HEADERS="api-key=k")[2]
    assert stderr.endswith(f"(HTTP {status}, a redirect, which is not followed); {KEPT}")
    assert (other.requests, run.undelivered(), "hunter2" in stderr) == ([], 1, False)


def test_a_redirect_is_no_delivery_over_grpc(run):
    with redirecting_over_http2() as port:
        stderr = run.finish(metered(SPEND), **pointing_at(port, "grpc"), **TRACES_ONLY)[2]
    assert stderr.endswith(f"(HTTP 302, a redirect, which is not followed); {KEPT}")


def test_a_refusal_over_grpc_is_named(run):
    with answering_grpc("UNAUTHENTICATED") as server:
        env = pointing_at(server.server_port, "grpc") | TRACES_ONLY
        assert run.finish(metered(SPEND), **env)[2].endswith(f"(UNAUTHENTICATED); {KEPT}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "content", "kept"),
    [("text/html", b"\n<!doctype html>", 1), ("text/html", b"", 0), ("application/json", b"{}", 0)],
)
def test_a_web_page_is_the_only_200_that_is_no_delivery(run, kind, content, kept):
    with answering(200, headers={"Content-Type": kind}, content=content) as server:
        stderr = run.finish(metered(SPEND), **pointing_at(server.server_port))[2]
    assert (run.undelivered(), "a web page" in stderr) == (kept, kept > 0)
