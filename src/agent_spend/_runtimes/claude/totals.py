"""Keeps one process's running total, and says how far it has grown since the last result.

A resumed total starts at the one that the session last saved, except on the oldest CLIs. Where the
first result does not give its own cost, that baseline comes from the transcript or the ledger. The
command is not believed when it says nothing of resuming.
"""

from collections.abc import Iterable
from typing import NamedTuple

from agent_spend._base.wire import Json
from agent_spend._contract.decoder import Host
from agent_spend._model.record import Tokens
from agent_spend._runtimes.claude import transcript, wire
from agent_spend._runtimes.claude.start import Start
from agent_spend._runtimes.claude.wire import NOTHING, Spend

_SIGKILL = (-9, 137)


class Growth(NamedTuple):
    total: Spend | None
    spend: Spend | None
    """None if the total, or what it grew from, is unknown."""
    certain: bool = True


class Totals:
    def __init__(self, host: Host, start: Start) -> None:
        self._host, self._start = host, start
        self.are_saved = True
        """The CLI saves its total as it exits, for a resume to start from."""
        self._last: Spend | None = None
        self._is_first = True
        self._cleared = False

    def clear(self) -> None:
        """`/clear` starts a new session, whose total starts at zero."""
        self._last, self._is_first, self._cleared = NOTHING, False, True

    async def at_result(self, result: Json, session_id: str) -> Growth:
        total = wire.running_total(result.get("total_cost_usd"), result.get("modelUsage"))
        growth = await self._growth(total, result, session_id)
        return growth._replace(certain=False) if wire.contradicts(result, total) else growth

    async def _growth(self, total: Spend | None, result: Json, session_id: str) -> Growth:
        grown = total.since(self._last) if total and self._last else None
        is_first, cleared = self._is_first, self._cleared
        self._last, self._is_first, self._cleared = total, False, False
        # Within a process the totals say the same as the result's own figure, and cannot repeat.
        if grown is not None and not cleared:
            return Growth(total, grown)
        own = wire.by_model(result.get("model_usage_since_last_result"))
        if own is not None or not is_first or total is None:
            return Growth(total, own or grown)
        return await self._first_growth(total, wire.api_tokens(result.get("usage")), session_id)

    async def _first_growth(self, total: Spend, turn: Tokens | None, session_id: str) -> Growth:
        if not self.are_saved or _explains(turn, total):
            return Growth(total, total)
        saved = await self._restored(session_id)
        if saved and (spend := _growth(total, saved, turn)):
            return Growth(total, spend)
        # The last total that we saw is what the CLI restored, unless a process was killed, ran
        # beside another, or spent after its last result. Tokens that match rule that out.
        last = self._remembered(session_id)
        if last and (spend := _growth(total, last, turn)):
            return Growth(total, spend, turn is None or not spend.models or _explains(turn, spend))
        if self._start.resumed or last:
            return Growth(total, None)
        # The tokens beyond the turn's are a subagent's, unless a wrapper has resumed a session.
        is_new = not self._start.args or self._start.new_id == session_id
        return Growth(total, total, is_new or turn is None or not total.models)

    async def at_exit(self, session_id: str, exit_code: int | None) -> Growth:
        """By the total that the process saved, if it did and that is within reach."""
        if self._is_first:
            fresh = None if self._start.resumed else NOTHING
            self._last = await self._restored(session_id) or fresh
        if self._last is None or not self._saves(exit_code):
            return Growth(None, None)
        total = await self._host.in_thread(transcript.total_at_exit, self._start, session_id)
        if total is None or (spend := total.since(self._last)) is None:
            return Growth(None, None)
        self._last, self._is_first = total, False
        return Growth(total, spend)

    def restorable(
        self, session_id: str, exit_code: int | None, booked: Iterable[tuple[str, int, Tokens]]
    ) -> Spend | None:
        """The saved total that could not be read: past what was `booked`, so that no later send
        books that again."""
        if not self._saves(exit_code):
            return None
        total = self._last or self._remembered(session_id)
        for request in booked:
            total = total and total.plus(*request)
        return total

    def _saves(self, exit_code: int | None) -> bool:
        return self.are_saved and exit_code not in _SIGKILL

    async def _restored(self, session_id: str) -> Spend | None:
        return await self._host.in_thread(transcript.restored_total, self._start, session_id)

    def _remembered(self, session_id: str) -> Spend | None:
        parent_id = self._start.resume_id if self._start.fork else None
        session = self._host.stored_session("claude", parent_id or session_id)
        return wire.from_bookmark(session.saved_state if session else None)


def _explains(turn: Tokens | None, spend: Spend) -> bool:
    """The main loop's tokens in this turn account for all of it."""
    if turn is None or not any(turn):
        return spend.cost == 0
    return bool(spend.models) and spend.tokens[:4] == turn[:4]


def _growth(total: Spend, baseline: Spend, turn: Tokens | None) -> Spend | None:
    """None unless it includes the turn's tokens, as any true growth does."""
    growth = total.since(baseline)
    if growth is None or turn is None or not total.models:
        return growth
    if baseline.cost and not baseline.models:
        return growth
    return growth if min(growth.tokens.minus(turn)[:4]) >= 0 else None
