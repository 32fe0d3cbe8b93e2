"""A setting as people type it does what was meant, or its mistake is named: in real processes."""

import json
import sys

import pytest

from harness.sandbox import Sandbox
from tests.run.runner import NO_EXPORT, SPEND, Runner, metered

PROGRAM = """
import agent_spend

for _ in range(3):
    with agent_spend.send("claude", session_id="s") as send:
        send.report(agent_spend.Usage(cost_usd=1))
    print("sent")
"""


@pytest.fixture
def cli():
    with Sandbox() as box:
        yield Runner(box)


def settings(budgets, labels):
    return NO_EXPORT | {"AGENT_SPEND_BUDGETS": budgets, "AGENT_SPEND_LABELS": labels}


def program(cli, env):
    """How many of its three sends went through, and its stderr."""
    done = cli.box.run([sys.executable, "-c", PROGRAM], AGENT_SPEND_LEDGER="memory", **env)
    return done.stdout.count("sent"), done.stderr


def doctor(cli, env):
    """What it finds wrong with the two settings."""
    findings = json.loads(cli.box.run(["agent-spend", "doctor", "--json"], **env).stdout)[
        "findings"
    ]
    ours = [it for it in findings if it["subject"] in ("budgets", "labels")]
    return [(it["level"], it["text"]) for it in ours if it["level"] != "ok"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budgets", "labels"),
    [
        ('team:"search"=0.25/month', "team=search"),
        ('"team:search=0.25/month"', '"team=search"'),
        ("team:search=0.25/month", "env=prod team='search'"),
    ],
)
def test_it_limits_what_was_meant(cli, budgets, labels):
    env = settings(budgets, labels)
    sent, stderr = program(cli, env)
    assert (sent, "team='search' is used up" in stderr) == (1, True)
    assert [cli.finish(metered(SPEND), **env)[0] for _ in range(2)] == [0, 77]
    assert doctor(cli, env) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budgets", "labels", "cause", "sends", "status"),
    [
        ("tema=1/day", "team=search", "did you mean 'team'?", 3, 0),
        ("Team=1/day", "team=search", "did you mean 'team'?", 3, 0),
        ("team:Search=1/day", "team=search", "must match exactly", 3, 0),
        ("runtime:claude=1/day", "team=search", "runtime is not a label", 3, 0),
        ("session=0,500", "team=search", "write cents with a point", 3, 77),
        ("session=1.5, team=ten/day", "team=search", "'team=ten/day'", 2, 77),
        ("team=ten/day, session=1.5 fail-closed", "team=search", "'team=ten/day'", 2, 77),
        ("team=1/month", "team=search,prod", "'prod' is not a label", 1, 0),
    ],
)
def test_the_cause_is_named_once_and_the_rest_holds(cli, budgets, labels, cause, sends, status):
    env = settings(budgets, labels)
    sent, stderr = program(cli, env)
    assert (sent, stderr.count(cause)) == (sends, 1)
    code, _, stderr = cli.finish(metered(SPEND), **env)
    assert (code, stderr.count(cause)) == (status, 1)
    [(level, text)] = doctor(cli, env)
    assert (level, cause in text) == ("problem", True)
