"""Prices one model request at its own time: from the user's price file, else from the price list.

A request's length, service tier and region change its price in both. The discount is not taken off
here, so that a runtime can compare these prices with its own.

`priced` gives a charge its cost when it is reported, and after that costs are only added up. It is
the one place where a discount is taken off, so nothing gets it twice.
"""

import re
import time
from fractions import Fraction
from typing import NamedTuple

from agent_spend._base.guard import warn_once
from agent_spend._model import record
from agent_spend._model.events import Basis, Charge, SessionTotal, Unmetered
from agent_spend._model.record import Tokens, discounted
from agent_spend._pricing import listing, price_file

_ADVICE = "add it to the file that AGENT_SPEND_PRICES names"
_STANDARD_TIERS = ("auto", "default", "standard")
_EXPENSIVE_TIERS = ("fast", "priority", "ultrafast")
"""For these, the standard price is a lower bound."""
_CLAUDE = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?")
_REGIONAL_SINCE = (4, 5)
_REGIONAL_PREMIUM = Fraction(11, 10)
_LAST_SECOND = 2**33  # in the year 2242; `datetime` cannot hold every time that a file may have


class Quote(NamedTuple):
    cost: int | None
    """Nanodollars. With `unpriced` or `too_long` it is a lower bound, unless it is `guessed`."""
    unpriced: bool = False
    """The model, its tier or its web searches have no known price."""
    too_long: bool = False
    """It is a sum, and long enough for one of its requests to have had a higher rate."""
    guessed: bool = False
    """The price may be that of another model, seller or day, so it may be too high."""


def quote(charge: Charge, provider: str | None) -> Quote:
    """Price a charge by its time, model, tokens, tier, `regional` and `summed`."""
    model, tokens = charge.model, charge.tokens
    if tokens is None or not any(tokens):
        return Quote(0)
    if model is None:
        return Quote(None, unpriced=True)
    second = min(charge.at_ns // 10**9, _LAST_SECOND) if charge.at_ns > 0 else int(time.time())
    request = _Request(model, provider, second, price_file.configured().terms_for(model).rates)
    searches = tokens.web_searches
    found = _price_tokens(request, tokens._replace(web_searches=0) if searches else tokens, charge)
    if found.cost is None or not (searches or charge.regional):
        return found
    cost = round(found.cost * _regional_premium(model)) if charge.regional else found.cost
    each = _price_search(request) if searches else 0
    unpriced = found.unpriced or each is None
    return found._replace(cost=cost + searches * (each or 0), unpriced=unpriced)


def has_price(model: str | None, provider: str | None, tier: str | None = None) -> bool:
    """Say whether a request to this model would now get a cost, which may be a guess."""
    return quote(Charge(model=model, tokens=Tokens(1), tier=tier), provider).cost is not None


def split(charge: Charge, provider: str | None) -> list[int] | None:
    """Divide a charge's cost by kind of use. Return None if its model has no price.

    The kinds are uncached input, cache reads, cache writes, output and web searches.
    If the charge has a cost, the parts add up to it exactly, in the proportions of the rates.
    """
    tokens = charge.tokens or Tokens()
    read, write = tokens.cache_read, tokens.cache_write
    whole = quote(charge, provider).cost
    if whole is None or (charge.cost and not whole):
        return None
    # Each part is measured on a request of the same length, so that the same rates apply.
    uncached = tokens._replace(cache_read=0, cache_write=0, cache_write_1h=0, web_searches=0)
    plain = uncached._replace(output=0)

    def cost(counts: Tokens) -> int:
        return quote(charge._replace(tokens=counts), provider).cost or 0

    all_input = cost(plain)
    each = Fraction(all_input, tokens.input or 1)
    writes = plain._replace(cache_write=write, cache_write_1h=tokens.cache_write_1h)
    parts = {
        "input": round(each * tokens.uncached),
        "cache_read": round(cost(plain._replace(cache_read=read)) - all_input + each * read),
        "cache_write": round(cost(writes) - all_input + each * write),
        "output": cost(uncached) - all_input,
        "web_search": whole - cost(tokens._replace(web_searches=0)),
    }
    shares = record.split(whole if charge.cost is None else charge.cost, parts)
    return [shares[kind] for kind in parts]


class _Request(NamedTuple):
    model: str
    provider: str | None
    second: int
    entry: price_file.Entry | None


def _price_tokens(request: _Request, tokens: Tokens, charge: Charge) -> Quote:
    model, provider, second, entry = request
    length, guessed = 0 if charge.summed else tokens.input, False
    if entry is not None:
        cost, is_long = entry.price(model, tokens, length), entry.is_long(tokens.input)
        length = length if is_long else 0
    elif (listed := listing.find(model, provider)) is not None:
        standard = listed.standard(second)
        cost, is_long = standard.price(tokens, length), standard.is_long(tokens.input)
        if guessed := listed.guessed:
            message = "the price of the model %r is a guess: that of %r; to make it certain, %s"
            warn_once(("guessed", model), message, model, listed.name, _ADVICE)
    else:
        seller = f" from {provider!r}" if provider else ""
        message = "no price is known for the model %r%s; %s"
        warn_once(("unpriced", model), message, model, seller, _ADVICE)
        return Quote(None, unpriced=True)
    too_long = charge.summed and is_long
    if not (tier := charge.tier) or tier in _STANDARD_TIERS:
        return Quote(cost, False, too_long, guessed)
    factor, is_guess = _tier_factor(request, tier, tokens, length)
    if factor is not None:
        return Quote(round(cost * factor), False, too_long, guessed or is_guess)
    message = "no price is known for the service tier %r of the model %r; %s"
    warn_once(("tier", model, tier), message, tier, model, _ADVICE)
    # Anthropic's priority tier is capacity that was bought beforehand, at any price.
    if tier in _EXPENSIVE_TIERS and not (tier == "priority" and _CLAUDE.search(model)):
        return Quote(cost, True, too_long, guessed)
    return Quote(None, unpriced=True)


def _tier_factor(
    request: _Request, tier: str, tokens: Tokens, length: int
) -> tuple[Fraction | None, bool]:
    """Return a tier's multiplier, from the file or else the list, and whether it is a guess."""
    model, provider, second, entry = request
    if entry is not None and tier in entry.tiers:
        return entry.tiers[tier], False
    listed = listing.find(model, provider)
    if listed is None or (found := listed.tier(tier, second)) is None:
        return None, False
    rates, standard = found
    factor = Fraction(rates.price(tokens, length), standard.price(tokens, length) or 1)
    # The tier may be listed only from a later day, when the model had another price.
    return factor, entry is None and standard is not listed.standard(second)


def _regional_premium(model: str) -> Fraction:
    """Return a region's multiplier. The list has Bedrock's, but not Vertex's or Anthropic's."""
    found = _CLAUDE.search(model.lower())
    version = (int(found[1]), int(found[2] or 0)) if found else (0, 0)
    return _REGIONAL_PREMIUM if version >= _REGIONAL_SINCE else Fraction(1)


def _price_search(request: _Request) -> int | None:
    model, provider, second, entry = request
    if entry is not None and entry.web_search is not None:
        return entry.web_search
    if (listed := listing.find(model, provider)) and (each := listed.standard(second).web_search()):
        return each
    message = "no web_search price is known for the model %r; %s"
    warn_once(("searches", model), message, model, _ADVICE)
    return None


def priced(
    charge: Charge, main_model: str | None, provider: str | None
) -> tuple[Charge | None, Unmetered | None]:
    """Return the charge with its cost, and the reason if that cost is incomplete.

    The charge is None if it must be priced from tokens that cannot be right.
    """
    model, tokens = charge.model or main_model, charge.tokens
    rates, discount, broken = price_file.configured().terms_for(model)
    guessed = charge.basis == "guessed"
    from_tokens = charge.cost is None and charge.basis != "in_total"
    if charge.cost and charge.basis in ("listed", "estimated", "guessed"):
        charge = charge._replace(cost=discounted(charge.cost, discount))
    if charge.basis in ("listed", "negotiated", "guessed"):
        from_tokens = from_tokens or bool(tokens and model and rates)
    if charge.basis in ("listed", "negotiated"):
        charge = charge._replace(basis="guessed" if broken and charge.cost else "billed")
    if tokens is None or not tokens.consistent:
        return (None, Unmetered("invalid")) if from_tokens else (charge._replace(tokens=None), None)
    if not from_tokens:
        return charge, None
    found = quote(charge if charge.model else charge._replace(model=model), provider)
    basis: Basis = "in_total" if found.cost is None else "estimated"
    if found.cost and (found.guessed or broken or (guessed and not rates)):
        basis = "guessed"
    cost = found.cost and discounted(found.cost, discount)
    charge = charge._replace(cost=cost, basis=basis, unpriced=found.unpriced)
    return charge, Unmetered("no_usage") if found.too_long else None


def priced_total(total: SessionTotal, main_model: str | None) -> SessionTotal:
    """Return a running total with the discount that applies to its growth."""
    if not total.listed:
        return total
    return total._replace(discount=price_file.configured().terms_for(main_model).discount)
