"""One prompt to an SDK session, and the work that it sets off."""

from collections.abc import Callable, Sequence

from agent_spend._contract.decoder import Send
from agent_spend._model.events import FREE, Ended
from agent_spend._model.record import Outcome
from agent_spend._runtimes.copilot.calls import Calls
from agent_spend._runtimes.copilot.charges import Charges


class Turn:
    def __init__(self, send: Send, fingerprints: Sequence[int | None] = ()) -> None:
        self.send = send
        self.calls = Calls()
        self.charges = Charges(send, self.calls)
        self.message_ids: list[str] = []
        """As the runtime answered the send. Events can arrive first."""
        self.fingerprint = fingerprints[0] if fingerprints else None
        self.messages_due = len(fingerprints)
        """The `user.message` events still to come; a batch has several."""
        self.queued_at: int | None = None
        """The session's step count when the runtime took the prompt."""
        self.riders: list[Turn] = []
        """Steering prompts that joined this turn."""
        self.working = False
        """The main agent is at work on it."""
        self.compacting = False
        self.outcome: Outcome = "passed"
        self.error_type: str | None = None
        self.wake_sender: Callable[[], None] | None = None
        """For when a budget has stopped it: the SDK can miss that, and wait for its timeout."""

    def end(self, *, whole: bool, at_ns: int = 0) -> None:
        ended = Ended(self.outcome, self.error_type, at_ns)
        self.charges.end(ended, whole=whole)
        for rider in self.riders:
            rider.send.report(FREE, ended)
        for turn in (self, *self.riders):
            if turn.send.refusal is not None and turn.wake_sender is not None:
                turn.wake_sender()


def fingerprint(prompt: object) -> int | None:
    """Enough to tell prompts apart without keeping them."""
    return hash(prompt) if isinstance(prompt, str) else None
