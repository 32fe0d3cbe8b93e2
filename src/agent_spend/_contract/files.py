"""What a runtime supplies to `agent-spend watch`: where its session files are, and their turns.

The watcher does the rest: it notices changes, keeps its place, leaves out what others have metered,
and closes the turns that never end. Nothing here may write, signal, or make a runtime wait.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from agent_spend._model.events import Ended, Event


@dataclass(eq=False)
class Turn:
    """One prompt and all that was done for it, as far as the files have told."""

    id: str
    """Names it within its session, however and whenever the files are read."""
    session_id: str
    started_ns: int
    events: list[Event] = field(default_factory=list)
    """Only ever added to, and never with a total. Each charge has its time, and the key that a
    hook would give it. `Ended` has its time too, and comes once the subagents have finished."""
    unprompted: bool = False
    """It holds what no prompt caused. Whoever meters the prompted turn before it meters it too."""
    typed: bool = False
    """The files show that a person typed it, so there is no need to wait for a hook."""
    agent_name: str | None = None
    cwd: str | None = None
    branch: str | None = None

    @property
    def ended(self) -> bool:
        return bool(self.events) and isinstance(self.events[-1], Ended)


class Reader(Protocol):
    """Follows one group of files while they grow. If one shrinks or goes, a new reader starts."""

    def read(self, paths: Sequence[Path]) -> Iterator[Turn]:
        """The turns that are new or have grown: the same objects, a session's together and in the
        order of their starts. What a fork has copied is left out. It may raise `OSError`."""

    def is_at_work(self, turn: Turn) -> bool | None:
        """Whether a process still has an unfinished turn's session open. None if nothing tells."""


class Folder(NamedTuple):
    roots: Sequence[Path]
    """Folders, which are searched to any depth, or single files. The first names them all."""
    is_session_file: Callable[[str], bool]
    """Goes by the path alone, and is asked of thousands."""
    group_of: Callable[[Path], str | None]
    """Names the files that are read together, as a rule by their session. It may read the file's
    start, and raise `OSError`. None until the file says."""
    reader: Callable[[str, int], Reader]
    """For a group. It is also given a time, and need not yield the turns that ended before it,
    unless an unprompted one may follow them."""
