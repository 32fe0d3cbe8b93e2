"""Tells a watcher which turns a hook or `run` meters. Those have the labels, so it yields to them.

Keys cannot tell it all: a hook may not have read a request yet, may know only a total, or may be
of the first release, which wrote no keys. So this also goes by when their sends began and ended.
"""

import math
import time
from collections import defaultdict
from dataclasses import dataclass

from agent_spend._contract.files import Turn
from agent_spend._engine.journal import Journal
from agent_spend._ledger.entries import Open, is_watched
from agent_spend._ledger.page import SessionKey
from agent_spend._ledger.store import Store

GRACE_NS = 2 * 10**9
"""How long after a turn's start its hook may take to write the send in the ledger."""
_LAUNCH_NS = 120 * 10**9
"""How long after its launch a CLI may take to begin its turn."""
_DAY_NS = 86_400 * 10**9
_NEVER = 2**63 - 1
_PROTOCOL = "acp"
"""Its sends are an agent's turns under another runtime's name, and keep the session's id."""


@dataclass
class Round:
    """A prompted turn, with the unprompted ones that follow it. One process makes them all."""

    typed: bool
    opened_ns: int
    """When its first request was paid, or else when it began. The send before it has ended."""
    next: "Round | None" = None
    is_hooked: bool = False
    """A hook has the key of one of its requests."""


class Others:
    """For one pass over the files, on the worker. Its methods raise `StoreError`."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._open: list[Open] = []
        self._ends: defaultdict[SessionKey, list[tuple[int, int | None]]] = defaultdict(list)
        self._ends_since_ns = math.inf
        self._ends_until_ns = self._looked_ns = 0
        self.is_early = False
        """Some turn was too young to tell."""

    def look(self) -> None:
        """Call it after reading the files: a hook's send is open before its turn is in them."""
        self._open = self._journal.ledger.directly(lambda store: store.open_sends())
        self._looked_ns = time.time_ns()

    def may_yet_book(self, runtime: str, turn: Turn, last_ns: int) -> bool:
        if not turn.typed and 0 <= time.time_ns() - turn.started_ns < GRACE_NS:
            self.is_early = True
            return True
        for send in self._open:
            if is_watched(send.send_id) or send.row.runtime not in (runtime, _PROTOCOL):
                continue
            if send.row.session_id == turn.session_id and send.started_ns <= last_ns:
                return True
            just_launched = 0 <= turn.started_ns - send.started_ns < _LAUNCH_NS
            if send.row.session_id is None and just_launched and not turn.typed:
                return True
        return False

    def has_booked(self, session: SessionKey, turns: Round, *, paid: bool) -> bool:
        """A send ended between this round's first request and the next round's.

        One that booked nothing leaves what was `paid` to the watcher.
        """
        names = session, (_PROTOCOL, session[1])
        if turns.is_hooked or turns.typed or not any(self._journal.session(*it) for it in names):
            return turns.is_hooked
        is_old = turns.opened_ns < time.time_ns() - _DAY_NS  # then more are: read it all once
        is_stale = self._ends_until_ns < self._looked_ns and not is_old
        if turns.opened_ns < self._ends_since_ns or is_stale:
            self._read_ends(0 if is_old else turns.opened_ns)
        until_ns = turns.next.opened_ns if turns.next else math.inf
        ends = (end for name in names for end in self._ends[name])
        return any(turns.opened_ns <= at < until_ns and (cost or not paid) for at, cost in ends)

    def open_watched(self, turn_id: str) -> str | None:
        """The id of the turn's send, if a watcher has one open."""
        return next((it.send_id for it in self._open if it.send_id.startswith(turn_id)), None)

    def _read_ends(self, since_ns: int) -> None:
        def read(store: Store) -> None:
            self._ends.clear()
            names = "runtime", "session_id", "ended_ns", "cost", "send_id"
            for runtime, session_id, at_ns, cost, send_id in store.columns(names, since_ns, _NEVER):
                if not is_watched(send_id):
                    self._ends[runtime, session_id].append((at_ns, cost))

        self._ends_since_ns = math.inf
        self._journal.ledger.directly(read)
        self._ends_since_ns, self._ends_until_ns = since_ns, time.time_ns()
