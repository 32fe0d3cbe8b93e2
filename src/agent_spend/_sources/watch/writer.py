"""Records the turns that a watcher has found as sends, without what others have recorded.

A request's key decides which send has it. A turn's send has the same id in every watcher, so the
ledger also decides which watcher has the turn, and one that starts again can go on with it.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

from opentelemetry.context import Context

from agent_spend._contract.files import Turn
from agent_spend._engine.engine import Engine
from agent_spend._engine.scope import Scope, with_scope
from agent_spend._engine.send import TrackedSend
from agent_spend._engine.worker import JobQueue
from agent_spend._ledger.entries import WATCHED, is_watched
from agent_spend._ledger.posting import Selection, Snapshot
from agent_spend._ledger.store import Store
from agent_spend._model.events import Ended, SendInfo, Started
from agent_spend._model.record import Origin
from agent_spend._model.usage import Report, Usage
from agent_spend._sources.recovery import rebuild_send
from agent_spend._sources.watch.others import OtherProcesses, TurnChain
from agent_spend._sources.watch.reader import TURNS_AT_ONCE

T = TypeVar("T")

_ALL_ORPHANS = 1_000_000


@dataclass(eq=False)
class FoundTurn:
    """Holds a turn, and how much of it is recorded."""

    runtime: str
    turn: Turn
    chain: TurnChain
    history_until_ns: int
    """When its folder was first watched."""
    is_new: bool
    """It began after all the turns that earlier watchers finished in its files."""
    is_done: bool = False
    """It has ended and is in the ledger, through this watcher or another process."""
    send: TrackedSend | None = None
    recorded: int | None = None
    """How many of its events are in the ledger."""

    @cached_property
    def id(self) -> str:
        return WATCHED + _digest(self.runtime, self.turn.session_id, self.turn.id)

    def update(self, turn: Turn) -> None:
        """Take a later reading of the turn. If its events were replaced, all count as new."""
        if turn.events[: len(self.turn.events)] != self.turn.events:
            self.recorded = None
        self.turn = turn


class TurnWriter:
    """Writes turns on the engine's worker. After a `StoreError` they can be given again."""

    def __init__(self, engine: Engine, scope_for: Callable[[Turn], Scope]) -> None:
        self._engine, self._scope_for = engine, scope_for
        self.others = OtherProcesses(engine.writer)
        self.sends = Counter[Origin]()
        self.cost = Counter[Origin]()
        """Both count the sends that it has begun, as they stood when they were first written."""
        self._begun: list[TrackedSend] = []
        self._unflushed = 0

    def new_pass(self) -> None:
        self.others = OtherProcesses(self._engine.writer)

    def with_store(self, use: Callable[[Store], T]) -> T:
        return self._on_worker(lambda: self._engine.writer.ledger.directly(use))

    def write(self, turns: Iterable[FoundTurn]) -> None:
        turns = [found for found in turns if not found.is_done]
        for at in range(0, len(turns), TURNS_AT_ONCE):
            self._on_worker(partial(self._write, turns[at : at + TURNS_AT_ONCE]))
            for send in self._begun:
                self.sends[send.started.origin] += not send.started.unprompted
                self.cost[send.started.origin] += (send.record and send.record.cost) or 0
                self._unflushed += send.started.origin != "history"
            if self._unflushed >= TURNS_AT_ONCE:
                self._unflushed = 0
                self._engine.flush_exports()

    def _on_worker(self, job: Callable[[], T]) -> T:
        done: Future[T] = Future()

        def run() -> None:
            try:
                done.set_result(job())
            except Exception as error:
                done.set_exception(error)

        self._engine.worker.post(JobQueue(), run)
        self._engine.worker.wake()
        return done.result()

    def _write(self, turns: Sequence[FoundTurn]) -> None:
        recorder, self._begun = self._engine.recorder, []
        grown = [it for it in turns if it.turn.ended or it.recorded != len(it.turn.events)]
        if without_send := [found for found in grown if found.send is None]:
            self.others.refresh(found.turn for found in without_send)
        if free := [it for it in without_send if not self.others.may_meter(it.runtime, it.turn)]:
            keys = (key for found in free for key in _keys(found.turn.events))
            wanted = Selection(keys=(*keys, *(found.id for found in free)))
            # With a read-only ledger, every watcher would export the same turns again.
            recorder.writer.ledger.directly(lambda store: store.touch())
            snapshot = recorder.writer.ledger.directly(lambda store: store.read(wanted))
            for found in free:
                self._take(found, snapshot)
        for found in turns:
            if found.send is not None:
                _report(found, found.send, found.turn.events[found.recorded :])
        recorder.write_all()
        for found in turns:
            if (send := found.send) is not None and send.started.id not in recorder.open:
                # If it is neither open nor closed here, another watcher has it.
                found.send, found.is_done, found.recorded = None, send.closed, None

    def _take(self, found: FoundTurn, snapshot: Snapshot) -> None:
        """Go on with the turn's send, or begin one for what nobody has recorded."""
        turn, others = found.turn, self.others
        if (open_id := others.open_watched(found.id)) is not None:
            self._resume(found, open_id)
            return
        keys = set(_keys(turn.events))
        holders = {snapshot.holders[key] for key in keys if key in snapshot.holders}
        found.chain.is_hooked |= not all(map(is_watched, holders))
        counted_ns = others.counted_until(turn)
        rest = [it for it in turn.events if not _is_recorded(it, snapshot, counted_ns)]
        is_begun = found.id in snapshot.holders or bool(holders)
        is_missing = any(_keys(rest)) if keys else found.is_new and not is_begun
        found.recorded, past_ns = len(turn.events), found.history_until_ns
        if not is_missing or others.has_recorded(turn.session_id, found.chain, paid=bool(keys)):
            found.is_done = bool(turn.ended)
        elif turn.ended and turn.last_ns < past_ns:
            _report(found, self._begin(found, "history", rest, is_rest=is_begun), rest)
        else:
            if earlier := [request for request in requests(rest) if request.at_ns < past_ns]:
                send = self._begin(found, "history", earlier, is_rest=True)
                infos = (event for event in rest if isinstance(event, SendInfo))
                ended = Ended("passed", None, max(request.at_ns for request in earlier))
                send.report(*infos, *earlier, ended)
                keys = set(_keys(earlier))
                rest = [it for it in rest if not (isinstance(it, Usage) and it.request_id in keys)]
            _report(found, self._begin(found, "watch", rest, is_rest=is_begun), rest)

    def _begin(
        self, found: FoundTurn, origin: Origin, events: Sequence[Report], *, is_rest: bool
    ) -> TrackedSend:
        """Begin a send. With `is_rest`, it holds part of a turn that another send counts."""
        engine, turn = self._engine, found.turn
        send_id = f"{found.id}-{_digest(origin, *_keys(events))}" if is_rest else found.id
        started = Started(send_id, found.runtime, turn.started_ns, turn.agent_name)
        started = started._replace(unprompted=turn.unprompted or is_rest)
        parent = with_scope(Context(), self._scope_for(turn)._replace(origin=origin))
        send = TrackedSend(started, parent, engine.output(), engine.recorder.changed, JobQueue())
        send.start_span()
        engine.recorder.enter(send)
        send.report(SendInfo(turn.session_id, project=turn.cwd, branch=turn.branch))
        self._begun.append(send)
        return send

    def _resume(self, found: FoundTurn, send_id: str) -> None:
        """Adopt a dead watcher's send. This does nothing while that watcher is alive."""
        engine, scope = self._engine, self._scope_for(found.turn)
        for pending in engine.writer.ledger.adopt(_ALL_ORPHANS, send_id):
            if send := rebuild_send(engine, pending, engine.recorder.changed, scope):
                engine.recorder.enter(send)
                found.send, found.recorded = send, None


def requests(events: Iterable[Report]) -> Iterable[Usage]:
    """Yield the requests that have an id."""
    return (it for it in events if isinstance(it, Usage) and it.request_id is not None)


def _keys(events: Iterable[Report]) -> Iterable[str]:
    return (str(request.request_id) for request in requests(events))


def _report(found: FoundTurn, send: TrackedSend, events: Iterable[Report]) -> None:
    found.send, found.recorded = send, len(found.turn.events)
    send.report(*events)


def _is_recorded(event: Report, snapshot: Snapshot, counted_ns: int) -> bool:
    """Return whether the ledger has a request, by its key or by its time."""
    if not isinstance(event, Usage) or event.request_id is None:
        return False
    return event.request_id in snapshot.holders or 0 < event.at_ns <= counted_ns


def _digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
