"""The accounting fields of Claude's messages."""

import json
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple

from agent_spend._base.json_lines import parse
from agent_spend._base.wire import Json, count, items, obj, text, usd
from agent_spend._model.record import Billing, Tokens
from agent_spend._runtimes.claude.models import BEDROCK, VERTEX, among, cloud_of, is_foreign

ROUNDING = 1000
"""Nanodollars by which the CLI's floating-point sums may disagree."""

_FIRST_TO_CARRY_TOTALS = (2, 1, 277)
_PROVIDERS = {"bedrock": BEDROCK, "vertex": VERTEX, "foundry": "azure.ai.inference"}
_KEYS = ("ANTHROPIC_API_KEY", "apiKeyHelper", "/login managed key")
_MAX_MODELS = 64


class Share(NamedTuple):
    """One model's part of some spend."""

    cost: int
    tokens: Tokens
    guessed: bool = False
    """The CLI does not know the model, and made up a price."""
    negotiated: bool = False
    """It is at the rates of the organisation's `modelPricing` setting."""
    vouched: bool = False
    """The CLI is one that says when it has guessed."""


class Spend(NamedTuple):
    """A running total, or the difference of two. `models` is empty if no breakdown adds up."""

    cost: int
    models: dict[str, Share]

    @property
    def tokens(self) -> Tokens:
        whole = Tokens()
        for share in self.models.values():
            whole = whole.plus(share.tokens)
        return whole

    def since(self, earlier: "Spend") -> "Spend | None":
        """The growth over an earlier total; None if this one cannot have grown from it."""
        if not earlier.cost:
            return self
        if (cost := self.cost - earlier.cost) < 0:
            if cost < -ROUNDING:
                return None
            cost = 0
        if not self.models or not earlier.models:
            return Spend(cost, {})
        grown = {}
        for model, share in self.models.items():
            part, tokens = share.cost, share.tokens
            if (before := earlier.models.get(model)) is not None:
                part, tokens = part - before.cost, tokens.minus(before.tokens)
                if not tokens.consistent:
                    # Only some versions count one-hour writes apart, so they can be out of range.
                    tokens = tokens._replace(cache_write_1h=0)
                    if not tokens.consistent:
                        return None
            if part > 0 or any(tokens):
                grown[model] = share._replace(cost=max(part, 0), tokens=tokens)
        return Spend(cost, grown if _adds_up(grown, cost) else {})

    def plus(self, model: str, cost: int, tokens: Tokens) -> "Spend":
        model = among(model, self.models) or model
        before = self.models.get(model, Share(0, Tokens()))
        share = Share(before.cost + cost, before.tokens.plus(tokens))
        models = self.models | {model: share} if _adds_up(self.models, self.cost) else {}
        return Spend(self.cost + cost, models)

    def minus(self, model: str, cost: int, tokens: Tokens) -> "Spend":
        """Without one of its requests, whose reply may spell the model in another way."""
        if not self.models:
            return Spend(max(0, self.cost - cost), {})
        name = among(model, self.models) or self.main_model
        before = self.models[name]
        rest = before.tokens.minus(tokens)
        rest = rest._replace(cache_write_1h=max(0, rest.cache_write_1h))
        left = before.cost - cost if before.cost - cost > ROUNDING else 0
        share = before._replace(cost=left, tokens=rest if rest.consistent else Tokens())
        models = self.models | {name: share}
        return Spend(sum(share.cost for share in models.values()), models)

    @property
    def main_model(self) -> str:
        return max(self.models, key=lambda model: self.models[model].cost)

    @property
    def is_free(self) -> bool:
        return not self.cost and not any(self.tokens)


NOTHING = Spend(0, {})


def _adds_up(models: dict[str, Share], cost: int) -> bool:
    return abs(sum(share.cost for share in models.values()) - cost) <= ROUNDING


def time_ns(timestamp: object) -> int:
    """Zero if there is none."""
    if isinstance(timestamp, str):
        with suppress(ValueError, OverflowError, OSError):
            return max(0, round(datetime.fromisoformat(timestamp).timestamp() * 1000) * 10**6)
    return 0


def _tokens(*given: object) -> Tokens | None:
    """From Anthropic's counts, whose input leaves the cache out."""
    counts = [number for number in map(count, given) if number is not None]
    if len(counts) < len(given):
        return None
    fresh, output, read, write, write_1h, searches = counts
    return Tokens(fresh + read + write, output, read, write, min(write_1h, write), searches)


def api_tokens(usage: object) -> Tokens | None:
    """Reads the `usage` of an API message, or of a result."""
    get = obj(usage).get
    return _tokens(
        get("input_tokens"),
        get("output_tokens") or 0,
        get("cache_read_input_tokens") or 0,
        get("cache_creation_input_tokens") or 0,
        obj(get("cache_creation")).get("ephemeral_1h_input_tokens") or 0,
        obj(get("server_tool_use")).get("web_search_requests") or 0,
    )


def by_model(model_usage: object) -> Spend | None:
    """Reads a `modelUsage`; None if any of it is malformed."""
    if not isinstance(model_usage, dict) or len(model_usage) > _MAX_MODELS:
        return None
    models, whole = {}, 0
    for model, entry in model_usage.items():
        if not isinstance(entry, dict):
            return None
        cost = usd(entry.get("costUSD"))
        tokens = _tokens(
            entry.get("inputTokens", 0),
            entry.get("outputTokens") or 0,
            entry.get("cacheReadInputTokens") or 0,
            entry.get("cacheCreationInputTokens") or 0,
            entry.get("cacheCreationEphemeral1hInputTokens") or 0,
            entry.get("webSearchRequests") or 0,
        )
        if cost is None or tokens is None or text(model) is None:
            return None
        guessed = basis == "unknown" if (basis := entry.get("costBasis")) else is_foreign(model)
        models[model] = Share(cost, tokens, guessed, basis == "managed", bool(basis))
        whole += cost
    return Spend(whole, models)


def running_total(total: object, model_usage: object) -> Spend | None:
    """On a result that an old CLI held back, the breakdown is newer than the total."""
    cost, breakdown = usd(total), by_model(model_usage)
    if cost is None:
        return breakdown if breakdown and breakdown.models else None
    if breakdown is None:
        return Spend(cost, {})
    is_old = not any(share.vouched for share in breakdown.models.values())
    if breakdown.cost == cost or (is_old and breakdown.cost > cost):
        return breakdown
    return Spend(cost, breakdown.models if abs(breakdown.cost - cost) <= ROUNDING else {})


def contradicts(result: Json, total: Spend | None) -> bool:
    """Its breakdown does not add up to its total."""
    breakdown = by_model(result.get("modelUsage"))
    return bool(total and breakdown and breakdown.models and not total.models)


def lacks_usage(result: Json, total: Spend | None) -> bool:
    """A model has answered, and all of its counts are zero."""
    answered = result.get("num_turns") and not result.get("is_error")
    blank = total is not None and any(
        not any(it.tokens) for it in total.models.values() if not it.cost
    )
    return bool(answered and blank and not any(api_tokens(result.get("usage")) or ()))


def saved_total(line: Json) -> Spend | None:
    """Reads a `cost-state` line. It says that some price was guessed, but not which."""
    total = running_total(line.get("totalCostUSD"), line.get("modelUsage"))
    if total is None or (guessed := line.get("hasUnknownModelCost")) is None:
        return total
    shares = {
        name: share._replace(guessed=bool(guessed), vouched=True)
        for name, share in total.models.items()
    }
    return Spend(total.cost, shares)


def provider(result: Json) -> str | None:
    model, entry = next(iter(obj(result.get("modelUsage")).items()), ("", None))
    name = text(obj(entry).get("provider"))
    return _PROVIDERS.get(name, "anthropic") if name else cloud_of(model)


def billing(init: Json) -> Billing | None:
    """That there is no key leaves a login, a bearer token or a cloud."""
    return "api" if init.get("apiKeySource") in _KEYS else None


def first_text(line: Json) -> str | None:
    """Of a `user` line. None for a tool's result."""
    content = obj(line.get("message")).get("content")
    if not isinstance(content, str):
        content = obj(next(iter(items(content)), None)).get("text")
    return content if isinstance(content, str) else None


def interruption(line: Json) -> Literal["reply", "tool"] | None:
    """What was going on, if this `user` line tells of an interrupt."""
    said = first_text(line) or ""
    if "promptSource" in line or not said.startswith("[Request interrupted by user"):
        return None
    return "tool" if said.endswith("tool use]") else "reply"


def restarts_totals(version: object) -> bool:
    """Whether this CLI starts a resumed session's total at zero, and saves none."""
    numbers = (text(version) or "").split("-")[0].split(".")
    known = len(numbers) == 3 and all(map(str.isdecimal, numbers))
    return known and tuple(map(int, numbers)) < _FIRST_TO_CARRY_TOTALS


def to_bookmark(total: Spend) -> str:
    """This form is part of the ledger's format."""
    models = {name: [share.cost, *share.tokens] for name, share in total.models.items()}
    return json.dumps({"cost": total.cost, "models": models}, separators=(",", ":"))


def from_bookmark(saved_state: str | None) -> Spend | None:
    saved = parse(saved_state or "") or {}
    try:
        models = {name: Share(row[0], Tokens(*row[1:])) for name, row in saved["models"].items()}
        return Spend(int(saved["cost"]), models)
    except (KeyError, TypeError, AttributeError):
        return None
