"""Collectors on loopback that are down, silent or particular."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc


def pointing_at(port, protocol="http/protobuf", scheme="http"):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"{scheme}://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
    }


@contextmanager
def dead(*, silent):
    """A port that refuses connections, or takes them and never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if silent:
            held.listen()
        yield held.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.status
        status = status(body) if callable(status) else status
        headers, content = self.server.headers, self.server.content
        self.server.times.append(time.time())
        self.server.requests.append((self.path, self.headers, body))
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        self.server.requests.append((self.path, self.headers, b""))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def answering(status, tls=None, *, headers=None, content=b""):
    """An HTTP server that keeps its `requests`. Its `status` may be a function of the body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.status = [], status
        server.times, server.headers, server.content = [], headers or {}, content
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def answering_grpc(code, *, content=b""):
    """A gRPC server for traces, which keeps the `times` of its requests."""
    seen = SimpleNamespace(code=code, times=[])

    def export(body, call):
        code = seen.code
        seen.times.append(time.time())
        if code == "OK":
            return content
        return call.abort(grpc.StatusCode[code], "no")

    service = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.trace.v1.TraceService",
        {"Export": grpc.unary_unary_rpc_method_handler(export)},
    )
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [service])
        seen.server_port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield seen
        finally:
            server.stop(None).wait()


@contextmanager
def redirecting_over_http2():
    """A proxy in front of a gRPC server, which answers each request with a bare 302."""

    def frame(kind, flags, stream, payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    def serve():
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as incoming, suppress(OSError):
            incoming.read(24)  # the client's preface
            connection.sendall(frame(4, 0, 0) + frame(4, 1, 0))  # settings, and their receipt
            while head := incoming.read(9):
                incoming.read(int.from_bytes(head[:3]))
                if head[3] == 1:  # a request's headers get `:status: 302`, and the stream's end
                    connection.sendall(frame(1, 5, int.from_bytes(head[5:]), b"\x08\x03302"))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]
