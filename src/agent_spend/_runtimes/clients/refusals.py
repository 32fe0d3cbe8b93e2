"""Gets `BudgetExceeded` through the clients, which would take it for a fault and try again."""

import sys
from functools import cache
from typing import Any

from agent_spend.plugin import BudgetExceeded, Hook

# These clients let their own errors pass, and wrap and retry any other.
_CLIENT_ERRORS = {"openai": "OpenAIError", "anthropic": "AnthropicError"}
_LONGEST_CHAIN = 10


def for_clients(refusal: BudgetExceeded) -> BudgetExceeded:
    """Return a copy that is also the base error of each client that the program has imported."""
    found = (getattr(sys.modules.get(name), error, None) for name, error in _CLIENT_ERRORS.items())
    copy = _refusal_class(*(it for it in found if isinstance(it, type)))(*refusal.args)
    vars(copy).update(vars(refusal))
    return copy


@cache
def _refusal_class(*client_errors: type) -> type[BudgetExceeded]:
    members = {
        "__module__": "agent_spend",
        "__reduce__": lambda self: (BudgetExceeded, self.args, vars(self)),
        # With most other codes, LiteLLM's router takes the model away from all its callers.
        "status_code": 400,
    }
    return type("BudgetExceeded", (BudgetExceeded, *client_errors), members)


def litellm(module: str) -> list[Hook]:
    """LiteLLM turns every error into one of its own, in one function that has several names."""
    users = (module, f"{module}.main", f"{module}.litellm_core_utils.streaming_handler")
    return [Hook(user, "exception_type", _keep_refusal) for user in users]


def crewai(module: str) -> list[Hook]:
    """CrewAI starts a task again after any error, unless this function raises it."""
    return [Hook(module, "Agent._check_execution_error", _keep_refusal)]


def _keep_refusal(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    error = kwargs.get("original_exception") or next(iter(args), None)
    for _step in range(_LONGEST_CHAIN):
        if isinstance(error, BudgetExceeded):
            raise error from None
        error = getattr(error, "__context__", None)
    return wrapped(*args, **kwargs)
