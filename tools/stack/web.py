"""The little HTTP that the stack needs: asking its servers, and receiving their alerts."""

from __future__ import annotations

import json
import time
import urllib.request
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, TypeVar
from urllib.parse import urlencode

T = TypeVar("T")

# Every address is on loopback, where the user's proxy cannot reach.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url: str, **params: object) -> bytes:
    with DIRECT.open(f"{url}?{urlencode(params)}" if params else url, timeout=120) as response:
        body: bytes = response.read()
    return body


def get_data(url: str, **params: object) -> Any:
    """Prometheus and Jaeger both wrap their answers in ``data``."""
    return json.loads(get(url, **params))["data"]


def wait_for(what: str, condition: Callable[[], T | None], seconds: float = 180) -> T:
    """The first true value of ``condition()``."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}")
        time.sleep(0.25)
    return value


class Webhook(ThreadingHTTPServer):
    """Keeps the alerts that Alertmanager posts, each with the time that it ``arrived``."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _AlertHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.alerts: list[dict[str, Any]] = []


class _AlertHandler(BaseHTTPRequestHandler):
    server: Webhook

    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.alerts += [alert | {"arrived": time.time()} for alert in message["alerts"]]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args: object) -> None:
        pass
