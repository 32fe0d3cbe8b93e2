"""OpenTelemetry instrumentation that tells a team what its coding agents cost."""

from typing import TYPE_CHECKING

from agent_spend._base.forks import lazy_names as _lazy_names
from agent_spend._version import __version__

if TYPE_CHECKING:
    from agent_spend import testing
    from agent_spend._api.adapters import send, wrap
    from agent_spend._api.configure import configure
    from agent_spend._api.instrument import instrument, uninstrument
    from agent_spend._api.instrumentor import AgentSpendInstrumentor
    from agent_spend._api.line_reader import LineReader
    from agent_spend._api.scopes import PhaseSummary, budget, check_budgets, labels, phase
    from agent_spend._model.budgets import BudgetExceeded
    from agent_spend._model.usage import Usage

__all__ = [
    "AgentSpendInstrumentor",
    "BudgetExceeded",
    "LineReader",
    "PhaseSummary",
    "Usage",
    "__version__",
    "budget",
    "check_budgets",
    "configure",
    "instrument",
    "labels",
    "phase",
    "send",
    "testing",
    "uninstrument",
    "wrap",
]

# Names load on first use, so that `agent-spend run` starts its child before OpenTelemetry loads.
if not TYPE_CHECKING:
    __getattr__ = _lazy_names(
        globals(),
        {
            "_api.adapters": "send wrap",
            "_api.configure": "configure",
            "_api.instrument": "instrument uninstrument",
            "_api.instrumentor": "AgentSpendInstrumentor",
            "_api.line_reader": "LineReader",
            "_api.scopes": "PhaseSummary budget check_budgets labels phase",
            "_model.budgets": "BudgetExceeded",
            "_model.usage": "Usage",
            "testing": "testing",
        },
    )

    def __dir__() -> list[str]:
        return sorted(__all__)
