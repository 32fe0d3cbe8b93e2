"""Tells a watcher which turns a hook or `run` meters, so that they keep those and their labels.

The keys of requests are not enough. A hook may not have read a request yet, or may know only a
total. So this also uses the notices of other processes, and the times of their sends.

Sessions are compared by their ids alone, because a send that goes through a protocol or an adapter
has another runtime's name than the agent's own files.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from agent_spend._base import processes
from agent_spend._base.notices import Posted, read_notices
from agent_spend._contract.files import Turn
from agent_spend._engine.writer import LedgerWriter
from agent_spend._ledger import retention
from agent_spend._ledger.entries import Open, is_watched
from agent_spend._ledger.posting import Selection, hooked_key
from agent_spend._ledger.store import END_OF_TIME_NS, OLD_WATCHED, OPEN, Store
from agent_spend._model.encoding import storable

GRACE_NS = 2 * 10**9
"""On a shared server, how long a new turn waits for a hook whose notice we may be unable to see."""
_LAUNCH_NS = 120 * 10**9
"""Without a notice, how long after its launch a CLI may take to begin its turn."""
_DAY_NS = 86_400 * 10**9


@dataclass
class TurnChain:
    """Stands for a prompted turn and the unprompted ones that follow it. One process runs them."""

    typed: bool
    opened_ns: int
    """When its first request was paid, or else when it began. The send before it has ended."""
    next: "TurnChain | None" = None
    is_hooked: bool = False
    """A hook has the key of one of its requests."""


class OtherProcesses:
    """Serves one pass over the files, on the worker. Its methods raise `StoreError`."""

    def __init__(self, writer: LedgerWriter) -> None:
        self._writer = writer
        self._notices = list(read_notices())
        self._open: list[Open] = []
        self._is_remote = False
        self._pruned_ns = 0
        self._keys_lost_ns = 0
        self._old_watched: dict[str, tuple[int, int]] = {}
        self._ends: defaultdict[str, set[tuple[int, int | None]]] = defaultdict(set)
        """When the sends of other processes ended, and what they cost, by session."""
        self._ends_since_ns = self._ends_until_ns = END_OF_TIME_NS
        """`_ends` has all the sends that ended between these times."""
        self._closed_until_ns: int | None = None
        """The ledger has all that ended before this time. None once `_ends` has them too."""
        self.is_early = False
        """Some turn was so new that it is worth trying again in a moment."""

    def refresh(self, turns: Iterable[Turn]) -> None:
        """Read what other processes are metering. Call it after reading the files.

        The order matters: a notice is there before its turn is in the files, and is withdrawn
        after its send is in the ledger.
        """
        now_ns, self._notices = time.time_ns(), list(read_notices())
        self._writer.ledger.directly(self._read_open)
        sessions = {storable(turn.session_id) for turn in turns}
        self._old_watched = self._writer.ledger.directly(
            lambda store: store.get(OLD_WATCHED, sessions, tuple[int, int])
        )
        starts = [it.started_ns for it in self._open if not is_watched(it.send_id)]
        starts += [notice.started_ns for notice in self._notices]
        self._closed_until_ns = min([now_ns - GRACE_NS, *starts])

    def may_meter(self, runtime: str, turn: Turn) -> bool:
        """Say whether the turn may belong to a send of another process that has not ended."""
        is_new = 0 <= time.time_ns() - turn.started_ns < GRACE_NS
        if is_new and self._is_remote and not turn.typed:
            self.is_early = True
            return True
        # A UI may wait hours for its first prompt, so only its renewed notice counts for its send.
        ui_starts = {notice.started_ns for notice in self._notices if notice.interactive}
        notices = (it for it in self._notices if it.interactive or it.started_ns not in ui_starts)
        if any(_covers(notice, runtime, turn) for notice in notices):
            return True
        for send in self._open:
            if is_watched(send.send_id):
                continue
            if send.row.session_id == turn.session_id and send.started_ns <= turn.last_ns:
                return True
            is_unnamed = send.row.runtime == runtime and send.row.session_id is None
            just_launched = 0 <= turn.started_ns - send.started_ns < _LAUNCH_NS
            if is_unnamed and just_launched and not (turn.typed or send.started_ns in ui_starts):
                return True
        return False

    def has_recorded(self, session_id: str, chain: TurnChain, *, paid: bool) -> bool:
        """Say whether a send ended between this chain's first request and the next chain's.

        A send that has no cost leaves a chain that was `paid` to the watcher.
        """
        if chain.is_hooked or chain.typed:
            return chain.is_hooked
        if chain.opened_ns <= self._pruned_ns:  # its send may be left only in the totals
            wanted = Selection(keys=(hooked_key(session_id),))
            if self._writer.ledger.directly(lambda store: store.read(wanted)).holders:
                return True
        if chain.opened_ns < self._ends_since_ns:
            is_old = chain.opened_ns < time.time_ns() - _DAY_NS  # then more are: read it all once
            self._read_ends(0 if is_old else chain.opened_ns)
        elif self._closed_until_ns is not None:
            self._read_ends(self._ends_until_ns)
        until_ns = chain.next.opened_ns if chain.next else math.inf
        ends = self._ends.get(session_id, ())
        return any(chain.opened_ns <= at < until_ns and (cost or not paid) for at, cost in ends)

    def counted_until(self, turn: Turn) -> int:
        """Return the time up to which the ledger has a turn's requests, even without their keys."""
        first_ns, last_ns = self._old_watched.get(storable(turn.session_id), (0, 0))
        return max(self._keys_lost_ns, last_ns if turn.last_ns >= first_ns else 0)

    def open_watched(self, turn_id: str) -> str | None:
        """Return the id of the turn's send, if a watcher has one open."""
        return next((it.send_id for it in self._open if it.send_id.startswith(turn_id)), None)

    def _read_open(self, store: Store) -> None:
        self._is_remote, self._open = store.remote, store.open_sends()
        self._pruned_ns = store.number(retention.PRUNED_UNTIL) or 0
        self._keys_lost_ns = store.number(retention.KEYS_LOST_UNTIL) or 0
        # A dead process's send for another endpoint may stay open for weeks. Do not wait for it.
        may_adopt = self._writer.ledger.may_adopt
        if any(it.destination and not may_adopt(it.destination.endpoint) for it in self._open):
            dead = store.orphans([OPEN]).items()
            left = {k for k, it in dead if not (may_adopt(it.endpoint) or is_watched(k))}
            self._open = [it for it in self._open if it.send_id not in left]

    def _read_ends(self, since_ns: int) -> None:
        def read(store: Store) -> None:
            for row in store.history(since_ns):
                if row.session_id and not is_watched(row.send_id):
                    self._ends[row.session_id].add((row.ended_ns, row.cost))

        self._writer.ledger.directly(read)
        self._ends_since_ns = min(self._ends_since_ns, since_ns)
        if self._closed_until_ns is not None:
            self._ends_until_ns, self._closed_until_ns = self._closed_until_ns, None


def _covers(notice: Posted, runtime: str, turn: Turn) -> bool:
    if notice.session_id == turn.session_id:
        return notice.started_ns <= turn.last_ns
    if notice.runtime != runtime or turn.started_ns < notice.started_ns:
        return False
    if not notice.interactive:
        return not turn.typed
    # A UI can open a new session at any time, but not after Ctrl-Z, which can last for days.
    is_suspended = notice.pid is not None and processes.are_children_suspended(notice.pid)
    return turn.started_ns >= notice.recorded_until_ns and not is_suspended
