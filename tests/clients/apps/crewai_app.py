"""CrewAI, with an agent inside a tool."""

import asyncio

from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool


@tool("step")
def step() -> str:
    """Take one step."""
    return "done"


@tool("helper")
def helper(input: str) -> str:
    """Ask for help."""
    return (
        Agent(role="inner", goal="help", backstory="-", llm="openai/gpt-5.4-mini")
        .kickoff(input)
        .raw
    )


def run(prompt, mode):
    llm = LLM(model="openai/gpt-5.4", stream=mode == "stream")
    agent = Agent(role="outer", goal="work", backstory="-", llm=llm, tools=[step, helper])
    task = Task(
        description=prompt + ".",
        expected_output="A word.",
        agent=agent,
        async_execution=mode == "async-task",
    )
    crew = Crew(agents=[agent], tasks=[task], name="outer", stream=mode == "crew-stream")
    if mode == "crew-stream":
        return len(list(crew.kickoff()))
    return (asyncio.run(crew.akickoff()) if mode == "async" else crew.kickoff()).raw
