"""The program that the demo meters. It uses agent-spend only to name its phases and set a budget.

The prompts are scripts for the loopback provider; `harness/providers/anthropic.py` lists the steps.
"""

import asyncio
import logging
import os
import sys
from contextlib import suppress

from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    ProcessError,
    ResultMessage,
    query,
)

import agent_spend

# A hundred requests. The fourth crosses the limit, and its tool is slow enough for the stop to
# come before the fifth on any machine, so the demo's figures are always the same.
LOOP, LIMIT_USD = "tool tool tool sleep60 " * 25, 0.02


def options(resume: str | None) -> ClaudeAgentOptions:
    return ClaudeAgentOptions(allowed_tools=["Bash"], resume=resume)


def announce(what: str) -> None:
    """The demo reads the provider's bill before it answers."""
    print(what, flush=True)
    sys.stdin.readline()


async def ask(what: str, script: str, resume: str | None = None) -> str:
    announce(what)
    messages = [m async for m in query(prompt=f"script: {script}", options=options(resume))]
    return next(m.session_id for m in messages if isinstance(m, ResultMessage))


async def ask_and_kill(what: str, script: str, resume: str) -> None:
    announce(what)
    async with ClaudeSDKClient(options(resume)) as client:
        await client.query(f"script: {script}")
        await asyncio.to_thread(sys.stdin.readline)  # the demo says when the last request hangs
        client._transport._process.kill()
        async for _ in client.receive_response():
            pass


async def main() -> None:
    with agent_spend.phase("plan"):
        session = await ask("new session", "tool say")
    with agent_spend.phase("implement"):
        await ask("resume", "tool tool say", session)
        await ask("subagent", "agent:tool+say say", session)
    with suppress(ProcessError), agent_spend.phase("test"):
        await ask_and_kill("SIGKILL", "tool tool hang", session)
    with agent_spend.phase("review"):
        await ask("resume again", "say", session)
    limit = agent_spend.budget(max_cost_usd=LIMIT_USD, stop=True)
    with suppress(agent_spend.BudgetExceeded), limit, agent_spend.phase("fix"):
        await ask("runaway", LOOP, session)


if __name__ == "__main__":
    if not os.environ.get("ANTHROPIC_BASE_URL", "").startswith("http://127.0.0.1:"):
        sys.exit("This would reach a real provider. Run `python dev.py demo` instead.")
    logging.getLogger("claude_agent_sdk").setLevel(logging.CRITICAL)  # it would log the kill
    asyncio.run(main())
