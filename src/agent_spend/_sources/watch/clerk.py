"""Carries the watcher's turns to the worker, which alone may touch the books."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from agent_spend._contract.files import Turn
from agent_spend._engine.engine import Engine
from agent_spend._engine.others import Others
from agent_spend._engine.scope import Scope
from agent_spend._engine.turns import Found, Turns
from agent_spend._engine.worker import Lane
from agent_spend._ledger.store import Store
from agent_spend._model.record import Origin

T = TypeVar("T")

TURNS_AT_ONCE = 200
"""Well below the 2,048 spans that a batch span processor holds."""


class Clerk:
    """Its methods raise `StoreError`."""

    def __init__(self, engine: Engine, scope_for: Callable[[Turn], Scope]) -> None:
        self._engine, self._turns = engine, Turns(engine, scope_for)
        self.others = Others(engine.writer)
        self.sends = Counter[Origin]()
        self.cost = Counter[Origin]()
        """Of the sends that it has begun, as they stood then."""
        self._unflushed = 0

    def new_pass(self) -> None:
        self.others = Others(self._engine.writer)

    def with_store(self, use: Callable[[Store], T]) -> T:
        return self._on_worker(lambda: self._engine.writer.ledger.directly(use))

    def book(self, turns: list[Found]) -> None:
        turns = [found for found in turns if not found.settled]
        for at in range(0, len(turns), TURNS_AT_ONCE):
            some = turns[at : at + TURNS_AT_ONCE]
            for send in self._on_worker(partial(self._turns.book, some, self.others)):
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

        self._engine.worker.post(lane := Lane(), run)
        self._engine.worker.ticket(lane)  # it wakes the worker
        return done.result()
