"""What only a saved total reveals: titles, prompt suggestions, and other requests with no line.

It goes by tokens, and over the session's whole life. So what a total lacks, as after a kill or
beside a second process, can make this too low, but nothing is ever counted twice.
"""

from collections import defaultdict

from agent_spend._model.events import Charge, request_key
from agent_spend._model.record import Tokens
from agent_spend._runtimes.claude import models
from agent_spend._runtimes.claude.wire import Spend


class Hidden:
    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._known: defaultdict[str, Tokens] = defaultdict(Tokens)
        """By model: all that needs no explaining."""
        self._totals = 0

    def note(self, request: Charge, instead_of: Charge | None = None) -> None:
        before = instead_of.tokens if instead_of else None
        more = (request.tokens or Tokens()).minus(before or Tokens())
        self._known[request.model or ""] = self._known[request.model or ""].plus(more)

    def reveal(self, total: Spend, at_ns: int) -> list[Charge]:
        """A charge for each model of which the total has more than is known."""
        self._totals += 1
        rests: defaultdict[str, Tokens] = defaultdict(Tokens)
        for asked, share in total.models.items():
            name = models.among(asked, rests) or models.without_context(asked)
            rests[name] = rests[name].plus(share.tokens)
        if not rests:
            return []
        # A gateway can answer under another name, and it is that model which is priced.
        main, replied = models.among(total.main_model, rests) or "", {}
        for model, tokens in self._known.items():
            if (own := models.among(model, rests)) is None and models.is_foreign(model):
                replied[main] = model
            rests[own or main] = rests[own or main].minus(tokens)
        rests = defaultdict(Tokens, {replied.get(name, name): it for name, it in rests.items()})
        charges = []
        for name, rest in rests.items():
            self._known[name] = self._known[name].plus(Tokens._make(max(0, n) for n in rest))
            # Only some versions count one-hour writes apart.
            tokens = rest._replace(cache_write_1h=max(0, rest.cache_write_1h))
            key = request_key("claude", self._session_id, "total", self._totals, name)
            charges.append(Charge(key, at_ns, name, tokens, summed=True))
        if not all(charge.tokens and charge.tokens.consistent for charge in charges):
            return []
        return [charge for charge in charges if any(charge.tokens or ())]
