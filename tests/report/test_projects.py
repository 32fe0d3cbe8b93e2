"""Projects and branches, in repositories that Git itself has made."""

import os
import shutil
import subprocess
import time

import pytest

import agent_spend
from agent_spend._base.projects import checkout_of
from agent_spend.plugin import SendInfo
from harness.toolchain import Missing
from tests.report.books import request, run_send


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


def test_subfolders_and_worktrees_belong_to_their_repository(home):
    api = repository(home / "work/api")
    (api / "src/deep").mkdir(parents=True)
    git(api, "worktree", "add", "-b", "fix/login", str(home / "elsewhere"))
    assert checkout_of(str(api / "src/deep")) == ("~/work/api", "main")
    assert checkout_of(str(home / "elsewhere")) == ("~/work/api", "fix/login")
    assert checkout_of(str(api / ".worktrees/deleted")) == ("~/work/api", None)


def test_the_worktrees_of_a_bare_repository_belong_to_it(home):
    git(home, "clone", "--bare", str(repository(home / "source")), "api.git")
    git(home / "api.git", "worktree", "add", str(home / "one"), "main")
    assert checkout_of(str(home / "one")) == ("~/api", "main")


def test_two_repositories_of_one_name_stay_apart(home):
    one, other = (checkout_of(str(repository(home / it / "api"))) for it in ("work", "play"))
    assert (one.project, other.project, one.name) == ("~/work/api", "~/play/api", "api")


def test_a_branch_is_known_only_since_it_was_switched_to(home, monkeypatch):
    monkeypatch.chdir(repository(home / "api"))
    assert checkout_of(".").branch == "main"
    git(home / "api", "switch", "--create", "next")
    assert checkout_of(".", time.time_ns()).branch == "next"
    assert checkout_of(".", time.time_ns() - 60 * 10**9).branch is None
    git(home / "api", "switch", "--detach")
    assert checkout_of(".") == ("~/api", None)


def test_any_other_folder_is_its_own_project(home):
    assert checkout_of(str(home / "notes")) == ("~/notes", None)
    assert checkout_of("Q:\\code\\api\\").name == "api"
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
