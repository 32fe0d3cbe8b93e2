"""Reads a runtime's session files into turns.

A runtime says where its files are, and parses them into events. This module splits the events into
turns. The watcher, a live send and the recovery after a kill all read turns through `SessionLog`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agent_spend._base.folders import has_changed, walk
from agent_spend._base.values import Recent
from agent_spend._model.events import Ended, Location, SendInfo, Unmetered
from agent_spend._model.usage import Report, Usage

_REMEMBERED = 2000
_ABOUT_A_TURN = "unprompted", "typed", "agent_name", "cwd", "branch", "text_hash"


class Prompt(NamedTuple):
    """Starts a turn. The events that follow belong to it."""

    id: str
    """Identifies the turn, however and whenever the files are read. A repeat is ignored."""
    at_ns: int
    session_id: str | None = None
    """By default, the name of the group of files."""
    unprompted: bool = False
    """The runtime started the turn by itself, so it does not count as a send."""
    typed: bool = False
    """The files show that a person typed it."""
    agent_name: str | None = None
    cwd: str | None = None
    branch: str | None = None
    text_hash: int | None = None
    """`hash()` of the prompt's text, which helps to find the turn that a command started."""
    overlaps: bool = False
    """The turn runs beside the current one, and gets its events only through `InTurn`. Otherwise
    it replaces the current turn, which has died if it has not ended."""


class Subagent(NamedTuple):
    """Says that a subagent started or finished. A turn ends only after its subagents have."""

    id: str
    is_running: bool
    at_ns: int = 0


class InTurn(NamedTuple):
    """Gives an event to the turn with this id, instead of to the current one."""

    turn_id: str
    event: Report | Subagent


class Exited(NamedTuple):
    """Says that the process has left its session. The turns that are still open have died."""

    session_id: str | None = None
    """By default, every session in the group."""


FileEvent = Prompt | Report | Subagent | InTurn | Exited


@dataclass(eq=False)
class Turn:
    """Holds one prompt and all that was done for it, as far as the files show."""

    id: str
    session_id: str
    started_ns: int
    events: list[Report] = field(default_factory=list)
    """Reports, which are only ever added to. `Ended` comes last."""
    unprompted: bool = False
    typed: bool = False
    agent_name: str | None = None
    cwd: str | None = None
    branch: str | None = None
    text_hash: int | None = None
    last_ns: int = 0
    """The time of its latest event."""

    @property
    def ended(self) -> Ended | None:
        return last if self.events and isinstance(last := self.events[-1], Ended) else None


class Parser:
    """Follows one group of files while they grow. It must not write, lock or signal."""

    def read(self, paths: Sequence[Path]) -> Iterable[FileEvent]:
        """Return the events that are new since the last call. It may raise `OSError`.

        Each `Usage` needs its `request_id` and its `at_ns`. Leave out what a fork has copied.
        """
        raise NotImplementedError

    def save(self) -> str | None:
        """Return a short text from which a later watcher can go on reading. It is stored in the
        ledger when all turns have ended, so it must hold no prompt."""
        return None

    def restore(self, state: str) -> None:
        """Go on from what `save` returned, unless the files have been replaced since."""


class SessionFiles:
    """Describes one folder of a runtime's session files. A runtime makes a subclass.

    Files that are read together are a group, which is normally one session and its subagents.
    """

    def __init__(self, *roots: Path) -> None:
        self.roots = roots
        """Folders, which are searched to any depth, or single files. They need not exist."""

    def is_session_file(self, path: str) -> bool:
        """Decide by the path alone, since this is asked of thousands of files."""
        raise NotImplementedError

    def group_of(self, path: Path) -> str | None:
        """Name a file's group, or return None until the file says. It may raise `OSError`."""
        raise NotImplementedError

    def parser(self, group: str, since_ns: int) -> Parser:
        """Make a parser. It may skip the turns that ended before `since_ns`, and should be quick
        to do so in a large file."""
        raise NotImplementedError

    def is_running(self, turn: Turn) -> bool | None:
        """Say whether a process still has an unfinished turn's session open, if anything shows."""
        return None

    def last_reports(self, turn: Turn) -> Sequence[Report]:
        """End a turn that the files will never end, since its process has gone."""
        return Unmetered("no_result"), Ended("died", None, turn.last_ns)

    def changed_since(self, since_ns: int) -> dict[str, list[Path]]:
        """Return the files that have been written since then, by group."""
        found: dict[str, list[Path]] = {}
        for root in self.roots:
            for path in walk(str(root), self.is_session_file):
                with suppress(OSError):
                    is_new = has_changed(path, since_ns)
                    if is_new and (group := self.group_of(Path(path))) is not None:
                        found.setdefault(group, []).append(Path(path))
        return found

    def paths_of(self, group: str, since_ns: int) -> Sequence[Path]:
        """Return a group's files. A live send asks several times a second, so replace this search
        of the whole folder where the name leads to the files."""
        return sorted(self.changed_since(since_ns).get(group, ()))

    def recover(self, location: Location) -> Iterable[Report]:
        """Return the requests of a send whose process died, without those of later sends."""
        turns = list(SessionLog(self, location.group, location.since_ns).read())
        if location.turn_ids:
            turns = [turn for turn in turns if turn.id in location.turn_ids]
        else:
            prompts = (turn.started_ns for turn in turns if not turn.unprompted)
            later = min((at for at in prompts if at > location.prompted_ns), default=None)
            turns = [turn for turn in turns if later is None or turn.started_ns < later]
        for turn in turns:
            for event in turn.events if turn.last_ns >= location.since_ns else ():
                if isinstance(event, SendInfo) or (
                    isinstance(event, Usage) and event.at_ns >= location.since_ns
                ):
                    yield event


FindFiles = Callable[[Mapping[str, str]], Sequence[SessionFiles]]


@dataclass(eq=False)
class _OpenTurn:
    turn: Turn
    subagents: set[str] = field(default_factory=set)
    ending: Ended | None = None
    """Set once the main agent has stopped."""
    unfinished: dict[str, Usage] = field(default_factory=dict)
    """The requests whose counts are not final."""
    info: SendInfo = field(default_factory=SendInfo)


class SessionLog:
    """Splits the events of one group of files into turns. It reads files, so a decoder calls it
    through `Host.in_thread`."""

    def __init__(self, files: SessionFiles, group: str, since_ns: int = 0) -> None:
        self.files, self.group, self._since_ns = files, group, since_ns
        self.parser = files.parser(group, since_ns)
        self._open: dict[str, _OpenTurn] = {}
        self._current: _OpenTurn | None = None
        self._latest = Prompt("", 0)
        self._prompts: Recent[str, Prompt] = Recent(_REMEMBERED)
        self._requests: Recent[str, tuple[Usage, _OpenTurn]] = Recent(_REMEMBERED)
        self._changed: dict[Turn, None] = {}

    def read(self, paths: Sequence[Path] | None = None) -> Iterator[Turn]:
        """Yield the turns that are new or have grown, a session's together and oldest first.

        A turn is the same object each time. This raises `OSError`.
        """
        if paths is None:
            paths = self.files.paths_of(self.group, self._since_ns)
        for event in self.parser.read(paths) if paths else ():
            if isinstance(event, Prompt):
                if event.session_id != self._latest.session_id:  # a long history is not held whole
                    yield from self._take_changed()
                self._start(event)
            elif isinstance(event, InTurn):
                self._add(event.event, self._open.get(event.turn_id), event.turn_id)
            elif isinstance(event, Exited):
                for it in list(self._open.values()):
                    if event.session_id in (None, it.turn.session_id):
                        self._end_as_died(it)
            else:
                self._add(event, self._current)
        yield from self._take_changed()

    def try_read(self) -> list[Turn] | None:
        """Return what `read` yields, or None if the files are missing or cannot be read."""
        try:
            paths = self.files.paths_of(self.group, self._since_ns)
            return list(self.read(paths)) if paths else None
        except OSError:
            return None

    def _take_changed(self) -> list[Turn]:
        changed, self._changed = self._changed, {}
        return sorted(changed, key=lambda turn: (turn.session_id, turn.started_ns))

    def _start(self, prompt: Prompt) -> _OpenTurn | None:
        if prompt.id in self._prompts or prompt.id in self._open:
            return None
        self._prompts.put(prompt.id, prompt)
        self._latest, session_id = prompt, prompt.session_id or self.group
        about = {name: getattr(prompt, name) for name in _ABOUT_A_TURN}
        turn = Turn(prompt.id, session_id, prompt.at_ns, last_ns=prompt.at_ns, **about)
        started = self._open[turn.id] = _OpenTurn(turn)
        self._changed[turn] = None
        if not prompt.overlaps:
            if self._current is not None and self._current.turn.session_id == session_id:
                self._end_as_died(self._current)
            self._current = started
        return started

    def _add(self, event: Report | Subagent, it: _OpenTurn | None, turn_id: str = "") -> None:
        if isinstance(event, Usage):
            self._add_usage(event, it, turn_id)
        elif isinstance(event, Subagent):
            owners = (one for one in self._open.values() if event.id in one.subagents)
            if (it := next(owners, it)) is not None:
                (it.subagents.add if event.is_running else it.subagents.discard)(event.id)
                self._end_if_done(it, event.at_ns)
        elif it is None:
            return
        elif isinstance(event, Ended):
            it.ending = it.ending or event
            self._end_if_done(it, event.at_ns)
        elif not isinstance(event, SendInfo):
            self._append(it, event)
        elif (info := it.info.updated(event)) != it.info:
            it.info = info
            self._append(it, event)

    def _add_usage(self, usage: Usage, it: _OpenTurn | None, turn_id: str) -> None:
        """Add a request to its turn. One that belongs to no open turn starts an unprompted one."""
        if usage.request_id and (known := self._requests.get(usage.request_id)):
            earlier, it = known
            if it.turn.ended or usage.fullness <= earlier.fullness:
                return
        is_late = it is None and bool(turn_id)
        if it is None and (usage.request_id or usage.cost or usage.tokens):
            like = self._prompts.get(turn_id, self._latest)
            name = usage.request_id or f"{like.id}/{usage.at_ns}"
            prompt = like._replace(id=name, at_ns=usage.at_ns, text_hash=None)
            it = self._start(prompt._replace(unprompted=True, overlaps=is_late))
        if it is None:
            return
        if usage.request_id:
            self._requests.put(usage.request_id, (usage, it))
            it.unfinished[usage.request_id] = usage
            if usage.is_final:
                del it.unfinished[usage.request_id]
        it.turn.last_ns = max(it.turn.last_ns, usage.at_ns)
        self._append(it, usage)
        if is_late:
            self._add(Ended("passed"), it)

    def _append(self, it: _OpenTurn, event: Report) -> None:
        it.turn.events.append(event)
        self._changed[it.turn] = None

    def _end_as_died(self, it: _OpenTurn) -> None:
        self._append(it, Unmetered("no_result"))
        it.subagents.clear()
        self._add(Ended("died"), it)

    def _end_if_done(self, it: _OpenTurn, at_ns: int) -> None:
        it.turn.last_ns = max(it.turn.last_ns, at_ns)
        if it.ending is not None and self._current is it:
            self._current = None
        if it.ending is not None and not it.subagents:
            for usage in it.unfinished.values():
                self._append(it, Unmetered("no_usage" if usage.subagent else "cut_request"))
            self._append(it, it.ending._replace(at_ns=it.turn.last_ns))
            del self._open[it.turn.id]
