"""Finds the rollouts of a session, and turns them into events for the core to split into sends.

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
from functools import cached_property
from pathlib import Path

import msgspec

from agent_spend import plugin
from agent_spend._runtimes.codex import rollout
from agent_spend._runtimes.codex.command import NAME, CommandLine, codex_home, read_settings
from agent_spend._runtimes.codex.rollout import RecordedTurn, Rollout, header, thread_of
from agent_spend._runtimes.codex.usage import NO_COST, STANDARD_TIERS, Baseline, Tiers, created_ms
from agent_spend.plugin import InTurn, Location, Report, SendInfo, Turn, Unmetered, Usage, tools
from agent_spend.plugin.tools import has_changed, obj, open_files, size, text

_XCODE = "Library/Developer/Xcode/CodingAssistant/codex"
_LOCKS = "thread-writer-locks"
_MAX_FILES = 10_000


@dataclass
class SendSoFar:
    """Holds what Codex's output has shown of a send. It is stored in the ledger for recovery."""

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

    def as_sent(self, turn_id: str, usage: Usage) -> Usage:
        tier = self.turn_tiers.get(turn_id) or usage.service_tier or self.tier
        return self.tiers.as_sent(usage, tier)


def find_files(env: Mapping[str, str]) -> list["CodexFiles"]:
    user = plugin.home_folder(env)
    homes = codex_home(env), user / ".codex", user / _XCODE
    return [CodexFiles(home) for home in dict.fromkeys(home.resolve() for home in homes)]


def resumed_thread(line: CommandLine) -> str | None:
    """Return the thread that `resume --last` or `resume NAME` will open, by Codex's own rules."""
    if not line.launch.has("--last"):
        name = line.word_after("resume")
        names = tools.read_backwards(line.home / "session_index.jsonl") if name else ()
        return next((text(it.get("id")) for it in names if it.get("thread_name") == name), None)
    provider = read_settings(line.home, line).provider or "openai"
    takes_exec = line.mode != "ui" or line.launch.has("--include-non-interactive")
    paths = line.home.glob("sessions/*/*/*/rollout-*.jsonl")
    for path in sorted(paths, key=tools.modified_ns)[::-1]:
        with suppress(OSError):
            meta = obj(header(path))
            if rollout.agent_name(meta) or meta.get("model_provider", provider) != provider:
                continue
            folders = (it.payload.cwd for it in rollout.last_lines(path, rollout.CONTEXT))
            cwd = text(next(folders, meta.get("cwd"))) or ""
            is_here = line.launch.has("--all") or line.folder.samefile(cwd)
            if is_here and (takes_exec or meta.get("source") != "exec"):
                return thread_of(path)
    return None


class CodexFiles(plugin.SessionFiles):
    """Describes one Codex home. A group is a user's thread with the threads of its subagents."""

    def __init__(self, home: Path, line: CommandLine | None = None) -> None:
        super().__init__(home / "sessions", home / "archived_sessions")
        self.home, self.line = home, line
        self._groups: tools.Recent[str, str] = tools.Recent(_MAX_FILES)

    def is_session_file(self, path: str) -> bool:
        return path.endswith(".jsonl") and path.rpartition(os.sep)[2].startswith("rollout-")

    def group_of(self, path: Path) -> str | None:
        if path.name not in self._groups and (meta := header(path)) is not None:
            self._groups.put(path.name, text(meta.get("session_id")) or thread_of(path))
        return self._groups.get(path.name)

    def parser(self, group: str, since_ns: int) -> "SessionParser":
        return SessionParser(self, since_ns)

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
        held = [open_files(pid) for pid in tools.processes_named(NAME)]
        if any(turn.session_id in path.name for paths in held for path in paths):
            return True
        locks = self.home / _LOCKS
        # We cannot see the files of a process in a container, or of another user's.
        is_hidden = not all(held) and (locks / f"{turn.session_id}.lock").exists()
        return None if is_hidden or not locks.is_dir() else False

    def groups_held_by(self, pid: int) -> set[str]:
        """Return the sessions that a process has locked, or else its nearest descendant that has
        any. The process may be a wrapper, and Codex may start another Codex as a tool."""
        for process in pid, *tools.descendants(pid):
            threads = [it.stem for it in open_files(process) if it.parent.name == _LOCKS]
            # The daemon serves every UI.
            if threads and "--managed-daemon" not in tools.command_line(process):
                paths = (path for thread in threads for path in self.paths_of(thread, 0)[:1])
                return set(filter(None, map(self.group_of, paths)))
        return set()

    def recover(self, location: Location) -> Iterable[Report]:
        if location.options is None:
            return super().recover(location)
        log = LiveLog(self, msgspec.convert(location.options, SendSoFar))
        log.update()
        return log.new_reports()

    def _made_since(self, identifier: str, archived_ns: int) -> list[Path]:
        """List the rollouts that are no older than an id, the oldest first."""
        if not (born_ms := created_ms(identifier)):
            return []
        eve = datetime.fromtimestamp(born_ms / 1000, UTC) - timedelta(1)  # folders are local time
        first = tuple(eve.strftime("%Y %m %d").split())
        months = (it for it in self.roots[0].glob("*/*") if it.parts[-2:] >= first[:2])
        days = (month / day for month in months for day in _names(month))
        folders = [day for day in days if day.parts[-3:] >= first]
        folders += [self.roots[1]] if has_changed(self.roots[1], archived_ns) else []
        found = sorted(
            (name[-42:], folder, name)
            for folder in folders
            for name in _names(folder)
            if name[-42:] >= identifier[:13] and self.is_session_file(name)
        )
        return [folder / name for _, folder, name in found]


class SessionParser(plugin.Parser):
    """Reads the files of one session together. A send is named after its first turn."""

    def __init__(self, files: CodexFiles, since_ns: int) -> None:
        self.live: SendSoFar | None = None
        """Set if Codex's output is read as well. That decides the tiers, and ends the send."""
        self.turns: list[RecordedTurn] = []
        """All turns so far: the user's in their order, and then those of subagents."""
        self._files, self._since_ns = files, since_ns
        self._rollouts: dict[str, Rollout] = {}  # by name, which stays when a file is archived
        self._sends: dict[str, list[RecordedTurn]] = {}
        self._begun: set[str] = set()
        self._ended: set[str] = set()

    def read(self, paths: Sequence[Path]) -> Iterator[plugin.FileEvent]:
        self.turns = self._read_turns(paths)
        for turn in self.turns:
            # A review begins in its own file a moment before it does in the user's.
            is_early = turn.agent and not (turn.root in self._sends or turn.counts or turn.outcome)
            if turn.send_id is None and not is_early:
                turn.send_id = self._send_id_for(turn)
                self._sends.setdefault(turn.send_id, []).append(turn)
        for send_id, turns in self._sends.items():
            # A shell command of the user's own is a turn with no model, and is no send.
            if not any(turn.model or turn.counts or turn.without_usage for turn in turns):
                continue
            if send_id not in self._begun:
                self._begun.add(send_id)
                yield _prompt(send_id, turns[0])
            yield from (InTurn(send_id, report) for report in self._new_reports(send_id, turns))

    def _read_turns(self, paths: Sequence[Path]) -> list[RecordedTurn]:
        """Read the user's file first, which is the oldest. Once a turn has ended there, its
        subagents' turns have begun in theirs."""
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

    def _send_id_for(self, turn: RecordedTurn) -> str:
        """Choose its root's send. A subagent that wakes after that send gets one of its own."""
        if (earlier := self._sends.get(turn.root)) is None:
            return turn.id if turn.agent else turn.root
        overlaps = any(not it.outcome or turn.started_ns <= it.last_ns for it in earlier)
        return turn.root if overlaps and turn.root not in self._ended else turn.id

    def _new_reports(self, send_id: str, turns: list[RecordedTurn]) -> Iterator[Report]:
        first, is_open = turns[0], send_id not in self._ended
        if is_open:
            billing = next((turn.billing for turn in turns if turn.billing), None)
            yield SendInfo(model=first.model, provider=first.provider, billing=billing)
        for turn in turns:
            for usage in turn.take_new():
                # A subagent has its parent's tier, also where its own rollout names none.
                yield from self._with_tier(usage, usage.service_tier or first.tier, turn)
        is_over = first.outcome == "died" or all(turn.outcome for turn in turns)
        if is_open and is_over and not self.live:
            self._ended.add(send_id)
            yield from closing_reports(turns, first)
            last_ns = max(turn.last_ns for turn in turns)
            yield plugin.Ended(first.outcome or "died", first.error_type, last_ns)

    def _with_tier(self, usage: Usage, tier: str | None, turn: RecordedTurn) -> Iterator[Report]:
        """Price a request at its tier only if Codex surely sent it. Otherwise flag the send."""
        if self.live:
            yield self.live.as_sent(turn.id, usage)
            return
        likely = None if usage.web_searches else tier or self._configured_tier
        is_offered = likely == "flex" or (tier == "priority" and usage.model in turn.catalogued)
        yield usage.replace(service_tier=likely if is_offered or likely in STANDARD_TIERS else None)
        if likely not in STANDARD_TIERS and not (tier and is_offered):
            yield Unmetered("unpriced")

    @cached_property
    def _configured_tier(self) -> str | None:
        return read_settings(self._files.home, self._files.line).tier


def _prompt(send_id: str, first: RecordedTurn) -> plugin.Prompt:
    return plugin.Prompt(
        send_id,
        first.started_ns,
        unprompted=bool(first.agent) or first.trigger == "goal",
        typed=first.trigger == "user",
        cwd=first.cwd,
        branch=first.branch,
        overlaps=True,
    )


def closing_reports(
    turns: list[RecordedTurn], main: RecordedTurn, *, was_cut: bool = False
) -> Iterator[Report]:
    """Say what a finished send lacks, and where its thread's total stands."""
    if main.outcome == "died":
        yield Unmetered("no_result")
    if any(turn.outcome not in ("passed", "failed") for turn in turns):
        yield Unmetered("cut_request")
    yield from (flags := [flag for turn in turns for flag in turn.flags(was_cut=was_cut)])
    if main.outcome == "passed" and not any(turn.requests for turn in turns):
        yield Unmetered("no_usage")
    elif main.outcome == "failed" and not (flags or any(turn.counts for turn in turns)):
        yield NO_COST.replace(at_ns=main.last_ns)
    if main.total and not main.agent:
        yield Baseline(main.total, False, main.model, main.tier).saved()


class LiveLog(plugin.SessionLog):
    """Gives a send whose output we see the events of its own turns, and of no others."""

    parser: SessionParser

    def __init__(self, files: CodexFiles, live: SendSoFar) -> None:
        super().__init__(files, live.thread, live.since_ms * 10**6)
        self.live = self.parser.live = live
        self._env = {"CODEX_HOME": str(files.home)}
        self._paths: Sequence[Path] = ()
        self._found: dict[str | None, Turn] = {}
        self._passed_on: dict[Turn, int] = {}

    def update(self, with_subagents: bool = True) -> None:
        """Read what is new. Search only if needed, since a day can hold thousands of files."""
        if with_subagents or not (self.own_turns() and all(map(size, self._paths))):
            self._paths = self.files.paths_of(self.group, self.live.since_ms * 10**6)
        with suppress(OSError):
            self._found |= {turn.id: turn for turn in self.read(self._paths)}

    def own_turns(self) -> list[RecordedTurn]:
        live, turns = self.live, self.parser.turns
        begun = (it for it in turns if live.since_ms <= created_ms(it.root) <= live.begun_by_ms)
        roots = live.roots or [turn.root for turn in begun][:1]
        return [turn for turn in turns if turn.root in roots or turn.id in roots]

    def new_reports(self) -> list[Report]:
        reports: list[Report] = [self.location()]
        for own in self.own_turns():
            reports.append(SendInfo(billing=own.billing, project=own.cwd))
            if turn := self._found.get(own.send_id):
                new = turn.events[self._passed_on.get(turn, 0) :]
                self._passed_on[turn] = len(turn.events)
                # The model of a subagent that began late is not the send's.
                reports += [it for it in new if isinstance(it, Usage) or not own.agent]
        return reports

    def location(self) -> SendInfo:
        options = msgspec.to_builtins(self.live)
        since_ns = self.live.since_ms * 10**6
        return SendInfo(location=Location(self._env, self.group, since_ns, options=options))


def _names(folder: Path) -> list[str]:
    with suppress(OSError, ValueError):
        return os.listdir(folder)  # noqa: PTH208 - a day can hold many thousands of files
    return []
