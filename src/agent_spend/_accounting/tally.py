"""Collects the evidence for one send, in constant space however often it is told."""

from agent_spend._accounting import price_file, prices
from agent_spend._accounting.record import UNKNOWN_MODEL, Reason, Tokens, build
from agent_spend._accounting.totals import MAX_SEND_COST, Claim

_MAX_MODELS = 64


class _Part:
    """The charges of one stretch of a send."""

    cost: int | None = None
    reported: int = 0
    estimated: bool = False
    unpriced: bool = False

    def absorb(self, other: "_Part") -> None:
        if other.cost is not None:
            self.cost = (self.cost or 0) + other.cost
        self.reported += other.reported
        self.estimated |= other.estimated
        self.unpriced |= other.unpriced


class Tally:
    """Money is in nanodollars. A None where money is expected marks the send as invalid."""

    model: str | None = None
    """The send's main model; the first one charged, unless set."""
    provider: str | None = None
    """A `gen_ai.provider.name`, which also selects the price list."""
    resumed = False
    """The session may have spent money before this send."""
    restarts = True
    """Whether a running total that falls has restarted; if not, it is a new baseline."""
    covered_later = True
    """Whether the session's next running total will include charges made after its last."""
    memo: str | None = None
    """A note for whoever meters this session next; see `recall`."""
    reported_total: int | None = None
    _reason: Reason | None = None
    _first: int | None = None
    _growth = 0

    def __init__(self) -> None:
        self._weights: dict[str, int] = {}
        self._tokens: dict[str, Tokens] = {}
        self._own = _Part()  # confirmed by `anchor`
        self._covered = _Part()  # superseded by `total`
        self._tail = _Part()  # since the last of either

    def flag(self, reason: Reason) -> None:
        """Mark the send as unmetered: some of its spend may be missing. The first reason stays."""
        self._reason = self._reason or reason

    def add_cost(
        self,
        cost: int | None,
        model: str | None = None,
        tokens: Tokens | None = None,
        *,
        estimated: bool = False,
    ) -> None:
        """Add dollars that belong to this send. Zero says that the send was free so far."""
        key = None if tokens is None else self.add_tokens(model, tokens)
        tail = self._tail
        if cost is None or not 0 <= cost <= MAX_SEND_COST - (tail.cost or 0):
            self.flag("invalid")
            return
        tail.cost = (tail.cost or 0) + cost
        if estimated:
            tail.estimated = True
        else:
            tail.reported += cost
        if cost:
            self._weights[key or self._key(model)] += cost

    def add_list_price(self, cost: int | None, model: str | None, tokens: Tokens | None) -> None:
        """Add dollars from the runtime's own price list, which the user's price file beats."""
        own = price_file.configured()
        if tokens is not None and (cost is None or (model and own.rates_for(model))):
            self.add_request(model, tokens)
        else:
            self.add_cost(cost, model, tokens, estimated=own.broken)

    def add_request(self, model: str | None, tokens: Tokens, *, tier: str | None = None) -> None:
        """Add one model request, priced from its tokens."""
        if not tokens.consistent:
            self.flag("invalid")
            return
        name = model or self.model
        cost = prices.price(name, tokens, self.provider, tier)
        if cost is None:
            self.add_tokens(model, tokens)
            self._tail.unpriced = True
        else:
            self.add_cost(cost, model, tokens, estimated=True)
            if tokens.web_searches and not prices.knows_searches(name, self.provider):
                self._tail.unpriced = True

    def add_uncovered_request(self, model: str | None, tokens: Tokens) -> None:
        """Add a request that no running total will include, such as one to the user's own key."""
        tail, self._tail = self._tail, self._own
        try:
            self.add_request(model, tokens)
        finally:
            self._tail = tail

    def add_tokens(self, model: str | None, tokens: Tokens) -> str | None:
        """Count tokens whose dollars arrive another way. Returns the model that they went to."""
        if not tokens.consistent:
            return None
        key, counted = self._key(model), self._tokens
        counted[key] = counted[key].plus(tokens) if key in counted else tokens
        return key

    def total(self, total: int | None) -> None:
        """Give the session's running total. Its growth replaces the charges added so far."""
        if total is None:
            self.flag("invalid")
            return
        if (last := self.reported_total) is None:
            self._first = total
        elif (growth := total - last if total >= last else total) > MAX_SEND_COST - self._growth:
            self.flag("invalid")
            return
        elif self._first is None:  # the baseline is this send's own anchor
            self._grow_from_anchor(growth)
            self.anchor(total)
            return
        else:
            self._growth += growth
        self.reported_total = total
        self._covered.absorb(self._tail)
        self._tail = _Part()

    def anchor(self, total: int | None) -> None:
        """Give the session's running total, when the charges added so far are already right.

        It is exported, and remembered as the next baseline; nothing is subtracted from it.
        """
        if total is None:
            return
        self.reported_total = total
        self._own.absorb(self._tail)
        self._tail = _Part()

    def _grow_from_anchor(self, growth: int) -> None:
        floor, self._tail = self._tail.reported, _Part()
        weights = self._weights.copy()
        self.add_cost(max(floor, growth))
        if any(weights.values()):  # the charges that it replaces say how the models share it
            self._weights = weights

    def _key(self, model: str | None) -> str:
        self.model = self.model or model
        key = model or self.model or UNKNOWN_MODEL
        if key not in self._weights:
            if len(self._weights) >= _MAX_MODELS:
                key = UNKNOWN_MODEL
            self._weights.setdefault(key, 0)
        return key

    @property
    def has_evidence(self) -> bool:
        """Whether anything was said of the send's cost."""
        own, tail = self._own, self._tail
        priced = own.cost is not None or tail.cost is not None or self._first is not None
        return priced or own.unpriced or tail.unpriced

    def _close(self) -> tuple[Claim, Reason | None, bool]:
        """The claim for the ledger, why the send is unmetered, and whether it is an estimate."""
        own, tail = self._own, self._tail
        reason = self._reason or ("unpriced" if own.unpriced or tail.unpriced else None)
        credited = self.covered_later and bool(tail.cost)
        claim = (
            own.cost if tail.cost is None else (own.cost or 0) + tail.cost,
            self._first,
            self._growth,
            self._covered.reported,
            self._covered.cost,
            self.reported_total,
            (tail.cost or 0) if credited else 0,
            credited and tail.estimated,
            self.resumed,
            self.restarts,
            self.memo,
        )
        return build(Claim, claim), reason, own.estimated or tail.estimated
