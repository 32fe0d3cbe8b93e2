"""Strands Agents on three providers, with an agent inside a tool."""

import tempfile

from strands import Agent, tool
from strands.models import BedrockModel
from strands.models.anthropic import AnthropicModel
from strands.models.openai import OpenAIModel
from strands.multiagent import GraphBuilder, Swarm
from strands.session import FileSessionManager

MODELS = {
    "bedrock": lambda: BedrockModel(model_id="global.anthropic.claude-sonnet-4-5-20250929-v1:0"),
    "openai": lambda: OpenAIModel(model_id="gpt-5.4"),
    "anthropic": lambda: AnthropicModel(model_id="claude-sonnet-4-5", max_tokens=500),
}


@tool
def step() -> str:
    """Take one step."""
    return "done"


def run_team(prompt, mode):
    inner = Agent(MODELS["openai"](), name="inner", callback_handler=None)
    with tempfile.TemporaryDirectory() as folder:
        session = FileSessionManager("s1", folder)
        if mode == "swarm":
            return Swarm([inner], id="outer", session_manager=session)(prompt)
        graph = GraphBuilder()
        graph.add_node(inner)
        graph.set_graph_id("outer")
        graph.set_session_manager(session)
        return graph.build()(prompt)


def run(prompt, mode):
    if mode in ("graph", "swarm"):
        return run_team(prompt, mode)

    @tool
    def helper(input: str) -> str:
        """Ask for help."""
        return str(Agent(MODELS[mode](), name="inner", callback_handler=None)(input))

    with tempfile.TemporaryDirectory() as folder:
        session = FileSessionManager("s1", folder)
        agent = Agent(
            MODELS[mode](),
            tools=[step, helper],
            name="outer",
            session_manager=session,
            callback_handler=None,
        )
        return str(agent(prompt)).strip()
