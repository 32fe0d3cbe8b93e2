"""Projects and branches, in repositories that Git itself has made."""

import itertools
import os
import shutil
import subprocess
from datetime import datetime, timedelta

import pytest

import agent_spend
from agent_spend.plugin import SendInfo
from harness.toolchain import Missing
from tests.exported import restart
from tests.report.books import request, run_send
from tests.watch.conftest import box, session  # noqa: F401
from tests.watch.support import once


@pytest.fixture(autouse=True)
def _has_git():
    if not shutil.which("git"):
        raise Missing("git is not installed")


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    return tmp_path


def git(folder, *args):
    folder.mkdir(parents=True, exist_ok=True)
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *who, *args], cwd=folder, env=env, check=True, capture_output=True)


def repository(folder):
    git(folder, "init", "--initial-branch=main")
    git(folder, "commit", "--allow-empty", "--message=first")
    return folder


@pytest.fixture
def checkout_of(exported, document):
    """Gives the project and the branch that `report` shows for a send in a folder."""
    sessions = map(str, itertools.count())

    def find(folder, began=None):
        session_id = next(sessions)
        run_send(SendInfo(project=folder), request(1), session_id=session_id, began=began)
        [row] = document("--by", "branch", "--where", f"session={session_id}")["rows"]
        return row["project"], row["branch"]

    return find


def test_subfolders_and_worktrees_belong_to_their_repository(home, checkout_of):
    api = repository(home / "work/api")
    (api / "src/deep").mkdir(parents=True)
    git(api, "worktree", "add", "-b", "fix/login", str(home / "elsewhere"))
    assert checkout_of(str(api / "src/deep")) == ("~/work/api", "main")
    assert checkout_of(str(home / "elsewhere")) == ("~/work/api", "fix/login")
    assert checkout_of(str(api / ".worktrees/deleted")) == ("~/work/api", None)


def test_the_worktrees_of_a_bare_repository_belong_to_it(home, checkout_of):
    git(home, "clone", "--bare", str(repository(home / "source")), "api.git")
    git(home / "api.git", "worktree", "add", str(home / "one"), "main")
    assert checkout_of(str(home / "one")) == ("~/api", "main")


def test_two_repositories_of_one_name_stay_apart(home, checkout_of, exported, monkeypatch):
    one, other = (checkout_of(str(repository(home / it / "api")))[0] for it in ("work", "play"))
    monkeypatch.chdir(home / "work/api")
    monkeypatch.setenv("AGENT_SPEND_LABELS", "repo={project}")
    restart()
    run_send(request(1))
    assert (one, other, exported.values("repo")[-1]) == ("~/work/api", "~/play/api", "api")


def test_a_branch_is_known_only_since_it_was_switched_to(home, checkout_of, monkeypatch):
    monkeypatch.chdir(repository(home / "api"))
    assert checkout_of(".")[1] == "main"
    git(home / "api", "switch", "--create", "next")
    assert checkout_of(".")[1] == "next"
    assert checkout_of(".", began=str(datetime.now() - timedelta(minutes=1)))[1] is None
    git(home / "api", "switch", "--detach")
    assert checkout_of(".") == ("~/api", None)


def test_any_other_folder_is_its_own_project(home, checkout_of):
    assert checkout_of(str(home / "notes")) == ("~/notes", None)


@pytest.mark.slow
def test_a_folder_of_another_system_has_its_last_part_as_its_name(box, sink, session):  # noqa: F811
    once(box, sink)
    session().turn(1, cwd="Q:\\code\\api\\")
    once(box, sink, AGENT_SPEND_LABELS="repo={project}")
    assert [span.attributes["repo"] for span in sink.sends] == ["api"]


def test_a_send_with_no_usable_folder_has_no_project(home, checkout_of, monkeypatch):
    (gone := home / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert checkout_of(None) == checkout_of("") == checkout_of("/a\0b") == (None, None)


def test_a_send_belongs_to_its_process_folder_unless_its_runtime_names_another(
    home, exported, document, monkeypatch
):
    monkeypatch.chdir(repository(home / "api"))
    with agent_spend.send("acme") as send:
        send.report(agent_spend.Usage(cost_usd=4))
    git(home / "api", "switch", "--create", "next")
    run_send(request(2))
    run_send(SendInfo(project=str(home / "notes")), request(1))
    rows = document("--by", "branch")["rows"]
    assert [(it["project"], it["branch"], it["cost_usd"]) for it in rows] == [
        ("~/api", "main", 4),
        ("~/api", "next", 2),
        ("~/notes", None, 1),
    ]
    assert document("--where", "project=~/api")["total"]["cost_usd"] == 6
