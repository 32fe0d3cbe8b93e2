"""The settings file, as people save it, and the fields in AGENT_SPEND_LABELS."""

import json

import pytest

import agent_spend
from harness.sandbox import Sandbox
from tests.exported import restart

CLEAN = "AGENT_SPEND_BUDGETS=total=5/day stop, session=1\nAGENT_SPEND_LABELS=team=café\n"


@pytest.fixture
def box():
    with Sandbox() as made:
        yield made


@pytest.fixture
def file(box):
    (box.home / ".config/agent-spend").mkdir(parents=True)
    return box.home / ".config/agent-spend/settings.env"


def budgets(box, **env):
    done = box.run(["agent-spend", "status", "--json"], **env)
    return [it["budget"] for it in json.loads(done.stdout)["budgets"]], done.stderr


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        b'# mine\n\n  export agent_spend_budgets = "total=5/day stop, session=1"  # for now',
    ],
)
def test_it_is_read_however_it_was_saved(box, file, content):
    file.write_bytes(content)
    assert budgets(box) == (["total=$5.00/day", "session=$1.00"], "")


def test_it_is_read_in_an_ascii_locale(box, file):
    file.write_text(CLEAN)
    assert len(budgets(box, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")[0]) == 2


def test_a_variable_wins_even_when_it_is_empty(box, file):
    file.write_text(CLEAN)
    assert budgets(box, AGENT_SPEND_BUDGETS="session=2") == (["session=$2.00"], "")
    assert budgets(box, AGENT_SPEND_BUDGETS="") == ([], "")


def test_a_mistake_is_named_by_its_line_and_never_quoted(box, file):
    file.write_text(f"AGENT_SPEND_WEBHOOK: https://example.com/secret\n{CLEAN}")
    found, said = budgets(box)
    assert (len(found), "line 1" in said, "secret" in said) == (2, True, False)
    file.write_text(CLEAN, "cp1252")
    assert "save it as UTF-8" in budgets(box)[1]


def test_an_agent_under_run_does_not_get_the_files_secrets(box, file):
    file.write_text("OTEL_EXPORTER_OTLP_HEADERS=key=secret\n")
    done = box.run(["agent-spend", "run", "--runtime", "claude", "--", "env"])
    assert ("HOME=" in done.stdout, "secret" in done.stdout) == (True, False)


def test_labels_take_the_user_the_project_and_the_branch(tmp_path, monkeypatch, request):
    (git := tmp_path / "shop/.git").mkdir(parents=True)
    (git / "HEAD").write_text("ref: refs/heads/fix/a,b\n")
    monkeypatch.chdir(git.parent)
    monkeypatch.setenv("LOGNAME", "ann")
    monkeypatch.setenv("AGENT_SPEND_LABELS", "who={user},where={project}@{branch}")
    restart()
    exported = request.getfixturevalue("exported")
    with agent_spend.send("acme"):
        pass
    attributes = exported.sends[0].attributes
    assert (attributes["who"], attributes["where"]) == ("ann", "shop@fix/a,b")
