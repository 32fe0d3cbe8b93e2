"""Puts a session's steps on live sends. Each has the steps that began while it was open.

A server can go on working after a send has ended. The session's next send records that work.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from agent_spend._runtimes.opencode import NAME
from agent_spend._runtimes.opencode.database import SETTINGS
from agent_spend._runtimes.opencode.history import CLOCK_SLACK, History
from agent_spend._runtimes.opencode.messages import Step
from agent_spend.plugin import Ended, Host, Location, OpenSend, SendInfo, SessionTotal


class RecordedSteps(NamedTuple):
    """Says how far a session's steps are recorded. The ledger keeps it between sends."""

    recorded: int = 0
    """Earlier sends have had the steps that were completed by then."""
    owed: int = 0
    """If not zero: the start of a send that ended while the server was still working on it."""

    @classmethod
    def load(cls, host: Host, send: OpenSend) -> Self:
        session = host.stored_session(send.started.runtime, send.info.session_id)
        done, _, owed = ((session and session.saved_state) or "").partition(" ")
        return cls(int(done), int(owed)) if done.isdecimal() and owed.isdecimal() else cls()

    @property
    def info(self) -> SendInfo:
        return SendInfo(saved_state=f"{self.recorded} {self.owed}")

    def location(
        self, env: Mapping[str, str], session_id: str, since: int, prompted: int | None
    ) -> SendInfo:
        """Describe a send for recovery. The prompts stored up to `prompted` are its own."""
        where = {name: env[name] for name in SETTINGS if name in env}
        options = {"since": since, "prompted": prompted, "progress": list(self)}
        return SendInfo(location=Location(where, session_id, 0, runtime=NAME, options=options))

    def checked(self, now: int) -> "RecordedSteps":
        """Drop a time in the future: the clock was set back, and it would hide new steps."""
        return self if self.recorded <= now + CLOCK_SLACK else RecordedSteps()

    def due(self, steps: Iterable[Step]) -> list[Step]:
        return [s for s in steps if s.completed is None or s.completed > self.recorded]

    def after(self, steps: Iterable[Step]) -> Self:
        return self._replace(recorded=max([self.recorded, *(it.completed or 0 for it in steps)]))

    def owing(self, since: int) -> Self:
        """Note that the server may go on with the send that began then."""
        return self._replace(owed=min(since, self.owed or since))

    def report_late(
        self, host: Host, send: OpenSend, history: History, since: int, owner: OpenSend | None
    ) -> Self:
        """Put what the server finished for the sends before `since` on an unprompted one."""
        steps = self.due(history.steps(self.owed)) if self.owed else []
        late = [step for step in steps if step.completed and step.created < since]
        if any(step.requests for step in late):
            other = host.unprompted(send.started.runtime, send.info.session_id, after=owner)
            other.report(SendInfo(covered_later=False))
            report_steps(other, late, are_over=True)
            other.report(Ended("passed"))
        return self.after(late)


def report_steps(send: OpenSend, steps: Iterable[Step], *, are_over: bool = False) -> None:
    """Put steps on a send. Its model and provider are those of the first."""
    for step in steps:
        known = SendInfo(model=send.info.model, provider=send.info.provider)
        send.report(step.info.updated(known), *step.usages())
        send.report(*(step.gaps() if are_over else ()))


def report_total(send: OpenSend, history: History) -> None:
    if history.total is not None:
        send.report(SessionTotal(history.total, baseline_only=True))
