"""Follows the app-server's running token totals, to get each request of a thread's turns."""

from dataclasses import dataclass

from opentelemetry.context import Context

from agent_spend._base.wire import Json, text
from agent_spend._contract.decoder import Send
from agent_spend._model.record import Reason, Tokens
from agent_spend._runtimes.codex.turns import SUBAGENT, Turn
from agent_spend._runtimes.codex.usage import NOTHING, covers, provider_name, tokens_of


@dataclass(slots=True)
class StreamedTurn(Turn):
    """A turn as far as notifications show it."""

    tier: str | None = None
    opening_model: str | None = None
    """A compaction that opens the turn runs on the model of the turn before."""
    doubt: Reason | None = None
    """Why it may lack a request that the rollout has."""
    compacting_from: int | None = None
    """During a compaction, the number of requests before it."""

    def begin_compaction(self) -> None:
        self.compacting_from = self.requests

    def end_compaction(self) -> None:
        if self.compacting_from == self.requests:  # done by the server, outside the totals
            self.doubt = self.doubt or "no_usage"
        self.compacting_from = None

    def end(self, *, answered: bool) -> None:
        if answered and not self.requests:
            self.doubt = self.doubt or "no_usage"

    def grow(self, tokens: Tokens, at_ns: int) -> None:
        if tokens != NOTHING:
            model = self.opening_model if self.compacting_from == 0 else self.model
            self.add_request(tokens, model, self.tier, at_ns)
        elif self.compacting_from is None:
            self.unreported += 1


@dataclass(slots=True)
class Thread:
    id: str
    model: str | None = None
    tier: str | None = None
    provider: str | None = None
    path: str | None = None
    ephemeral: bool = False
    session_id: str | None = None
    """For a subagent, the user's thread."""
    caller: Send | Context | None = None
    """The last one, for a turn that Codex starts by itself."""
    has_goal: bool = False
    total: Tokens | None = NOTHING
    total_is_guess: bool = True
    total_may_lag: bool = False
    """An interrupt can swallow the news of the last request, which the next total then includes."""
    turn: StreamedTurn | None = None
    last_turn_id: str | None = None
    last_model: str | None = None

    def configure(self, settings: Json) -> None:
        self.model = text(settings.get("model")) or self.model
        self.tier = text(settings.get("serviceTier")) or "default"
        self.provider = provider_name(settings.get("modelProvider")) or self.provider

    def inherit(self, parent: "Thread", model: str | None) -> None:
        self.model, self.tier = model or parent.model, parent.tier
        self.provider, self.ephemeral = parent.provider, parent.ephemeral
        if turn := self.turn:
            turn.model = turn.opening_model = self.model
            turn.tier, turn.agent = self.tier, SUBAGENT
            turn.charges = [
                charge._replace(model=self.model, tier=self.tier, agent=SUBAGENT)
                for charge in turn.charges
            ]

    def begin_turn(self, turn_id: str, root: str, tier: str | None) -> StreamedTurn:
        opening = self.last_model or self.model
        agent = SUBAGENT if self.session_id else None
        self.turn = StreamedTurn(
            turn_id, root, self.model, agent, tier=tier or self.tier, opening_model=opening
        )
        self.last_model = self.model
        return self.turn

    def take_usage(self, turn_id: object, usage: Json, at_ns: int) -> None:
        """Go by the growth of `total`: `last` is stale after a cut or truncated request."""
        total, last = tokens_of(usage.get("total")), tokens_of(usage.get("last"))
        # A resume or a fork replays the inherited total under the id of an old turn.
        turn = self.turn if self.turn and self.turn.id == turn_id else None
        if total is None:
            if turn:
                turn.doubt = "invalid"
            self.total_is_guess = True
            return
        before, guessed, lagged = self.total, self.total_is_guess, self.total_may_lag
        self.total, self.total_is_guess, self.total_may_lag = total, False, False
        if turn is None:
            return
        growth = total.minus(before) if before is not None and covers(total, before) else None
        if total == NOTHING and before != NOTHING:  # the refused request of an overflow
            turn.unreported = max(0, turn.unreported - 1)
        elif growth is not None and growth in (last, NOTHING):
            turn.grow(growth, at_ns)
        elif growth is None or guessed:
            turn.doubt = turn.doubt or "no_baseline"
        elif lagged and last is not None and covers(growth, last):
            turn.grow(last, at_ns)
            turn.doubt = turn.doubt or "no_baseline"
        else:
            turn.grow(growth, at_ns)
