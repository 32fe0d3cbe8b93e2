"""Finds a model in the public price list (the package genai-prices), and reads its rates.

genai-prices takes tenths of a millisecond for a request, and a history can have millions. Between
two long-context thresholds its price is linear in the counts, so a few calls give all the rates.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Callable
from datetime import UTC, datetime, time
from fractions import Fraction
from functools import cache, lru_cache
from operator import mul
from typing import TYPE_CHECKING, NamedTuple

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
        self._listed = listed
        self._thresholds = sorted({tier.start for rate in tiered for tier in rate.tiers})
        self._bands: dict[int, tuple[int, list[int]]] = {}

    def is_long(self, length: int) -> bool:
        return bisect_left(self._thresholds, length) > 0

    def price(self, tokens: Tokens, length: int) -> int:
        """Return nanodollars, at the rates for a request with `length` input tokens."""
        band = bisect_left(self._thresholds, length)
        if band not in self._bands:
            self._bands[band] = self._measure(self._thresholds[band - 1] if band else 0)
        fee, rates = self._bands[band]
        cost: int = fee + sum(map(mul, rates, tokens))
        return (cost + _PER_NANO // 2) // _PER_NANO

    def web_search(self) -> int | None:
        """Return the price of one search. The list lacks it for many sellers."""
        return self.price(Tokens(web_searches=1), 0) - self.price(Tokens(), 0) or None

    def _measure(self, above: int) -> tuple[int, list[int]]:
        """Return the fee for a request, and what one more of each count adds."""
        sample = Tokens(input=above + 2, cache_write=1)  # leaves room for one more of any
        cost = self._ask(sample)
        rates = [
            self._ask(sample._replace(**{field: count + 1})) - cost
            for field, count in sample._asdict().items()
        ]
        return cost - sum(map(mul, rates, sample)), rates

    def _ask(self, tokens: Tokens) -> int:
        from genai_prices import Usage

        usage = Usage(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
            cache_write_1h_tokens=tokens.cache_write_1h,
            web_searches=tokens.web_searches,
        )
        dollars = Fraction(self._listed.calc_price(usage)["total_price"])
        return round(dollars * NANOS_PER_USD * _PER_NANO)


class TierRates(NamedTuple):
    """A service tier's rates, and the standard rates of the same day."""

    tier: Rates
    standard: Rates

    def multiplier(self, tokens: Tokens, length: int) -> Fraction:
        return Fraction(self.tier.price(tokens, length), self.standard.price(tokens, length) or 1)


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

    def tier(self, name: str, second: int) -> TierRates | None:
        """Return a tier's rates at that time, or else on the first day that the list has them.

        The list often dates a tier from the day on which it was added to the list.
        """
        name = "fast" if (self._seller, name) == ("openai", "priority") else name  # two names
        starts = [
            getattr(variant.constraint, "start_date", None)
            for variant in self._variants
            if all(key in _TIER_KEYS and value == name for key, value in variant.when.items())
        ]
        if not starts:
            return None
        if all(starts):
            first = datetime.combine(min(filter(None, starts)), time(), UTC)
            second = max(second, int(first.timestamp()))
        rates = self._in_period(second - second % self._period, name)
        return TierRates(rates, self.standard(second))

    def _read(self, second: int, tier: str | None) -> Rates:
        context = dict.fromkeys(_TIER_KEYS, tier) if tier else None
        listed = self._model.get_prices(datetime.fromtimestamp(second, UTC), context)
        return self._measured.setdefault(repr(listed), Rates(listed))


class _PriceList:
    """One version of the list, with the models that were found in it."""

    def __init__(self, snapshot: "DataSnapshot") -> None:
        self.snapshot = snapshot
        self.find = lru_cache(maxsize=1024)(self._find)

    def _find(self, model: str, provider: str) -> Listing | None:
        model = _CONTEXT_SUFFIX.sub("", model.lower())
        *path, name = model.split("/")  # `openrouter/anthropic/claude-...`, or a Bedrock ARN
        if any(map(_LOCAL.search, (provider, *path[:1]))):
            return None
        seller, maker = self._seller(provider), self._maker(name)
        direct, closed = provider in ("", *_API_FORMATS), bool(_CLOSED_MODEL.match(name))
        doubt = False
        if _BEDROCK_ID.match(name) or "@" in name:
            seller, model = self._seller("google" if "@" in name else "aws"), name
        elif path and (direct or not seller) and self._seller(path[0]) not in (None, maker):
            # The prefix says where a gateway sends the request, as in `groq/llama-3.3-70b`.
            seller, model = self._seller(path[0]), model.partition("/")[2]
            doubt, direct = not (direct or closed), False
        if seller and (found := self._offered(seller, model, guessed=doubt)):
            return found
        # What is left is the maker's price, for a request that may have gone to someone else.
        if maker and closed:
            return self._offered(maker, name, guessed=bool(seller) and not direct)
        if maker and direct:
            return self._offered(maker, name, guessed=bool(provider or path))
        return None

    def _offered(self, seller: "Provider", model: str, *, guessed: bool = False) -> Listing | None:
        """Find the model among a seller's: by its whole name, or by the name without a path."""
        name, sellers = model.rpartition("/")[2], self.snapshot.providers
        found = (
            seller.find_model(model, all_providers=sellers)
            or next((it for it in seller.models if _short(it.id) == _short(name)), None)
            or seller.find_model(name, all_providers=sellers)
        )
        if found is None:
            return None
        # Many entries match by prefix, so a private `claude-haiku-4-5-acme` finds one too.
        by_prefix = found.is_match(f"{model}-x") or found.is_match(f"{name}-x")
        resembles = by_prefix and not _words(name) <= _words(f"{found.id} {found.match}")
        not_sold = seller.id == "openai" and name.startswith("gpt-oss")  # listed at another's price
        return Listing(seller, found, guessed=guessed or resembles or not_sold)

    def _seller(self, name: str) -> "Provider | None":
        """Find a seller under any runtime's name for it, such as `togetherai` or `x_ai`."""
        plain = re.sub("[^a-z0-9]", "", name)
        wanted, sellers = _SELLER_IDS.get(plain, plain).removesuffix("ai"), self.snapshot.providers
        for seller in sellers:
            if re.sub("[^a-z0-9]", "", seller.id).removesuffix("ai") == wanted:
                return seller
        # By the list's own rule, `openai-compatible` would be OpenAI.
        others = (seller for seller in sellers if seller.id not in _API_FORMATS)
        return next(
            (s for s in others if s.provider_match and s.provider_match.is_match(name)), None
        )

    def _maker(self, model: str) -> "Provider | None":
        sellers = self.snapshot.providers
        return next((s for s in sellers if s.model_match and s.model_match.is_match(model)), None)


def _short(model: str) -> str:
    return model.rpartition("/")[2].lower().replace(".", "-")


def _words(name: str) -> set[str]:
    name = _NOT_THE_NAME.sub(" ", _BEDROCK_ID.sub("", name.lower()))
    return set(re.findall(r"[a-z]{2,}|\d+", name))


_loaded: _PriceList | None = None


def find(model: str, provider: str | None) -> Listing | None:
    """Find the price list's entry for a model from that provider. The first call loads the list."""
    global _loaded
    snapshot = _load()()
    if _loaded is None or _loaded.snapshot is not snapshot:
        _loaded = _PriceList(snapshot)
    return _loaded.find(model, (provider or "").lower())


@cache
def _load() -> "Callable[[], DataSnapshot]":
    """Import genai-prices and start its updates. Return the function that gives its newest list."""
    from genai_prices import UpdatePrices, data_snapshot

    setting = unquoted(os.environ.get(UPDATES_SETTING, ""))
    is_url = setting.startswith(("http://", "https://"))
    if is_url or setting.lower() in ("on", "true", "1"):
        try:
            (UpdatePrices(url=setting) if is_url else UpdatePrices()).start(
                wait=_FIRST_UPDATE_SECONDS
            )
        except Exception as error:
            message = "the price list could not be updated (%s), so the installed one is used"
            warn_once("price updates", message, type(error).__name__)
    elif setting.lower() not in ("", "off", "false", "0"):
        message = "%s must be on, off or a URL; the price list is not updated"
        warn_once("price updates", message, UPDATES_SETTING)
    return data_snapshot.get_snapshot
