"""Which part of a command line is the agent's, and which commands are no send."""

import shlex

import pytest

import agent_spend
from agent_spend.plugin import Launch
from harness.sandbox import Sandbox


@pytest.mark.parametrize(
    ("command", "own"),
    [
        ("claude -p claude", "claude -p claude"),
        ("docker run -p 80:80 -c 2 --name claude image claude -p Hi", "claude -p Hi"),
        ("sudo -u claude /opt/claude -p claude", "/opt/claude -p claude"),
        ("docker run -c 2 acme/claude:2 -p Hi", "acme/claude:2 -p Hi"),
        ("npx -y @anthropic-ai/claude-code@latest -p Hi", "@anthropic-ai/claude-code@latest -p Hi"),
        ("""sh -c 'cd x && claude -p "a | b" | jq -c .'""", "claude -p 'a | b'"),
        ("""bash -lc 'claude --version; claude -p Hi>out'""", "claude -p Hi"),
        ("""sh -c 'exec claude -c "$@"' claude -p Hi""", "claude -c -p Hi"),
        ("env A=1 claude -p 'run claude -c for me'", "claude -p 'run claude -c for me'"),
        ("""./agent.sh -p "ask claude, it's easy" """, None),
        ("./agent.sh -p 'ask claude about it'", None),
        ("docker run -c 2 image", None),
    ],
)
def test_the_agents_own_command(command, own):
    found = Launch(shlex.split(command), {}, ".", 0).unwrapped("claude")
    assert (found and found.args) == (own and shlex.split(own))


@pytest.mark.parametrize(
    ("command", "sends"),
    [
        ("claude -v", 0),
        ("claude auth status", 0),
        ("docker run --rm image claude mcp list", 0),
        ("codex login --with-api-key", 0),
        ("codex exec --help", 0),
        ("copilot login", 0),
        ("opencode auth list", 0),
        ("opencode service status", 0),
        ("opencode debug paths", 0),
        ("claude 'update the readme'", 1),
        ("claude -p --help", 1),
        ("claude -p update", 1),
        ("claude mcp serve", 1),
        ("codex mcp-server", 1),
        ("opencode agent create", 1),
        ("sh -c 'claude --version && ./work.sh'", 1),
    ],
)
def test_only_a_command_that_may_make_a_request_is_a_send(exported, tmp_path, command, sends):
    runtime = next(name for name in ("claude", "codex", "copilot", "opencode") if name in command)
    env = {"HOME": str(tmp_path)}
    with agent_spend.LineReader(shlex.split(command), runtime=runtime, env=env) as reader:
        reader.close(0)
    assert len(exported.sends) == sends


@pytest.mark.live
@pytest.mark.parametrize(
    "command",
    ["claude --version", "claude mcp list", "codex mcp list", "copilot --help", "opencode -v"],
)
def test_such_a_command_runs_unmetered_under_a_budget_that_is_used_up(sink, command):
    with Sandbox(command.split()[0]) as box:
        env = sink.env() | {"AGENT_SPEND_BUDGETS": "total=0/day"}
        done = box.run(["agent-spend", "run", "--", *command.split()], **env)
        assert (done.returncode, bool(done.stdout), box.provider.bill()) == (0, True, [])
    assert ("agent-spend" in done.stderr, sink.sends) == (False, [])
