"""The facts of a send of which only the rollouts tell: a watched turn, or a plain `codex exec`."""

from collections.abc import Iterator

from agent_spend._model.events import FREE, Charge, Event, SendInfo, Unmetered
from agent_spend._model.record import Outcome
from agent_spend._runtimes.codex.baseline import Baseline
from agent_spend._runtimes.codex.charges import gaps
from agent_spend._runtimes.codex.recorded_turn import RecordedTurn
from agent_spend._runtimes.codex.tiers import as_recorded


class Unheard:
    """No output of Codex's has been heard for it."""

    def __init__(self, parts: list[RecordedTurn], configured_tier: str | None) -> None:
        self.parts = parts
        """A turn, and then those that it led to."""
        self.left_out: set[tuple[str, str]] = set()
        """Each model and tier that it has priced as standard, for want of proof."""
        self._configured_tier = configured_tier
        self._about = SendInfo()

    @property
    def outcome(self) -> Outcome:
        first = self.parts[0]
        if first.completed:
            return "failed" if first.failed else "passed"
        return "cancelled" if first.aborted else "died"

    def news(self) -> Iterator[Event]:
        """What it has not given yet."""
        first = self.parts[0]
        billing = next((part.billing for part in self.parts if part.billing), None)
        about = SendInfo(model=first.model, provider=first.provider, billing=billing)
        if about != self._about:
            self._about = about
            yield about
        for part in self.parts:
            for charge in part.charges[part.told :]:
                yield from self._with_tier(part, charge)
            part.told = len(part.charges)

    def closing(self) -> Iterator[Event]:
        """What only its end shows."""
        if self.outcome == "died":
            yield Unmetered("no_result")
        if not all(part.completed for part in self.parts):
            yield Unmetered("cut_request")
        yield from gaps(self.parts)
        if self.outcome == "passed" and not any(part.requests for part in self.parts):
            yield Unmetered("no_usage")
        elif self.outcome == "failed" and not any(it.charges or it.unreported for it in self.parts):
            yield FREE._replace(at_ns=self.parts[0].last_ns, basis="estimated")

    def saved_state(self) -> SendInfo:
        last = [part for part in self.parts if part.thread == self.parts[0].thread][-1]
        if last.total is None:
            return SendInfo()
        return SendInfo(
            saved_state=Baseline(last.total, model=last.model, tier=last.tier).saved_state
        )

    def _with_tier(self, part: RecordedTurn, charge: Charge) -> list[Event]:
        """A subagent has its parent's tier, also where its own rollout names none."""
        if charge.tokens and charge.tokens.web_searches:
            return [charge]
        charge = charge._replace(tier=charge.tier or self.parts[0].tier)
        facts = as_recorded(charge, part.catalogued, self._configured_tier)
        if charge.model and charge.tier and charge not in facts:
            self.left_out.add((charge.model, charge.tier))
        return facts
