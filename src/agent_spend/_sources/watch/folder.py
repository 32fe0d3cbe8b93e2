"""Records the turns in one folder of session files, and keeps a checkpoint for each group.

A group is the files that are read together, normally one session and its subagents.
"""

import json
import time
from collections.abc import Iterator
from copy import deepcopy

from agent_spend._contract.files import SessionFiles, Turn
from agent_spend._ledger.store import Store
from agent_spend._sources.watch.files import Checkpoint, FileIndex, checkpoints_in, ledger_name
from agent_spend._sources.watch.others import TurnChain
from agent_spend._sources.watch.reader import (
    Batch,
    GroupEnd,
    GroupJob,
    ParserProcess,
    ReadRequest,
    given_up,
)
from agent_spend._sources.watch.writer import FoundTurn, TurnWriter, requests

_FIRST_WATCH = ""  # the checkpoint with this name holds the time of the folder's first watch
_LATE_LINES_NS = 600 * 10**9
_RECENT_NS, _MAX_RECENT = 600 * 10**9, 100
"""The parsers of the groups that have changed lately are kept, since they may soon change again."""


class _Group:
    """Keeps a group's turns until they are done."""

    def __init__(self, saved: Checkpoint) -> None:
        self.done_ns = self.newest_ns = saved.done_ns
        """Every turn that began by `done_ns` is done."""
        self.state = saved.state
        """What the parser saved when all turns were last done."""
        self.is_read = False
        self.waiting: dict[tuple[str, str], FoundTurn] = {}
        """The turns that are not done, by session and id."""
        self._chains: dict[tuple[str, str], TurnChain] = {}
        self._latest: dict[str, TurnChain] = {}

    def chain_of(self, turn: Turn) -> TurnChain:
        """Return a turn's chain. New turns must be given in their order."""
        key, latest = (turn.session_id, turn.id), self._latest.get(turn.session_id)
        if (chain := self._chains.get(key)) is None:
            chain = latest if latest and turn.unprompted else TurnChain(turn.typed, turn.started_ns)
            if latest is not None and chain is not latest:
                latest.next = chain
            self._chains[key] = self._latest[turn.session_id] = chain
        if not turn.unprompted:
            times = (request.at_ns for request in requests(turn.events))
            chain.opened_ns = min(times, default=turn.started_ns)
        return chain


class WatchedFolder:
    """Follows one folder. Its methods raise `StoreError`, and can then be called again."""

    def __init__(
        self, runtime: str, source: SessionFiles, writer: TurnWriter, since_ns: int
    ) -> None:
        self.runtime, self.source = runtime, source
        self._writer, self._since_ns = writer, since_ns
        self._name, kept = writer.with_store(self._open)
        self._first_watch_ns = int(kept.pop(_FIRST_WATCH))
        saved = checkpoints_in(kept).items()
        self._checkpoints = {name: it for name, it in saved if it.since_ns <= since_ns}
        self._groups: dict[str, _Group] = {}
        """The groups that have changed lately, or that have a turn which is not done."""
        self.failed: set[str] = set()
        """The groups on which the runtime's parser raised an error."""
        # What the source caches for the index must not go to the reader with every request.
        self.files = FileIndex(deepcopy(source), self._checkpoints)
        self.files.scan()
        self.files.changed |= kept.keys() - self.files.groups.keys()

    def notice(self, paths: set[str] | None) -> None:
        """Find out which files have changed. `paths` are those with events, or None for all."""
        if paths is None:
            self.files.scan()
        for path in paths or ():
            self.files.notice(path)
        self.files.poll(self._groups)

    def catch_up(self, reader: ParserProcess) -> Iterator[int]:
        """Record what is new, the oldest files first. Yield the bytes that each step has read."""
        files, recent_ns = self.files, time.time_ns() - _RECENT_NS
        # An original must come before its copy, which is newer, or else at least longer.
        names = sorted(
            {*files.changed, *self._groups}, key=lambda it: (files.modified_ns(it), files.size(it))
        )
        waiting = {name for name, group in self._groups.items() if group.waiting}
        kept = waiting | {it for it in names[-_MAX_RECENT:] if files.modified_ns(it) > recent_ns}
        jobs = [self._job(name) for name in names if name in files.changed or name in waiting]
        for batch in reader.read(ReadRequest(self.source, jobs, kept)):
            read = self._record(batch)
            for name in read - kept:
                if not self._groups[name].waiting:
                    del self._groups[name]
            yield sum(map(files.size, read))
        self._groups = {name: it for name, it in self._groups.items() if it.waiting or name in kept}

    def _open(self, store: Store) -> tuple[str, dict[str, str]]:
        """Return the folder's name in the ledger, and its checkpoints."""
        name = ledger_name(store, self.source)
        if _FIRST_WATCH not in (kept := store.checkpoints(name)):
            store.save_checkpoints(name, {_FIRST_WATCH: str(time.time_ns())}, only_new=True)
            kept = store.checkpoints(name)
        return name, kept

    def _job(self, name: str) -> GroupJob:
        files = self.files
        group = self._groups.setdefault(name, _Group(self._checkpoints.get(name, Checkpoint())))
        if name in files.rewritten:
            files.rewritten.remove(name)
            group.is_read, group.state = False, None
        paths = list(files.groups[name]) if files.modified_ns(name) >= self._since_ns else []
        since_ns = max(self._since_ns, group.done_ns - _LATE_LINES_NS)
        return GroupJob(name, paths, group.is_read, since_ns, group.state)

    def _record(self, batch: Batch) -> set[str]:
        """Write a batch's turns and checkpoints. Return the groups that were read to their end."""
        for answer in batch:
            if isinstance(answer, GroupEnd):
                self._end(self._groups[answer.group], answer)
            else:
                for turn in answer.turns:
                    self._add(self._groups[answer.group], turn)
        groups = {answer.group: self._groups[answer.group] for answer in batch}
        ends = {answer.group: answer for answer in batch if isinstance(answer, GroupEnd)}
        self._writer.write(
            found
            for name, group in groups.items()
            for found in group.waiting.values()
            if name in ends or found.turn.ended  # the next batch may end the others
        )
        for group in groups.values():
            group.waiting = {key: it for key, it in group.waiting.items() if not it.is_done}
        self._save({name: self._checkpoint(groups[name], end) for name, end in ends.items()})
        self.files.changed -= ends.keys()
        return set(ends)

    def _add(self, group: _Group, turn: Turn) -> None:
        group.newest_ns = max(group.newest_ns, turn.started_ns)
        key, chain = (turn.session_id, turn.id), group.chain_of(turn)
        if (found := group.waiting.get(key)) and not found.is_done:
            found.update(turn)
        elif turn.last_ns >= self._since_ns:
            is_new = found is None and turn.started_ns > group.done_ns
            group.waiting[key] = FoundTurn(self.runtime, turn, chain, self._first_watch_ns, is_new)

    def _end(self, group: _Group, end: GroupEnd) -> None:
        group.is_read = end.outcome == "read"
        if end.outcome == "failed":
            self.failed.add(end.group)
        elif group.is_read:
            self.failed.discard(end.group)
            for key, found in group.waiting.items():
                if not (found.turn.ended or key in end.unfinished):  # the files no longer have it
                    found.update(given_up(self.source, found.turn))

    def _checkpoint(self, group: _Group, end: GroupEnd) -> Checkpoint:
        digests: tuple[str, ...] = ()
        if group.is_read:
            before = (found.turn.started_ns - 1 for found in group.waiting.values())
            group.done_ns = max(group.done_ns, min(group.newest_ns, time.time_ns(), *before))
            if not group.waiting:
                group.state, digests = end.state, self.files.digests(end.group)
        return Checkpoint(self._since_ns, group.done_ns, digests, group.state)

    def _save(self, checkpoints: dict[str, Checkpoint]) -> None:
        """Store the checkpoints that have moved, and delete those whose files have gone."""
        if moved := {k: it for k, it in checkpoints.items() if it != self._checkpoints.get(k)}:
            texts = {k: json.dumps(it) if self.files.groups[k] else None for k, it in moved.items()}
            self._writer.with_store(lambda store: store.save_checkpoints(self._name, texts))
            self._checkpoints |= {name: it for name, it in moved.items() if texts[name]}
