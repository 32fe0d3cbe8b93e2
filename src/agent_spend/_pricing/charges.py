"""Gives a charge its dollars, as it is told. From then on it is only added up.

This is the one place where a discount is decided, so nothing gets it twice.
"""

from agent_spend._model.events import Charge, SessionTotal, Unmetered
from agent_spend._model.record import discounted
from agent_spend._pricing import price_file, prices


def priced(
    charge: Charge, main_model: str | None, provider: str | None
) -> tuple[Charge | None, Unmetered | None]:
    """No charge if it must be priced from tokens that cannot be right."""
    model, tokens = charge.model or main_model, charge.tokens
    own = price_file.configured()
    rates, discount = own.terms_for(model)
    from_tokens = charge.cost is None and charge.basis != "in_total"
    if charge.cost and charge.basis in ("listed", "estimated"):
        charge = charge._replace(cost=discounted(charge.cost, discount))
    if charge.basis in ("listed", "negotiated"):
        from_tokens = from_tokens or bool(tokens and model and rates)
        charge = charge._replace(basis="estimated" if own.broken else "billed")
    if tokens is None or not tokens.consistent:
        return (None, Unmetered("invalid")) if from_tokens else (charge._replace(tokens=None), None)
    if not from_tokens:
        return charge, None
    cost, unpriced, too_long = prices.quote(charge._replace(model=model), provider)
    found = charge._replace(
        cost=cost and discounted(cost, discount),
        basis="in_total" if cost is None else "estimated",
        unpriced=unpriced,
    )
    return found, Unmetered("no_usage") if too_long else None


def priced_total(total: SessionTotal, main_model: str | None) -> SessionTotal:
    if not total.listed:
        return total
    return total._replace(discount=price_file.configured().terms_for(main_model).discount)
