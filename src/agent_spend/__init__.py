"""OpenTelemetry instrumentation that tells a team what its coding agents cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agent_spend._version import __version__

if TYPE_CHECKING:
    from agent_spend._adapters import Usage, send, wrap
    from agent_spend._configure import configure
    from agent_spend._instrument import instrument, uninstrument
    from agent_spend._instrumentor import AgentSpendInstrumentor
    from agent_spend._line_reader import LineReader
    from agent_spend._scopes.budget import BudgetExceeded, budget
    from agent_spend._scopes.labels import labels
    from agent_spend._scopes.phase import PhaseSummary, phase

__all__ = [
    "AgentSpendInstrumentor",
    "BudgetExceeded",
    "LineReader",
    "PhaseSummary",
    "Usage",
    "__version__",
    "budget",
    "configure",
    "instrument",
    "labels",
    "phase",
    "send",
    "uninstrument",
    "wrap",
]

# Names load on first use, so that `agent-spend run` starts its child before OpenTelemetry loads.
_HOMES = {
    "AgentSpendInstrumentor": "_instrumentor",
    "BudgetExceeded": "_scopes.budget",
    "LineReader": "_line_reader",
    "PhaseSummary": "_scopes.phase",
    "Usage": "_adapters",
    "budget": "_scopes.budget",
    "configure": "_configure",
    "instrument": "_instrument",
    "labels": "_scopes.labels",
    "phase": "_scopes.phase",
    "send": "_adapters",
    "uninstrument": "_instrument",
    "wrap": "_adapters",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
