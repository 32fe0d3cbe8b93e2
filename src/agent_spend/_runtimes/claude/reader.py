"""Reads the lines of a session's files in order, and leaves out those that were copied there."""

import heapq
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from agent_spend._runtimes.claude import sessions
from agent_spend._runtimes.claude.messages import MESSAGES, Line
from agent_spend.plugin import Billing, Parser, Prompt, Tokens
from agent_spend.plugin.tools import Tail, decode, has_changed, modified_ns, time_ns

MAIN = ""
"""Stands for the transcript itself, among the names of the subagents' files."""
_HEAD_LINES = 1000
_FILLED_NS = 5 * 10**9  # a new transcript has its first message within this time


class _State(msgspec.Struct, omit_defaults=True):
    """What a later watcher needs in order to go on reading."""

    offsets: dict[str, int] = {}
    checksum: int = 0
    """Of the transcript's last bytes before its offset."""
    latest: Prompt = Prompt("", 0)
    command: Prompt | None = None
    """It begins a turn only if a request follows."""
    billing: Billing | None = None
    launched: set[str] = set()
    """The subagents that this session started in the background."""
    counted: dict[str, Tokens] = {}
    """By model: the tokens that a saved total must not add again."""
    added: dict[str, Tokens] = {}
    """What the last saved total added, if it came in the middle of a turn."""
    totals: int = 0
    skips_total: bool = False
    """The next saved total includes another session's spend."""


class SessionReader(Parser):
    """Follows a session's transcript and its subagents' files. `Transcript` gives them meaning."""

    def __init__(self, session_id: str, since_ns: int) -> None:
        self.session_id, self._since_ns = session_id, since_ns
        self.path: Path | None = None
        self._state = _State()
        self._tails: list[Tail] = []  # one for each project folder that has the session
        self._sources: dict[str, Tail] = {}  # where each message was first read
        self._head: _Head | None = None
        self._copied: set[str | None] = set()
        self._has_replies = self._has_copies = False

    def save(self) -> str | None:
        if len(self._tails) != 1 or not self._has_replies:
            return None
        state, (tail,) = self._state, self._tails
        state.offsets[MAIN], state.checksum = tail.offset, _checksum(tail.path, tail.offset)
        return msgspec.json.encode(state).decode()

    def restore(self, state: str) -> None:
        self._state = decode(state, _State) or self._state

    def _new_lines(self, paths: Sequence[Path]) -> Iterator[tuple[str, Line]]:
        """Yield the session's own lines by their times, each with the name of its file."""
        for tail in self._open(paths):
            own = list(_lines(tail))
            others = deque(heapq.merge(*self._agent_lines(tail.path), key=lambda it: it[1].at_ns))
            for line in own:
                if line.uuid and self._sources.setdefault(line.uuid, tail) is not tail:
                    continue
                while others and others[0][1].at_ns < line.at_ns:
                    yield others.popleft()
                if line.type not in MESSAGES or not self._is_copy(line, tail.path):
                    yield MAIN, line
            yield from others

    def _open(self, paths: Sequence[Path]) -> list[Tail]:
        """Follow the transcript when it moves, and also each copy in another project folder."""
        copies = [path for path in paths if path.name == f"{self.session_id}.jsonl"]
        for path in sorted(set(copies) - {tail.path for tail in self._tails}, key=modified_ns):
            self.path = path
            if moved := next((tail for tail in self._tails if tail.path not in copies), None):
                moved.path = path
                continue
            offset = 0 if self._tails else self._state.offsets.get(MAIN, 0)
            if offset and (len(copies) > 1 or _checksum(path, offset) != self._state.checksum):
                self._state, offset = _State(), 0
            offset = offset or sessions.offset_before(path, self._since_ns)
            self._tails.append(Tail(path, offset, strict=True))
            if offset:
                self._head, self._has_replies = _Head(), True
        return self._tails

    def _agent_lines(self, transcript: Path) -> Iterator[list[tuple[str, Line]]]:
        """Yield the new lines of each file beside the transcript. A watcher's list can lag."""
        own = None, self.session_id  # `/branch` copies these files
        with suppress(OSError):
            for path in sorted((transcript.with_suffix("") / "subagents").rglob("*.jsonl*")):
                name = path.name.removeprefix("agent-").removesuffix(".jsonl")
                is_new = name != MAIN and has_changed(path, self._since_ns)
                if is_new and path.name.endswith((".jsonl", ".jsonl.record")):
                    tail = Tail(path, self._state.offsets.get(name, 0))
                    yield [(name, line) for line in _lines(tail) if line.session_id in own]
                    self._state.offsets[name] = tail.offset

    def _is_copy(self, line: Line, path: Path) -> bool:
        if self._head is None and line.parent_uuid is None:
            self._head = _Head.of(path)
            if not (self._head.began_here or self._since_ns):
                self._copied = _copied_messages(path, self._head)
        head = self._head or _Head()
        if line.forked_from is not None:  # such a session's total starts at zero
            return True
        # A fork notes its first prompt before it writes the older messages that it copies.
        copied = 0 < line.at_ns < head.prompted_ns and line.uuid != (head.prompt_id or "")
        copied = copied or line.uuid in self._copied
        if line.type != "assistant":
            renamed = line.turn_prompt_id not in (None, line.prompt_id)
            return copied or (renamed and not self._has_replies)
        if copied or line.request_session_id not in (None, self.session_id):
            self._has_copies = True
            self._state.skips_total |= not self._state.totals
            return True
        self._has_replies = True
        return False


def _lines(tail: Tail) -> Iterator[Line]:
    for raw in tail.lines():
        if (line := decode(raw, Line)) is not None:
            yield line
        elif b'"input_tokens"' in raw:
            yield Line(type="damaged")


def _checksum(path: Path, offset: int) -> int:
    with suppress(OSError), path.open("rb") as file:
        return zlib.crc32(file.read(offset - file.seek(max(0, offset - 1024))))
    return -1


# Copies that carry no mark, as forks and `/background` make them


class _Head(NamedTuple):
    """Describes how a transcript begins."""

    first_id: str | None = None
    """The id of its first message, which a copy keeps. That message has no parent. It is not
    always the first in the file: a reply can be written while the CLI still creates the file."""
    is_background: bool = False
    prompted_ns: int = 0
    """When the CLI noted a prompt before that message, as it does in a new session or a fork."""
    prompt_id: object = None

    @classmethod
    def of(cls, path: Path) -> "_Head":
        prompted_ns, prompt_id = 0, None
        for line in islice(Tail(path).read_as(Line), _HEAD_LINES):
            if line.type in MESSAGES and line.parent_uuid is None:
                return cls(line.uuid, line.session_kind == "bg", prompted_ns, prompt_id)
            if line.snapshot is not None:
                prompted_ns, prompt_id = time_ns(line.snapshot.timestamp), line.message_id
            elif line.operation == "enqueue":
                prompted_ns = prompted_ns or line.at_ns
        return cls()

    @property
    def began_here(self) -> bool:
        return bool(self.prompted_ns) and not self.is_background


@lru_cache(8)
def _by_first_message(folder: Path, _as_of_ns: int) -> dict[str | None, dict[Path, _Head]]:
    found: defaultdict[str | None, dict[Path, _Head]] = defaultdict(dict)
    for path in folder.glob("*.jsonl"):
        head = _Head.of(path)
        found[head.first_id][path] = head
    return found


def _relatives(path: Path, head: _Head) -> dict[Path, _Head]:
    """Return the other transcripts of the folder that begin with the same message."""
    as_of_ns = min(time.time_ns(), modified_ns(path.parent) + _FILLED_NS)
    same = _by_first_message(path.parent, as_of_ns).get(head.first_id, {})
    return {other: it for other, it in same.items() if other != path and head.first_id}


def _copied_messages(path: Path, head: _Head) -> set[str | None]:
    """Return the ids of the messages that belong to the sessions that a transcript is a copy of.

    Of two transcripts that both lack the signs of an original, the one that ends first is taken.
    """

    def rank(path: Path, head: _Head) -> tuple[bool, int, str]:
        lines = sessions.backwards(path, sessions.TIME)
        last = next((line for line in lines if line.type in MESSAGES), Line())
        return not head.began_here, last.at_ns, path.name

    originals = (it for it in _relatives(path, head).items() if rank(*it) < rank(path, head))
    return {line.uuid for other, _ in originals for line in Tail(other).read_as(Line)} - {None}


def went_to_background(path: Path, started_ns: int) -> bool:
    """Return whether an unfinished turn goes on in a background session."""
    with suppress(OSError):
        head = _Head.of(path)
        copies = (other for other, it in _relatives(path, head).items() if it.is_background)
        times = (line.at_ns for copy in copies for line in Tail(copy).read_as(Line))
        return not head.is_background and started_ns in times
    return False
