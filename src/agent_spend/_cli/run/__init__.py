"""`agent-spend run`: starts an agent's CLI, passes everything through, and meters its output.

The main thread only passes signals on. Each relayed stream has a thread, and so has the meter,
which alone loads OpenTelemetry. What is imported here delays the child: keep it light.
"""

import os
import sys
import time
from contextlib import suppress

from agent_spend._cli.run import status
from agent_spend._cli.run.arguments import parse
from agent_spend._cli.run.child import own_environment, start
from agent_spend._launch import make_plan
from agent_spend._runtimes.contract import Launch


def main(argv: list[str]) -> int:
    """Returns only if the command did not start; otherwise the process ends as the command did."""
    request = parse(argv)
    if not hasattr(os, "fork"):
        return status.fail(status.USAGE, "run needs Linux or macOS; use agent_spend.LineReader")
    cwd = "/"
    with suppress(OSError):  # the folder has been deleted
        cwd = os.getcwd()  # noqa: PTH109
    launch = Launch(request.command, own_environment(), cwd, time.time_ns())
    plan = make_plan(request.runtime, launch)
    try:
        child = start(launch, plan)
    except FileNotFoundError:
        return status.fail(status.NOT_FOUND, f"{launch.args[0]!r}: command not found")
    except OSError as error:
        return status.fail(status.CANNOT_RUN, f"cannot run {launch.args[0]!r}: {error.strerror}")

    from agent_spend._cli.run.supervisor import supervise

    sys.setswitchinterval(0.0005)  # how long a relay may wait while the meter computes
    return status.exit_as(supervise(child, request, launch, plan))
