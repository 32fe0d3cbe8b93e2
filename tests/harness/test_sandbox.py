import json
import sys
import time
from pathlib import Path

import pytest

from harness import toolchain
from harness.offline import RUNTIMES
from harness.sandbox import Sandbox

SENDS = {
    "claude": ["-p", "script: tool say", "--allowedTools=Bash"],
    "codex": ["exec", "--json", "--skip-git-repo-check", "play tool answer"],
    "copilot": ["-p", "play tool answer", "--allow-all-tools", "--output-format", "json"],
    "gemini": ["-p", "script: tool say", "--yolo", "--model", "gemini-3.1-pro-preview"],
    "opencode": ["run", "--format", "json", "--title", "smoke", "play tool answer"],
}
VERSIONS = [
    *[("claude", version) for version in toolchain.CLAUDE_SDKS],
    ("codex", None),
    ("copilot", toolchain.COPILOT),
    ("copilot", toolchain.OLD_COPILOT),
    ("gemini", None),
    ("opencode", None),
]


@pytest.mark.live
@pytest.mark.parametrize(("runtime", "version"), VERSIONS)
def test_each_cli_makes_a_send_that_is_billed(runtime, version):
    with Sandbox(runtime, version) as box:
        done = box.run([runtime, *SENDS[runtime]])
        assert done.returncode == 0, done.stdout + done.stderr
        assert [request["completed"] for request in box.provider.bill()] == [True, True]
        assert box.provider.billed_usd() > 0
        assert box.cli.name == runtime
        assert (version or getattr(toolchain, runtime.upper())) in box.run(
            [box.cli, "--version"]
        ).stdout


@pytest.mark.live
@pytest.mark.parametrize(
    ("runtime", "args"),
    [
        ("claude", ["-p", "script: tool hang", "--allowedTools=Bash"]),
        ("codex", ["exec", "--skip-git-repo-check", "play tool hang"]),
    ],
)
def test_a_hanging_request_can_be_awaited_and_is_not_charged(runtime, args):
    with Sandbox(runtime) as box:
        process = box.popen([box.cli, *args])
        box.provider.wait_for_stall()
        first, second = box.provider.bill()
        assert not second["completed"]
        assert box.provider.billed_usd() == first["usd"]
    assert process.returncode == -9


@pytest.mark.live
@pytest.mark.parametrize("runtime", [None, *RUNTIMES])
def test_nothing_of_the_callers_environment_gets_through(runtime, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GH_TOKEN", "HTTPS_PROXY", "PYTHONPATH"):
        monkeypatch.setenv(name, "planted")
    monkeypatch.setenv("PATH", "/planted", prepend=":")
    with Sandbox(runtime) as box:
        lines = box.run(["env"], EXTRA="given").stdout.splitlines()
    assert dict(line.split("=", 1) for line in lines) == box.env | {"EXTRA": "given"}
    assert "planted" not in json.dumps(box.env)
    assert box.env["HOME"] == str(box.home) != str(Path.home())
    assert not box.home.exists()


@pytest.mark.slow
def test_an_older_claude_comes_with_its_own_sdk():
    program = "import claude_agent_sdk as sdk; print(sdk.__version__)"
    with Sandbox("claude", "2.1.222") as box:
        assert box.run([sys.executable, "-c", program]).stdout == "0.2.130\n"


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("detach", ["", "setsid"])
def test_orphans_end_with_the_sandbox(detach):
    with Sandbox() as box:
        pid = int(box.run(["sh", "-c", f"{detach} sleep 600 >/dev/null 2>&1 & echo $!"]).stdout)
        assert is_running(pid)
    deadline = time.monotonic() + 30
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running(pid)
