"""`agent-spend flush` finishes the sends of dead processes, and delivers what they had not."""

import argparse
import logging
import sys
import time
from contextlib import closing

from agent_spend._cli import ledger_reading
from agent_spend._cli.doctor.finding import counted
from agent_spend._cli.terminal import printable, write
from agent_spend._engine import lifecycle
from agent_spend._export import telemetry
from agent_spend._export.commands import Export
from agent_spend._ledger import open_store
from agent_spend._ledger.store import StoreError
from agent_spend._model.budgets import money
from agent_spend._sources.orphans import recover_now

_EXPORT_SECONDS = 20.0
_TRIES = 3


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="agent-spend flush",
        description="Finish the sends of dead processes, and export what they had not delivered."
        " Run it with their AGENT_SPEND_LEDGER and their OTEL_EXPORTER_OTLP_* variables.",
        epilog="The exit status is 1 while something is left undelivered.",
    ).parse_args(argv)
    logging.basicConfig(format="%(message)s")
    export = Export()
    sends, cost, failure = recover_now(_EXPORT_SECONDS, _TRIES)
    lifecycle.end_open()
    problems = []
    if lifecycle.deliver(time.monotonic() + 1):
        problems.append(f"{export.problem()}; run this again")
    elif sends:
        write(f"Finished what dead processes left: {counted(sends, 'send')} of {money(cost)}.\n")
    with closing(open_store()) as store:
        try:
            if isinstance(failure, StoreError):
                raise failure
            waiting = [it for it in ledger_reading.patiently(store.outbox) if it.orphaned_sends]
        except StoreError as error:
            return _fail(
                [f"the ledger cannot be used: {error}", ledger_reading.remedy(store, error)]
            )
    for it in waiting:
        text = f"undelivered: {counted(it.orphaned_sends, 'send')} of {money(it.orphaned_cost)}"
        is_ours = it.endpoint == telemetry.current().destination.endpoint
        remedy = "" if is_ours else "; run this with the OTEL_* variables of that endpoint"
        problems.append(f"{text}, for {it.name}{remedy}")
    if not (sends or problems):
        write("No dead process has left a send in the ledger.\n")
    return _fail(problems)


def _fail(problems: list[str]) -> int:
    for problem in problems:
        print(f"agent-spend flush: {printable(problem)}", file=sys.stderr)
    return 1 if problems else 0
