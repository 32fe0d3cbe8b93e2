"""Reads the values that Codex's output and its files have in common, and keeps a turn's usage."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from agent_spend._runtimes.codex.command import NAME
from agent_spend.plugin import FREE, Billing, Host, OpenSend, SendInfo, Tokens, Unmetered, Usage
from agent_spend.plugin.tools import Json, count, items, obj, parse, request_key, text

NOTHING = Tokens()
NO_COST = FREE.replace(cost_source="estimated")
SUBAGENT = "subagent"
"""The name of a subagent that has no role."""
STANDARD_TIERS = (None, "default", "auto")

# `total_tokens` is not used: after a compaction or an overflow it holds the context's size.
_STORED = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")
_NOTIFIED = ("inputTokens", "outputTokens", "cachedInputTokens", "cacheWriteInputTokens")
_PROVIDERS = {"azure": "azure.ai.openai", "amazon-bedrock": "aws.bedrock"}
_UUID7 = re.compile(r"(0[0-9a-f]{7})-([0-9a-f]{4})-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
_UNKNOWN_MODEL = re.compile(r"Model metadata for `([^`]+)` not found")
_LEFT_OUT = re.compile(r"Configured service tier `([^`]+)` is not advertised .*? model `([^`]+)`")
_MAX_WARNINGS = 1000


def tokens_of(value: object) -> Tokens | None:
    """Read a usage object in either spelling. Input includes the cache, as ours does."""
    usage = obj(value)
    sent, received, read, written = _STORED if _STORED[0] in usage else _NOTIFIED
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


def report_free(send: OpenSend) -> None:
    """Say that a send is free if it has no requests. With no report it would be unmetered."""
    if not send.has_cost_report:
        send.report(NO_COST)


@dataclass(slots=True, eq=False)
class ThreadTurn:
    """Holds one turn of one thread. A send is a user's turn and the subagents' turns under it."""

    id: str
    root: str
    """The user's turn that led to this one."""
    thread: str
    model: str | None = None
    agent: str | None = None
    tier: str | None = None
    provider: str | None = None
    """A subagent can have another provider than its send, such as a local one."""
    unreported: list[Usage] = field(default_factory=list)
    counts: Counter[Tokens] = field(default_factory=Counter)
    """How many of its requests, or web searches, had these counts."""
    requests: int = 0
    without_usage: int = 0
    """The requests that began to answer and left no usage."""
    is_damaged: bool = False

    def add(self, tokens: Tokens, model: str | None, at_ns: int) -> None:
        """Add a request or a search, under an id on which the stream and the rollouts agree.

        The stream has no response ids and lacks some requests. So the id is made of the counts,
        and of the request's number among those with the same counts.
        """
        self.counts[tokens] += 1
        self.requests += not tokens.web_searches
        usage = Usage.of(
            tokens,
            request_id=request_key(NAME, self.id, *tokens, self.counts[tokens]),
            at_ns=at_ns,
            model=model,
            provider=self.provider,
            service_tier=None if tokens.web_searches else self.tier,
            subagent=self.agent,
        )
        self.unreported.append(usage)

    def take_new(self) -> list[Usage]:
        new, self.unreported = self.unreported, []
        return new

    def flags(self, *, was_cut: bool = False) -> Iterator[Unmetered]:
        """Say what is missing. With `was_cut`, a request without usage was probably cut off."""
        if self.is_damaged:
            yield Unmetered("invalid")
        if self.without_usage:
            yield Unmetered("cut_request" if was_cut else "no_usage")


@dataclass
class Tiers:
    """Remembers the service tiers that Codex has left out of its requests.

    It does so if its catalogue has no such tier for the model. Its settings and rollouts still
    name the tier, and only a warning in its output says that it was not sent.
    """

    left_out: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of a model and a tier. `*` stands for every tier that costs more than standard."""

    def take_warning(self, message: object) -> None:
        warning = text(message) if len(self.left_out) < _MAX_WARNINGS else None
        if match := _UNKNOWN_MODEL.match(warning or ""):
            self.left_out.add((match[1], "*"))
        elif match := _LEFT_OUT.match(warning or ""):
            self.left_out.add((match[2], match[1]))

    def as_sent(self, usage: Usage, tier: str | None) -> Usage:
        """Return a request with the tier that was asked for, if Codex sent that."""
        unknown = (usage.model, "*") in self.left_out and tier not in (*STANDARD_TIERS, "flex")
        has_no_tier = usage.web_searches or unknown or (usage.model, tier) in self.left_out
        return usage.replace(service_tier=None if has_no_tier else tier)


class Baseline(NamedTuple):
    """Holds a thread's last token total in the ledger, for a run that cannot read the rollout."""

    total: Tokens
    stale: bool = False
    """A later turn has ended without a total, so the next total includes what it spent."""
    model: str | None = None
    """The last turn's model. A compaction that opens the next turn still runs on it."""
    tier: str | None = None
    """The service tier. A resumed thread keeps it, whatever the command line says."""

    def saved(self) -> SendInfo:
        """Return the report that stores it. This JSON is part of the ledger's format."""
        return SendInfo(saved_state=json.dumps(self._asdict() | {"total": self.total[:4]}))

    @classmethod
    def load(cls, host: Host, thread_id: str | None) -> "Baseline | None":
        session = host.stored_session(NAME, thread_id)
        saved: Json = parse((session and session.saved_state) or "") or {}
        total = tokens_of(dict(zip(_STORED, items(saved.get("total")), strict=False)))
        stale = saved.get("stale") is True
        return total and cls(total, stale, text(saved.get("model")), text(saved.get("tier")))
