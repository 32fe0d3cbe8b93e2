"""Names requests so that the SDK's events, the journal and the store all agree.

The provider's id will not do: the store has none, a compaction has none, and a gateway can repeat
one. What all three have is the token counts, and the run that a request belongs to. A run lasts
from a `session.start` or `session.resume` event to the next, and goes by that event's id, which a
fork's copy of the journal keeps.
"""

from collections import Counter

from agent_spend._model.events import request_key
from agent_spend._runtimes.copilot.wire import Usage


class Keys:
    """For the requests of one run, as one source lists them."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self._alike: Counter[tuple[int, int]] = Counter()

    def named(self, usage: Usage) -> Usage:
        """Requests with equal counts are numbered, so their order in a source does not matter."""
        counts = (usage.tokens.input, usage.tokens.output) if usage.tokens else (0, 0)
        self._alike[counts] += 1
        key = request_key("copilot", self.run_id, *counts, self._alike[counts])
        return usage._replace(key=key)
