"""`agent-spend run`: starts an agent's CLI, passes everything through, and meters its output.

The main thread only passes signals on. Each relayed stream has a thread, and so has the meter,
which alone loads OpenTelemetry. What is imported before the child starts delays it: keep it light.
"""

import os
import sys
import time

from agent_spend._base.notices import Notice
from agent_spend._cli.run import status
from agent_spend._cli.run.arguments import parse
from agent_spend._cli.run.interactive import sparing_terminal
from agent_spend._contract.runtime import Launch
from agent_spend._sources.launch import make_plan
from agent_spend._sources.registry import is_idle


def main(argv: list[str]) -> int:
    """Returns only if the command did not start; otherwise the process ends as the command did."""
    if not hasattr(os, "fork"):
        return status.fail(status.USAGE, "run needs a POSIX system; use agent_spend.LineReader")
    from agent_spend._cli.run.child import own_environment, start, taking_over

    with taking_over() as inherited:
        request = parse(argv)
        launch = Launch(request.command, own_environment(), _cwd(), time.time_ns())
        plan = None
        if not is_idle(request.runtime.name, launch.args):
            plan = sparing_terminal(request.runtime, launch, make_plan(request.runtime, launch))
            if refusal := request.refusal(plan):
                return status.fail(status.REFUSED, refusal)
        notice = Notice(request.runtime.name, plan.session_id, launch.started_ns) if plan else None
        try:
            child = start(launch, plan, inherited)
        except FileNotFoundError:
            return status.fail(status.NOT_FOUND, f"{launch.args[0]!r}: command not found")
        except OSError as error:
            return status.fail(status.CANNOT_RUN, f"{launch.args[0]!r}: {error.strerror}")

        from agent_spend._cli.run.supervisor import supervise

        sys.setswitchinterval(0.0005)  # how long a relay may wait while the meter computes
        return status.exit_as(supervise(child, request, launch, plan, notice))


def _cwd() -> str:
    try:
        return os.getcwd()  # noqa: PTH109 - pathlib is slow to import
    except OSError:  # the folder has been deleted
        return "/"
