"""`agent-spend run`: starts an agent's CLI, passes everything through, and meters it.

The main thread only passes signals on. Each copied stream has a thread, and so has the meter,
which alone loads OpenTelemetry. Every import before the child starts delays it: keep them few.
"""

import os
import sys
import time

from agent_spend._base.notices import Notice
from agent_spend._cli.run import child, signals
from agent_spend._cli.run.arguments import Options, parse
from agent_spend._contract.runtime import Launch, Plan, lazy
from agent_spend._sources.registry import is_idle, make_plan


def main(argv: list[str]) -> int:
    """Run the command and exit as it does. Return a status only if it did not start."""
    # These two come before anything that may start a thread or open a file.
    with signals.blocked() as restore_signals:
        closed_streams = child.fill_closed_streams()
        options = parse(argv)
        launch = Launch(options.command, child.environment(), _cwd(), time.time_ns(), os.isatty(1))
        plan = None
        if not is_idle(options.runtime.name, launch.args):
            plan = make_plan(options.runtime, launch)
            if plan and plan.interactive and launch.at_terminal:  # with a pipe, a UI would fail
                plan = plan._replace(reads_output=False)
            if refusal := options.refusal(plan) or _check_limits(options, plan):
                return child.print_message(refusal, child.REFUSED)
        if plan and plan.stop_args and (options.limit is not None or options.stopping_budgets()):
            launch = launch._replace(args=[launch.args[0], *plan.stop_args, *launch.args[1:]])
        is_ui = plan is not None and (plan.interactive or bool(plan.hint)) and launch.at_terminal
        notice = plan and Notice(
            options.runtime.name, plan.session_id, launch.started_ns, interactive=is_ui
        )
        terminal = child.SavedTerminal() if is_ui else None
        try:
            process = child.start(launch, plan, closed_streams, restore_signals)
        except FileNotFoundError:
            return child.print_message(f"{launch.args[0]!r}: command not found", child.NOT_FOUND)
        except OSError as error:
            return child.print_message(f"{launch.args[0]!r}: {error.strerror}", child.CANNOT_RUN)

        from agent_spend._cli.run.supervisor import Supervisor

        sys.setswitchinterval(0.0005)  # how long a stream may wait while the meter computes
        supervisor = Supervisor(options, launch, plan, process, notice)
        return child.exit_as(supervisor.supervise(terminal, lazy(f"{__name__}.meter", "meter")))


def _check_limits(options: Options, plan: Plan | None) -> str | None:
    """Return why the agent must not start, if a limit would be unable to stop it.

    A budget from the environment is shared with other commands, and can still refuse new sends. So
    it only causes a warning here, unless it fails closed.
    """
    why = plan.cannot_stop if plan else "the command cannot be metered"
    if why and options.limit is not None:
        return f"the agent was not started, because --max-cost could not stop it: {why}"
    for rule in options.stopping_budgets() if why else ():
        problem = f"the budget {rule.as_setting()} could not stop it: {why}"
        if rule.fail_closed:
            return f"the agent was not started, because {problem}"
        child.print_message(f"the agent starts, but {problem}")
    return None


def _cwd() -> str:
    try:
        return os.getcwd()  # noqa: PTH109 - pathlib is slow to import
    except OSError:  # the folder has been deleted
        return "/"
