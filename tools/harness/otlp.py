"""A real OTLP endpoint on loopback, over HTTP and gRPC, that keeps what it is sent.

with OtlpSink() as sink:
    box.run([...], **sink.env())
    sink.sends[0].attributes["agent_spend.cost.usd"], sink.total("agent_spend.cost")
"""

from __future__ import annotations

import gzip
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self, TypeVar

import grpc

from harness.otlp_data import Point, Span, decode_points, decode_spans
from harness.ports import reserved_port

T = TypeVar("T")


class OtlpSink:
    """``stop()`` and ``start()`` make an outage: the ports and what was received stay."""

    def __init__(self) -> None:
        self.requests: dict[str, list[bytes]] = {"traces": [], "metrics": []}
        """Each export as it was encoded."""
        self.status: Callable[[Mapping[str, str]], int] = lambda headers: 200
        """Gives the status of an HTTP export. Only one that gets 200 is kept."""
        self.answer_delay = 0.0
        """The seconds between keeping an HTTP export and answering it."""
        self._spans: list[Span] = []
        self._series: dict[tuple[str, str, str], Point] = {}
        self._changed = threading.Condition()
        self._ports, self._servers = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        self._http_port = self._ports.enter_context(reserved_port())
        self._grpc_port = self._ports.enter_context(reserved_port())
        self.start()
        return self

    def __exit__(self, *exc: object) -> None:
        self.stop()
        self._ports.close()

    def start(self) -> None:
        self._start_http()
        self._start_grpc()

    def stop(self) -> None:
        self._servers.close()

    def endpoint(self, protocol: str = "http/protobuf") -> str:
        port = {"http/protobuf": self._http_port, "grpc": self._grpc_port}[protocol]
        return f"http://127.0.0.1:{port}"

    def env(self, protocol: str = "http/protobuf") -> dict[str, str]:
        """The variables that make a program export spans and metrics here."""
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.endpoint(protocol),
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_LOGS_EXPORTER": "none",
        }

    @property
    def spans(self) -> list[Span]:
        """Every span, by start time."""
        with self._changed:
            return sorted(self._spans, key=lambda span: span.start)

    @property
    def sends(self) -> list[Span]:
        """The spans of sends, by start time."""
        return [span for span in self.spans if "agent_spend.unmetered" in span.attributes]

    def points(self, metric: str, /, **labels: Any) -> list[Point]:
        """The latest point of each series that has these labels.

        ``runtime="claude"`` matches the label ``runtime`` or ``agent_spend.runtime``. Spell out
        any other dotted name: ``**{"gen_ai.token.type": "input"}``.
        """
        with self._changed:
            points = [point for point in self._series.values() if point.metric == metric]
        return [p for p in points if all(_label(p, name) == labels[name] for name in labels)]

    def total(self, metric: str, /, **labels: Any) -> float:
        """The sum of ``points``, for metrics with cumulative temporality (the default)."""
        return sum(point.value for point in self.points(metric, **labels))

    def wait_for(self, predicate: Callable[[], T], timeout: float = 60) -> T:
        """Return ``predicate()`` once it is true. It may depend on more than the exports."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            if result := predicate():
                return result
            with self._changed:
                self._changed.wait(0.05)
        raise TimeoutError(f"Not exported in {timeout} s. The spans: {self.spans}")

    def _take_spans(self, body: bytes) -> None:
        with self._changed:
            self.requests["traces"].append(body)
            self._spans += decode_spans(body)
            self._changed.notify_all()

    def _take_points(self, body: bytes) -> None:
        with self._changed:
            self.requests["metrics"].append(body)
            for point in decode_points(body):
                key = (point.metric, _identity(point.resource), _identity(point.attributes))
                if key not in self._series or self._series[key].time <= point.time:
                    self._series[key] = point
            self._changed.notify_all()

    def _start_http(self) -> None:
        server = _HttpServer(("127.0.0.1", self._http_port), _HttpHandler)
        server.sink = self
        server.routes = {"/v1/traces": self._take_spans, "/v1/metrics": self._take_points}
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self._servers.enter_context(server)
        self._servers.callback(server.shutdown)

    def _start_grpc(self) -> None:
        services = [
            _grpc_service("trace.v1.TraceService", self._take_spans),
            _grpc_service("metrics.v1.MetricsService", self._take_points),
        ]
        pool = self._servers.enter_context(ThreadPoolExecutor(2))
        server = grpc.server(pool, services, options=[("grpc.so_reuseport", 0)])
        server.add_insecure_port(f"127.0.0.1:{self._grpc_port}")
        server.start()
        self._servers.callback(lambda: server.stop(None).wait())


def _label(point: Point, name: str) -> Any:
    return point.attributes.get(name, point.attributes.get(f"agent_spend.{name}"))


def _identity(attributes: dict[str, Any]) -> str:
    return repr(sorted(attributes.items()))


def _grpc_service(name: str, take: Callable[[bytes], None]) -> grpc.GenericRpcHandler:
    def export(request: bytes, context: object) -> bytes:
        take(request)
        return b""  # an empty response means that all was accepted

    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    return grpc.method_handlers_generic_handler(f"opentelemetry.proto.collector.{name}", methods)


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 128
    sink: OtlpSink
    routes: dict[str, Callable[[bytes], None]]


class _HttpHandler(BaseHTTPRequestHandler):
    server: _HttpServer

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        take = self.server.routes.get(self.path)
        status = self.server.sink.status(self.headers) if take else 404
        if take and status == 200:
            take(body)
        time.sleep(self.server.sink.answer_delay)
        self.send_response(status)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()
