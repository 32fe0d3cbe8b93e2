"""Reads the settings that add to the spans, and the one that keeps labels off the metrics."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from agent_spend._base.guard import warn_once
from agent_spend._base.labels import unquoted
from agent_spend._base.values import dollars
from agent_spend._model.record import Labels, Record, Tokens

DETAIL, BACKEND = "AGENT_SPEND_DETAIL", "AGENT_SPEND_BACKEND"
OFF_METRICS = "AGENT_SPEND_LABELS_OFF_METRICS"


class Backend(NamedTuple):
    """Maps the attributes that a backend reads to the fields of `backend_attributes`."""

    session: str | None = None
    """Its name for the session, if it does not read the GenAI one."""
    on_send: Mapping[str, str] = {}
    """Empty if it adds up only model calls, and so needs the spans of usage."""
    on_usage: Mapping[str, str] = {}
    longest: int | None = None
    """It prices tokens itself, and may take more input than this for a long-context request."""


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
CHOICES: dict[str, Collection[str]] = {DETAIL: ("sends", "requests", "usage"), BACKEND: BACKENDS}


def wants_requests() -> bool:
    return "requests" in _chosen(DETAIL)


def shows_usage(record: Record) -> bool:
    """Return whether a send's spans carry the attributes that backends add up."""
    return not record.traced_elsewhere or "usage" in _chosen(DETAIL)


def backends() -> list[Backend]:
    return [BACKENDS[name] for name in _chosen(BACKEND)]


def backend_attributes(
    rows: Iterable[Mapping[str, str]], model: str | None, cost: int | None, tokens: Tokens | None
) -> dict[str, str | float]:
    """Fill in the attributes of backends, and leave out what is not known."""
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


@lru_cache(maxsize=8)
def read(variable: str, setting: str) -> tuple[tuple[str, ...], str | None]:
    """Return the words that it knows, and what is wrong with the others."""
    words = dict.fromkeys(re.findall(r"""[^\s,;"']+""", setting.lower()))
    known = tuple(word for word in words if word in CHOICES[variable])
    if unknown := ", ".join(repr(word) for word in words if word not in known):
        return known, f"{variable} has {unknown:.200}, but takes {', '.join(CHOICES[variable])}"
    return known, None


def _chosen(variable: str) -> tuple[str, ...]:
    known, mistake = read(variable, os.environ.get(variable, ""))
    if mistake:
        warn_once(variable, "%s", mistake)
    return known


def labels_off_metrics() -> frozenset[str]:
    return _label_names(os.environ.get(OFF_METRICS, ""))


def for_metrics(labels: Labels) -> Labels:
    names = labels_off_metrics()
    return tuple(label for label in labels if label[0] not in names)


@lru_cache(maxsize=1)
def _label_names(setting: str) -> frozenset[str]:
    """Split the setting at spaces and commas that are not in quotes."""
    words = re.findall(r""""[^"]*"|'[^']*'|[^\s,;]+""", unquoted(setting))
    return frozenset(map(unquoted, words))
