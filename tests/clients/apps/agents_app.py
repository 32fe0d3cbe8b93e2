"""The OpenAI Agents SDK, with a session and an agent as a tool."""

import asyncio

from agents import Agent, OpenAIProvider, RunConfig, Runner, SQLiteSession, function_tool

loop = asyncio.new_event_loop()  # the SDK shares one HTTP client, which belongs to one loop
asyncio.set_event_loop(loop)


@function_tool
def step() -> str:
    """Take one step."""
    return "done"


helper = Agent(name="inner", model="gpt-5.4-mini").as_tool("helper", "Ask for help.")
agent = Agent(name="outer", model="gpt-5.4", tools=[step, helper])


async def streamed(prompt, session):
    result = Runner.run_streamed(agent, prompt, session=session)
    async for _ in result.stream_events():
        pass
    return result


def run(prompt, mode):
    session = SQLiteSession("s1")
    if mode == "websocket":
        config = RunConfig(model_provider=OpenAIProvider(use_responses_websocket=True))
        return Runner.run_sync(agent, prompt, session=session, run_config=config).final_output
    if mode == "sync":
        return Runner.run_sync(agent, prompt, session=session).final_output
    work = (
        streamed(prompt, session)
        if mode == "stream"
        else Runner.run(agent, prompt, session=session)
    )
    return loop.run_until_complete(work).final_output
