"""Records the turns that a watcher has found as sends, less whatever somebody else has booked.

Keys settle who has a request. A turn's send has the same id for every watcher, so the ledger also
settles who has the turn, and a watcher that starts again can go on with it.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from opentelemetry.context import Context

from agent_spend._contract.files import Turn
from agent_spend._engine.engine import Engine
from agent_spend._engine.others import Others, Round
from agent_spend._engine.recovery import revive
from agent_spend._engine.scope import Scope, with_scope
from agent_spend._engine.send import Send
from agent_spend._engine.worker import Lane
from agent_spend._ledger.entries import WATCHED, is_watched
from agent_spend._ledger.page import Page, Wanted
from agent_spend._model.events import Charge, Ended, Event, SendInfo, Started
from agent_spend._model.record import Origin
from agent_spend._model.usage import Report, Usage

_ALL_ORPHANS = 1_000_000


@dataclass(eq=False)
class Found:
    """A turn, and how far it is recorded."""

    runtime: str
    turn: Turn
    round: Round
    history_until_ns: int
    """When its folder was first watched."""
    is_new: bool
    """It began after all that earlier watchers have settled in its files."""
    last_reports: Sequence[Report] = ()
    """What ends it, if it will never end by itself."""
    settled: bool = False
    send: Send | None = None
    told: int | None = None
    """How many of its facts are booked, or were found to be."""

    @cached_property
    def id(self) -> str:
        return WATCHED + _digest(self.runtime, self.turn.session_id, self.turn.id)

    @property
    def last_ns(self) -> int:
        times = (
            event.at_ns for event in self.turn.events if isinstance(event, Usage | Charge | Ended)
        )
        return max(self.turn.started_ns, max(times, default=0))

    @property
    def is_over(self) -> bool:
        return bool(self.last_reports) or self.turn.ended

    @property
    def has_news(self) -> bool:
        return self.is_over or self.told != len(self.turn.events)


class Turns:
    """Only the worker calls it."""

    def __init__(self, engine: Engine, scope_for: Callable[[Turn], Scope]) -> None:
        self._engine, self._scope_for = engine, scope_for
        self._begun: list[Send] = []

    def book(self, turns: Sequence[Found], others: Others) -> list[Send]:
        """Returns the sends that it began. After a `StoreError` the turns can be given again."""
        recorder, self._begun = self._engine.recorder, []
        if unowned := [found for found in turns if found.send is None and found.has_news]:
            others.refresh()
        unowned = [
            it for it in unowned if not others.may_be_metering(it.runtime, it.turn, it.last_ns)
        ]
        if unowned:
            keys = (key for found in unowned for key in _keys(found.turn.events))
            wanted = Wanted(keys=(*keys, *(found.id for found in unowned)))
            # What a read-only ledger cannot note would be exported again by every watcher.
            recorder.writer.ledger.directly(lambda store: store.touch())
            page = recorder.writer.ledger.directly(lambda store: store.read(wanted))
            for found in unowned:
                self._take(found, page, others)
        for found in turns:
            if found.send is not None:
                self._tell(found, found.send, found.turn.events[found.told :])
        recorder.write_all()
        for found in turns:
            if (send := found.send) is not None and send.started.id not in recorder.open:
                found.send, found.settled = None, send.closed  # or else another watcher has it
                found.told = None
        return self._begun

    def _take(self, found: Found, page: Page, others: Others) -> None:
        """Go on with the turn's send, or begin one for what nobody has booked."""
        if (under_way := others.open_watched(found.id)) is not None:
            self._resume(found, under_way)
            return
        events, keys = found.turn.events, set(_keys(found.turn.events))
        holders = {page.holders[key] for key in keys if key in page.holders}
        if not all(map(is_watched, holders)):
            found.round.is_hooked = True
        rest = [event for event in events if not _is_booked(event, page, others.keys_lost_ns)]
        begun = found.id in page.holders or bool(holders)
        is_unbooked = any(_keys(rest)) if keys else found.is_new and not begun
        session_id = found.turn.session_id
        if not is_unbooked or others.has_recorded(session_id, found.round, paid=bool(keys)):
            found.told, found.settled = len(events), found.is_over
            return
        found.told = len(events)
        past = found.history_until_ns
        if found.is_over and found.last_ns < past:
            self._tell(found, self._begin(found, "history", rest, follows=begun), rest)
            return
        if earlier := [event for event in requests(rest) if event.at_ns < past]:
            send = self._begin(found, "history", earlier, follows=True)
            about = (event for event in rest if isinstance(event, SendInfo))
            send.report(*about, *earlier, Ended("passed", None, max(it.at_ns for it in earlier)))
            keys = set(_keys(earlier))
            rest = [it for it in rest if getattr(it, "request_id", None) not in keys]
        self._tell(found, self._begin(found, "watch", rest, follows=begun), rest)

    def _begin(
        self, found: Found, origin: Origin, events: Sequence[Report | Event], *, follows: bool
    ) -> Send:
        """One that `follows` holds the rest of a turn that is counted as a send elsewhere."""
        engine, turn = self._engine, found.turn
        send_id = f"{found.id}-{_digest(origin, *_keys(events))}" if follows else found.id
        started = Started(send_id, found.runtime, turn.started_ns, turn.agent_name)
        started = started._replace(unprompted=turn.unprompted or follows)
        parent = with_scope(Context(), self._scope_for(turn)._replace(origin=origin))
        send = Send(started, parent, engine.output(), engine.recorder.changed, Lane())
        send.start_span()
        engine.recorder.enter(send)
        send.report(SendInfo(session_id=turn.session_id))
        self._begun.append(send)
        return send

    def _resume(self, found: Found, send_id: str) -> None:
        """Nothing happens while the watcher that has it lives."""
        engine = self._engine
        for pending in engine.writer.ledger.adopt(_ALL_ORPHANS, send_id):
            if send := revive(
                engine, pending, engine.recorder.changed, self._scope_for(found.turn)
            ):
                engine.recorder.enter(send)
                found.send, found.told = send, None

    def _tell(self, found: Found, send: Send, events: list[Report | Event]) -> None:
        found.send, found.told = send, len(found.turn.events)
        send.report(*events)
        for report in found.last_reports:
            if isinstance(report, Ended):
                report = report._replace(at_ns=min(found.last_ns, time.time_ns()))
            send.report(report)


def requests(events: Iterable[Report | Event]) -> Iterable[Usage | Charge]:
    """Yield the requests that have an id."""
    return (it for it in events if isinstance(it, Usage | Charge) and it.request_id is not None)


def _keys(events: Iterable[Report | Event]) -> Iterable[str]:
    return (str(request.request_id) for request in requests(events))


def _is_booked(event: Report | Event, page: Page, keys_lost_ns: int) -> bool:
    """Return whether the ledger has a request, or had it until an old release pruned it."""
    if not isinstance(event, Usage | Charge) or event.request_id is None:
        return False
    return event.request_id in page.holders or 0 < event.at_ns <= keys_lost_ns


def _digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
