"""Programs that use an SDK reach the pinned CLI and the loopback provider from the sandbox."""

import sys

import pytest

from harness.sandbox import Sandbox

CLAUDE = """
import asyncio
from claude_agent_sdk import query

async def main():
    async for _ in query(prompt="script: say"):
        pass

asyncio.run(main())
"""

CODEX = """
from openai_codex import Codex

with Codex() as codex:
    codex.thread_start().run("play answer")
"""

COPILOT = """
import asyncio, os
from copilot import CopilotClient
from copilot.session import PermissionHandler

async def main():
    async with CopilotClient() as client:
        session = await client.create_session(
            on_permission_request=PermissionHandler.approve_all,
            model="gpt-5.4",
            streaming=True,
            provider={
                "type": "openai",
                "base_url": os.environ["COPILOT_PROVIDER_BASE_URL"],
                "api_key": "dummy",
                "wire_api": "responses",
            },
        )
        await session.send_and_wait("play answer", timeout=200)

asyncio.run(main())
"""

PROGRAMS = {"claude": CLAUDE, "codex": CODEX, "copilot": COPILOT}


@pytest.mark.live
@pytest.mark.parametrize("runtime", PROGRAMS)
def test_each_sdk_makes_a_send_that_is_billed(runtime):
    with Sandbox(runtime) as box:
        done = box.run([sys.executable, "-c", PROGRAMS[runtime]])
        assert done.returncode == 0, done.stderr
        assert [request["completed"] for request in box.provider.bill()] == [True]
