"""Pydantic AI on four providers, with an agent inside a tool."""

import asyncio

from pydantic_ai import Agent

MODELS = {
    "responses": "openai-responses:gpt-5.4",
    "chat": "openai-chat:gpt-5.4",
    "anthropic": "anthropic:claude-sonnet-4-5",
    "google": "google:gemini-2.5-flash",
    "bedrock": "bedrock:global.anthropic.claude-sonnet-4-5-20250929-v1:0",
}


async def ask(prompt, model, stream):
    agent, inner = Agent(model, name="outer"), Agent(model, name="inner")

    @agent.tool_plain
    def step() -> str:
        """Take one step."""
        return "done"

    @agent.tool_plain
    async def helper(input: str) -> str:
        """Ask for help."""
        return (await inner.run(input)).output

    async def drain(context, events):
        async for _ in events:
            pass

    if stream == "text":
        async with agent.run_stream(prompt, conversation_id="s1") as result:
            return [text async for text in result.stream_text()]
    handler = drain if stream else None
    return (await agent.run(prompt, conversation_id="s1", event_stream_handler=handler)).output


def run(prompt, mode):
    name, _, stream = mode.partition("-")
    return asyncio.run(ask(prompt, MODELS[name], stream))
