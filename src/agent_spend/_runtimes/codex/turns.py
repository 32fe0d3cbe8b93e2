"""One turn of one thread: its requests, under keys that the stream and the rollouts agree on."""

from collections import Counter
from dataclasses import dataclass, field

from agent_spend._model.events import Charge, request_key
from agent_spend._model.record import Tokens
from agent_spend._runtimes.codex.usage import NAME, NOTHING

SUBAGENT = "subagent"
"""The name of one that has no role."""


@dataclass(slots=True)
class Turn:
    id: str
    root: str
    """The user's turn that led to this one."""
    model: str | None = None
    agent: str | None = None
    charges: list[Charge] = field(default_factory=list)
    """Its requests and its web searches."""
    tokens: Tokens = NOTHING
    requests: int = 0
    unreported: int = 0
    """Requests that began to answer and left no usage."""
    told: int = 0
    """How many of the charges its send has."""
    _alike: Counter[Tokens] = field(default_factory=Counter)

    def add_request(
        self, tokens: Tokens, model: str | None, tier: str | None, at_ns: int = 0
    ) -> None:
        self.requests += 1
        self._add(tokens, model, tier, at_ns)

    def add_search(self, at_ns: int = 0) -> None:
        self._add(Tokens(web_searches=1), self.model, None, at_ns)

    def _add(self, tokens: Tokens, model: str | None, tier: str | None, at_ns: int) -> None:
        """The stream has no response ids and lacks some requests, so the key is a request's counts,
        and its number among those that have the same. No other session has this turn's id."""
        self._alike[tokens] += 1
        key = request_key(NAME, self.id, *tokens, self._alike[tokens])
        self.charges.append(Charge(key, at_ns, model, tokens, tier=tier, agent=self.agent))
        self.tokens = self.tokens.plus(tokens)
