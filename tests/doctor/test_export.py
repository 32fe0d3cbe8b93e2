import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import certifi
import grpc
import pytest
import yaml

from harness.sandbox import Sandbox
from stack import CONFIG
from tests.internals import remedy_for_refused_traces
from tests.run.collectors import answering, pointing_at

HTTP, GRPC = "http/protobuf", "grpc"
SECRET = "hunter2"


def otlp(**settings):
    return {f"OTEL_EXPORTER_OTLP_{name.upper()}": value for name, value in settings.items()}


@pytest.fixture
def stack():
    with ExitStack() as cleanup:
        yield cleanup


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """One file with a key and its self-signed certificate."""
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *options.split(), "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


@pytest.fixture
def web(stack):
    """Starts an HTTP server that gives one answer, and returns its address."""

    def start(status=200, kind="application/x-protobuf", certificate=None, seen=None):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                if seen is not None:
                    seen.append(self.headers["x-key"])
                self.send_response(status, f"you sent {self.headers['x-key']}")
                self.send_header("Content-Type", kind)
                self.end_headers()
                if "html" in kind:
                    self.wfile.write(b"<!doctype html>")

            def log_message(self, *args):
                pass

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.handle_error = lambda *_: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"127.0.0.1:{server.server_port}"

    return start


@pytest.fixture
def traces_only(stack):
    """Starts a gRPC server that takes traces from whoever has the key, and returns its address."""

    def export(request, context):
        key = dict(context.invocation_metadata()).get("x-key")
        if key != SECRET:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"you sent {key}")
        return b""

    def start(certificate=None):
        service = grpc.method_handlers_generic_handler(
            "opentelemetry.proto.collector.trace.v1.TraceService",
            {"Export": grpc.unary_unary_rpc_method_handler(export)},
        )
        server = grpc.server(stack.enter_context(ThreadPoolExecutor(2)), [service])
        if certificate:
            keys = grpc.ssl_server_credentials([[certificate.read_bytes()] * 2])
            port = server.add_secure_port("127.0.0.1:0", keys)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stack.callback(lambda: server.stop(None).wait())
        return f"127.0.0.1:{port}"

    return start


@pytest.fixture
def held(stack):
    """A port that nobody else can take, and on which nothing listens yet."""
    holder = stack.enter_context(socket.socket())
    holder.bind(("127.0.0.1", 0))
    return holder, f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.mark.parametrize("protocol", [HTTP, GRPC])
def test_a_working_endpoint_is_asked_and_gets_no_spend(doctor, sink, protocol):
    said = doctor(**sink.env(protocol))
    assert said.status == 0
    for signal in ("traces", "metrics"):
        assert f"({protocol}) accepts data" in said.of("ok", signal)
    assert sink.spans == []
    assert sink.points("agent_spend.cost") == sink.points("agent_spend.sends") == []


@pytest.mark.parametrize(("port", "protocol"), [(HTTP, GRPC), (GRPC, HTTP)])
def test_the_wrong_protocol_for_the_port(doctor, sink, port, protocol):
    said = doctor(**otlp(endpoint=sink.endpoint(port), protocol=protocol))
    for signal in ("traces", "metrics"):
        assert f"-> Set OTEL_EXPORTER_OTLP_PROTOCOL={port}.\n" in said.of("problem", signal)


@pytest.mark.parametrize(
    ("protocol", "scheme"), [(GRPC, ""), (GRPC, "https://"), (HTTP, "https://")]
)
def test_tls_to_a_plain_port(doctor, sink, protocol, scheme):
    endpoint = sink.endpoint(protocol).replace("http://", scheme)
    said = doctor(**otlp(endpoint=endpoint, protocol=protocol))
    assert "-> Begin OTEL_EXPORTER_OTLP_ENDPOINT with http://." in said.of("problem", "traces")


def test_tls_that_a_variable_forces(doctor, sink):
    said = doctor(**sink.env(GRPC), **otlp(insecure="false"))
    assert "-> Unset OTEL_EXPORTER_OTLP_INSECURE." in said.of("problem", "traces")


@pytest.mark.slow
def test_the_command_fails_and_no_library_talks_over_it(sink):
    with Sandbox() as box:
        settings = otlp(endpoint=sink.endpoint(HTTP), headers=f"x-key: {SECRET}")
        done = box.run(["agent-spend", "doctor"], **settings)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.splitlines()[-1].startswith("3 problems")
    assert SECRET not in done.stdout


def test_a_key_for_tls_is_never_tried_in_the_clear(doctor, web):
    seen = []
    doctor(**otlp(endpoint=f"https://{web(seen=seen)}", headers=f"x-key={SECRET}"))
    assert set(seen) == {""}


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [HTTP, GRPC])
def test_tls_with_a_private_authority(doctor, web, traces_only, certificate, protocol):
    address = traces_only(certificate) if protocol == GRPC else web(certificate=certificate)
    settings = otlp(endpoint=f"https://{address}", protocol=protocol, headers=f"x-key={SECRET}")
    assert "Set OTEL_EXPORTER_OTLP_CERTIFICATE" in doctor(**settings).of("problem", "traces")
    settings |= otlp(certificate=certificate) | {"REQUESTS_CA_BUNDLE": certifi.where()}
    assert "with TLS) accepts data" in doctor(**settings).of("ok", "traces")
    settings |= otlp(endpoint=f"http://{address}")
    assert "with https://" in doctor(**settings).of("problem", "traces")


@pytest.mark.slow
def test_a_signals_path_on_the_shared_endpoint(doctor, sink):
    said = doctor(**otlp(endpoint=f"{sink.endpoint()}/v1/traces"))
    assert "/v1/metrics is added to OTEL_EXPORTER_OTLP_ENDPOINT" in said.of("problem", "metrics")


def test_a_version_in_the_base_path_is_no_mistake(doctor, sink):
    said = doctor(**otlp(endpoint=f"{sink.endpoint()}/api/v1/otlp"))
    assert "has a traces pipeline" in said.of("problem", "traces")


def test_a_signals_own_endpoint_without_its_path(doctor, sink):
    said = doctor(**otlp(metrics_endpoint=sink.endpoint()))
    assert "METRICS_ENDPOINT is used as it stands" in said.of("problem", "metrics")
    assert said.of("ok", "traces")


def test_a_server_that_takes_only_traces(doctor, traces_only):
    settings = otlp(endpoint=f"http://{traces_only()}", protocol=GRPC, headers=f"x-key={SECRET}")
    said = doctor(**settings)
    assert said.of("ok", "traces")
    assert "takes no metrics (UNIMPLEMENTED)" in said.of("problem", "metrics")
    said = doctor(**settings | otlp(headers="x-key=swordfish"))
    assert "denies access (UNAUTHENTICATED)" in said.of("problem", "traces")
    assert "swordfish" not in said.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (200, "text/html; charset=utf-8", "answers with a web page"),
        (401, "text/plain", "denies access (HTTP 401)"),
        (503, "text/plain", "cannot take data now (HTTP 503)"),
        (500, "text/plain", "does not accept data (HTTP 500)"),
    ],
)
def test_an_http_answer_is_named_but_not_quoted(doctor, web, status, kind, message):
    said = doctor(**otlp(endpoint=f"http://{web(status, kind)}", headers=f"x-key={SECRET}"))
    assert message in said.of("problem", "metrics")
    assert SECRET not in said.text


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [HTTP, GRPC])
def test_a_collector_that_is_down_or_stuck(doctor, held, protocol):
    holder, address = held
    settings = otlp(endpoint=f"http://{address}", protocol=protocol)
    assert "refuses the connection" in doctor(**settings).of("problem", "traces")
    holder.listen(32)
    said = doctor(**settings | otlp(timeout="0.3"))
    assert "does not answer in time" in said.of("problem", "traces")


def test_an_unknown_host(doctor, monkeypatch):
    def no_such_name(*args):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    assert "is an unknown host" in doctor().of("problem", "traces")


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({}, "Set OTEL_EXPORTER_OTLP_ENDPOINT to your collector's address"),
        (otlp(endpoint="http://collector:4318"), "The usual port for grpc is 4317"),
        (otlp(endpoint="http://collector:4317", protocol=HTTP), "for http/protobuf is 4318"),
    ],
)
def test_nothing_on_a_usual_port(monkeypatch, settings, remedy):
    """These ports are not the test's own, so nothing is sent."""
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert remedy in remedy_for_refused_traces(monkeypatch, settings)


@pytest.mark.parametrize("protocol", [HTTP, GRPC])
@pytest.mark.parametrize(
    "settings",
    [
        otlp(endpoint="http://user:hunter2@{}/hunter2?key=hunter2"),
        otlp(endpoint="http://127.0.0.1:hunter2/x@{}"),
        otlp(endpoint="http://user:hunter2\u2100@{}"),
        otlp(endpoint="http://user:[hunter2]@{}"),
        otlp(endpoint="http://{}/?key=a@hunter2"),
        otlp(endpoint="http://{}", headers="x-key=a%0Ahunter2"),
        otlp(endpoint="http://{}", headers="Authorization: Bearer hunter2"),
        otlp(endpoint="http://{}", headers="x-key=hunter2%0A"),
        otlp(endpoint="https://{}", client_key="-----BEGIN KEY hunter2"),
    ],
)
def test_no_secret_is_printed(doctor, held, protocol, settings):
    filled = {name: value.format(held[1]) for name, value in settings.items()}
    said = doctor(**filled | otlp(protocol=protocol))
    assert said.status == 1
    assert SECRET not in said.text


@pytest.mark.parametrize(
    ("setting", "level", "subject", "message"),
    [
        ("OTEL_SDK_DISABLED=True", "problem", "export", "turns all export off"),
        ("OTEL_METRICS_EXPORTER=none", "problem", "metrics", "Set OTEL_METRICS_EXPORTER=otlp"),
        ("OTEL_METRICS_EXPORTER=console", "problem", "metrics", "no metrics reach a collector"),
        ("OTEL_TRACES_EXPORTER=none", "warning", "traces", "no traces reach a collector"),
        ("OTEL_TRACES_EXPORTER=oltp", "problem", "traces", "'oltp'"),
        ("OTEL_TRACES_EXPORTER=otlp_proto_http", "warning", "traces", "opentelemetry-instrument"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL=http/json", "problem", "traces", "grpc or http/protobuf"),
        ("OTEL_EXPORTER_OTLP_HEADERS=key: value", "problem", "export", "a malformed header"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION=zstd", "warning", "export", "COMPRESSION is 'zstd'"),
        ("OTEL_CONFIG_FILE=otel.yaml", "warning", "export", "OTEL_CONFIG_FILE is not read"),
        ("OTEL_METRIC_EXPORT_INTERVAL=5s", "warning", "export", "a number of milliseconds"),
        ("OTEL_METRIC_EXPORT_INTERVAL=inf", "warning", "alerts", "before the program exits"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE=gone.pem", "problem", "traces", "cannot be read"),
        ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE=Delta", "warning", "metrics", "delta"),
        ("OTEL_RESOURCE_ATTRIBUTES=service.instance.id=a", "warning", "metrics", "overwrite"),
        ("OTEL_TRACES_SAMPLER=traceidratio", "warning", "traces", "less than the bill"),
    ],
)
def test_a_setting_that_spoils_the_chart(doctor, setting, level, subject, message):
    name, _, value = setting.partition("=")
    assert message in doctor(**{name: value}).of(level, subject)


def test_a_redirect_is_a_problem_and_gets_no_key(doctor):
    with answering(200) as other:
        location = {"Location": f"http://127.0.0.1:{other.server_port}/?key={SECRET}"}
        with answering(302, headers=location) as server:
            said = doctor(**pointing_at(server.server_port), **otlp(headers=f"api-key={SECRET}"))
    assert "redirects (HTTP 302)" in said.of("problem", "metrics")
    assert (other.requests, SECRET in said.text) == ([], False)


def test_an_alerts_delay_is_the_interval_and_the_waits_of_the_shipped_stack(doctor):
    prometheus, alertmanager = (
        yaml.safe_load((CONFIG / name / f"{name}.yaml").read_text())
        for name in ("prometheus", "alertmanager")
    )
    assert "scrape_configs" not in prometheus
    (rules,) = yaml.safe_load((CONFIG / "prometheus/rules/live.yaml").read_text())["groups"]
    (route,) = alertmanager["route"]["routes"]
    (alert,) = (rule["alert"] for rule in rules["rules"] if "alert" in rule)
    assert route["matchers"] == [f'alertname="{alert}"']
    waits = rules["interval"], route["group_wait"], route["group_interval"]
    rule, first, later = (int(wait.removesuffix("s")) for wait in waits)
    stack = rule + max(first, later)
    by_default = doctor().of("ok", "alerts")
    assert by_default.startswith(f"up to {60 + stack} s late")
    assert f"up to {5 + stack} s with `agent-spend run`" in by_default
    chosen = doctor(OTEL_METRIC_EXPORT_INTERVAL="2000").of("ok", "alerts")
    assert chosen.startswith(f"up to {2 + stack} s late")
