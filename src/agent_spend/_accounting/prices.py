"""Prices one model request: from the user's price file, else from genai-prices."""

import re
import threading
from functools import cache

from agent_spend._accounting import price_file
from agent_spend._accounting.record import Tokens
from agent_spend._guard import warn_once
from agent_spend._wire import NANOS_PER_USD

_BEDROCK_ID = re.compile(r"(?:[a-z-]+\.)?(?:anthropic|amazon|meta|mistral|openai|qwen|deepseek)\.")


def is_overridden(model: str | None) -> bool:
    return model is not None and price_file.configured().rates_for(model) is not None


def price(
    model: str | None, tokens: Tokens, provider: str | None = None, tier: str | None = None
) -> int | None:
    """Nanodollars, or None for a model without a price.

    Long-context rates apply to a whole request, so never pass the sum of several.
    """
    if not any(tokens):
        return 0
    if model is None:
        return None
    if (rates := price_file.configured().rates_for(model)) is not None:
        return rates.price(tokens)
    for name, seller in _spellings(model, provider):
        if (cost := _list_price(name, tokens, seller, tier)) is not None:
            return cost
    warn_once(
        ("unpriced", model),
        "no price is known for the model %r; add it to the file that AGENT_SPEND_PRICES names",
        model,
    )
    return None


@cache
def preload() -> None:
    """Load the price list in the background: it takes too long for an event loop."""
    arguments = ("gpt-4.1", Tokens(1), "openai", None)
    threading.Thread(target=_list_price, args=arguments, name="agent-spend-prices").start()


def _spellings(model: str, provider: str | None) -> list[tuple[str, str | None]]:
    """The (model, provider) pairs to look up, the most specific first."""
    prefix, _, name = model.rpartition("/")  # `anthropic/claude-...`, or a Bedrock ARN
    if _BEDROCK_ID.match(name):
        return [(name, "aws")]
    if "@" in name:
        return [(name, "google")]
    return list(dict.fromkeys([(model, provider), (name, prefix or provider), (name, None)]))


def _list_price(model: str, tokens: Tokens, provider: str | None, tier: str | None) -> int | None:
    from genai_prices import Usage, calc_price

    usage = Usage(
        input_tokens=tokens.input,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read or None,
        cache_write_tokens=tokens.cache_write or None,
        cache_write_1h_tokens=tokens.cache_write_1h or None,
        web_searches=tokens.web_searches or None,
    )
    context = {"speed" if tier == "fast" else "service_tier": tier} if tier else None
    try:
        found = calc_price(usage, model, provider_id=provider, price_context=context)
    except LookupError:
        return None
    return round(found.total_price * NANOS_PER_USD)
