"""What the ledger keeps of an open send, so that another process can find its requests."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from agent_spend._model.events import Charge, Event, SendInfo
from agent_spend._runtimes.codex.recorded_turn import RecordedTurn
from agent_spend._runtimes.codex.rollout_paths import created_ms
from agent_spend._runtimes.codex.rollouts import Found, Rollouts
from agent_spend._runtimes.codex.tiers import Tiers


class Trail(NamedTuple):
    """Another release may read it, so a field keeps its name and its meaning."""

    home: str
    thread: str
    since_ms: int
    path: str | None = None
    roots: tuple[str, ...] = ()
    """The user's turns that the send consists of."""
    begun_by_ms: int = 0
    """Until `roots` are known: the send is the thread's first turn between `since_ms` and this."""
    only: tuple[str, ...] = ()
    """The turns of a subagent that woke when the send of its root had ended."""
    turn_tiers: Mapping[str, str] = {}
    """A service tier for one turn alone. No rollout shows it, and no subagent inherits it."""
    tier: str | None = None
    """The thread's service tier, for requests whose rollout names none."""
    left_out: tuple[tuple[str, ...], ...] = ()
    """See `Tiers`."""

    @property
    def about(self) -> SendInfo:
        return SendInfo(trail=self._asdict())

    def rollouts(self) -> Rollouts:
        return Rollouts(Path(self.home), self.thread, self.since_ms, self.path)

    def as_asked(self, turn: RecordedTurn, charge: Charge) -> Charge:
        return charge._replace(tier=self.turn_tiers.get(turn.id) or charge.tier or self.tier)

    def turns_in(self, found: Found) -> list[RecordedTurn]:
        """The send's turns, without those of the session's earlier and later sends."""
        if self.only:
            return [turn for turn in found.own if turn.id in self.only]
        roots = self.roots or [
            turn.root
            for turn in found.own
            if self.since_ms <= (created_ms(turn.root) or 0) <= self.begun_by_ms
        ][:1]  # fmt: skip
        return [turn for turn in found.own + found.others if turn.root in roots]


def recover(saved: Mapping[str, Any]) -> Iterator[Event]:
    trail = Trail(**{name: value for name, value in saved.items() if name in Trail._fields})
    tiers = Tiers(trail.left_out)
    for turn in trail.turns_in(trail.rollouts().read(others=True)):
        if turn.agent is None:
            yield SendInfo(provider=turn.provider, billing=turn.billing)
        for charge in turn.charges:
            yield tiers.as_sent(trail.as_asked(turn, charge))
