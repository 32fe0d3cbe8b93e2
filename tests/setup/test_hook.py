"""The installed hook and status line, run as an agent runs them, on made-up session files."""

import json
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from harness.sandbox import Sandbox
from tests.claude import written
from tests.run.runner import until
from tests.watch.support import report

pytestmark = pytest.mark.slow


class Agent:
    """Spends $0.10 with each request."""

    def __init__(self, box, budgets, **env):
        self.box, self.tokens = box, 99_500
        done = box.run(["agent-spend", "setup", "hooks", "claude"], AGENT_SPEND_BUDGETS=budgets)
        assert done.returncode == 0, done.stderr
        self.settings, self.env = json.loads((box.home / ".claude/settings.json").read_text()), env
        self.session = written.Session(box.home / ".claude", str(box.cwd), entrypoint="cli")
        self.event = {"session_id": self.session.id, "cwd": str(box.cwd)}

    def run(self, entry, event):
        done = self.box.run(["sh", "-c", entry["command"]], input=json.dumps(event), **self.env)
        assert done.returncode == 0
        return done.stdout

    def hook(self, name):
        return json.loads(self.run(self.settings["hooks"][name][0]["hooks"][0], self.event) or "{}")

    def status_line(self, usd):
        event = {"cost": {"total_cost_usd": usd}, "transcript_path": str(self.session.path)}
        return self.run(self.settings["statusLine"], self.event | event)

    def loop(self, most):
        """Returns how many requests were made."""
        if self.hook("UserPromptSubmit"):
            return 0
        self.session.prompt()
        for count in range(1, most + 1):
            self.tokens += 1
            self.session.reply(self.tokens, "tool_use")
            self.session.tool_result()
            if self.hook("PostToolBatch"):
                return count
        return most


@pytest.fixture
def box():
    with Sandbox() as made:
        yield made


@pytest.mark.parametrize(
    ("budgets", "requests", "refused"),
    [
        ("session=0.15 stop", (2, 3), True),
        ("send=0.15", (2, 3), False),
        ("total=0.15/month", (4,), True),
        ("total=0.15/month warn-only", (4,), False),
    ],
)
def test_what_each_kind_of_budget_does(box, budgets, requests, refused):
    agent = Agent(box, budgets)
    assert agent.loop(4) in requests
    assert agent.hook("Stop") == {}
    assert bool(agent.hook("UserPromptSubmit")) == refused


def test_a_session_keeps_the_labels_of_its_own_shell(box):
    agent = Agent(box, "repo=0.15/month stop", AGENT_SPEND_LABELS="repo={project}")
    assert agent.loop(4) in (2, 3)
    assert "repo='project' is used up" in agent.hook("UserPromptSubmit")["reason"]
    agent.env = {"AGENT_SPEND_LABELS": "repo=other"}
    assert agent.hook("UserPromptSubmit") == {}


@pytest.mark.parametrize("option", ["", "fail-closed"])
def test_with_a_damaged_ledger_the_agent_goes_on_unless_the_budget_fails_closed(box, option):
    (box.cwd / "ledger").write_bytes(b"not a database" * 100)
    agent = Agent(box, f"total=5/day stop {option}", AGENT_SPEND_LEDGER=str(box.cwd / "ledger"))
    assert ("cannot be checked" in str(agent.hook("UserPromptSubmit"))) == bool(option)
    assert agent.status_line(0.25) == "session $0.25 | the ledger cannot be read\n"


def test_the_agent_goes_on_after_agent_spend_is_uninstalled(box):
    agent = Agent(box, "total=0/day")
    assert agent.hook("UserPromptSubmit")["decision"] == "block"
    agent.settings = json.loads(json.dumps(agent.settings).replace('"/', '"/gone/'))
    assert agent.hook("UserPromptSubmit") == {}


def test_the_status_line_has_the_local_day_and_the_nearest_budget(box, monkeypatch):
    hours = (12 - time.gmtime().tm_hour + 12) % 24 - 12  # so that it is about noon there
    zone = timezone(timedelta(hours=hours, minutes=30 if hours >= 0 else -30))
    agent = Agent(box, "total=100/month, session=1", TZ=f"XYZ{'-' * (hours >= 0)}{abs(hours)}:30")
    midnight = datetime.now(zone).replace(hour=0, minute=0).astimezone(UTC)
    for minutes, tokens in (-5, 199_500), (5, 99_500):
        at = (midnight + timedelta(minutes=minutes)).isoformat()
        monkeypatch.setattr(written, "_now", lambda at=at: at)
        agent.session.prompt()
        agent.session.reply(tokens)
    agent.status_line(0.3)
    until(lambda: report(box)["total"]["cost_usd"] == pytest.approx(0.3))
    assert agent.status_line(0.3) == "session $0.30 | today $0.10 | session=$1.00: $0.70 left\n"


def test_status_shows_what_is_enforced(box):
    def enforced(**env):
        found = json.loads(box.run(["agent-spend", "status", "--json"], **env).stdout)["hooks"]
        return {it["runtime"]: it["enforces"] for it in found}

    for folder in ".claude", ".codex":
        (box.home / folder).mkdir()
    box.env["PATH"] = box.env["PATH"].removesuffix(":/usr/bin:/bin")
    budget = {"AGENT_SPEND_BUDGETS": "total=5/day stop"}
    assert enforced() == {}
    assert "nothing is enforced" in box.run(["agent-spend", "status"], **budget).stdout
    box.run(["agent-spend", "setup", "hooks"], **budget)
    assert enforced() == {"claude": "stop", "codex": "nothing"}
    assert enforced(AGENT_SPEND_BUDGETS="total=5/day")["claude"] == "refuse"
    assert enforced(AGENT_SPEND_LEDGER="memory")["claude"] == "nothing"
    (box.cwd / ".claude").mkdir()
    (box.cwd / ".claude/settings.json").write_text('{"disableAllHooks": true}')
    assert enforced()["claude"] == "nothing"
