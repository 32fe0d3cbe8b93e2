"""Says where each backend looks for cost, tokens and the session.

The table maps a backend's attributes to the fields that `attributes` fills in.
"""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from agent_spend._base.wire import dollars
from agent_spend._model.record import Tokens


class Backend(NamedTuple):
    session: str | None = None
    """Its name for the session, if it does not read the GenAI one."""
    on_send: Mapping[str, str] = {}
    on_usage: Mapping[str, str] = {}
    longest: int | None = None
    """It prices tokens itself, and may take more input than this for a long-context request."""

    @property
    def needs_usage_spans(self) -> bool:
        return not self.on_send


BACKENDS = {
    "phoenix": Backend(
        session="session.id",
        on_usage={
            "openinference.span.kind": "llm",
            "llm.model_name": "model",
            "llm.cost.total": "usd",
            "llm.token_count.prompt": "input",
            "llm.token_count.completion": "output",
            "llm.token_count.prompt_details.input": "uncached",
            "llm.token_count.prompt_details.cache_read": "cache_read",
            "llm.token_count.prompt_details.cache_write": "short_writes",
            # These cost twice the input rate, which is what it charges for a type it has not got.
            "llm.token_count.prompt_details.cache_write_1h_doubled": "long_writes_doubled",
        },
        longest=100_000,
    ),
    "langfuse": Backend(
        session="session.id",
        on_usage={
            "gen_ai.usage.cost": "usd",
            "langfuse.observation.cost_details": "usd_json",  # it takes the other's 0 for none
            "langfuse.observation.usage_details": "tokens_json",
        },
    ),
    # It prices any span that has tokens and no cost, the send's too.
    "logfire": Backend(on_send={"operation.cost": "usd"}, on_usage={"operation.cost": "zero"}),
    "datadog": Backend(on_usage={"gen_ai.cost.estimated_total": "usd"}),
}


def attributes(
    rows: Iterable[Mapping[str, str]], model: str | None, cost: int | None, tokens: Tokens | None
) -> dict[str, str | float]:
    """What is not known is left out."""
    fields: dict[str, str | float | None] = {"llm": "LLM", "zero": 0.0, "model": model}
    if cost is not None:
        fields |= {"usd": dollars(cost), "usd_json": json.dumps({"total": dollars(cost)})}
    if tokens is not None:
        apart = {
            "input": tokens.uncached,
            "output": tokens.output,
            "cache_read_input_tokens": tokens.cache_read,
            "cache_creation_input_tokens": tokens.cache_write,
        }
        fields |= tokens._asdict() | {
            "uncached": tokens.uncached,
            "short_writes": tokens.cache_write - tokens.cache_write_1h,
            "long_writes_doubled": 2 * tokens.cache_write_1h or None,
            "tokens_json": json.dumps(apart),
        }
    found = ((name, fields.get(field)) for row in rows for name, field in row.items())
    return {name: value for name, value in found if value is not None}
