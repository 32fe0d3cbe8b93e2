"""Prices one model request: from the user's price file, else from genai-prices.

What changes a request's price applies to both: its length, its service tier and its region.
A discount is not taken off here, so that a runtime can hold these prices against its own.
"""

import re
from fractions import Fraction
from typing import NamedTuple

from agent_spend._base.guard import warn_once
from agent_spend._model.events import Charge
from agent_spend._model.record import Tokens
from agent_spend._pricing import list_rates, price_file
from agent_spend._pricing.listing import Listing, find
from agent_spend._pricing.own_rates import Entry

_ADVICE = "add it to the file that AGENT_SPEND_PRICES names"
_STANDARD = (None, "", "auto", "default", "standard")
_DEARER = ("fast", "priority", "ultrafast")
"""Tiers for which the standard price is a lower bound."""
_CLAUDE = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?")
_REGIONAL_SINCE = (4, 5)
_REGIONAL_PREMIUM = Fraction(11, 10)


class Quote(NamedTuple):
    cost: int | None
    """Nanodollars. With either flag it is a lower bound."""
    unpriced: bool = False
    """The model, its tier or its web searches have no known price."""
    too_long: bool = False
    """It is a sum, and long enough for one of its requests to have had a higher rate."""


def quote(charge: Charge, provider: str | None) -> Quote:
    """Goes by its model, tokens, tier, `regional` and `summed`."""
    model, tokens = charge.model, charge.tokens or Tokens()
    if not any(tokens):
        return Quote(0)
    if model is None:
        return Quote(None, unpriced=True)
    tier = None if charge.tier in _STANDARD else charge.tier
    found = _tokens(model, provider, tokens._replace(web_searches=0), tier, summed=charge.summed)
    if found.cost is None:
        return found
    cost = round(found.cost * _premium(model)) if charge.regional else found.cost
    each = _search(model, provider) if tokens.web_searches else 0
    cost += tokens.web_searches * (each or 0)
    return found._replace(cost=cost, unpriced=found.unpriced or each is None)


def price(
    model: str | None, tokens: Tokens, provider: str | None = None, tier: str | None = None
) -> int | None:
    """What one request cost at least, in nanodollars."""
    return quote(Charge(model=model, tokens=tokens, tier=tier), provider).cost


def _tokens(
    model: str, provider: str | None, tokens: Tokens, tier: str | None, *, summed: bool
) -> Quote:
    if (entry := price_file.configured().terms_for(model).rates) is not None:
        found = _own(entry, model, provider, tokens, tier, summed=summed)
    elif (listing := _listed(model, provider)) is None:
        return Quote(None, unpriced=True)
    elif (rates := list_rates.in_force(listing.name, listing.provider, tier)) is None:
        found = None
    else:
        cost = rates.price(tokens, 0 if summed else tokens.input)
        found = Quote(cost, too_long=summed and rates.is_long(tokens.input))
    if found is not None:
        return found
    message = "no price is known for the service tier %r of the model %r; %s"
    warn_once(("tier", model, tier), message, tier, model, _ADVICE)
    # Anthropic's priority tier is capacity that was bought beforehand, at any price.
    if tier in _DEARER and not (tier == "priority" and _CLAUDE.search(model)):
        return _tokens(model, provider, tokens, None, summed=summed)._replace(unpriced=True)
    return Quote(None, unpriced=True)


def _own(
    entry: Entry,
    model: str,
    provider: str | None,
    tokens: Tokens,
    tier: str | None,
    *,
    summed: bool,
) -> Quote | None:
    """A tier that the file does not name multiplies its rates as it does the list's."""
    length = tokens.input if entry.is_long(tokens.input) and not summed else 0
    factor = Fraction(1) if tier is None else entry.multiplier(tier)
    if factor is None and (listing := find(model, provider)) is not None:
        standard, tiered = (
            list_rates.in_force(listing.name, listing.provider, name) for name in (None, tier)
        )
        if standard and tiered:
            factor = Fraction(tiered.price(tokens, length), standard.price(tokens, length) or 1)
    if factor is None:
        return None
    cost = round(entry.rates(length).price(model, tokens) * factor)
    return Quote(cost, too_long=summed and entry.is_long(tokens.input))


def _listed(model: str, provider: str | None) -> Listing | None:
    listing = find(model, provider)
    if listing is None:
        warn_once(("unpriced", model), "no price is known for the model %r; %s", model, _ADVICE)
    elif listing.guess:
        message = "the model %r is priced as %r; if that is wrong, %s"
        warn_once(("guessed", model), message, model, listing.guess, _ADVICE)
    return listing


def _premium(model: str) -> Fraction:
    """The list has Bedrock's regional prices, by id, but not Vertex's or Anthropic's own."""
    found = _CLAUDE.search(model.lower())
    version = (int(found[1]), int(found[2] or 0)) if found else (0, 0)
    return _REGIONAL_PREMIUM if version >= _REGIONAL_SINCE else Fraction(1)


def _search(model: str, provider: str | None) -> int | None:
    """What one web search costs. The list lacks that for many sellers."""
    entry = price_file.configured().terms_for(model).rates
    if entry is not None and entry.web_search is not None:
        return entry.web_search
    if (listing := find(model, provider)) and listing.web_search is not None:
        return listing.web_search
    message = "no web_search price is known for the model %r; %s"
    warn_once(("searches", model), message, model, _ADVICE)
    return None
