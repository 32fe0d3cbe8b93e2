"""Searches the config folder: for a session's transcript, and for a process's session.

Each CLI process lists itself in `sessions/`, beside `projects/`. A killed process leaves its entry
behind, and one in a container has another process id there.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec import Struct

from agent_spend._runtimes.claude.messages import Line
from agent_spend._runtimes.claude.start import SESSION_ID, StartOptions, newest_first
from agent_spend.plugin import Host, tools
from agent_spend.plugin.tools import Tail, convert, text, time_ns

TIME, QUEUED = b'"timestamp"', b'"enqueue"'
_START_SLACK_SECONDS = 5


def find(start: StartOptions, session_id: str) -> Path | None:
    """Return a session's transcript, which moves with the working folder."""
    if not SESSION_ID.fullmatch(session_id):
        return None
    return next(iter(newest_first(start.configs, f"projects/*/{session_id}.jsonl")), None)


def offset_before(path: Path, at_ns: int) -> int:
    return tools.offset_before(path, at_ns, TIME, lambda line: time_ns(line.get("timestamp")))


def backwards(path: Path, *markers: bytes, end: int | None = None) -> Iterator[Line]:
    lines = tools.read_backwards(path, *markers, end=end)
    return filter(None, (convert(line, Line) for line in lines))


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


def listed_session(
    start: StartOptions, pid: int | None, *, is_ui: bool
) -> tuple[str | None, set[str]]:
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
    return _only([it for it, depth in depths.items() if depth == min(depths.values())]), others


class SessionFinder:
    """Finds the session of a process that opens no UI, also before its output names it."""

    def __init__(self, host: Host, start: StartOptions) -> None:
        self._host, self._start = host, start
        self.id = start.session_id
        self.is_guessed = False
        """Only the command's prompt and folder point to it."""
        self.listed: str | None = None
        """What the process last listed. A process that resumes begins under an id that it then
        drops, so this counts only once it has a transcript."""

    async def search(self, pid: int | None) -> None:
        if self.id is None and self._start.args:
            self.listed, self.id = await self._host.in_thread(self._find, pid) or (
                self.listed,
                None,
            )
            self.is_guessed = self.id is not None and self.listed is None

    def _find(self, pid: int | None) -> tuple[str | None, str | None]:
        listed, others = listed_session(self._start, pid, is_ui=False)
        if listed := listed or self.listed:
            return listed, listed if find(self._start, listed) else None
        return None, _only(_prompted_sessions(self._start, False, others))

    async def confirm(self, exit_code: int | None) -> bool:
        """Search again at the end. Return False if another command also fits the guess."""
        if self.listed and self._start.resumed:
            await self.search(None)
        else:  # even if it saved nothing: a transcript that fits is another's
            self.id = self.id or self.listed
        if not self._start.args or (self.id and not self.is_guessed):
            return True
        found = await self._host.in_thread(_prompted_sessions, self._start, exit_code == 0, ())
        self.id = self.id or _only(found or [])
        return found is None or self.id == _only(found)


def _only(session_ids: list[str]) -> str | None:
    return session_ids[0] if len(session_ids) == 1 else None


def _prompted_sessions(start: StartOptions, passed: bool, but: Collection[str]) -> list[str]:
    """Return the sessions that were given a command's prompt in the command's folder.

    A command that has `passed` surely has a transcript. So that may then be in a folder below, or
    have a prompt that was piped in.
    """
    here = Path(os.path.realpath(start.cwd))
    found = [it for it in _prompted_since(start) if it[0] not in but]
    choices = [[name for name, cwd, asked in found if asked and cwd == here]]
    if passed:
        choices.append([name for name, cwd, asked in found if asked and cwd.is_relative_to(here)])
        choices.append([name for name, cwd, _ in found if cwd == here])
    return next(filter(None, choices), [])


def _prompted_since(start: StartOptions) -> Iterator[tuple[str, Path, bool]]:
    """Yield each new headless turn's session, its folder, and whether the command has its text."""
    for path in newest_first(start.configs, "projects/*/*.jsonl"):
        if not tools.has_changed(path, start.started_ns):
            return
        head = islice(Tail(path).read_as(Line, QUEUED), 1)  # a fork's comes before its copies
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
