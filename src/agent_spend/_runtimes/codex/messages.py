"""Describes what Codex prints and stores, and reads the values that both have in common."""

import re
from typing import Any, NamedTuple

import msgspec

from agent_spend.plugin import Billing, Tokens
from agent_spend.plugin.tools import Json, count, obj, text

NOTHING = Tokens()
SUBAGENT = "subagent"
"""The name of a subagent that has no role."""

# `total_tokens` is not used: after a compaction or an overflow it holds the context's size.
STORED_COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")
_NOTIFIED = ("inputTokens", "outputTokens", "cachedInputTokens", "cacheWriteInputTokens")
_PROVIDERS = {"azure": "azure.ai.openai", "amazon-bedrock": "aws.bedrock"}
_UUID7 = re.compile(r"(0[0-9a-f]{7})-([0-9a-f]{4})-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")


class Payload(msgspec.Struct):
    """Has the fields that we use, of all kinds of rollout line. The others are never parsed.

    Most are checked where they are used, so that one odd field does not lose a line's usage.
    """

    type: str | None = None
    turn_id: str | None = None
    root_turn_id: str | None = None
    turn_attribution: Any = None
    model_context_window: Any = None
    model: Any = None
    cwd: Any = None
    comp_hash: Any = None
    """The same for models that can share a context. None if Codex's catalogue lacks the model."""
    thread_settings: Any = None
    usage: Any = None
    turn_token_usage: Any = None
    info: Any = None
    rate_limits: Any = None
    action: Any = None
    error: Any = None


class Line(msgspec.Struct):
    """Holds one line of a rollout."""

    type: str
    payload: Payload
    timestamp: Any = None

    @property
    def kind(self) -> str | None:
        return self.payload.type if self.type in ("event_msg", "response_item") else self.type


class TokenCount(NamedTuple):
    """Holds a `token_count` line: the thread's running total, and its last request."""

    total: Tokens | None = None
    last: Tokens | None = None
    context_size: object = None
    """Set if the line is about a compaction or an overflow, and not about a request."""
    window: object = None

    @classmethod
    def of(cls, payload: Payload) -> "TokenCount":
        info = obj(payload.info)
        usages = obj(info.get("total_token_usage")), obj(info.get("last_token_usage"))
        total, last = map(tokens_of, usages)
        sizes = (it.get("total_tokens") for it in usages if last == NOTHING == tokens_of(it))
        return cls(total, last, next(filter(None, sizes), None), info.get("model_context_window"))


def tokens_of(value: object) -> Tokens | None:
    """Read a usage object in either spelling. Input includes the cache, as ours does."""
    usage = obj(value)
    sent, received, read, written = STORED_COUNTS if STORED_COUNTS[0] in usage else _NOTIFIED
    raw = (usage.get(sent), usage.get(received), usage.get(read), usage.get(written, 0))
    counts = [number for number in map(count, raw) if number is not None]
    tokens = Tokens(*counts)
    return tokens if len(counts) == len(raw) and tokens.consistent else None


def created_ms(identifier: str) -> int:
    """Return the time with which the id of a thread or a turn begins, or zero."""
    match = _UUID7.fullmatch(identifier)
    return int(match[1] + match[2], 16) if match else 0


def is_search(action: object) -> bool:
    """Return whether a web search's action has a fee. Opening or reading a page has none."""
    return obj(action).get("type") == "search"


def billing_of_plan(plan: object) -> Billing | None:
    """Classify a ChatGPT plan. One that is paid by use is no flat rate, nor at the API's prices."""
    name = text(plan) or "unknown"
    return None if name == "unknown" or name.endswith("usage_based") else "subscription"


def error_type(info: object) -> str | None:
    """Return Codex's name for a kind of error, as the app-server spells it."""
    name = text(next(iter(info), None) if isinstance(info, dict) else info) or ""
    first, *rest = name.split("_")
    name = first + "".join(word.title() for word in rest)
    return name if name.isalnum() and name != "other" else None


def provider_name(configured: object) -> str | None:
    """Return the `gen_ai.provider.name` for one of Codex's `model_providers`."""
    name = text(configured)
    return name and _PROVIDERS.get(name, name)


def agent_name(meta: Json) -> str | None:
    """Return a subagent's role, or its kind: `review`, or `guardian` for the approval reviewer."""
    kind = obj(meta.get("source")).get("subagent")
    if not (kind or meta.get("parent_thread_id")):
        return None
    return text(meta.get("agent_role")) or text(kind) or text(obj(kind).get("other")) or SUBAGENT
