"""The real CLIs with the hooks that `setup hooks` installs, and no watcher."""

import json
from itertools import accumulate
from subprocess import PIPE

import pytest

from harness import toolchain
from harness.sandbox import Sandbox
from harness.terminal import Terminal
from tests.claude.test_watch import onboard
from tests.run.runner import until
from tests.watch.support import report

pytestmark = pytest.mark.live

SCRIPT = "script: say", "script: " + "tool " * 9
PLAY = "play answer", "play " + "tool " * 9
AGENTS = {
    "claude": (["claude", "--allowedTools=Bash", "-p"], SCRIPT),
    "codex": (["codex", "exec", "--skip-git-repo-check", "--dangerously-bypass-hook-trust"], PLAY),
    "copilot": (["copilot", "--allow-all-tools", "-p"], PLAY),
    "gemini": (["gemini", "--yolo", "--model", "gemini-3.1-pro-preview", "-p"], SCRIPT),
    "opencode": (["opencode", "run", "--title", "t"], PLAY),
}


def set_up(box, **env):
    box.env.pop("OPENCODE_PURE", None)  # it turns plugins off
    done = box.run(["agent-spend", "setup", "hooks", box.runtime], **env)
    assert done.returncode == 0, done.stderr


def paid(box):
    """The requests of the conversation. No session file has the others while the turn runs."""
    bill = (it for it in box.provider.bill() if it["completed"])
    return [it["usd"] for it in bill if it.get("step") != "side-call" and it.get("move") != "aside"]


def recorded(box):
    return report(box)["total"]["cost_usd"] or 0


def after_crossing(box, limit):
    return sum(total >= limit for total in accumulate(paid(box))) - 1


@pytest.mark.parametrize(
    ("agent", "version"), [*((name, None) for name in AGENTS), ("opencode", toolchain.OPENCODE_2)]
)
def test_a_loop_is_stopped_and_the_next_prompt_is_refused(agent, version):
    cli, (short, loop) = AGENTS[agent]
    with Sandbox(agent, version) as box:
        set_up(box)
        done = box.run([*cli, short])
        assert done.returncode == 0, done.stderr
        until(lambda: recorded(box) >= sum(paid(box)) * 0.999)
        limit = round(sum(paid(box)) * 2.5, 6)
        set_up(box, AGENT_SPEND_BUDGETS=f"total={limit:f}/month stop")

        box.run([*cli, loop])
        if agent == "codex":
            assert len(paid(box)) == 11
        else:
            assert after_crossing(box, limit) in (0, 1), paid(box)

        requests = len(box.provider.bill())
        done = box.run([*cli, short])
        assert len(box.provider.bill()) == requests
        if agent != "codex":
            assert "is used up" in done.stdout + done.stderr
        until(lambda: recorded(box) >= sum(paid(box)) * 0.999)
        assert recorded(box) <= box.provider.billed_usd() + 1e-9


def test_a_subagents_loop_is_stopped_and_so_is_its_parent():
    with Sandbox("claude") as box:
        set_up(box, AGENT_SPEND_BUDGETS="session=0.03 stop")
        box.run([*AGENTS["claude"][0], "script: agent:" + "+".join(["long"] * 9) + " tool tool"])
        assert after_crossing(box, 0.03) in (0, 1), paid(box)


def test_claudes_terminal_ui_is_stopped_shows_why_and_stays_usable():
    with Sandbox("claude") as box:
        onboard(box)
        set_up(box, AGENT_SPEND_BUDGETS="session=0.02 stop")
        with Terminal(box, ["claude", "--allowedTools=Bash"]) as screen:
            screen.wait_for("session=$0.02: $0.02 left")
            screen.enter("script: " + "long " * 9)
            screen.wait_for("agent-spend: the budget of $0.02")
            until(lambda: screen.text.count("usedup") > 1)  # the status line says so too
            assert after_crossing(box, 0.02) in (0, 1), paid(box)

            before = paid(box)
            screen.enter("script: say")
            screen.wait_for("is used up")
            assert paid(box) == before

            screen.enter("/clear")
            screen.wait_for("left")
            screen.enter("script: say")
            until(lambda: paid(box) != before)
        status = json.loads(box.run(["agent-spend", "status", "--json"]).stdout)
        assert {"runtime": "claude", "enforces": "stop", "why_not": None} in status["hooks"]


def test_status_knows_whether_codex_trusts_the_hooks():
    def enforces():
        return json.loads(box.run(["agent-spend", "status", "--json"]).stdout)["hooks"][0][
            "enforces"
        ]

    def ask(method, **params):
        print(
            json.dumps({"id": 1, "method": method, "params": params}), file=server.stdin, flush=True
        )
        return next(it for it in map(json.loads, server.stdout) if "id" in it)["result"]

    with Sandbox("codex") as box:
        set_up(box, AGENT_SPEND_BUDGETS="total=0/day stop")
        assert enforces() == "nothing"
        server = box.popen(["codex", "app-server"], stdin=PIPE)
        ask("initialize", clientInfo={"name": "test", "version": "1"})
        hooks = ask("hooks/list", cwds=[str(box.cwd)])["data"][0]["hooks"]
        trust = {it["key"]: {"trusted_hash": it["currentHash"]} for it in hooks}
        ask("config/value/write", keyPath="hooks.state", value=trust, mergeStrategy="upsert")
        assert enforces() == "refuse"
        box.run(["codex", "exec", "--skip-git-repo-check", "play answer"]).check_returncode()
        assert box.provider.bill() == []
