"""Reads the options of `run`, and the variables that `--ci` stands for."""

import argparse
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from agent_spend._base.labels import check_label, check_name, parse_options, read_labels
from agent_spend._cli.options import Once
from agent_spend._contract.runtime import Plan, Runtime
from agent_spend._engine.preflight import configured_rules, preflight
from agent_spend._sources.registry import find_runtime

if TYPE_CHECKING:
    from agent_spend._model.budgets import Rule


class CiJob(NamedTuple):
    """Describes a CI job, under OpenTelemetry's CI/CD and VCS names."""

    labels: dict[str, str]
    """These stay the same from run to run."""
    run: dict[str, str]
    """These are for spans only. On a metric, each value would be a new series."""


class Options(NamedTuple):
    command: list[str]
    runtime: Runtime
    labels: dict[str, str]
    phase: str | None
    limit: "Rule | None"
    """What `--max-cost` gave."""
    ci: CiJob | None
    """Its labels are among `labels` already."""
    summary: bool

    @property
    def is_wrapper(self) -> bool:
        """The command is not the agent itself, but something like `sh -c` or `docker run`."""
        name = re.split(r"[/\\]", self.command[0])[-1].lower()
        return name.removesuffix(".exe").removesuffix(".cmd") not in self.runtime.commands

    def refusal(self, plan: Plan | None) -> str | None:
        """Returns why a budget forbids another send, if one does."""
        return preflight(self.runtime.name, plan.session_id if plan else None, self.labels)

    def stopping_budgets(self) -> "list[Rule]":
        """Returns the budgets of the environment that would stop this command's sends."""
        labels = read_labels(os.environ.get("AGENT_SPEND_LABELS", ""))[0] | self.labels
        return [
            rule
            for rule in configured_rules()
            if rule.stop
            and (
                rule.kind != "label"
                or (rule.key in labels and rule.value in (None, labels[rule.key]))
            )
        ]


def parse(argv: list[str]) -> Options:
    """Reads the command line, and exits with a message if it is wrong."""
    parser = argparse.ArgumentParser(
        prog="agent-spend run",
        usage="%(prog)s [--runtime NAME] [--label NAME=VALUE] [--phase NAME] [--max-cost USD]"
        " [--ci] [--summary] -- COMMAND...",
        description="Run an agent's CLI unchanged, record what it spends, and export that to the"
        " collector that the OTEL_* variables name.",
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
    add(
        "--label",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="add a label to the spend; may be repeated",
    )
    add("--phase", action=Once, metavar="NAME", help="group the spend under a phase of this name")
    add(
        "--max-cost",
        action=Once,
        metavar="USD",
        help="stop the agent when one send has cost this much",
    )
    add("--ci", action="store_true", help="label the spend with the GitHub or GitLab CI job")
    add("--summary", action="store_true", help="print the cost when COMMAND ends")
    add("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="the CLI and its arguments")
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        parser.error("give a command, such as: -- claude -p Hi --output-format json")
    ci = _ci_job(os.environ) if options.ci else None
    try:
        return Options(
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


def _ci_job(env: Mapping[str, str]) -> CiJob:
    """Reads a job's variables. The result is empty outside GitHub Actions and GitLab CI."""
    if env.get("GITHUB_ACTIONS") == "true":
        return _github(env)
    if env.get("GITLAB_CI") == "true":
        return _gitlab(env)
    return CiJob({}, {})


def _github(env: Mapping[str, str]) -> CiJob:
    server, path, run = map(env.get, ["GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID"])
    owner, _, name = (path or "").rpartition("/")
    labels = {
        "vcs.owner.name": owner,
        "vcs.repository.name": name,
        "cicd.pipeline.name": env.get("GITHUB_WORKFLOW"),
        "cicd.pipeline.task.name": env.get("GITHUB_JOB"),
    }
    ids = {
        "cicd.pipeline.run.id": run,
        "cicd.pipeline.run.url.full": server
        and path
        and run
        and f"{server}/{path}/actions/runs/{run}",
        # For a pull request, the second is `7/merge`.
        "vcs.ref.head.name": env.get("GITHUB_HEAD_REF") or env.get("GITHUB_REF_NAME"),
        "vcs.ref.head.revision": env.get("GITHUB_SHA"),
    }
    return CiJob(_known(labels), _known(ids))


def _gitlab(env: Mapping[str, str]) -> CiJob:
    labels = {
        "vcs.owner.name": env.get("CI_PROJECT_NAMESPACE"),
        "vcs.repository.name": env.get("CI_PROJECT_NAME"),
        "cicd.pipeline.name": env.get("CI_PIPELINE_NAME"),
        "cicd.pipeline.task.name": env.get("CI_JOB_NAME"),
    }
    ids = {
        "cicd.pipeline.run.id": env.get("CI_PIPELINE_ID"),
        "cicd.pipeline.run.url.full": env.get("CI_PIPELINE_URL"),
        "cicd.pipeline.task.run.id": env.get("CI_JOB_ID"),
        "vcs.ref.head.name": env.get("CI_COMMIT_REF_NAME"),
        "vcs.ref.head.revision": env.get("CI_COMMIT_SHA"),
    }
    return CiJob(_known(labels), _known(ids))


def _known(values: Mapping[str, str | None]) -> dict[str, str]:
    return {name: check_label(name, value) for name, value in values.items() if value}
