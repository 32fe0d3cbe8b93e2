"""The command as a process: its JSON, and a system without POSIX modules."""

import json
import sys

import pytest

from harness.sandbox import Sandbox
from tests.command import RUN_COMMAND

pytestmark = pytest.mark.slow


@pytest.fixture
def box():
    with Sandbox() as made:
        yield made


@pytest.mark.parametrize(("labels", "problems"), [("team=\x1b検索", 0), ("team", 1)])
def test_json_has_the_findings_and_the_status_of_the_text(box, sink, labels, problems):
    env = sink.env() | {"AGENT_SPEND_LABELS": labels, "AGENT_SPEND_DISABLE": "clients"}
    text = box.run(["agent-spend", "doctor"], **env)
    data = box.run(["agent-spend", "doctor", "--json"], **env)
    document = json.loads(data.stdout)
    assert data.returncode == text.returncode == document["problems"] == problems
    heads = [line.split()[:2] for line in text.stdout.splitlines()[:-2] if line[0] != " "]
    assert [[it["level"], it["subject"]] for it in document["findings"]] == heads
    assert document["warnings"] == [level for level, _ in heads].count("warning")
    [found] = [it for it in document["findings"] if it["subject"] == "labels"]
    assert (labels in found["text"], found["remedy"] is not None) == (True, bool(problems))


def test_an_sdk_that_prints_does_not_spoil_the_json(box, sink):
    (box.cwd / "claude_agent_sdk.py").write_text("print('Welcome')")
    done = box.run(["agent-spend", "doctor", "--json"], PYTHONPATH=str(box.cwd), **sink.env())
    assert (bool(json.loads(done.stdout)["findings"]), done.stderr) == (True, "Welcome\n")


def test_the_export_is_checked_where_there_is_no_fcntl(box, sink):
    program = f"import sys; sys.modules['fcntl'] = None; {RUN_COMMAND}"
    done = box.run([sys.executable, "-c", program, "doctor", "--json"], **sink.env())
    findings = json.loads(done.stdout)["findings"]
    assert not [it for it in findings if "could not run" in it["text"]]
    assert [it["level"] for it in findings if it["subject"] in ("traces", "metrics")] == ["ok"] * 2
