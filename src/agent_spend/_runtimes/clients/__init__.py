"""Meters the model clients and agent frameworks that run inside the program.

The dollars come from hooks in the HTTP libraries, which read the usage in each reply. A framework's
hook only groups the requests of one run into a send, and names its agent and session.
"""

from agent_spend.plugin import Library, Runtime, Sdk, lazy


def _sdk(distribution: str, module: str, file: str, hooks: str) -> Sdk:
    return Sdk(distribution, module, lambda: lazy(f"{__name__}.{file}", hooks)(module))


_FRAMEWORKS = [
    _sdk("openai-agents", "agents.run", "frameworks", "openai_agents"),
    _sdk("pydantic-ai-slim", "pydantic_ai.agent", "frameworks", "pydantic_ai"),
    _sdk("langgraph", "langgraph.pregel.main", "frameworks", "langgraph"),
    _sdk("google-adk", "google.adk.runners", "frameworks", "google_adk"),
    _sdk("strands-agents", "strands.agent.agent", "frameworks", "strands"),
    _sdk("crewai", "crewai", "frameworks", "crewai"),
]

RUNTIME = Runtime(
    "clients",
    [
        _sdk("httpx", "httpx", "httpx_hooks", "hooks"),
        _sdk("httpx2", "httpx2", "httpx_hooks", "hooks"),
        _sdk("aiohttp", "aiohttp.client", "aiohttp_hooks", "hooks"),
        _sdk("botocore", "botocore.httpsession", "urllib3_hooks", "botocore"),
        _sdk("requests", "requests.adapters", "urllib3_hooks", "requests"),
        _sdk("websockets", "websockets.asyncio.client", "websocket_hooks", "async_hooks"),
        _sdk("websockets", "websockets.sync.client", "websocket_hooks", "sync_hooks"),
        _sdk("github-copilot-sdk", "copilot.copilot_request_handler", "calls", "copilot"),
        _sdk("litellm", "litellm", "frameworks", "litellm_errors"),
        _sdk("crewai", "crewai.agent.core", "frameworks", "crewai_errors"),
        *_FRAMEWORKS,
        _sdk("strands-agents", "strands.multiagent.graph", "frameworks", "strands_team"),
        _sdk("strands-agents", "strands.multiagent.swarm", "frameworks", "strands_team"),
    ],
    libraries=(
        Library("openai", ("httpx", "httpx2")),
        Library("anthropic", ("httpx", "httpx2")),
        Library("google-genai", ("httpx", "httpx2", "aiohttp", "requests")),
        Library("mistralai", ("httpx", "httpx2")),
        Library("groq", ("httpx", "httpx2")),
        Library("botocore", ("botocore",)),
        Library("litellm", ("httpx", "httpx2", "litellm")),
        *(Library(it.distribution, (it.distribution,)) for it in _FRAMEWORKS),
        Library("cohere", gap="Cohere's own API is not read"),
        Library("dspy", gap="it can call a model on its own sockets"),
        Library("google-cloud-aiplatform", gap="it calls models over gRPC"),
        Library("google-generativeai", gap="it calls models over gRPC"),
        Library("xai-sdk", gap="it calls models over gRPC"),
    ),
)
