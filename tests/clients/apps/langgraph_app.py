"""A LangChain agent on LangGraph, with a thread and an agent inside a tool."""

import asyncio

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

MODELS = {"openai": "openai:gpt-5.4", "anthropic": "anthropic:claude-sonnet-4-5"}


def step() -> str:
    """Take one step."""
    return "done"


def run(prompt, mode):
    name, _, how = mode.partition("-")
    inner = create_agent(MODELS[name], name="inner")

    def helper(input: str) -> str:
        """Ask for help."""
        return inner.invoke({"messages": [input]})["messages"][-1].text

    agent = create_agent(MODELS[name], [step, helper], checkpointer=InMemorySaver(), name="outer")
    state, config = {"messages": [prompt]}, {"configurable": {"thread_id": "s1"}}
    if how == "stream":
        return len(list(agent.stream(state, config, stream_mode="messages")))

    async def events():
        return [event async for event in agent.astream_events(state, config)]

    if how == "events":
        return asyncio.run(events())
    result = asyncio.run(agent.ainvoke(state, config)) if how else agent.invoke(state, config)
    return result["messages"][-1].text
