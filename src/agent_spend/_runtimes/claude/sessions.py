"""Searches the config folder: for a process's session, its saved totals, and copies of it.

Each CLI process lists itself in `sessions/`, beside `projects/`. A killed process leaves its entry
behind, and one in a container has another process id there.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from agent_spend._runtimes.claude.messages import Line, convert
from agent_spend._runtimes.claude.start import SESSION_ID, Start, newest_first
from agent_spend.plugin import tools
from agent_spend.plugin.tools import Tail, read_backwards, size, text, time_ns

MTIME_SLACK_NS = 2 * 10**9
"""Some file systems round a file's time down by this much."""
MESSAGES = ("user", "assistant", "system", "attachment")

_TOTAL, _REPLY, _TIME, _QUEUED = b'"cost-state"', b'"assistant"', b'"timestamp"', b'"enqueue"'
_PARENTS_TO_TRY = 20
_SEARCHED_BYTES = 256 << 20  # how far `read_backwards` goes
_START_SLACK_SECONDS = 5


def find(configs: Sequence[Path], session_id: str) -> Path | None:
    """Return a session's transcript, which moves with the working folder."""
    if not SESSION_ID.fullmatch(session_id):
        return None
    return next((path for _, path in newest_first(configs, f"projects/*/{session_id}.jsonl")), None)


def offset_before(path: Path, at_ns: int) -> int:
    return tools.offset_before(path, at_ns, _TIME, lambda line: time_ns(line.get("timestamp")))


def _backwards(path: Path, *markers: bytes, end: int | None = None) -> Iterator[Line]:
    return filter(None, (convert(line, Line) for line in read_backwards(path, *markers, end=end)))


# Saved totals


def restored_total(start: Start, session_id: str) -> Line | None:
    """Return the `cost-state` line that a process started from, whatever its command says."""
    path = find(start.configs, session_id)
    if start.fork and start.resume_id and SESSION_ID.fullmatch(start.resume_id):
        path = find(start.configs, start.resume_id)
    elif path is not None:
        path = _forked_from(start, path)
    if path is None:
        return None
    # A total has no time, so take the last one before any line that is newer than the start.
    end, passed, newer = size(path), 0, 0
    for line in _backwards(path, _TOTAL, _TIME, end=end):
        if line.type == "cost-state":
            passed += 1
        elif line.at_ns >= start.started_ns:
            newer = passed
        elif line.at_ns:
            break
    # The total can be far back, so this second search does not parse the lines in between.
    totals = (line for line in _backwards(path, _TOTAL, end=end) if line.type == "cost-state")
    none_saved = Line(total_cost_usd=0) if end <= _SEARCHED_BYTES else None
    return next(islice(totals, newer, None), none_saved)


def _forked_from(start: Start, path: Path) -> Path | None:
    """Return the parent's transcript, or the given one if this process did not fork a session."""
    if next(Tail(path).read_as(Line, _TIME), Line()).at_ns < start.started_ns and not start.fork:
        return path
    older = (line for line in _backwards(path, _REPLY) if 0 < line.at_ns < start.started_ns)
    if (copied := next((line for line in older if line.type == "assistant"), None)) is None:
        return path
    if parent_id := text(copied.request_session_id):
        return find(start.configs, parent_id)
    # Older CLIs do not name the parent. `--continue` takes the folder's newest session.
    uuid = (text(copied.uuid) or "\0").encode()
    near = [other for _, other in newest_first([path.parent], "*.jsonl") if other != path]
    return next((it for it in near[:_PARENTS_TO_TRY] if any(read_backwards(it, uuid))), None)


def total_at_exit(start: Start, session_id: str) -> Line | None:
    """Return the `cost-state` line that the process saved as it exited, if it did."""
    path = find(start.configs, session_id)
    for line in _backwards(path, _TOTAL, _REPLY, _QUEUED) if path else ():
        if line.type in ("cost-state", "assistant", "queue-operation"):
            return line if line.type == "cost-state" else None
    return None


# Copies that carry no mark, as `/background` makes them


class _Head(NamedTuple):
    first_id: str | None = None
    """The id of the transcript's first message, which a copy keeps."""
    is_background: bool = False
    began_here: bool = False
    """The CLI noted a prompt before it wrote the first message, as it does in a new session."""


def _head(path: Path) -> _Head:
    noted = False
    for line in Tail(path).read_as(Line):
        if line.type in MESSAGES:
            is_background = line.session_kind == "bg"
            return _Head(line.uuid, is_background, noted and not is_background)
        noted = noted or line.operation == "enqueue" or line.snapshot is not None
    return _Head()


@lru_cache(8)
def _by_first_message(folder: Path, _changed_ns: int) -> dict[str | None, dict[Path, _Head]]:
    found: defaultdict[str | None, dict[Path, _Head]] = defaultdict(dict)
    for path in folder.glob("*.jsonl"):
        head = _head(path)
        found[head.first_id][path] = head
    return found


def _relatives(path: Path, head: _Head) -> dict[Path, _Head]:
    """Return the other transcripts of the folder that begin with the same message."""
    same = _by_first_message(path.parent, path.parent.stat().st_mtime_ns).get(head.first_id, {})
    return {other: it for other, it in same.items() if other != path and head.first_id}


def copied_messages(path: Path) -> set[str | None]:
    """Return the ids of the messages that belong to the sessions that a transcript is a copy of.

    Of two transcripts that both lack the signs of an original, the one that ends first is taken.
    """

    def rank(path: Path, head: _Head) -> tuple[bool, int, str]:
        last = next((it for it in _backwards(path, _TIME) if it.type in MESSAGES), Line())
        return not head.began_here, last.at_ns, path.name

    if (head := _head(path)).began_here:
        return set()
    originals = (it for it in _relatives(path, head).items() if rank(*it) < rank(path, head))
    return {line.uuid for other, _ in originals for line in Tail(other).read_as(Line)} - {None}


def went_to_background(path: Path, prompt_id: str) -> bool:
    """Return whether an unfinished turn goes on in a background session."""
    with suppress(OSError):
        head = _head(path)
        copies = (other for other, it in _relatives(path, head).items() if it.is_background)
        marker = prompt_id.encode()
        return not head.is_background and any(any(Tail(it).lines(marker)) for it in copies)
    return False


# Processes


class Process(Struct, rename="camel"):
    """An entry in `sessions/`."""

    pid: int
    session_id: str
    started_at: float = 0
    entrypoint: Any = None
    pid_domain: Any = None

    def is_running(self) -> bool:
        """Return whether its id is in use here, by a process that is not newer than the entry."""
        began = tools.start_time(self.pid) if tools.is_alive(self.pid) else None
        limit = self.started_at / 1000 + _START_SLACK_SECONDS
        return began is not None and (began <= limit or not self.started_at)

    def is_dead(self) -> bool:
        """Return False if it is in another container, where nothing shows."""
        domain, namespace = str(self.pid_domain), tools.pid_namespace()
        is_here = domain.endswith(namespace) if namespace else "pid:[" not in domain
        return is_here and not self.is_running()


def processes(configs: Iterable[Path]) -> Iterator[Process]:
    for config in configs:
        for path in (config / "sessions").glob("*.json"):
            with suppress(OSError):
                yield from filter(None, [tools.decode(path.read_bytes(), Process)])


def listed_session(start: Start, pid: int | None, *, is_ui: bool) -> tuple[str | None, set[str]]:
    """Return the session that a command's process lists, and the sessions of other processes."""
    depths, others = {}, set()
    for process in processes(start.configs) if pid else ():
        lineage = [process.pid, *tools.ancestors(process.pid)] if process.is_running() else []
        is_new = process.started_at >= start.started_ns // 10**6 and text(process.session_id)
        if pid in lineage and is_new and (is_ui or process.entrypoint != "cli"):
            depths[process.session_id] = lineage.index(pid)
        elif len(lineage) > 1:
            others.add(process.session_id)
    # The agent may start another as a tool, and a script may start several side by side.
    nearest = [it for it, depth in depths.items() if depth == min(depths.values())]
    return nearest[0] if len(nearest) == 1 else None, others


def prompted_session(
    start: Start, *, passed: bool = False, but: Collection[str] = ()
) -> str | None:
    """Return the only session that was given a command's prompt in the command's folder.

    A command that has `passed` surely has a transcript. So the only one that fits may then be in a
    folder below, or have a prompt that was piped in.
    """
    here = Path(os.path.realpath(start.cwd))
    found = [it for it in _prompted_since(start) if it[0] not in but]
    choices = [[name for name, cwd, asked in found if asked and cwd == here]]
    if passed:
        choices.append([name for name, cwd, asked in found if asked and cwd.is_relative_to(here)])
        choices.append([name for name, cwd, _ in found if cwd == here])
    best = next(filter(None, choices), [])
    return best[0] if len(best) == 1 else None


def _prompted_since(start: Start) -> Iterator[tuple[str, Path, bool]]:
    """Yield each new headless turn's session, its folder, and whether the command has its text."""
    for modified_ns, path in newest_first(start.configs, "projects/*/*.jsonl"):
        if modified_ns < start.started_ns - MTIME_SLACK_NS:
            return
        head = islice(Tail(path).read_as(Line, _QUEUED), 1)  # a fork's comes before its copies
        asked = None
        with suppress(OSError):
            rest = Tail(path, offset_before(path, start.started_ns)).read_as(Line)
            for line in (line for line in chain(head, rest) if line.at_ns >= start.started_ns):
                if asked is None and line.operation == "enqueue":
                    # What is piped to the CLI follows the command's prompt, on a new line.
                    asked = any(f"{line.content}\n".startswith(f"{arg}\n") for arg in start.args)
                elif asked is not None and (cwd := text(line.cwd)):
                    if line.entrypoint != "cli":
                        yield path.stem, Path(cwd), asked
                    break
