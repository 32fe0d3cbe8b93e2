"""A real session, explained and reconciled against what the provider billed."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from harness.sandbox import Sandbox
from tests.claude.support import STREAM, exactly, run
from tests.claude.test_live_cost import HELD, release, watch_until_billed

pytestmark = pytest.mark.live


def test_a_session_with_a_subagent_is_explained_and_matches_the_bill(sink):
    with Sandbox("claude") as box:

        def ask(*args):
            done = box.run(["agent-spend", *args, "--json"])
            assert done.returncode == 0, done.stdout + done.stderr
            return json.loads(done.stdout)

        process = run(box, sink, HELD, *STREAM)
        watch_until_billed(box, sink, 5)
        release(box)
        process.communicate()
        bill = box.provider.bill()
        report = ask("report", "--by", "session", "--by", "agent", "--tokens")
        tree = ask("report", "--session", report["rows"][0]["session"][:8])
        today = datetime.now(UTC).date()
        lines = [f"{today},{it['usd']},{it['model']}" for it in bill]
        yesterday = f"{today - timedelta(1)},0"  # in case midnight has just passed
        (box.cwd / "bill.csv").write_text("\n".join([*lines, yesterday]))
        total = ask("reconcile", "bill.csv")["total"]
    usd = [it["usd"] for it in bill]
    (send,) = tree["children"]
    (subagent,) = (it for it in send["children"] if it["name"] == "general-purpose")
    assert [request["cost_usd"] for request in subagent["children"]] == exactly(usd[2:4])
    by_agent = {row["agent"]: row["cost_usd"] for row in report["rows"]}
    assert by_agent["general-purpose"] == subagent["cost_usd"] == exactly(sum(usd[2:4]))
    assert report["total"]["output_tokens"] == sum(it["output_tokens"] for it in bill)
    assert [send["cost_usd"], total["ledger_usd"], total["billed_usd"]] == exactly([sum(usd)] * 3)


CLAUDE_SDK = """
import anyio, sys
from claude_agent_sdk import ClaudeAgentOptions, query
async def main():
    async for _ in query(prompt="script: say", options=ClaudeAgentOptions(cwd=sys.argv[1])):
        pass
anyio.run(main)
"""
CODEX_SDK = """
import sys, openai_codex
with openai_codex.Codex() as codex:
    codex.thread_start(cwd=sys.argv[1]).run("Hello")
"""
COPILOT_SDK = """
import asyncio, os, sys, copilot
async def main():
    url = os.environ["COPILOT_PROVIDER_BASE_URL"]
    provider = {"type": "openai", "base_url": url, "api_key": "dummy", "wire_api": "responses"}
    async with copilot.CopilotClient() as client:
        session = await client.create_session(
            on_permission_request=copilot.session.PermissionHandler.approve_all,
            model="gpt-5.4", streaming=True, provider=provider, working_directory=sys.argv[1],
        )
        await session.send_and_wait("play answer")
asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("runtime", "command"),
    [
        ("claude", CLAUDE_SDK),
        ("codex", CODEX_SDK),
        ("copilot", COPILOT_SDK),
        ("codex", ["exec", "--json", "--skip-git-repo-check", "Hello", "-C"]),
        ("copilot", ["-p", "play answer", "-C"]),
        ("opencode", ["run", "--format", "json", "play answer", "--dir"]),
    ],
    ids=lambda it: it if it in ("claude", "codex", "copilot", "opencode") else type(it).__name__,
)
def test_a_send_belongs_to_the_folder_that_the_agent_works_in(runtime, command):
    if isinstance(command, str):
        command = ["python", "-c", f"import agent_spend; agent_spend.instrument()\n{command}"]
    else:
        command = ["agent-spend", "run", "--", runtime, *command]
    with Sandbox(runtime) as box:
        (folder := box.home / "elsewhere").mkdir()
        done = box.run([*command, str(folder)])
        assert done.returncode == 0, done.stderr
        report = box.run(["agent-spend", "report", "--by", "project", "--json"])
        rows = [(it["project"], it["cost_usd"]) for it in json.loads(report.stdout)["rows"]]
        titles = sum(it["usd"] for it in box.provider.bill() if it.get("move") == "aside")
        revealed = box.provider.billed_usd() - titles
        assert rows == [("~/elsewhere", pytest.approx(revealed, abs=1e-6))]
