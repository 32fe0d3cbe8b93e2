"""Finishes the work of dead processes: closes their sends, and exports what they had not."""

import time
from collections.abc import Callable, Iterable

from opentelemetry.context import Context

from agent_spend._base.guard import warn_once
from agent_spend._engine.engine import Engine
from agent_spend._engine.scope import Scope, with_scope
from agent_spend._engine.send import Keeper, Send
from agent_spend._engine.worker import Lane
from agent_spend._ledger.entries import Exported, Pending
from agent_spend._model.events import Charge, Ended, Event, SendInfo, Unmetered
from agent_spend._model.notes import read_mark, read_notes
from agent_spend._model.usage import Report

Recover = Callable[[str, SendInfo], Iterable[Report | Event]]
"""Reads a send's session files, by its runtime and its location."""

_EVERY_SECONDS = 30.0
_AT_ONCE = 500
"""Well below the 2,048 spans that a batch span processor holds."""


class Recovery:
    def __init__(self, engine: Engine, recover: Recover) -> None:
        self._engine, self._recover = engine, recover
        self.adopted: list[Send] = []
        self.failure: Exception | None = None
        """Both are of the last round."""

    def keep_up(self, seconds: float) -> None:
        """Call `in_background` after so long. For the worker."""
        self._engine.chore = time.monotonic() + seconds, self.in_background

    async def in_background(self) -> None:
        """Do a round, and then one now and then: a lease can run out at any time."""
        self.keep_up(_EVERY_SECONDS)
        if self._engine.outlet().is_connected:  # or what it adopted would be exported nowhere
            journal = self._engine.books.journal
            was_open = journal.is_open
            await self.round()
            if len(self.adopted) >= _AT_ONCE and self._engine.chore is not None:
                self.keep_up(1)
            elif not (was_open or self.adopted):
                journal.close(time.monotonic())

    async def round(self) -> None:
        books = self._engine.books
        self.adopted = []
        found = books.journal.ledger.adopt(_AT_ONCE)
        self.failure = books.journal.ledger.failure
        for pending in found:
            if (send := revive(self._engine, pending, _Unheard(), Scope())) is not None:
                send.inherited = pending.accounts
                if not send.ended:
                    await self._complete(send, pending.row.ended_ns)
                self.adopted.append(send)
                books.changed(send)
        books.write_ended()

    async def _complete(self, send: Send, last_seen_ns: int) -> None:
        if send.about.location or send.about.trail:
            runtime, info = send.started.runtime, send.about
            found = await self._engine.worker.in_thread(lambda: list(self._recover(runtime, info)))
            send.report(*(event for event in found or () if not isinstance(event, Ended)))
        paid = (event.at_ns for event in send.evidence.in_order() if isinstance(event, Charge))
        ended_ns = min(max([last_seen_ns, *paid]), time.time_ns())
        send.report(Unmetered("no_result"), Ended("died", "process_killed", ended_ns))


def revive(engine: Engine, pending: Pending, keeper: Keeper, scope: Scope) -> Send | None:
    """An adopted send, as its process left it."""
    try:
        (started, events), counted = read_notes(pending.notes), read_mark(pending.mark)
    except (ValueError, TypeError, LookupError):
        warn_once("notes", "a dead process's send is damaged in the ledger, and is left out")
        engine.books.journal.ledger.post([Exported(pending.send_id)])
        return None
    parent = with_scope(Context(), scope._replace(labels=started.labels, origin=started.origin))
    send = Send(started, parent, engine.outlet(), keeper, Lane())
    send.ledger_id, send.counted = pending.send_id, counted
    send.take_over([*events, *pending.charges])
    send.revive_span()
    return send


class _Unheard:
    """An adopted send goes into the books only once it is complete."""

    def changed(self, send: Send) -> None:
        pass
