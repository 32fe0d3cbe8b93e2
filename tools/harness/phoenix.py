"""A real Phoenix server on loopback, installed on demand into the toolchain's cache."""

from __future__ import annotations

import hashlib
import json
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self
from urllib.request import ProxyHandler, Request, build_opener

from harness import toolchain
from harness.otlp_data import decode_spans
from harness.sandbox import Sandbox

_PINS = Path(__file__).with_name("phoenix-pins.txt")
_DIRECT = build_opener(ProxyHandler({}))
_PATIENCE_SECONDS = 600
_SETTINGS = {
    "PHOENIX_HOST": "127.0.0.1",
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
    "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    "PHOENIX_ENABLE_MCP_SERVER": "false",
}
# Its gRPC receiver listens on every interface whatever the host, so it is left out.
_SERVE = """
import contextlib, phoenix.server.app, phoenix.server.main
assert phoenix.server.app.GrpcServer
phoenix.server.app.GrpcServer = lambda *_, **__: contextlib.nullcontext()
phoenix.server.main.main()
"""
_PROJECT = """
query ($name: String!) {
  getProjectByName(name: $name) {
    costSummary { total { cost tokens } }
    spans(first: 1000) { edges { node { spanId } } }
    sessions(first: 10) { edges { node { sessionId costSummary { total { cost } } } } }
  }
}
"""


def python() -> Path:
    """The interpreter of an environment that holds Phoenix, whose dependencies are not ours."""

    def install(folder: Path) -> None:
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", f"--python={folder / 'bin/python'}", "install"]
        options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
        subprocess.run([*pip, *options, "-r", _PINS], stdin=subprocess.DEVNULL, check=True)

    digest = hashlib.sha256(_PINS.read_bytes()).hexdigest()[:12]
    name = f"phoenix-{sys.implementation.cache_tag}-{digest}"
    return toolchain.cached(name, install) / "bin/python"


class Phoenix:
    """Takes OTLP over HTTP at ``url``, and keeps its data in a throwaway home."""

    url: str

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            box = stack.enter_context(Sandbox())
            port = box.reserve_port()
            self.url, self._log = f"http://127.0.0.1:{port}", box.home / "phoenix.log"
            with self._log.open("w") as log:
                command = [python(), "-c", _SERVE, "serve"]
                settings = _SETTINGS | {"PHOENIX_PORT": str(port)}
                self._process = box.popen(command, stdout=log, stderr=log, **settings)
            self._wait_for(self._is_up)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc: object) -> None:
        self._cleanup.close()

    def take(self, bodies: Iterable[bytes], project: str) -> Any:
        """Export these requests, and return the project as its API shows it with all of them."""
        span_ids = set()
        for body in bodies:
            headers = {"Content-Type": "application/x-protobuf", "x-project-name": project}
            self._post("/v1/traces", body, headers)
            span_ids |= {span.span_id for span in decode_spans(body)}
        return self._wait_for(lambda: self._project(project, len(span_ids)))

    def _project(self, name: str, spans: int) -> Any:
        query = json.dumps({"query": _PROJECT, "variables": {"name": name}}).encode()
        answer = json.loads(self._post("/graphql", query, {"Content-Type": "application/json"}))
        if answer.get("errors"):
            raise RuntimeError(f"Phoenix refused the query: {answer['errors']}")
        found = answer["data"]["getProjectByName"]
        return found if found and len(found["spans"]["edges"]) == spans else None

    def _post(self, path: str, body: bytes, headers: dict[str, str]) -> bytes:
        with _DIRECT.open(Request(self.url + path, body, headers), timeout=120) as response:
            answer: bytes = response.read()
        return answer

    def _is_up(self) -> bool:
        with suppress(OSError), _DIRECT.open(f"{self.url}/readyz", timeout=120):
            return True
        return False

    def _wait_for(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := condition()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Phoenix did not answer:\n{self._log.read_text()[-3000:]}")
            time.sleep(0.5)
        return found
