"""Gives a charge its cost when it is reported. After that, costs are only added up.

This is the one place where a discount is taken off, so nothing gets it twice.
"""

from agent_spend._model.events import Basis, Charge, SessionTotal, Unmetered
from agent_spend._model.record import discounted
from agent_spend._pricing import price_file, prices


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
    found = prices.quote(charge if charge.model else charge._replace(model=model), provider)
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
