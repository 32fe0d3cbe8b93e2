"""Sees the child through from its start to the end of its export."""

import os
import signal
import threading
import time

from agent_spend._base.notices import Notice
from agent_spend._cli.run import status
from agent_spend._cli.run.arguments import Request
from agent_spend._cli.run.child import Child, release, release_inherited
from agent_spend._cli.run.job import Job
from agent_spend._cli.run.relay import InputRelay, OutputRelay
from agent_spend._cli.run.signals import Signals
from agent_spend._contract.runtime import Launch, Plan
from agent_spend._engine import preflight

_UNREAD_SECONDS = 1.0
_METER_SECONDS = 30.0


def supervise(
    child: Child, request: Request, launch: Launch, plan: Plan | None, notice: Notice | None
) -> int:
    """The code to exit with; a signal is negative."""
    release_inherited()
    has_screen = child.stdout is None and os.isatty(1)
    job = Job(request, launch, plan, child.pid, quiet=child.merged or has_screen)
    job.notice = notice
    output = None if child.stdout is None else OutputRelay(child.stdout, job.inbox)
    if output is None:
        release(1)
    else:
        output.start()
    if child.stdin is None:
        release(0)
    else:
        gated = bool(os.environ.get(preflight.SETTING))
        InputRelay(child.stdin, job.inbox, gated=gated).start()
    signals = Signals(child.pid)
    # Off the main thread, the core sets no SIGTERM handler: that signal is the child's.
    meter = threading.Thread(target=_meter, args=[job], name="meter", daemon=True)
    meter.start()

    code = job.exit_code = signals.until_exit()
    job.pid, job.ended_ns, job.exited_at = None, time.time_ns(), time.monotonic()
    if output is not None:
        _drain(output, signals, killed=code < 0)
        # The child wrote to our pipe, so it saw no error, or a SIGPIPE that only we caused.
        if output.failed and code in (0, -signal.SIGPIPE, 128 + signal.SIGPIPE):
            code = status.OUTPUT_LOST
    job.inbox.close()
    meter.join(_METER_SECONDS)
    if meter.is_alive():
        status.fail(0, "metering did not finish; this run's spend may be missing")
    return code if job.refusal is None else status.fail(status.REFUSED, job.refusal)


def _drain(output: OutputRelay, signals: Signals, *, killed: bool) -> None:
    """Wait for a slow reader, but not for one that has stopped reading and sent a signal."""
    output.child_exited()
    output.join(_UNREAD_SECONDS)
    while output.is_alive() and not killed and not signals.asked_to_end:
        output.join(0.05)


def _meter(job: Job) -> None:
    try:
        from agent_spend._cli.run.meter import meter

        meter(job)
    except BaseException as error:
        status.fail(0, f"internal error; the agent runs, but is not metered: {error!r}")
    finally:
        job.inbox.close()
        for piece in job.inbox:
            if piece.verdict is not None:
                piece.verdict.put(True)
