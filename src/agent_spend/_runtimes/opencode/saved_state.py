"""Where a session's books stand between two sends, and the work that a server did meanwhile."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from agent_spend._contract.decoder import Host, Send
from agent_spend._model.events import Ended, SendInfo
from agent_spend._runtimes.opencode.charges import charge
from agent_spend._runtimes.opencode.steps import Step

_CLOCK_DOUBT = 3000


class Mark(NamedTuple):
    """An `SendInfo.saved_state`. Times are in milliseconds, by OpenCode's clock."""

    booked: int = 0
    """Earlier sends have had the steps completed by then. A ledger of format 1 has no keys to
    say so."""
    owed: int = 0
    """If not zero: the start of a send that ended while the server was still working on it."""

    @classmethod
    def recall(cls, host: Host, send: Send) -> Self:
        session = host.stored_session(send.started.runtime, send.about.session_id)
        booked, _, owed = ((session and session.saved_state) or "").partition(" ")
        return cls(int(booked), int(owed)) if booked.isdecimal() and owed.isdecimal() else cls()

    @property
    def fact(self) -> SendInfo:
        return SendInfo(saved_state=f"{self.booked} {self.owed}")

    def checked(self, now: int) -> "Mark":
        """A mark in the future comes from a clock that was set back, and would hide new steps."""
        return self if self.booked <= now + _CLOCK_DOUBT else Mark()

    def reach(self, since: int) -> int:
        """How far back to read for a send that began at `since`."""
        return min(since, self.owed or since)

    def due(self, steps: Iterable[Step]) -> list[Step]:
        return [s for s in steps if s.completed is None or s.completed > self.booked]

    def after(self, steps: Iterable[Step], owed: int = 0) -> "Mark":
        return Mark(max([self.booked, *(step.completed or 0 for step in steps)]), owed)

    def late(self, steps: Iterable[Step], since: int) -> list[Step]:
        """What the server finished for earlier sends, after they had ended."""
        return [s for s in self.due(steps) if s.completed and 0 < self.owed <= s.created < since]


def book_late(host: Host, finder: Send, steps: list[Step], owner: Send | None = None) -> None:
    """The steps go on an unprompted span, beside that of the send that left them if it is known."""
    if any(step.requests for step in steps):
        send = host.unprompted(finder.started.runtime, finder.about.session_id, after=owner)
        send.report(SendInfo(covered_later=False))
        charge(send, steps, last_word=True)
        send.report(Ended("passed"))
