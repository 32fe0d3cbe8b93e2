"""Finds a model in the public price list (the package genai-prices), and reads its rates.

genai-prices takes tenths of a millisecond for a request, and a history can have millions. Between
two long-context thresholds its price is linear in the counts, so a few calls give all the rates.
"""

import os
import re
from bisect import bisect_left
from calendar import timegm
from collections.abc import Callable
from datetime import UTC, date, datetime
from fractions import Fraction
from functools import cache, lru_cache
from operator import mul
from typing import TYPE_CHECKING

from agent_spend._base.guard import warn_once
from agent_spend._base.labels import unquoted
from agent_spend._base.values import NANOS_PER_USD
from agent_spend._model.record import Tokens

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, ModelPrice, Provider

UPDATES_SETTING = "AGENT_SPEND_PRICE_UPDATES"
_FIRST_UPDATE_SECONDS = 3

_PER_NANO = 10**12
"""Rates are scaled by this, because one token can cost a fraction of a nanodollar."""
_THEIR_COUNTS = [name if name == "web_searches" else f"{name}_tokens" for name in Tokens._fields]
_TIER_KEYS = ("speed", "service_tier", "processing")

_BEDROCK_ID = re.compile(r"(?:[a-z-]+\.)?(?:anthropic|amazon|meta|mistral|openai|qwen|deepseek)\.")
_CONTEXT_SUFFIX = re.compile(r"\[\w+\]$")  # as in `gpt-5.4[1m]`
_NOT_THE_NAME = re.compile(r"\d{4}-\d\d-\d\d|\d{3,}|-v\d(?::\d)?|latest|customtools")
_LOCAL = re.compile(r"ollama|lm.?studio|llama.?cpp|llamafile|vllm|sglang|mlx|local|^oss$")
_CLOSED_MODEL = re.compile(r"claude|gemini|grok|gpt-(?!oss)|o\d")
"""Only their makers run these, so a gateway can only pass the maker's price on."""
_API_FORMATS = ("anthropic", "openai")
"""Runtimes give these names to any server that has that API."""
_SELLER_IDS = {"azureaiopenai": "azure", "azureaiinference": "azure", "gcpgenai": "google"}


class Rates:
    """One set of a listed model's prices, in a form that prices a request in microseconds."""

    def __init__(self, listed: "ModelPrice") -> None:
        from genai_prices.types import TieredPrices

        tiered = (rate for rate in vars(listed).values() if isinstance(rate, TieredPrices))
        self._thresholds = sorted({tier.start for rate in tiered for tier in rate.tiers})
        self._bands = [_measure(listed, above) for above in (0, *self._thresholds)]

    def is_long(self, length: int) -> bool:
        return bisect_left(self._thresholds, length) > 0

    def price(self, tokens: Tokens, length: int) -> int:
        """Return nanodollars, at the rates for a request with `length` input tokens."""
        fee, rates = self._bands[bisect_left(self._thresholds, length)]
        cost: int = fee + sum(map(mul, rates, tokens))
        return (cost + _PER_NANO // 2) // _PER_NANO

    def web_search(self) -> int | None:
        """Return the price of one search. The list lacks it for many sellers."""
        return self.price(Tokens(web_searches=1), 0) - self.price(Tokens(), 0) or None


def _measure(listed: "ModelPrice", above: int) -> tuple[int, list[int]]:
    """Return the fee for a request above that length, and what one more of each count adds."""
    from genai_prices import Usage

    def ask(tokens: Tokens) -> int:
        usage = Usage(**dict(zip(_THEIR_COUNTS, tokens, strict=True)))
        return round(Fraction(listed.calc_price(usage)["total_price"]) * NANOS_PER_USD * _PER_NANO)

    sample = Tokens(input=above + 2, cache_write=1)  # leaves room for one more of any
    cost = ask(sample)
    rates = [ask(sample._replace(**{key: n + 1})) - cost for key, n in sample._asdict().items()]
    return cost - sum(map(mul, rates, sample)), rates


class Listing:
    """One seller's model in the price list."""

    def __init__(self, seller: "Provider", model: "ModelInfo", *, guessed: bool) -> None:
        from genai_prices.types import StartDateConstraint

        self.name = f"{seller.id}/{model.id}"
        self.guessed = guessed
        """The request may have been for another model, or from another seller."""
        self._seller, self._model = seller.id, model
        # A cloud that borrows the maker's entry does not have the maker's tiers.
        is_own = any(model is other for other in seller.models)
        self._variants = (model.price_variants or []) if is_own else []
        dated = model.prices if isinstance(model.prices, list) else []
        rules = [price.constraint for price in dated] + [it.constraint for it in self._variants]
        by_day = all(rule is None or isinstance(rule, StartDateConstraint) for rule in rules)
        self._period = 86_400 if by_day else 60
        self._measured: dict[str, Rates] = {}
        self._in_period = lru_cache(maxsize=1024)(self._read)

    def standard(self, second: int) -> Rates:
        """Return the standard rates at that Unix time."""
        return self._in_period(second - second % self._period, None)

    def tier(self, name: str, second: int) -> tuple[Rates, Rates] | None:
        """Return a tier's rates and the standard ones, then or on the first day that has both.

        The list often dates a tier from the day on which it was added to the list.
        """
        name = "fast" if (self._seller, name) == ("openai", "priority") else name  # two names
        starts = [
            getattr(variant.constraint, "start_date", date.min)
            for variant in self._variants
            if all(key in _TIER_KEYS and value == name for key, value in variant.when.items())
        ]
        if not starts:
            return None
        second = max(second, timegm(min(starts).timetuple()))
        return self._in_period(second - second % self._period, name), self.standard(second)

    def _read(self, second: int, tier: str | None) -> Rates:
        context = dict.fromkeys(_TIER_KEYS, tier) if tier else None
        listed = self._model.get_prices(datetime.fromtimestamp(second, UTC), context)
        if (key := repr(listed)) not in self._measured:
            self._measured[key] = Rates(listed)
        return self._measured[key]


def find(model: str, provider: str | None) -> Listing | None:
    """Find the price list's entry for a model from that provider. The first call loads the list."""
    return _find(model, (provider or "").lower(), _load()().timestamp)


@lru_cache(maxsize=1024)
def _find(model: str, provider: str, version: datetime) -> Listing | None:
    """Find an entry. The list's `version` is given so that an update is not hidden by the cache."""
    model = _CONTEXT_SUFFIX.sub("", model.lower())
    *path, name = model.split("/")  # `openrouter/anthropic/claude-...`, or a Bedrock ARN
    if any(map(_LOCAL.search, (provider, *path[:1]))):
        return None
    seller, doubt = _seller(provider), False
    maker = next((s for s in _sellers() if s.model_match and s.model_match.is_match(name)), None)
    direct, closed = provider in ("", *_API_FORMATS), bool(_CLOSED_MODEL.match(name))
    if _BEDROCK_ID.match(name) or "@" in name:
        seller, model = _seller("google" if "@" in name else "aws"), name
    elif path and (direct or not seller) and _seller(path[0]) not in (None, maker):
        # The prefix says where a gateway sends the request, as in `groq/llama-3.3-70b`.
        seller, model = _seller(path[0]), model.partition("/")[2]
        doubt, direct = not (direct or closed), False
    if seller and (found := _offered(seller, model, guessed=doubt)):
        return found
    # What is left is the maker's price, for a request that may have gone to someone else.
    if maker and closed:
        return _offered(maker, name, guessed=bool(seller) and not direct)
    return _offered(maker, name, guessed=bool(provider or path)) if maker and direct else None


def _offered(seller: "Provider", model: str, *, guessed: bool) -> Listing | None:
    """Find the model among a seller's: by its whole name, or by the name without a path."""
    name = model.rpartition("/")[2]
    found = (
        seller.find_model(model, all_providers=_sellers())
        or next((it for it in seller.models if _short(it.id) == _short(name)), None)
        or seller.find_model(name, all_providers=_sellers())
    )
    if found is None:
        return None
    # Many entries match by prefix, so a private `claude-haiku-4-5-acme` finds one too.
    by_prefix = found.is_match(f"{model}-x") or found.is_match(f"{name}-x")
    resembles = by_prefix and not _words(name) <= _words(f"{found.id} {found.match}")
    not_sold = seller.id == "openai" and name.startswith("gpt-oss")  # listed at another's price
    return Listing(seller, found, guessed=guessed or resembles or not_sold)


def _seller(name: str) -> "Provider | None":
    """Find a seller under any runtime's name for it, such as `togetherai` or `x_ai`."""
    plain = re.sub("[^a-z0-9]", "", name)
    wanted = _SELLER_IDS.get(plain, plain).removesuffix("ai")
    for seller in _sellers():
        if re.sub("[^a-z0-9]", "", seller.id).removesuffix("ai") == wanted:
            return seller
    # By the list's own rule, `openai-compatible` would be OpenAI.
    others = (seller for seller in _sellers() if seller.id not in _API_FORMATS)
    return next((s for s in others if s.provider_match and s.provider_match.is_match(name)), None)


def _sellers() -> "list[Provider]":
    return _load()().providers


def _short(model: str) -> str:
    return model.rpartition("/")[2].lower().replace(".", "-")


def _words(name: str) -> set[str]:
    name = _NOT_THE_NAME.sub(" ", _BEDROCK_ID.sub("", name.lower()))
    return set(re.findall(r"[a-z]{2,}|\d+", name))


@cache
def _load() -> "Callable[[], DataSnapshot]":
    """Import genai-prices and start its updates. Return the function that gives its newest list."""
    from genai_prices import UpdatePrices, data_snapshot

    setting = unquoted(os.environ.get(UPDATES_SETTING, ""))
    is_url = setting.startswith(("http://", "https://"))
    if is_url or setting.lower() in ("on", "true", "1"):
        try:
            updates = UpdatePrices(url=setting) if is_url else UpdatePrices()
            updates.start(wait=_FIRST_UPDATE_SECONDS)
        except Exception as error:
            message = "the price list could not be updated (%s), so the installed one is used"
            warn_once("price updates", message, type(error).__name__)
    elif setting.lower() not in ("", "off", "false", "0"):
        message = "%s must be on, off or a URL; the price list is not updated"
        warn_once("price updates", message, UPDATES_SETTING)
    return data_snapshot.get_snapshot
