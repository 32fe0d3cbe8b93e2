"""Reads the options of `run`, and the variables that `--ci` stands for."""

import argparse
import os
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from agent_spend._base.guard import attempt
from agent_spend._base.labels import check_label, check_name, parse_options, read_labels
from agent_spend._cli.options import StoreOnce
from agent_spend._contract.runtime import Plan, Runtime
from agent_spend._model.budgets import Rule, budgets_for
from agent_spend._model.settings import BUDGETS_SETTING, configured_rules, read_budgets
from agent_spend._sources.registry import find_runtime


class Options(NamedTuple):
    command: list[str]
    runtime: Runtime
    labels: dict[str, str]
    phase: str | None
    limit: Rule | None
    """What `--max-cost` gave."""
    ci: dict[str, str] | None
    """With `--ci`, the CI job's attributes. Those that every run shares are also in `labels`."""
    summary: bool

    @property
    def all_labels(self) -> dict[str, str]:
        """Return the labels with the environment's. The send warns of any mistakes in those."""
        return read_labels(os.environ.get("AGENT_SPEND_LABELS", ""))[0] | self.labels

    def refusal(self, plan: Plan | None) -> str | None:
        """Return why a budget forbids another send, if one does.

        It reads the ledger without the engine, whose thread and imports would delay the start.
        """
        rules, mistakes = read_budgets(os.environ.get(BUDGETS_SETTING, ""))
        if mistakes:
            return f"{BUDGETS_SETTING} cannot be read: {'; '.join(mistakes)}"
        if not rules:
            return None
        from agent_spend._engine import shared_budgets

        session_id, labels = plan.session_id if plan else None, tuple(self.all_labels.items())
        wanted = list(budgets_for(rules, self.runtime.name, session_id, labels))
        uses = attempt(shared_budgets.read_once, wanted, admitting=True)
        refusal = shared_budgets.refusal(uses or (), warned=set())
        return None if refusal is None else str(refusal)

    def stopping_budgets(self) -> list[Rule]:
        """Return the budgets of the environment that would stop this command's sends."""
        labels = self.all_labels
        covered = {*labels.items(), *((name, None) for name in labels)}
        rules = (rule for rule in configured_rules() if rule.stop)
        return [it for it in rules if it.kind != "label" or (it.key, it.value) in covered]


def parse(argv: list[str]) -> Options:
    """Read the command line, and exit with a message if it is wrong."""
    parser = argparse.ArgumentParser(
        prog="agent-spend run",
        usage="%(prog)s [--runtime NAME] [--label NAME=VALUE] [--phase NAME] [--max-cost USD]"
        " [--ci] [--summary] -- COMMAND...",
        description="Run an agent's CLI unchanged, record what it spends, and export that to the"
        " collector that the OTEL_* variables name.",
        allow_abbrev=False,
        formatter_class=partial(argparse.HelpFormatter, width=100),  # else it imports shutil
    )
    add, once = parser.add_argument, partial(parser.add_argument, action=StoreOnce)
    once("--runtime", metavar="NAME", help="the agent, if COMMAND is a wrapper such as docker")
    add(
        "--label",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="add a label to the spend; may be repeated",
    )
    once("--phase", metavar="NAME", help="group the spend under a phase of this name")
    once("--max-cost", metavar="USD", help="stop the agent when one send has cost this much")
    add("--ci", action="store_true", help="label the spend with the GitHub or GitLab CI job")
    add("--summary", action="store_true", help="print the cost when COMMAND ends")
    add("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="the CLI and its arguments")
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        parser.error("give a command, such as: -- claude -p Hi --output-format json")
    found = _ci_job(os.environ) if options.ci else {}
    supervisor = {name: check_label(name, value) for name, value in found.items() if value}
    # On a metric, each value that changes from run to run would be a new series.
    labels = {
        name: it for name, it in supervisor.items() if ".run." not in name and ".ref." not in name
    }
    try:
        return Options(
            command,
            find_runtime(command, options.runtime, "--runtime"),
            labels | parse_options(options.label),
            None if options.phase is None else check_name("--phase", options.phase),
            None if options.max_cost is None else _limit(options.max_cost),
            supervisor if options.ci else None,
            options.summary,
        )
    except ValueError as error:
        parser.error(str(error))


def _limit(amount: str) -> Rule:
    rules, mistakes = read_budgets(f"send={amount}")
    if mistakes or [rule.kind for rule in rules] != ["send"]:
        raise ValueError(f"--max-cost must be dollars, like 2 or 0.50, not {amount!r:.40}")
    return rules[0]


def _ci_job(env: Mapping[str, str]) -> dict[str, str | None]:
    """Describe a job of GitHub Actions or GitLab CI, under OpenTelemetry's CI/CD and VCS names."""
    if env.get("GITHUB_ACTIONS") == "true":
        server, run = env.get("GITHUB_SERVER_URL"), env.get("GITHUB_RUN_ID")
        owner, _, name = (path := env.get("GITHUB_REPOSITORY", "")).rpartition("/")
        url = f"{server}/{path}/actions/runs/{run}" if server and path and run else None
        return {
            "vcs.owner.name": owner,
            "vcs.repository.name": name,
            "cicd.pipeline.name": env.get("GITHUB_WORKFLOW"),
            "cicd.pipeline.task.name": env.get("GITHUB_JOB"),
            "cicd.pipeline.run.id": run,
            "cicd.pipeline.run.url.full": url,
            # For a pull request, the second is `7/merge`.
            "vcs.ref.head.name": env.get("GITHUB_HEAD_REF") or env.get("GITHUB_REF_NAME"),
            "vcs.ref.head.revision": env.get("GITHUB_SHA"),
        }
    if env.get("GITLAB_CI") == "true":
        return {
            "vcs.owner.name": env.get("CI_PROJECT_NAMESPACE"),
            "vcs.repository.name": env.get("CI_PROJECT_NAME"),
            "cicd.pipeline.name": env.get("CI_PIPELINE_NAME"),
            "cicd.pipeline.task.name": env.get("CI_JOB_NAME"),
            "cicd.pipeline.run.id": env.get("CI_PIPELINE_ID"),
            "cicd.pipeline.run.url.full": env.get("CI_PIPELINE_URL"),
            "cicd.pipeline.task.run.id": env.get("CI_JOB_ID"),
            "vcs.ref.head.name": env.get("CI_COMMIT_REF_NAME"),
            "vcs.ref.head.revision": env.get("CI_COMMIT_SHA"),
        }
    return {}
