"""Builds and starts the servers, sends them the demo's traffic and says where to look."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
from contextlib import suppress
from urllib.parse import urlencode

from harness.toolchain import Missing
from stack import CONFIG
from stack.panels import Dashboard
from stack.servers import Stack
from stack.web import get_data

FORMATS = {"currencyUSD": "${:.6f}", "percentunit": "{:.1%}", "short": "{:.0f}"}


def run_demo(stack: Stack) -> None:
    # The user's own OTEL_* settings could send the traffic somewhere else.
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    demo = [sys.executable, "-m", "demo"]
    if subprocess.run(demo, cwd=CONFIG.parent, env=env | stack.otlp_env()).returncode:
        sys.exit("The demo failed.")


def print_panels(board: Dashboard) -> None:
    for title, panel in board.panels.items():
        if panel["type"] == "stat" or title.startswith("Spend by"):
            shown = FORMATS[panel["fieldConfig"]["defaults"]["unit"]].format
            values = (
                " ".join([*labels.values(), shown(v)]) for labels, (v,) in board.series(title)
            )
            print(f"  {title:18}{', '.join(values)}")


def print_addresses(stack: Stack) -> None:
    spend = urlencode(
        {"query": 'sum(sum_over_time(agent_spend:books{agent_spend_added="cost"}[1d]))'}
    )
    print("\nThese builds have no web pages, so look at their APIs:")
    print(f"  Spend    {stack.prometheus.url}/api/v1/query?{spend}")
    for service in get_data(f"{stack.jaeger.url}/api/services"):
        print(f"  Traces   {stack.jaeger.url}/api/traces?{urlencode({'service': service})}")
    print(f"  Alerts   {stack.alertmanager.url}/api/v2/alerts")
    print(f"  Logs     {stack.folder}/*.log")
    print(f"\nA Grafana of your own can use {stack.prometheus.url}. To send more:")
    print("  export", *(f"{name}={value}" for name, value in stack.otlp_env().items()))


def main() -> None:
    argparse.ArgumentParser(prog="dev.py stack", description=__doc__).parse_args()
    for ending in (signal.SIGTERM, signal.SIGHUP):  # to the servers, SIGHUP only means reload
        signal.signal(ending, signal.default_int_handler)
    print(
        "Starting the servers. The first time, building them takes about ten minutes.", flush=True
    )
    with suppress(KeyboardInterrupt), Stack() as stack:
        run_demo(stack)
        print("\nThe dashboard's queries, once Prometheus has run its rules:", flush=True)
        stack.settle()
        print_panels(Dashboard(stack.prometheus.url))
        print_addresses(stack)
        print("\nPress Ctrl-C to stop the servers and discard their data.", flush=True)
        signal.pause()


if __name__ == "__main__":
    try:
        main()
    except Missing as missing:
        sys.exit(str(missing))
