"""The demo's second program: one run of the OpenAI Agents SDK. It does not import agent-spend.

The prompt is a script for the loopback provider; `harness/providers/models.py` lists the steps.
"""

import os
import sys

from agents import Agent, Runner, SQLiteSession, function_tool


@function_tool
def step() -> str:
    """Take one step."""
    return "done"


if __name__ == "__main__":
    if not os.environ.get("OPENAI_BASE_URL", "").startswith("http://127.0.0.1:"):
        sys.exit("This would reach a real provider. Run `python dev.py demo` instead.")
    helper = Agent(name="researcher", model="gpt-5.4-mini").as_tool("helper", "Ask for help.")
    agent = Agent(name="support", model="gpt-5.4", tools=[step, helper])
    Runner.run_sync(agent, "script: tool helper say", session=SQLiteSession("ticket-1"))
