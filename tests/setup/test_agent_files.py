"""What `setup hooks` does to the agents' own settings files."""

import json
import random

import pytest

from harness.sandbox import Sandbox

THEIRS = {
    "model": "café",
    "permissions": {"allow": [], "deny": ["Bash(rm:*)"]},
    "statusLine": {"type": "command", "command": "mine.sh"},
    "hooks": {"Stop": [{"hooks": [{"type": "command", "command": "say done"}]}], "PreToolUse": []},
}


@pytest.fixture
def box():
    with Sandbox() as made:
        made.env["PATH"] = made.env["PATH"].removesuffix(":/usr/bin:/bin")
        (made.home / ".claude").mkdir()
        yield made


@pytest.fixture
def file(box):
    return box.home / ".claude/settings.json"


def setup(box, *args, **env):
    return box.run(["agent-spend", "setup", "hooks", *args], **env)


def pretty(document):
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def test_it_warns_of_a_budget_on_a_label_that_no_session_has(box):
    said = setup(box, AGENT_SPEND_BUDGETS="project=20/day stop").stdout
    assert "does not limit sends without the label 'project'" in said
    assert "does not limit" not in setup(box, AGENT_SPEND_LABELS="project={project}").stdout


@pytest.mark.slow
def test_it_keeps_the_persons_settings_says_what_it_did_and_can_be_undone(box, file):
    real = box.home / "dotfiles.json"
    real.write_text(pretty(THEIRS))
    real.chmod(0o640)
    file.symlink_to(real)
    said = setup(box).stdout
    assert f"claude: added hooks to {file}\nclaude: kept your own statusLine\n" in said
    assert "No budget is set" in said
    now = json.loads(real.read_text())
    assert now | {"hooks": 0} == THEIRS | {"hooks": 0}
    assert now["hooks"]["Stop"][0] == THEIRS["hooks"]["Stop"][0]
    assert "hook claude end" in now["hooks"]["Stop"][1]["hooks"][0]["command"]

    now["hooks"]["Stop"].reverse()
    real.write_text(json.dumps(now))
    assert f"{file} is up to date" in setup(box).stdout
    assert real.read_text() == json.dumps(now)

    assert f"took our entries out of {file}" in setup(box, "--remove").stdout
    assert (real.read_text(), real.stat().st_mode & 0o777) == (pretty(THEIRS), 0o640)
    assert file.is_symlink()


@pytest.mark.slow
def test_removing_leaves_no_file_of_any_agent(box):
    agents = ["claude", "codex", "copilot", "gemini", "opencode"]
    state = str(box.cwd)
    said = setup(box, *agents, XDG_STATE_HOME=state).stdout
    assert "added hooks and statusLine" in said
    assert "codex: nothing is enforced yet: start Codex, and trust the hooks" in said
    assert setup(box, XDG_STATE_HOME=state).stdout.count("is up to date") == 6
    assert setup(box, "--remove").stdout.count("deleted") == 6
    assert [path for path in box.home.rglob("*") if path.is_file()] == []
    assert not (box.home / ".gemini/extensions/agent-spend").exists()


@pytest.mark.slow
def test_the_hooks_of_another_installation_are_replaced(box, file):
    setup(box)
    current = file.read_text()
    file.write_text(current.replace('"command": "/', '"command": "/old/'))
    setup(box)
    assert file.read_text() == current


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_on_windows(box, file, encoding):
    file.write_text(pretty(THEIRS), encoding, newline="\r\n")
    setup(box)
    assert json.loads(file.read_bytes())["model"] == "café"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n// mine\n"a": 1}', "line 2"),
        ("[]", "does not hold a JSON object"),
        ('{"hooks": {"Stop": "say done"}}', "an unknown form"),
    ],
)
def test_a_file_that_is_not_understood_is_left_alone(box, file, content, cause):
    file.write_text(content)
    done = setup(box, "claude", "copilot")
    assert (done.returncode, file.read_text()) == (1, content)
    assert cause in done.stderr
    assert "copilot: wrote" in done.stdout


@pytest.mark.parametrize("seed", range(3))
def test_removing_restores_any_settings(box, file, seed):
    dice = random.Random(seed)

    def value(depth):
        parts = [value(depth - 1) for _ in range(dice.randrange(4) if depth else 0)]
        return dice.choice(
            [None, False, 0, "", "é\n", parts, dict(zip("abc", parts, strict=False))]
        )

    hooks = {event: [{"hooks": [value(2)]}] for event in dice.sample(["Stop", "A", "B"], 2)}
    theirs = {"hooks": hooks, **{name: value(3) for name in "uvwxyz"}}
    file.write_text(pretty(theirs))
    assert setup(box).returncode == setup(box, "--remove").returncode == 0
    assert file.read_text() == pretty(theirs)


def test_a_budget_that_cannot_be_read_sets_nothing_up(box, file):
    done = setup(box, AGENT_SPEND_BUDGETS="total=20")
    assert (done.returncode, file.exists()) == (1, False)
    assert "add a period" in done.stderr
