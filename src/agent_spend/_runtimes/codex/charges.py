"""Puts the requests of Codex's turns on a send, as they come to light."""

from collections.abc import Iterable, Iterator

from agent_spend._contract.decoder import Send
from agent_spend._model.events import Charge, Ended, SendInfo, Unmetered
from agent_spend._model.record import Tokens
from agent_spend._runtimes.codex.recorded_turn import RecordedTurn
from agent_spend._runtimes.codex.tiers import Tiers
from agent_spend._runtimes.codex.trail import Trail
from agent_spend._runtimes.codex.turns import Turn
from agent_spend._runtimes.codex.usage import NOTHING, covers


class Charges:
    def __init__(self, send: Send, tiers: Tiers) -> None:
        self._send, self._tiers = send, tiers
        self._keys: set[str | None] = set()
        self._tokens: dict[str, Tokens] = {}  # by turn

    @property
    def any(self) -> bool:
        return bool(self._keys)

    def tell_recorded(self, turn: RecordedTurn, trail: Trail) -> None:
        if turn.billing and turn.billing != self._send.about.billing:
            self._send.report(SendInfo(billing=turn.billing))
        for charge in turn.charges[turn.told :]:
            self._tell(turn, trail.as_asked(turn, charge))

    def tell_streamed(self, turn: Turn) -> bool:
        """Add what the rollout lacks. False if that would come to more than the stream's sum."""
        for charge in turn.charges[turn.told :]:
            told = self._tokens.get(turn.id, NOTHING).plus(charge.tokens or NOTHING)
            if charge.key not in self._keys and not covers(turn.tokens, told):
                return False
            self._tell(turn, charge)
        return True

    def _tell(self, turn: Turn, charge: Charge) -> None:
        turn.told += 1
        if charge.key not in self._keys:
            self._keys.add(charge.key)
            told = self._tokens.get(turn.id, NOTHING)
            self._tokens[turn.id] = told.plus(charge.tokens or NOTHING)
            self._send.report(self._tiers.as_sent(charge))


def gaps(turns: Iterable[RecordedTurn], *, cut: bool = False) -> Iterator[Unmetered]:
    """`cut` says that a request without usage was most likely cut off, rather than answered."""
    for turn in turns:
        if turn.damaged:
            yield Unmetered("invalid")
        if turn.unreported:
            yield Unmetered("cut_request" if cut else "no_usage")


def charge_nothing(send: Send) -> None:
    """Say that a send without requests is free, which is not the same as saying nothing."""
    if not send.has_evidence:
        send.report(Charge(cost=0, basis="estimated"))


def end_free(send: Send, ended: Ended) -> None:
    charge_nothing(send)
    send.report(ended)
