"""`agent-spend flush`: closes the sends of dead processes, and exports what is undelivered."""

import argparse
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing

from agent_spend._cli import export, ledger_reading
from agent_spend._cli.ledger_reading import retry_while_locked
from agent_spend._cli.printing import printable, sends_of, write
from agent_spend._engine import lifecycle
from agent_spend._engine.output import NoOutput
from agent_spend._export import telemetry
from agent_spend._ledger import open_store
from agent_spend._ledger.entries import Destination
from agent_spend._ledger.posting import Selection
from agent_spend._ledger.store import UNDELIVERED, Store, StoreError
from agent_spend._sources.recovery import recover_now

_EXPORT_SECONDS = 20.0
_TRIES = 3
_RUNNING_SECONDS = 10.0
"""An export by a running process gets this long to arrive."""
_MAX_SENDS_CHECKED = 1000


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="agent-spend flush",
        description="Finish the sends of dead processes, and export what they had not delivered."
        " Run it with their AGENT_SPEND_LEDGER and their OTEL_EXPORTER_OTLP_* variables.",
        epilog="The exit status is 1 while something is left undelivered.",
    )
    parser.add_argument(
        "--discard",
        metavar="ENDPOINT",
        help="give up what dead processes left for this endpoint, as `status` names it;"
        " reports and budgets still count it",
    )
    discard = parser.parse_args(argv).discard
    logging.basicConfig(format="%(message)s")
    with closing(open_store()) as store:
        try:
            problems = list(_deliver(store) if discard is None else _discard(store, discard))
        except StoreError as error:
            problems = [f"the ledger cannot be used: {error}", ledger_reading.remedy(store, error)]
    for problem in problems:
        print(f"agent-spend flush: {printable(problem)}", file=sys.stderr)
    return 1 if problems else 0


def _deliver(store: Store) -> Iterator[str]:
    """Export what dead processes left, and yield the problems."""
    export.set_up({})
    sends, cost, failure = recover_now(_EXPORT_SECONDS, _TRIES)
    lifecycle.end_open()
    if has_failed := lifecycle.deliver(time.monotonic() + 1):
        yield f"{export.describe_failure()}; run this again"
    elif sends:
        write(f"Finished what dead processes left: {sends_of(sends, cost)}.\n")
    if isinstance(failure, StoreError):
        raise failure
    left = [it for it in retry_while_locked(store.outbox) if it.orphaned_sends]
    for it in left:
        is_ours = it.endpoint == telemetry.current().destination.endpoint
        advice = "" if is_ours else "; run this with that endpoint's OTEL_* variables, or --discard"
        yield f"undelivered: {sends_of(it.orphaned_sends, it.orphaned_cost)}, for {it.name}{advice}"
    if left or has_failed:
        return
    if not sends:
        write("No dead process has left a send in the ledger.\n")
    is_stuck = _exports_are_stuck(store)
    for it in (it for it in retry_while_locked(store.outbox) if it.sends):
        text = f"processes have yet to deliver {sends_of(it.sends, it.cost)} to {it.name}"
        if is_stuck:
            yield f"running {text}"
        else:
            write(f"Running {printable(text)}, with their next export.\n")


def _exports_are_stuck(store: Store) -> bool:
    """Return whether running processes have exported sends that do not arrive."""

    def unconfirmed(ids: Iterable[str]) -> list[str]:
        sends = retry_while_locked(lambda: store.read(Selection(tuple(ids)))).sends
        return [it for it, send in sends.items() if send.pending and send.progress is not None]

    deadline = time.monotonic() + _RUNNING_SECONDS
    (undelivered,) = retry_while_locked(lambda: store.tables([UNDELIVERED]))
    waiting = unconfirmed(list(undelivered)[:_MAX_SENDS_CHECKED])
    while waiting and time.monotonic() < deadline:
        time.sleep(0.5)
        waiting = unconfirmed(waiting)
    return bool(waiting)


def _discard(store: Store, name: str) -> Iterator[str]:
    """Finish the sends that dead processes left for an endpoint, and export nothing."""
    nowhere = NoOutput()
    lifecycle.engine(lambda: nowhere)
    chosen = [
        it for it in retry_while_locked(store.outbox) if it.name == name and it.orphaned_sends
    ]
    if not chosen:
        yield f"no dead process has left a send for {name}"
    for it in chosen:
        nowhere.destination = Destination(it.endpoint, it.name)
        sends, cost, failure = recover_now(_EXPORT_SECONDS, _TRIES)
        if isinstance(failure, StoreError):
            raise failure
        write(f"Gave up delivering {sends_of(sends, cost)} to {printable(name)}.\n")
