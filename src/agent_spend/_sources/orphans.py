"""Starts the recovery of dead processes' sends, with the runtimes' readers of session files."""

import time
from typing import NamedTuple

from agent_spend._engine.recovery import Recovery
from agent_spend._engine.worker import Lane
from agent_spend._sources.channels import engine
from agent_spend._sources.registry import recover

_ROUND_SECONDS = 600.0
_RETRY_SECONDS = 1.0


class Recovered(NamedTuple):
    sends: int
    cost: int
    failure: Exception | None


def recover_in_background(after_seconds: float = 0) -> None:
    """Have this process finish the sends of dead ones on its ledger, then and from then on."""
    worker, recovery = engine().worker, Recovery(engine(), recover)
    if after_seconds:
        worker.post(Lane(), recovery.start_after, after_seconds)
    else:
        worker.post(Lane(), recovery.in_background)


def recover_now(seconds: float, tries: int) -> Recovered:
    """Finish and export the sends of dead processes, until none is left or the exports fail.

    Each try at an export gets `seconds`. One that delivers something is not counted.
    """
    running, sends, cost = engine(), 0, 0
    recovery = Recovery(running, recover)
    while True:
        running.worker.post(lane := Lane(), recovery.round)
        running.worker.wait_fully(lane, _ROUND_SECONDS)
        sends += len(recovery.adopted)
        cost += sum(send.record.cost or 0 for send in recovery.adopted if send.record)
        left, failed = len(recovery.adopted), 0
        while left and failed < tries:
            time.sleep(_RETRY_SECONDS * failed)
            before, left = left, running.flush_exports(time.monotonic() + seconds)
            failed += left >= before
        if left or not recovery.adopted:
            return Recovered(sends, cost, recovery.failure)
