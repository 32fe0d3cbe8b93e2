"""Makes each run of an agent framework one send, with its agent's name and its session.

Every way to start a run ends in the functions that are hooked here. An agent inside a tool enters
one of them again, and `Run` makes it a subagent.

Two more hooks keep LiteLLM and CrewAI from hiding or retrying `BudgetExceeded`.
"""

from collections.abc import Callable
from typing import Any

from agent_spend.plugin import BudgetExceeded, Hook, Run
from agent_spend.plugin.tools import guarded

_MAX_ERROR_CHAIN = 10

Describe = Callable[..., tuple[object, object]]
"""Takes the arguments of a hooked call, and returns the agent's name and the session's id."""


def _run(runtime: str, describe: Describe, instance: Any, args: Any, kwargs: Any) -> Run:
    name, session = guarded(describe)(instance, *args, **kwargs) or (None, None)
    return Run(runtime, agent_name=name, session_id=session)


def _hooks(runtime: str, module: str, describe: Describe, *functions: str) -> list[Hook]:
    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        return _run(runtime, describe, instance, args, kwargs).call(wrapped, args, kwargs)

    return [Hook(module, function, wrapper) for function in functions]


def openai_agents(module: str) -> list[Hook]:
    """Return the hooks for the OpenAI Agents SDK.

    `run_streamed` returns at once, so the hook is on the body of the task that it starts.
    """

    def describe(_: Any, /, starting_agent: Any, *args: Any, **options: Any) -> tuple[Any, Any]:
        session = getattr(options.get("session"), "session_id", None)
        group = getattr(options.get("run_config"), "group_id", None)
        return starting_agent.name, session or options.get("conversation_id") or group

    return _hooks("openai-agents", module, describe, "AgentRunner.run", "start_streaming")


def pydantic_ai(module: str) -> list[Hook]:
    """Return the hooks for Pydantic AI.

    The hook is below `Agent.iter`, which names an agent after its caller's variable.
    """

    def describe(prepared: Any) -> tuple[Any, Any]:
        return prepared.agent_name, prepared.state.conversation_id

    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        return _run("pydantic-ai", describe, instance, (), {}).around(wrapped(*args, **kwargs))

    return [Hook(module, "_PreparedAgentRun.open", wrapper)]


def langgraph(module: str) -> list[Hook]:
    def describe(graph: Any, /, input: Any, config: Any = None, **_: Any) -> tuple[Any, Any]:
        given = config or {}
        own = (graph.config or {}).get("configurable", {})
        return graph.name, {**own, **given, **given.get("configurable", {})}.get("thread_id")

    return _hooks("langgraph", module, describe, "Pregel.stream", "Pregel.astream")


def google_adk(module: str) -> list[Hook]:
    def describe(runner: Any, /, session_id: Any = None, **_: Any) -> tuple[Any, Any]:
        return runner.agent.name, session_id

    return _hooks("google-adk", module, describe, "Runner.run_async")


def strands(module: str) -> list[Hook]:
    def describe(agent: Any, /, *_: Any, **__: Any) -> tuple[Any, Any]:
        return agent.name, getattr(agent, "session_id", None)

    return _hooks("strands", module, describe, "Agent.stream_async")


def strands_team(module: str) -> list[Hook]:
    """Return the hooks that make one run of a graph or a swarm, with its agents as subagents."""

    def describe(team: Any, /, *_: Any, **__: Any) -> tuple[Any, Any]:
        return team.id, getattr(team.session_manager, "session_id", None)

    kind = module.rpartition(".")[2].title()
    return _hooks("strands", module, describe, f"{kind}.stream_async")


def crewai(module: str) -> list[Hook]:
    """Return the hooks for CrewAI, which has no sessions."""

    def describe(owner: Any, /, *_: Any, **__: Any) -> tuple[Any, Any]:
        return getattr(owner, "role", None) or owner.name, None

    functions = "Crew.kickoff", "Crew.akickoff", "Agent.kickoff", "Agent.kickoff_async"
    return _hooks("crewai", module, describe, *functions)


def litellm_errors(module: str) -> list[Hook]:
    """Hook the function that turns any error into LiteLLM's own, in each module that uses it."""
    users = (module, f"{module}.main", f"{module}.litellm_core_utils.streaming_handler")
    return [Hook(user, "exception_type", _reraise_refusal) for user in users]


def crewai_errors(module: str) -> list[Hook]:
    """Hook the function that must raise an error to keep CrewAI from retrying the task."""
    return [Hook(module, "Agent._check_execution_error", _reraise_refusal)]


def _reraise_refusal(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    error = kwargs.get("original_exception") or next(iter(args), None)
    for _step in range(_MAX_ERROR_CHAIN):
        if isinstance(error, BudgetExceeded):
            raise error from None
        error = getattr(error, "__context__", None)
    return wrapped(*args, **kwargs)
