"""Starts and stops the servers. Only their addresses and folders differ from compose.yaml."""

from __future__ import annotations

import json
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from harness.ports import reserved_port
from stack import CONFIG, build
from stack.web import Webhook, get, get_data, wait_for

# What each server logs once all of its ports are open. Its first port opens earlier.
READY = {
    "alertmanager": "Listening on",
    "prometheus": "Server is ready to receive web requests",
    "jaeger": "Everything is ready",
    "collector": "Everything is ready",
    "victoria-metrics": "pprof handlers are exposed",
    "vmalert": "pprof handlers are exposed",
}


@dataclass
class Server:
    """One process. It keeps its addresses and its data when it is started again."""

    name: str
    folder: Path
    address: str
    args: list[str]
    env: dict[str, str] = field(default_factory=dict)
    program: Callable[[str], Path] = build.program
    process: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.log"

    def start(self) -> None:
        command = [str(self.program(self.name)), *self.args]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=self.env, stdout=log, stderr=log
            )
        wait_for(f"{self.name} to start", self._ready)

    def stop(self) -> None:
        """Ask it to shut down, and wait until it has."""
        if self.process:
            self.process.terminate()
            self.process.wait(120)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def metrics(self) -> dict[str, float]:
        """What it says of itself, by series."""
        lines = get(f"{self.url}/metrics").decode().splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {series: float(value) for series, value in samples}

    def _ready(self) -> bool:
        if self.process and self.process.poll() is not None:
            raise RuntimeError(f"{self.name} exited:\n{self.log.read_text()[-3000:]}")
        return READY[self.name] in self.log.read_text()


class Stack:
    """All four servers and a webhook, on free ports, with their data in a throwaway folder."""

    otlp_path = "/api/v1/otlp"

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stack-"))
            self.folder = shutil.copytree(CONFIG, Path(folder), dirs_exist_ok=True)
            self.webhook = self._start_webhook()
            self.otlp_grpc, self.otlp_http, jaeger_otlp = (self._address() for _ in range(3))
            self.alertmanager = self._alertmanager()
            self.prometheus = self._prometheus()
            self.jaeger = self._jaeger(jaeger_otlp)
            self.collector = self._collector(jaeger_otlp)
            for server in self._servers():
                self._cleanup.callback(server.kill)
                server.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exc: object) -> None:
        self._cleanup.close()

    def otlp_env(self, protocol: str = "http/protobuf") -> dict[str, str]:
        """The variables that send a program's telemetry here."""
        address = self.otlp_grpc if protocol == "grpc" else self.otlp_http
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def query(self, expr: str) -> list[Any]:
        """The series of an instant query."""
        return list(get_data(f"{self.prometheus.url}/api/v1/query", query=expr)["result"])

    def queued(self) -> float:
        """How many requests the Collector has yet to deliver, those in flight included."""
        metrics = self.collector.metrics()
        to_prometheus, to_jaeger = (metrics[name] for name in metrics if "_queue_size{" in name)
        return to_prometheus + to_jaeger

    def settle(self) -> None:
        """Wait until everything that the Collector has taken is delivered and recorded."""
        wait_for("delivery", lambda: not self.queued())
        self.wait_for_books()

    def wait_for_books(self) -> None:
        """Wait until the rules have recorded the totals at a time after now."""
        made_up = f"agent_spend:books_as_of > {time.time()}"
        wait_for("the rules to run", lambda: self.query(made_up))

    def _servers(self) -> list[Server]:
        """In the order of their starting."""
        return [self.alertmanager, self.prometheus, self.jaeger, self.collector]

    def _address(self) -> str:
        return f"127.0.0.1:{self._cleanup.enter_context(reserved_port())}"

    def _start_webhook(self) -> Webhook:
        webhook = self._cleanup.enter_context(Webhook())
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        self._cleanup.callback(webhook.shutdown)
        return webhook

    def _alertmanager(self) -> Server:
        (self.folder / "webhook-url").write_text(self.webhook.url)
        address = self._address()
        args = [
            "--config.file=alertmanager/alertmanager.yaml",
            "--storage.path=alertmanager-data",
            "--cluster.listen-address=",
            f"--web.listen-address={address}",
        ]
        return Server("alertmanager", self.folder, address, args)

    def _prometheus(self) -> Server:
        targets = json.dumps([{"targets": [self.alertmanager.address]}])
        (self.folder / "prometheus/alertmanagers.yaml").write_text(targets)
        address = self._address()
        args = [
            "--config.file=prometheus/prometheus.yaml",
            "--storage.tsdb.path=prometheus-data",
            "--web.enable-otlp-receiver",
            "--enable-feature=exemplar-storage",
            f"--web.listen-address={address}",
        ]
        return Server("prometheus", self.folder, address, args)

    def _jaeger(self, otlp: str) -> Server:
        address = self._address()
        env = {
            "JAEGER_OTLP_ADDRESS": otlp,
            "JAEGER_HTTP_ADDRESS": address,
            "JAEGER_GRPC_ADDRESS": self._address(),
        }
        args = ["--config=jaeger.yaml"]
        return Server("jaeger", self.folder, address, args, env)

    def _collector(self, jaeger_otlp: str) -> Server:
        address = self._address()
        env = {
            "OTLP_GRPC_ADDRESS": self.otlp_grpc,
            "OTLP_HTTP_ADDRESS": self.otlp_http,
            "PROMETHEUS_OTLP_URL": self.prometheus.url + self.otlp_path,
            "JAEGER_OTLP_URL": f"http://{jaeger_otlp}",
            "COLLECTOR_METRICS_PORT": address.split(":")[1],
        }
        args = ["--config=collector.yaml"]
        return Server("collector", self.folder, address, args, env)
