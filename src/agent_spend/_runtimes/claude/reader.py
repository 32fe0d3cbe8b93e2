"""The watcher's reader of one session."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from agent_spend._base.json_lines import Tail
from agent_spend._contract.files import Turn
from agent_spend._runtimes.claude import processes
from agent_spend._runtimes.claude.session_files import SessionFiles
from agent_spend._runtimes.claude.turns import Turns


class SessionReader:
    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._files: SessionFiles | None = None
        self._turns = Turns(session_id)

    def read(self, paths: Sequence[Path]) -> Iterator[Turn]:
        """The subagents' files are found from the transcript, since `paths` can lag behind it."""
        if self._files is None:
            copies = [path for path in paths if path.name == f"{self._session_id}.jsonl"]
            if not copies:
                return
            newest = max(copies, key=lambda path: path.stat().st_mtime_ns)
            self._files = SessionFiles(Tail(newest, whole=True))
        for event in self._files.read():
            self._turns.take(event, inherits=self._files.inherits)
        yield from self._turns.take_changed()

    def is_at_work(self, turn: Turn) -> bool | None:
        """A process lists itself beside `projects`, and leaves that behind if it is killed."""
        if self._files is None:
            return None
        listed = processes.listed([self._files.path.parents[2]])
        own = [process for process in listed if process.get("sessionId") == turn.session_id]
        return not all(map(processes.is_dead, own)) if own else None
