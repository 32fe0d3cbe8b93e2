"""What the loopback providers have in common."""

from __future__ import annotations

import json
import threading
from abc import ABC, abstractmethod
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

Json = dict[str, Any]


class Provider(ThreadingHTTPServer, ABC):
    """``with provider:`` serves on ``provider.url`` until the block ends."""

    request_queue_size = 128

    def __init__(self, handler: type[JsonHandler], base_path: str = "") -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}{base_path}"
        self.closing = threading.Event()
        self.stalls = threading.Semaphore(0)
        self.reply_seconds = 0.0
        """How long each streamed reply takes to begin, as a real model's does."""
        self.usage_seconds = 0.25
        """The pause between a reply's last content and its final usage, which real providers leave.
        A CLI may write the reply to its session file in that time, with a placeholder."""
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exc: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()

    @abstractmethod
    def bill(self) -> list[Json]:
        """Every request so far, in order. Only those with ``completed`` true are charged."""

    def billed_usd(self) -> float:
        """The price of the completed requests: the truth that reported costs must match."""
        return round(sum(request["usd"] for request in self.bill() if request["completed"]), 10)

    def wait_for_stall(self, timeout: float = 120) -> None:
        """Wait until a step that hangs or sleeps has been sent. Each ends one wait."""
        if not self.stalls.acquire(timeout=timeout):
            raise TimeoutError(f"No step stalled in {timeout} s. The bill: {self.bill()}")


class JsonHandler(BaseHTTPRequestHandler):
    """Answers quietly, in JSON or server-sent events, on one connection per request."""

    protocol_version = "HTTP/1.1"

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:  # the client left, so its charge stays incomplete
            self.close_connection = True

    def read_json(self) -> Json:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError
        request: Json = json.loads(body or "{}")
        return request

    def reply(self, status: int, payload: object) -> None:
        body = json.dumps(payload).encode()
        self._head(status, {"Content-Type": "application/json", "Content-Length": str(len(body))})
        self.wfile.write(body)

    def start_stream(self, headers: dict[str, str]) -> None:
        assert isinstance(self.server, Provider)
        self.server.closing.wait(self.server.reply_seconds)
        self._head(200, {"Content-Type": "text/event-stream", **headers})

    def pause_before_usage(self) -> None:
        assert isinstance(self.server, Provider)
        self.server.closing.wait(self.server.usage_seconds)

    def send_event(self, name: str, **fields: Any) -> None:
        data = json.dumps({"type": name, **fields})
        self.wfile.write(f"event: {name}\ndata: {data}\n\n".encode())

    def _head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
