"""Decides whether the CLI's dollars are the bill. If not, the tokens are priced one by one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from agent_spend._runtimes.claude import messages
from agent_spend._runtimes.claude.messages import BEDROCK, VERTEX, among, is_foreign
from agent_spend._runtimes.claude.totals import ModelSpend, Result, Spend
from agent_spend.plugin import Tokens, Usage
from agent_spend.plugin.tools import ROUNDING, has_own_price, is_listed, quote


class Pricer(NamedTuple):
    """Splits what a send spent into the parts for `report_total`."""

    main: str | None
    """The main loop's model."""
    provider: str
    env: Mapping[str, str]

    def with_region(self, request: Usage) -> Usage:
        """Mark a request to a regional endpoint of Vertex, whose model ids show no region."""
        if self.provider != VERTEX:
            return request
        return request.replace(regional=self._endpoint(request.model or "") == "regional")

    def at_list_price(self, requests: Iterable[Usage]) -> Iterator[tuple[str, int, Tokens]]:
        """Yield what each request cost, in the form that `Spend.plus` and `Spend.minus` take."""
        for request in requests:
            if request.model and (tokens := request.tokens):
                yield request.model, quote(request, self.provider).cost or 0, tokens

    def from_spend(self, spend: Spend, result: Result, seen: Sequence[Usage]) -> list[Usage]:
        """Use the CLI's dollars where they hold. `seen` are the requests that are known."""
        turn = result.tokens
        if not spend.models:
            shares = (result.breakdown or spend).models.values()
            dollars = _reported(spend.cost, any(share.negotiated for share in shares))
            if spend.cost and self._endpoint(self.main or "") != "global":
                dollars = dollars.replace(cost_source="estimated")
            # The tokens are a part of their own, since the dollars may have paid for more.
            return [Usage.of(turn if spend.cost else None, cost_source="in_total"), dollars]
        main = among(self.main, spend.models) or spend.main_model
        counts_hour, parts = spend.tokens.cache_write_1h, []
        for name, share in spend.models.items():
            own = [it for it in seen if (among(it.model, spend.models) or main) == name]
            if share.tokens.cache_write and not counts_hour:  # only some versions count these
                known = add_up(own)
                hour = known.cache_write_1h if known.input <= share.tokens.input else 0
                hour = max(hour, turn.cache_write_1h if turn and name == main else 0)
                tokens = share.tokens._replace(cache_write_1h=min(hour, share.tokens.cache_write))
                share = share._replace(tokens=tokens)
            parts += self._from_share(name, share, own)
        return parts

    def from_tokens(self, result: Result, seen: Sequence[Usage]) -> list[Usage]:
        """Use the main loop's tokens and the subagents' requests, as the dollars are of no use."""
        if result.tokens is None:
            return list(seen)
        own = [request for request in seen if request.subagent is None]
        parts = self._one_by_one(own[-1].model if own else self.main, result.tokens, own)
        return [*parts, *(request for request in seen if request.subagent is not None)]

    def _from_share(self, name: str, share: ModelSpend, seen: list[Usage]) -> list[Usage]:
        reported = _reported(share.cost, share.negotiated, share.tokens, name)
        if not any(share.tokens):
            return [reported]
        if has_own_price(name):
            return self._one_by_one(name, share.tokens, [it.replace(model=name) for it in seen])
        if share.negotiated:
            return [reported]
        # A gateway can answer with another model than the one that the CLI asked for and priced.
        if foreign := [it.model for it in seen if it.model and is_foreign(it.model)]:
            return self._one_by_one(foreign[-1], share.tokens, seen)
        if share.guessed or not (share.admits_guesses or is_listed(name, self.provider)):
            # The price is made up, or may be, as for an application inference profile of Bedrock.
            replied = (seen[-1].model if seen else None) or name
            if is_foreign(replied) or has_own_price(replied) or is_listed(replied, self.provider):
                return self._one_by_one(replied, share.tokens, seen)
            return [reported.replace(cost_source="guessed")]
        return self._checked(reported, name, share, seen)

    def _checked(
        self, reported: Usage, name: str, share: ModelSpend, seen: list[Usage]
    ) -> list[Usage]:
        """Check the CLI's price of a known model. It knows no region, and no tier but `fast`."""
        endpoint = self._endpoint(name)
        if endpoint == "regional":
            seen = [it.replace(model=messages.name_to_price(it.model or name, name)) for it in seen]
        if any(it.service_tier not in (None, "fast") for it in seen):
            return self._one_by_one(name, share.tokens, seen)
        if endpoint == "global" and share.admits_guesses:
            return [reported]
        if endpoint == "unknown" or not is_listed(name, self.provider):
            return [reported.replace(cost_source="estimated")]
        ours = self._one_by_one(name, share.tokens, seen)
        return [reported] if endpoint == "global" and self._may_cost(ours, share.cost) else ours

    def _may_cost(self, parts: Sequence[Usage], cost: int) -> bool:
        """Check an old CLI's dollars against our list, since it does not say when it guesses.

        A sum gives a range, as the length of its requests and of their cache writes is unknown.
        """
        least = most = 0
        for part in parts:
            low = high = quote(part, self.provider)
            if part.is_sum:
                costly = part.replace(cache_write_1h_tokens=part.cache_write_tokens, is_sum=False)
                high = quote(costly, self.provider)
            if low.unpriced:  # such as a speed that only the CLI knows
                return True
            least, most = least + (low.cost or 0), most + (high.cost or 0)
        return least - ROUNDING <= cost <= most + ROUNDING

    def _one_by_one(self, model: str | None, tokens: Tokens, seen: Sequence[Usage]) -> list[Usage]:
        """Split a sum as far as its requests are known, since rates depend on a request's size."""
        parts = []
        for request in seen:
            if (rest := tokens.since(request.tokens or Tokens())) is not None:
                parts.append(request)
                tokens = rest
        if any(tokens) or not parts:
            at_ns = seen[-1].at_ns if seen else 0
            parts.append(Usage.of(tokens, model=model, at_ns=at_ns, is_sum=True))
        return list(map(self.with_region, parts))

    def _endpoint(self, model: str) -> Literal["global", "regional", "unknown"]:
        """Return the kind of endpoint. A regional one costs more than the CLI's price."""
        if self.provider == VERTEX:
            words = sorted(f"vertex-region-{messages.family(model)}".upper().split("-"))
            own = (self.env[name] for name in list(self.env) if sorted(name.split("_")) == words)
            region = next(own, None) or self.env.get("CLOUD_ML_REGION")
            return "unknown" if not region else "global" if region == "global" else "regional"
        if self.provider != BEDROCK or "global.anthropic." in model:
            return "global"
        return "regional" if "anthropic." in model else "unknown"


def add_up(requests: Iterable[Usage]) -> Tokens:
    return Tokens.sum(request.tokens for request in requests)


def _reported(
    cost: int, negotiated: bool, tokens: Tokens | None = None, model: str | None = None
) -> Usage:
    return Usage.of(tokens, cost, model=model, cost_source="negotiated" if negotiated else "listed")
