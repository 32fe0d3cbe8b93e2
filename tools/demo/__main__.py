"""Runs two programs under `opentelemetry-instrument`, in sandboxes, and shows what they export."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

import grpc
import requests

import demo
from agent_spend._base.otlp_settings import Endpoint
from demo.table import framework_lines, lines
from harness import libraries
from harness.otlp import OtlpSink
from harness.providers.anthropic import wait_until_hung_and_written
from harness.sandbox import PIPE, Sandbox

APP = Path(__file__).with_name("app.py")
FRAMEWORK_APP = APP.with_name("framework_app.py")
FRAMEWORK = "openai3", "openai-agents"
SETTINGS = {"OTEL_SERVICE_NAME": "agent-spend-demo", "AGENT_SPEND_LABELS": "team=demo"}


def run_app(box: Sandbox, sink: OtlpSink) -> list[tuple[str, float]]:
    """Return each send's description, and what the provider billed while it ran."""
    command = ["opentelemetry-instrument", sys.executable, APP]
    app = box.popen(command, stdin=PIPE, stderr=None, **sink.env(), **SETTINGS)
    names, totals = [], []
    for name in map(str.strip, app.stdout):
        names.append(name)
        totals.append(box.provider.billed_usd())
        print(file=app.stdin, flush=True)
        if name == "SIGKILL":
            wait_until_hung_and_written(box.provider, box.home)
            print(file=app.stdin, flush=True)
    if app.wait():
        sys.exit("The demo's program failed.")
    totals.append(box.provider.billed_usd())
    return [(name, totals[n + 1] - totals[n]) for n, name in enumerate(names)]


def run_framework_app(sink: OtlpSink) -> float:
    """Return what the provider billed."""
    with libraries.sandbox(*FRAMEWORK) as box:
        command = ["opentelemetry-instrument", "python", FRAMEWORK_APP]
        env = {**sink.env(), **SETTINGS, "AGENT_SPEND_DETAIL": "requests"}
        if box.popen(command, stderr=None, **env).wait():
            sys.exit("The demo's program failed.")
        return box.provider.billed_usd()


def pass_on(sink: OtlpSink) -> None:
    """The sandbox reaches only loopback, so what it exported is sent on from here."""
    for signal, bodies in sink.requests.items():
        to = Endpoint.of(signal, os.environ)
        for body in bodies:
            replay(body, to)
        print(f"Exported the {signal} to {to.address}.")


def replay(body: bytes, to: Endpoint) -> None:
    if to.protocol == "http":
        headers = {"Content-Type": "application/x-protobuf", **to.headers}
        answer = requests.post(to.url, body, headers=headers, timeout=10, allow_redirects=False)
        if answer.status_code >= 300:
            raise ValueError(f"HTTP {answer.status_code}")
        return
    service = "trace.v1.TraceService" if to.signal == "traces" else "metrics.v1.MetricsService"
    secure = partial(grpc.secure_channel, credentials=grpc.ssl_channel_credentials())
    with (grpc.insecure_channel if to.insecure else secure)(to.address) as channel:
        export = channel.unary_unary(f"/opentelemetry.proto.collector.{service}/Export")
        export(body, 10, [*to.headers.items()])


def main() -> None:
    argparse.ArgumentParser(prog="dev.py demo", description=demo.__doc__).parse_args()
    print("Six sends to the real Claude Code CLI, with a loopback provider...\n", flush=True)
    with OtlpSink() as sink:
        with Sandbox("claude") as box:
            billed = run_app(box, sink)
        print(*lines(sink, billed), sep="\n")
        print(
            "\nOne run of the real OpenAI Agents SDK, with no code for agent-spend...\n", flush=True
        )
        bill = run_framework_app(sink)
        print(*framework_lines(sink, bill), sep="\n")
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        try:
            pass_on(sink)
        except (OSError, ValueError, grpc.RpcError) as error:
            reason = error if type(error) is ValueError else type(error).__name__
            sys.exit(
                f"Could not export to OTEL_EXPORTER_OTLP_ENDPOINT: {reason}."
                " For port 4318, set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
            )


if __name__ == "__main__":
    main()
