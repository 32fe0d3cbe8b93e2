"""Reads the command line of `run`."""

import argparse
import os
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from agent_spend._base.labels import check_name, parse_options
from agent_spend._cli.options import Once
from agent_spend._cli.run.ci import CiJob, ci_job
from agent_spend._contract.runtime import Plan, Runtime
from agent_spend._engine.preflight import preflight
from agent_spend._sources.launch import find_runtime

if TYPE_CHECKING:
    from agent_spend._model.budgets import Rule


class Request(NamedTuple):
    command: list[str]
    runtime: Runtime
    labels: dict[str, str]
    phase: str | None
    limit: "Rule | None"
    """What `--max-cost` gave."""
    ci: CiJob | None
    """Its labels are among `labels` already."""
    summary: bool

    def refusal(self, plan: Plan | None) -> str | None:
        """Why a budget forbids another send, if one does."""
        return preflight(self.runtime.name, plan.session_id if plan else None, self.labels)


def parse(argv: list[str]) -> Request:
    """Exits with a message if the line is wrong."""
    parser = argparse.ArgumentParser(
        prog="agent-spend run",
        usage="%(prog)s [--runtime NAME] [--label NAME=VALUE] [--phase NAME] [--max-cost USD]"
        " [--ci] [--summary] -- COMMAND...",
        description="Run an agent's CLI unchanged, and export its spend by the OTEL_* variables.",
        allow_abbrev=False,
        formatter_class=partial(argparse.HelpFormatter, width=100),  # else it imports shutil
    )
    add = parser.add_argument
    add(
        "--runtime",
        action=Once,
        metavar="NAME",
        help="the agent, if COMMAND is a wrapper such as docker",
    )
    add("--label", metavar="NAME=VALUE", action="append", default=[], help="may be repeated")
    add("--phase", action=Once, metavar="NAME", help="put the sends under a phase of this name")
    add("--max-cost", action=Once, metavar="USD", help="stop a send once it has cost this much")
    add("--ci", action="store_true", help="name the job of GitHub Actions or GitLab CI")
    add("--summary", action="store_true", help="print the cost when COMMAND ends")
    add("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="the CLI and its arguments")
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        parser.error("give a command, such as: -- claude -p Hi --output-format json")
    ci = ci_job(os.environ) if options.ci else None
    try:
        return Request(
            command,
            find_runtime(command, options.runtime, "--runtime"),
            (ci.labels if ci else {}) | parse_options(options.label),
            None if options.phase is None else check_name("--phase", options.phase),
            None if options.max_cost is None else _limit(options.max_cost),
            ci,
            options.summary,
        )
    except ValueError as error:
        parser.error(str(error))


def _limit(amount: str) -> "Rule":
    from agent_spend._model.budget_setting import read_budgets

    rules, mistakes = read_budgets(f"send={amount}")
    if mistakes or [rule.kind for rule in rules] != ["send"]:
        raise ValueError(f"--max-cost must be dollars, like 2 or 0.50, not {amount!r:.40}")
    return rules[0]
