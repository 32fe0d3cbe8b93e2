"""`--ci` and `--summary`, and the workflow of docs/ci.md."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from harness.programs import actionlint
from harness.sandbox import Sandbox
from tests.run.runner import COST, SPEND, metered, until

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/ci.md").read_text()
WORKFLOW = re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1]

GITHUB = {
    "GITHUB_ACTIONS": "true",
    "GITHUB_SERVER_URL": "https://github.example",
    "GITHUB_REPOSITORY": "acme/shop",
    "GITHUB_WORKFLOW": "Review",
    "GITHUB_JOB": "review",
    "GITHUB_RUN_ID": "990011",
    "GITHUB_HEAD_REF": "fix-cart",
    "GITHUB_REF_NAME": "7/merge",
    "GITHUB_SHA": "c0ffee",
}
GITLAB = {
    "GITLAB_CI": "true",
    "CI_PROJECT_NAMESPACE": "acme/web",
    "CI_PROJECT_NAME": "shop",
    "CI_PIPELINE_NAME": "",
    "CI_JOB_NAME": "review 1/2",
    "CI_PIPELINE_ID": "990011",
    "CI_PIPELINE_URL": "https://gitlab.example/acme/web/shop/-/pipelines/990011",
    "CI_JOB_ID": "770022",
    "CI_COMMIT_REF_NAME": "fix-cart",
    "CI_COMMIT_SHA": "c0ffee",
}
RUN = {
    "cicd.pipeline.run.id": "990011",
    "vcs.ref.head.name": "fix-cart",
    "vcs.ref.head.revision": "c0ffee",
}


def of_ci(attributes):
    return {name: v for name, v in attributes.items() if name.startswith(("cicd.", "vcs."))}


def check_export(sink, labels, ids):
    assert [of_ci(span.attributes) for span in sink.spans] == [labels | ids] * len(sink.spans)
    costs = sink.points("agent_spend.cost")
    assert costs
    assert [of_ci(point.attributes) for point in costs] == [labels] * len(costs)
    metrics = b"".join(sink.requests["metrics"])
    assert [name for name in ids if name.encode() in metrics] == []


@pytest.mark.stack
def test_actionlint_accepts_the_manuals_workflow_and_the_projects_own(tmp_path):
    (tmp_path / "review.yaml").write_text(WORKFLOW)
    workflows = ["review.yaml", ROOT / ".github/workflows/test.yml"]
    done = subprocess.run([actionlint(), *workflows], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.live
def test_the_workflows_command_gives_the_bill_to_the_job_and_to_the_collector(sink):
    command = shlex.split(yaml.safe_load(WORKFLOW)["jobs"]["review"]["steps"][-1]["run"])
    with Sandbox("claude") as box:
        page = box.home / "summary.md"
        done = box.run(command, **sink.env(), **GITHUB, GITHUB_STEP_SUMMARY=str(page))
        bill, markdown = box.provider.billed_usd(), page.read_text()
    assert (done.returncode, json.loads(done.stdout)["type"]) == (0, "result")
    said = re.fullmatch(r"agent-spend: claude cost \$(\S+) in 1 send\.\n", done.stderr)
    assert float(said[1]) == pytest.approx(bill, abs=5e-7)
    assert re.search(rf"^\| claude-haiku-4-5\S* \| \\\${said[1]} \|$", markdown, re.MULTILINE)
    assert sink.total("agent_spend.cost") == pytest.approx(bill)
    labels = {
        "vcs.owner.name": "acme",
        "vcs.repository.name": "shop",
        "cicd.pipeline.name": "Review",
        "cicd.pipeline.task.name": "review",
    }
    url = "https://github.example/acme/shop/actions/runs/990011"
    check_export(sink, labels, RUN | {"cicd.pipeline.run.url.full": url})


def test_gitlabs_job_is_on_the_send_and_its_phase_and_a_label_wins(run, sink):
    command = metered(SPEND, "--ci", "--phase=fix", "--label=vcs.repository.name=store")
    assert run.finish(command, **sink.env(), **GITLAB)[::2] == (0, "")
    labels = {
        "vcs.owner.name": "acme/web",
        "vcs.repository.name": "store",
        "cicd.pipeline.task.name": "review 1/2",
    }
    ids = {
        "cicd.pipeline.run.url.full": GITLAB["CI_PIPELINE_URL"],
        "cicd.pipeline.task.run.id": "770022",
    }
    assert len(sink.spans) == 2
    check_export(sink, labels, RUN | ids)


@pytest.mark.slow
def test_nothing_is_added_without_the_switch_or_outside_ci(run, sink):
    assert run.finish(metered(SPEND), **sink.env(), **GITHUB)[::2] == (0, "")
    code, _, stderr = run.finish(metered(SPEND, "--ci"), **sink.env())
    assert (code, "--ci adds nothing" in stderr) == (0, True)
    assert len(sink.sends) == 2
    check_export(sink, {}, {})


@pytest.mark.slow
def test_a_budget_on_the_repository_refuses_its_next_job(run):
    env = GITHUB | {"AGENT_SPEND_BUDGETS": "vcs.repository.name=0.25/month"}
    jobs = [env, env, env | {"GITHUB_REPOSITORY": "acme/blog"}]
    assert [run.finish(metered(SPEND, "--ci"), **job)[0] for job in jobs] == [0, 77, 0]


@pytest.mark.slow
def test_a_recovered_send_is_in_neither_the_run_nor_the_summary_of_its_finder(run, sink):
    def open_costs():
        status = json.loads(run.finish(["agent-spend", "status", "--json"])[1])
        return [send["cost_usd"] for send in status["open_sends"]]

    env = sink.env() | GITHUB
    killed = run.start(metered(f"{SPEND}; time.sleep(600)", "--ci"), **env)
    until(lambda: open_costs() == [0.25])
    killed.kill()
    killed.wait()
    spend = """print('{"session": "s2", "cost": 1}', flush=True); sys.stdin.read()"""
    env |= {"GITHUB_RUN_ID": "2", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    finder = run.start(metered(spend, "--ci", "--summary"), **env)
    sink.wait_for(lambda: sink.sends)
    assert finder.communicate()[1] == b"agent-spend: acme cost $1.00 in 1 send.\n"
    runs = {s.attributes[COST]: s.attributes.get("cicd.pipeline.run.id") for s in sink.sends}
    assert runs == {0.25: GITHUB["GITHUB_RUN_ID"], 1: "2"}


@pytest.mark.parametrize(
    ("code", "status", "said"),
    [
        (f"{SPEND}; {SPEND}; sys.exit(3)", 3, "$0.50 in 1 send."),
        (
            f"{SPEND}; os.kill(os.getpid(), 9)",
            -9,
            "at least $0.25 in 1 send. Unmetered: 1 (no_result).",
        ),
        ("pass", 0, "an unknown amount in 1 send. Unmetered: 1 (no_usage)."),
    ],
)
def test_the_summary_needs_no_collector_and_says_what_it_does_not_know(run, code, status, said):
    done = run.finish(metered(code, "--summary"), OTEL_SDK_DISABLED="true")
    assert done[::2] == (status, f"agent-spend: acme cost {said}\n")
    assert b"agent-spend" not in done[1]


def test_the_summary_adds_up_a_conversation(run):
    command = metered("sys.stdout.writelines(sys.stdin)", "--summary", runtime="toy")
    stderr = run.finish(command, b'{"prompt": "hi", "cost": 0.25}\n' * 3)[2]
    assert stderr == "agent-spend: toy cost $0.75 in 3 sends.\n"


def test_the_summary_does_not_call_a_guess_a_lower_bound(run):
    command = metered("sys.stdout.writelines(sys.stdin)", "--summary", runtime="toy")
    line = b'{"prompt": "hi", "cost": 0.25, "usage": {"cost_source": "guessed"}}\n'
    assert run.finish(command, line)[2].startswith("agent-spend: toy cost about $0.25 in 1 send.")


def test_markdown_is_appended_and_a_name_stays_text(run):
    page = run.box.home / "summary.md"
    page.write_text("| earlier | table |")
    command = metered(SPEND, "--summary", "--phase=<b>[x](y)|*é*")
    run.finish(command, GITHUB_STEP_SUMMARY=str(page))
    assert page.read_text().splitlines() == [
        "| earlier | table |",
        "",
        r"**agent-spend:** \<b\>\[x\](y)\|\*é\* (acme) cost \$0.25 in 1 send.",
        "",
        "| Model | Cost |",
        "|---|--:|",
        r"| unknown | \$0.25 |",
    ]


def test_a_summary_file_that_cannot_be_written_fails_nothing(run, sink):
    env = sink.env() | {"GITHUB_STEP_SUMMARY": str(run.box.home)}
    code, _, stderr = run.finish(metered(SPEND, "--summary"), **env)
    assert (code, sink.total("agent_spend.cost")) == (0, 0.25)
    assert stderr.splitlines() == [
        "agent-spend: acme cost $0.25 in 1 send.",
        "agent-spend: cannot write to GITHUB_STEP_SUMMARY: Is a directory",
    ]
