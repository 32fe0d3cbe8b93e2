"""Puts what the CLI says was spent into the parts of an `SendTotal`.

Its dollars stand unless they are not the bill's. The tokens are then priced request by request.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from agent_spend._base.wire import Json
from agent_spend._model.events import Basis, Charge
from agent_spend._model.record import Tokens
from agent_spend._pricing import listing, price_file, prices
from agent_spend._runtimes.claude import models, wire
from agent_spend._runtimes.claude.wire import Share, Spend


class Setup(NamedTuple):
    main: str | None
    """The main loop's model."""
    provider: str
    env: Mapping[str, str]

    def placed(self, request: Charge) -> Charge:
        """Vertex's ids do not show a region."""
        if self.provider != models.VERTEX:
            return request
        reach = models.reach(request.model or "", self.provider, self.env)
        return request._replace(regional=reach == "regional")


def of_spend(spend: Spend, result: Json, setup: Setup, seen: Sequence[Charge]) -> list[Charge]:
    """The result's `usage`, which is the main loop's, gives what the breakdown lacks."""
    turn = wire.api_tokens(result.get("usage"))
    if not spend.models:
        total = wire.by_model(result.get("modelUsage")) or spend
        # Apart, since those tokens may be only some of what the dollars paid for.
        counted = Charge(tokens=turn if spend.cost else None, basis="in_total")
        doubted = models.reach(setup.main or "", setup.provider, setup.env) != "global"
        basis = "estimated" if doubted and spend.cost else _basis(*total.models.values())
        return [counted, Charge(cost=spend.cost, basis=basis)]
    # Only some versions count one-hour writes apart.
    writes_1h = turn.cache_write_1h if turn and not spend.tokens.cache_write_1h else 0
    main = models.among(setup.main or "", spend.models) or spend.main_model
    parts = []
    for name, share in spend.models.items():
        own = [it for it in seen if (models.among(it.model or "", spend.models) or main) == name]
        tokens = share.tokens
        if not spend.tokens.cache_write_1h:
            seen_tokens = reduce(Tokens.plus, (it.tokens or Tokens() for it in own), Tokens())
            in_requests = seen_tokens.cache_write_1h if seen_tokens.input <= tokens.input else 0
            known = max(in_requests, writes_1h if name == main else 0)
            tokens = tokens._replace(cache_write_1h=min(known, tokens.cache_write))
        parts += _of_share(name, share._replace(tokens=tokens), setup, own)
    return parts


def _of_share(name: str, share: Share, setup: Setup, seen: list[Charge]) -> list[Charge]:
    reported = Charge(model=name, tokens=share.tokens, cost=share.cost, basis=_basis(share))
    if not any(share.tokens):
        return [reported]
    if price_file.configured().terms_for(name).rates:
        return _one_by_one(name, share.tokens, setup, [it._replace(model=name) for it in seen])
    if share.negotiated:
        return [reported]
    # A gateway can answer with another model than the one that the CLI asked for, and priced.
    foreign = [it.model for it in seen if it.model and models.is_foreign(it.model)]
    if share.guessed or foreign:
        replied = (seen[-1].model if seen else None) or name
        return _one_by_one(foreign[-1] if foreign else replied, share.tokens, setup, seen)
    reach = models.reach(name, setup.provider, setup.env)
    if reach == "regional":
        seen = [it._replace(model=models.to_price(it.model or name, name)) for it in seen]
    ours = _one_by_one(name, share.tokens, setup, seen)
    if any(it.tier not in (None, "fast") for it in seen):  # the CLI knows no other tier
        return ours
    if reach == "global" and share.vouched:
        return [reported]
    if reach == "unknown" or listing.find(name, setup.provider) is None:
        return [reported._replace(basis="estimated")]
    return [reported] if reach == "global" and _may_cost(ours, share.cost, setup) else ours


def _may_cost(parts: Sequence[Charge], cost: int, setup: Setup) -> bool:
    """An old CLI does not say when it has guessed a price, so our list is the check. Of a sum it
    is not known how long the requests were, or how long their writes are kept."""
    least = most = 0
    for part in parts:
        low = high = prices.quote(part, setup.provider)
        if part.summed and part.tokens:
            dearest = part.tokens._replace(cache_write_1h=part.tokens.cache_write)
            high = prices.quote(part._replace(tokens=dearest, summed=False), setup.provider)
        if low.unpriced:  # such as a speed that only the CLI knows
            return True
        least, most = least + (low.cost or 0), most + (high.cost or 0)
    return least - wire.ROUNDING <= cost <= most + wire.ROUNDING


def _basis(*shares: Share) -> Basis:
    return "negotiated" if any(share.negotiated for share in shares) else "listed"


def of_tokens(result: Json, setup: Setup, seen: Sequence[Charge]) -> list[Charge]:
    """For a result whose dollars are of no use: the main loop's tokens, and subagents' requests."""
    if (turn := wire.api_tokens(result.get("usage"))) is None:
        return list(seen)
    own = [request for request in seen if request.agent is None]
    main = own[-1].model if own else setup.main
    return [*_one_by_one(main, turn, setup, own), *(it for it in seen if it.agent is not None)]


def _one_by_one(
    model: str | None, tokens: Tokens, setup: Setup, seen: Sequence[Charge]
) -> list[Charge]:
    """A request's rates depend on its size, so a sum is split as far as its requests were seen."""
    parts = []
    for request in seen:
        if (rest := tokens.minus(request.tokens or Tokens())).consistent:
            parts.append(request)
            tokens = rest
    if any(tokens) or not parts:
        parts.append(Charge(model=model, tokens=tokens, summed=True))
    return list(map(setup.placed, parts))


def priced(requests: Iterable[Charge], provider: str) -> Iterator[tuple[str, int, Tokens]]:
    """What each cost before any discount, as `Spend.plus` and `Spend.minus` take it."""
    for request in requests:
        if request.model and request.tokens:
            yield request.model, prices.quote(request, provider).cost or 0, request.tokens
