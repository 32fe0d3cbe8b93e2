"""Google ADK, with a session and an agent inside a tool."""

import asyncio

from google.adk.agents import Agent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.runners import InMemoryRunner
from google.adk.tools.agent_tool import AgentTool
from google.genai import types
from pydantic import BaseModel


class Question(BaseModel):
    input: str


def step() -> str:
    """Take one step."""
    return "done"


def run(prompt, mode):
    model = "gemini-2.5-flash"
    if mode == "litellm":
        from google.adk.models.lite_llm import LiteLlm

        model = LiteLlm("openai/gpt-5.4-mini")
    helper = AgentTool(Agent(name="helper", model=model, input_schema=Question))
    runner = InMemoryRunner(Agent(name="outer", model=model, tools=[step, helper]), app_name="app")
    asyncio.run(
        runner.session_service.create_session(app_name="app", user_id="u1", session_id="s1")
    )
    config = RunConfig(streaming_mode=StreamingMode.SSE if mode == "stream" else StreamingMode.NONE)
    send = {
        "user_id": "u1",
        "session_id": "s1",
        "new_message": types.UserContent(prompt),
        "run_config": config,
    }

    async def events():
        return [event async for event in runner.run_async(**send)]

    return len(list(runner.run(**send)) if mode == "sync" else asyncio.run(events()))
