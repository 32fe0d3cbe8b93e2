"""Decides when each of a send's requests gets its span, which cannot be changed or taken back."""

import time
from collections.abc import Callable, Iterable

from agent_spend._engine.outlet import RequestSpans
from agent_spend._model.events import Charge
from agent_spend._model.record import Record

_PATIENCE_SECONDS = 10.0
"""Some placeholders are never replaced, and a runaway made of them must still show."""


class Detail:
    def __init__(self, spans: RequestSpans) -> None:
        self._spans = spans
        self._waiting: dict[str, float] = {}
        """By key, until when a fuller copy is waited for."""
        self._done: set[str | None] = set()

    def note(self, keys: Iterable[str]) -> None:
        """These are about to be offered to the ledger."""
        due = time.monotonic() + _PATIENCE_SECONDS
        for key in keys:
            if key not in self._done:
                self._waiting.setdefault(key, due)

    def inherit(self, charges: list[Charge], *, ended: bool) -> None:
        """A dead process has made the spans of all but the placeholders of an open send."""
        self._done.update(charge.key for charge in charges if charge.final or ended)
        self._spans.resume(charges)
        self.note(charge.key for charge in charges if charge.key)

    def show(self, own: Callable[[str], Charge | None], record: Record, *, ended: bool) -> None:
        """Call once the ledger has answered. `own` gives nothing for another send's key."""
        now = time.monotonic()
        for key, due in list(self._waiting.items()):
            if (charge := own(key)) is not None:
                if not (charge.final or ended or now >= due):
                    continue
                self._spans.add(charge, record)
            del self._waiting[key]
            self._done.add(key)

    def end(self, charges: Iterable[Charge], record: Record) -> None:
        self._spans.end(charges, record)
