"""Finds the rollouts of a session, and reports the requests in them.

Rollouts are in `sessions/YYYY/MM/DD/`, and archiving moves them to `archived_sessions/`. A subagent
has a file of its own, and going back in a thread begins another. Only these files show the approval
reviewer, a compaction by the server, and a request whose command is still running.
"""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from agent_spend._runtimes.codex.command import NAME, CommandLine, codex_home, read_settings
from agent_spend._runtimes.codex.messages import agent_name, created_ms
from agent_spend._runtimes.codex.rollout import (
    CONTEXT,
    RecordedTurn,
    Rollout,
    header,
    last_lines,
    thread_of,
)
from agent_spend._runtimes.codex.usage import NO_COST, STANDARD_TIERS, ThreadTurn, Tiers
from agent_spend.plugin import (
    Ended,
    FileEvent,
    Host,
    InTurn,
    Location,
    OpenSend,
    Parser,
    Prompt,
    Report,
    SendInfo,
    SessionFiles,
    Tokens,
    Turn,
    Unmetered,
    Usage,
    home_folder,
)
from agent_spend.plugin.tools import (
    Recent,
    command_line,
    descendants,
    has_changed,
    modified_ns,
    obj,
    open_files,
    processes_named,
    read_backwards,
    size,
    text,
)

_XCODE = "Library/Developer/Xcode/CodingAssistant/codex"
_LOCKS = "thread-writer-locks"
_MAX_FILES = 10_000


def find_files(env: Mapping[str, str]) -> list["CodexFiles"]:
    homes = codex_home(env), home_folder(env) / ".codex", home_folder(env) / _XCODE
    return [CodexFiles(home) for home in dict.fromkeys(home.resolve() for home in homes)]


def resumed_thread(line: CommandLine) -> str | None:
    """Return the thread that `resume --last` or `resume NAME` will open, by Codex's own rules."""
    if not line.launch.has("--last"):
        name = line.word_after("resume")
        names = read_backwards(line.home / "session_index.jsonl") if name else ()
        return next((text(it.get("id")) for it in names if it.get("thread_name") == name), None)
    provider = read_settings(line.home, line).provider or "openai"
    takes_exec = line.mode != "ui" or line.launch.has("--include-non-interactive")
    for path in sorted(line.home.glob("sessions/*/*/*/rollout-*.jsonl"), key=modified_ns)[::-1]:
        with suppress(OSError):
            meta = obj(header(path))
            if agent_name(meta) or meta.get("model_provider", provider) != provider:
                continue
            cwd = next((it.payload.cwd for it in last_lines(path, CONTEXT)), meta.get("cwd"))
            is_here = line.launch.has("--all") or line.folder.samefile(text(cwd) or "")
            if is_here and (takes_exec or meta.get("source") != "exec"):
                return thread_of(path)
    return None


class CodexFiles(SessionFiles):
    """Describes one Codex home. A group is a user's thread with the threads of its subagents."""

    def __init__(self, home: Path, line: CommandLine | None = None) -> None:
        super().__init__(home / "sessions", home / "archived_sessions")
        self.home, self._line = home, line
        self._groups: Recent[str, str] = Recent(_MAX_FILES)

    def is_session_file(self, path: str) -> bool:
        return path.endswith(".jsonl") and path.rpartition(os.sep)[2].startswith("rollout-")

    def group_of(self, path: Path) -> str | None:
        if path.name not in self._groups and (meta := header(path)) is not None:
            self._groups.put(path.name, text(meta.get("session_id")) or thread_of(path))
        return self._groups.get(path.name)

    def parser(self, group: str, since_ns: int) -> Parser:
        return _SessionParser(_Rollouts(self, since_ns), read_settings(self.home, self._line).tier)

    def paths_of(self, group: str, since_ns: int) -> list[Path]:
        """Return a thread's files, and those of its session that have changed since then."""
        found, session = [], None
        for path in self._made_since(group, since_ns):
            with suppress(OSError):
                if thread_of(path) == group and size(path):
                    found.append(path)
                    session = self.group_of(path)
                elif session and has_changed(path, since_ns) and self.group_of(path) == session:
                    found.append(path)
        return found

    def file_with_id(self, file_id: str) -> Path | None:
        return next((it for it in self._made_since(file_id, 0) if it.stem.endswith(file_id)), None)

    def is_running(self, turn: Turn) -> bool | None:
        """Ask which files Codex's processes have open. A kill leaves the lock file behind."""
        held = [open_files(pid) for pid in processes_named(NAME)]
        if any(turn.session_id in path.name for paths in held for path in paths):
            return True
        locks = self.home / _LOCKS
        # We cannot see the files of a process in a container, or of another user's.
        is_hidden = not all(held) and (locks / f"{turn.session_id}.lock").exists()
        return None if is_hidden or not locks.is_dir() else False

    def groups_held_by(self, pid: int) -> set[str]:
        """Return the sessions that a process has locked, or else its nearest descendant that has
        any. The process may be a wrapper, and Codex may start another Codex as a tool."""
        for process in pid, *descendants(pid):
            threads = [it.stem for it in open_files(process) if it.parent.name == _LOCKS]
            if threads and "--managed-daemon" not in command_line(process):  # it serves every UI
                paths = (path for thread in threads for path in self.paths_of(thread, 0)[:1])
                return set(filter(None, map(self.group_of, paths)))
        return set()

    def recover(self, location: Location) -> Iterable[Report]:
        if location.options is None:
            yield from super().recover(location)
            return
        selection = msgspec.convert(location.options, TurnSelection)
        paths = self.paths_of(location.group, location.since_ns)
        for turn in selection.of(_Rollouts(self, location.since_ns).read(paths)):
            if turn.agent is None:
                yield SendInfo(provider=turn.provider, billing=turn.billing)
            yield from (selection.as_sent(turn, usage) for usage in turn.usages)

    def _made_since(self, identifier: str, archived_ns: int) -> list[Path]:
        """List the rollouts that are no older than an id, the oldest first."""
        if not (born_ms := created_ms(identifier)):
            return []
        eve = datetime.fromtimestamp(born_ms / 1000, UTC) - timedelta(1)  # folders are local time
        folders = [*_days(self.roots[0], eve.strftime("%Y %m %d").split())]
        folders += [self.roots[1]] if has_changed(self.roots[1], archived_ns) else []
        found = sorted(
            (name[-42:], folder, name)
            for folder in folders
            for name in _names(folder)
            if name[-42:] >= identifier[:13] and self.is_session_file(name)
        )
        return [folder / name for _, folder, name in found]


class _Rollouts:
    """Reads the files of one session together."""

    def __init__(self, files: CodexFiles, since_ns: int) -> None:
        self._files, self._since_ns = files, since_ns
        self._rollouts: dict[str, Rollout] = {}  # by name, which stays when a file is archived

    def read(self, paths: Sequence[Path]) -> list[RecordedTurn]:
        """Return all turns so far: the user's in their order, and then those of subagents.

        The user's file is the oldest, so it is read first. Once a turn has ended there, its
        subagents' turns have begun in theirs.
        """
        for path in paths:
            if path.name not in self._rollouts:
                self._rollouts[path.name] = Rollout(path, self._since_ns, self._files.file_with_id)
            self._rollouts[path.name].tail.path = path
        names = sorted(self._rollouts, key=lambda name: name[-42:])
        turns = [turn for name in names for turn in self._rollouts[name].read()]
        own = [turn for turn in turns if not turn.agent]
        others = sorted((turn for turn in turns if turn.agent), key=lambda turn: turn.started_ns)
        for turn in own[:-1]:  # going back can leave a turn open in the earlier file
            turn.outcome = turn.outcome or "died"
        for turn in others:
            # Codex 0.147 names no root, so it is the user's latest turn. Ids are in order of time.
            if not turn.names_root and (at := bisect_right(own, turn.id, key=lambda it: it.id)):
                turn.root = own[at - 1].root
        return own + others


@dataclass(eq=False)
class _Send:
    """Holds a thread's turn, and then the turns that it led to."""

    id: str
    turns: list[RecordedTurn]
    has_begun: bool = False
    has_ended: bool = False

    @property
    def last_ns(self) -> int:
        return max(turn.last_ns for turn in self.turns)


class _SessionParser(Parser):
    """Turns a session's files into events, where nothing that Codex printed is known."""

    def __init__(self, rollouts: _Rollouts, configured_tier: str | None) -> None:
        self._rollouts, self._configured_tier = rollouts, configured_tier
        self._sends: dict[str, _Send] = {}
        self._placed: set[RecordedTurn] = set()

    def read(self, paths: Sequence[Path]) -> Iterator[FileEvent]:
        for turn in self._rollouts.read(paths):
            # A review begins in its own file a moment before it does in the user's.
            is_early = turn.agent and not (turn.root in self._sends or turn.usages or turn.outcome)
            if turn not in self._placed and not is_early:
                self._placed.add(turn)
                self._place(turn)
        for send in self._sends.values():
            first = send.turns[0]
            # A shell command of the user's own is a turn with no model, and is no send.
            if not send.has_begun and any(
                it.model or it.usages or it.without_usage for it in send.turns
            ):
                send.has_begun = True
                yield Prompt(
                    send.id,
                    first.started_ns,
                    unprompted=bool(first.agent) or first.trigger == "goal",
                    typed=first.trigger == "user",
                    cwd=first.cwd,
                    branch=first.branch,
                    overlaps=True,
                )
            if send.has_begun:
                yield from (InTurn(send.id, report) for report in self._new_reports(send))

    def _place(self, turn: RecordedTurn) -> None:
        """Add a turn to its root's send. A subagent that wakes after that gets one of its own."""
        send = self._sends.get(turn.root)
        if (
            send
            and not send.has_ended
            and (turn.started_ns <= send.last_ns or not all(it.outcome for it in send.turns))
        ):
            send.turns.append(turn)
        else:
            name = turn.id if turn.agent or send else turn.root
            self._sends.setdefault(name, _Send(name, [])).turns.append(turn)

    def _new_reports(self, send: _Send) -> Iterator[Report]:
        first, turns = send.turns[0], send.turns
        if not send.has_ended:
            billing = next((turn.billing for turn in turns if turn.billing), None)
            yield SendInfo(model=first.model, provider=first.provider, billing=billing)
        for turn in turns:
            for usage in turn.take_new():
                # A subagent has its parent's tier, also where its own rollout names none.
                yield from self._with_tier(usage, usage.service_tier or first.tier, turn)
        if send.has_ended or not (first.outcome == "died" or all(it.outcome for it in turns)):
            return
        send.has_ended = True
        if first.outcome == "died":
            yield Unmetered("no_result")
        if not all(turn.is_complete for turn in turns):
            yield Unmetered("cut_request")
        yield from (flag for turn in turns for flag in turn.flags())
        if first.outcome == "passed" and not any(turn.requests for turn in turns):
            yield Unmetered("no_usage")
        elif first.outcome == "failed" and not any(it.usages or it.without_usage for it in turns):
            yield NO_COST.replace(at_ns=first.last_ns)
        if not first.agent:
            yield first.baseline()
        yield Ended(first.outcome or "died", first.error_type, send.last_ns)

    def _with_tier(self, usage: Usage, tier: str | None, turn: RecordedTurn) -> Iterator[Report]:
        """Price a request at its tier only if Codex surely sent it. Otherwise flag the send."""
        likely = None if usage.web_searches else tier or self._configured_tier
        is_offered = likely == "flex" or (tier == "priority" and usage.model in turn.catalogued)
        yield usage.replace(service_tier=likely if is_offered or likely in STANDARD_TIERS else None)
        if likely not in STANDARD_TIERS and not (tier and is_offered):
            yield Unmetered("unpriced")


@dataclass
class TurnSelection:
    """Says which recorded turns are a live send's. It is stored in the ledger for recovery."""

    thread: str
    since_ms: int
    tiers: Tiers
    roots: list[str] = field(default_factory=list)
    """The turns that the send consists of, each with the turns that it led to."""
    begun_by_ms: int = 0
    """Until `roots` are known, the send is the first turn between `since_ms` and this time."""
    tier: str | None = None
    """The thread's service tier, for requests whose rollout names none."""
    turn_tiers: dict[str, str] = field(default_factory=dict)
    """Tiers that were given to one turn alone. No rollout shows them, and no subagent has them."""

    def of(self, turns: Sequence[RecordedTurn]) -> list[RecordedTurn]:
        begun = (
            it.root for it in turns if self.since_ms <= created_ms(it.root) <= self.begun_by_ms
        )
        roots = self.roots or [next(begun, "")]
        return [turn for turn in turns if turn.root in roots or turn.id in roots]

    def as_sent(self, turn: ThreadTurn, usage: Usage) -> Usage:
        tier = self.turn_tiers.get(turn.id) or usage.service_tier or self.tier
        return self.tiers.as_sent(usage, None if usage.web_searches else tier)


class Follower:
    """Puts requests on a live send whose output we also see, from that and from the rollouts."""

    def __init__(
        self, host: Host, send: OpenSend, files: CodexFiles, selection: TurnSelection
    ) -> None:
        self._host, self._send, self._files, self.selection = host, send, files, selection
        self._rollouts = _Rollouts(files, selection.since_ms * 10**6)
        self._paths: Sequence[Path] = ()
        self.turns: list[RecordedTurn] = []
        """The session's recent turns, which include those of other sends."""
        self.request_ids: set[str | None] = set()
        self._tokens: dict[str, Tokens] = {}  # what has been reported, by turn

    def save_location(self) -> None:
        it, env = self.selection, {"CODEX_HOME": str(self._files.home)}
        location = Location(env, it.thread, it.since_ms * 10**6, options=msgspec.to_builtins(it))
        self._send.report(SendInfo(location=location))

    async def read(self, *, with_subagents: bool = True) -> None:
        self.turns = await self._host.in_thread(self._read, with_subagents) or self.turns

    def report_recorded(self) -> list[RecordedTurn]:
        """Report the new requests of the selected turns, and return those turns."""
        self.save_location()
        turns = self.selection.of(self.turns)
        for turn in turns:
            self._send.report(SendInfo(billing=turn.billing, project=turn.cwd))
            for usage in turn.take_new():
                self._report(turn, self.selection.as_sent(turn, usage))
        return turns

    def report_streamed(self, turn: ThreadTurn) -> bool:
        """Add what the rollout lacks. Return False if the sum would be above the stream's."""
        for usage in turn.usages[turn.reported :]:
            after = Tokens.sum([self._tokens.get(turn.id), usage.tokens])
            if usage.request_id not in self.request_ids and not turn.tokens.since(after):
                return False
            turn.reported += 1
            self._report(turn, self.selection.tiers.as_sent(usage, usage.service_tier))
        return True

    def _report(self, turn: ThreadTurn, usage: Usage) -> None:
        if usage.request_id not in self.request_ids:
            self.request_ids.add(usage.request_id)
            self._tokens[turn.id] = Tokens.sum([self._tokens.get(turn.id), usage.tokens])
            self._send.report(usage)

    def _read(self, with_subagents: bool) -> list[RecordedTurn]:
        """Search the folder only if needed, since a day can hold many thousands of files."""
        is_known = self.selection.of(self.turns) and all(map(size, self._paths))
        if with_subagents or not is_known:
            since_ns = self.selection.since_ms * 10**6
            self._paths = self._files.paths_of(self.selection.thread, since_ns)
        with suppress(OSError):
            return self._rollouts.read(self._paths)
        return []


def _days(folder: Path, first: list[str]) -> Iterator[Path]:
    """Yield the folders of the days from the date `first` on."""
    if not first:
        yield folder
        return
    least, *rest = first
    for name in _names(folder):
        if name >= least:
            yield from _days(folder / name, rest if name == least else [""] * len(rest))


def _names(folder: Path) -> list[str]:
    with suppress(OSError, ValueError):
        return os.listdir(folder)  # noqa: PTH208 - a day can hold many thousands of files
    return []
