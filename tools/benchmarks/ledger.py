"""Measures what sends ask of a SQLite ledger: bytes, transactions, and the time for each report."""

import argparse
import os
import random
import sqlite3
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

import agent_spend
from agent_spend._engine import lifecycle
from agent_spend._ledger.sqlite import SqliteStore


def usage() -> agent_spend.Usage:
    return agent_spend.Usage(
        request_id=f"msg_{uuid.uuid4().hex[:24]}",
        model="claude-haiku-4-5",
        input_tokens=random.randrange(1000, 50_000),
        output_tokens=random.randrange(10, 2000),
    )


def size(path: Path) -> int:
    with closing(sqlite3.connect(path)) as db:
        query = """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        return int(db.execute(query).fetchone()[0])


def short_sends(path: Path, sends: int, reader: InMemoryMetricReader) -> None:
    """Each has one request and two labels, and five make a session."""
    transact = SqliteStore.transact
    with patch.object(SqliteStore, "transact", autospec=True, side_effect=transact) as spy:
        for number in range(sends):
            session = str(uuid.uuid5(uuid.NAMESPACE_OID, str(number // 5)))
            with (
                agent_spend.labels(team=f"team-{number % 12}", env="production"),
                agent_spend.send("acme", session_id=session) as send,
            ):
                send.report(usage())
            if number % 100 == 99:
                reader.get_metrics_data()
        lifecycle.end_open()  # so that no send is still waiting to be delivered
    print(f"A send with one request: {size(path) / sends:.0f} bytes,", end=" ")
    print(f"{spy.call_count / sends:.2f} transactions")


def long_send(reports: int) -> None:
    """The send can be stopped, so each report is checked against the budget."""
    began = time.process_time()
    with agent_spend.budget(max_cost_usd=10**6, stop=True), agent_spend.send("acme") as send:
        for _ in range(reports):
            send.report(usage())
    each = (time.process_time() - began) / reports
    print(f"A send with {reports:,} reports: {each * 1000:.2f} ms of CPU for each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sends", type=int, default=5000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AGENT_SPEND_LEDGER"] = path = f"{folder}/ledger.sqlite3"
        meters = MeterProvider([reader := InMemoryMetricReader()])
        agent_spend.instrument(tracer_provider=TracerProvider(), meter_provider=meters)
        short_sends(Path(path), args.sends, reader)
        for reports in 400, 1600:
            long_send(reports)


if __name__ == "__main__":
    main()
