"""Records the turns in one folder of session files, and keeps a checkpoint for each group."""

import json
import time
from collections.abc import Iterator

from agent_spend._base.guard import log_fault
from agent_spend._contract.files import SessionFiles
from agent_spend._ledger.store import Store
from agent_spend._sources.watch.files import Checkpoint, FileIndex, ledger_name, warn_unreadable
from agent_spend._sources.watch.group import Group
from agent_spend._sources.watch.writer import TURNS_AT_ONCE, FoundTurn, TurnWriter

_FIRST_WATCH = ""  # the checkpoint with this name holds the time of the folder's first watch
_KEEP_GROUP_NS = 600 * 10**9


class WatchedFolder:
    """Follows one folder. Its methods raise `StoreError`, and can then be called again."""

    def __init__(
        self, runtime: str, source: SessionFiles, writer: TurnWriter, since_ns: int
    ) -> None:
        self.runtime, self.source = runtime, source
        self._writer, self._since_ns = writer, since_ns
        self._name, kept = writer.with_store(self._open)
        self._first_watch_ns = int(kept.pop(_FIRST_WATCH))
        saved = ((name, Checkpoint.of(text)) for name, text in kept.items())
        self._checkpoints = {
            name: checkpoint for name, checkpoint in saved if checkpoint.since_ns <= since_ns
        }
        self._groups: dict[str, Group] = {}
        """The groups that were active recently, or that have a turn which is not done."""
        self.failed: set[str] = set()
        """The groups on which the runtime's parser raised an error."""
        self._unsaved: dict[str, None] = {}
        """The groups that were read since the last checkpoints, in the order of their turns."""
        self.files = FileIndex(source, self._checkpoints)
        self.files.scan()
        self.files.changed |= kept.keys() - self.files.groups.keys()

    def notice(self, paths: set[str] | None) -> None:
        """Find out which files have changed. `paths` are those with events, or None for all."""
        if paths is None:
            self.files.scan()
        for path in paths or ():
            self.files.notice(path)
        self.files.poll(self._groups)

    def catch_up(self) -> Iterator[int]:
        """Record what is new, the oldest files first. Yield the size of each group that is read."""
        due = self.files.changed | {name for name, it in self._groups.items() if it.waiting}
        ended: list[FoundTurn] = []
        # An original must come before its copy, which is newer, or else at least longer.
        for name in sorted(due, key=lambda it: (self.files.modified_ns(it), self.files.size(it))):
            for turns in self._read(name):
                ended += turns
                if len(ended) >= TURNS_AT_ONCE:
                    self._writer.write(ended)
                    ended = []
            yield self.files.size(name)
            if len(self._unsaved) >= TURNS_AT_ONCE:
                self._save()
                ended = []
        self._save()

    def _open(self, store: Store) -> tuple[str, dict[str, str]]:
        """Return the folder's name in the ledger, and its checkpoints."""
        name = ledger_name(store, self.source)
        if _FIRST_WATCH not in (kept := store.places(name)):
            store.keep_places(name, {_FIRST_WATCH: str(time.time_ns())}, only_new=True)
            kept = store.places(name)
        return name, kept

    def _read(self, name: str) -> Iterator[list[FoundTurn]]:
        files = self.files
        if (group := self._groups.get(name)) is None:
            checkpoint = self._checkpoints.get(name, Checkpoint(0, 0, []))
            group = Group(self.runtime, self.source, name, self._first_watch_ns, checkpoint)
            self._groups[name] = group
        if name in files.rewritten:
            files.rewritten.remove(name)
            group.start_over()
        paths = files.groups[name] if files.modified_ns(name) >= self._since_ns else ()
        try:
            yield from group.read(paths, self._since_ns)
            self.failed.discard(name)
        except OSError as error:
            warn_unreadable(error)
        except Exception as fault:  # one strange file must not stop the others
            log_fault(type(self.source), fault)
            self.failed.add(name)
        files.changed.discard(name)
        self._unsaved[name] = None

    def _save(self) -> None:
        groups = {name: self._groups[name] for name in self._unsaved}
        self._writer.write([found for it in groups.values() for found in it.waiting.values()])
        moved: dict[str, Checkpoint | None] = {}
        for name, group in groups.items():
            group.drop_done()
            digests = self.files.digests(name) if group.is_read and not group.waiting else []
            checkpoint = Checkpoint(self._since_ns, group.done_ns, digests, group.state)
            if checkpoint != self._checkpoints.get(name):
                moved[name] = checkpoint if self.files.groups[name] else None
        if moved:
            texts = {
                name: checkpoint and json.dumps(checkpoint) for name, checkpoint in moved.items()
            }
            self._writer.with_store(lambda store: store.keep_places(self._name, texts))
        self._checkpoints |= {name: checkpoint for name, checkpoint in moved.items() if checkpoint}
        self._unsaved.clear()
        stale_ns = time.time_ns() - _KEEP_GROUP_NS
        self._groups = {
            name: group
            for name, group in self._groups.items()
            if group.waiting or group.active_ns > stale_ns
        }
