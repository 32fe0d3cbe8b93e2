"""Says where the session files are, for the watcher, for recovery and for the terminal UI."""

import math
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from agent_spend import plugin
from agent_spend._runtimes.claude import sessions
from agent_spend._runtimes.claude.reader import went_to_background
from agent_spend._runtimes.claude.start import CONFIG, SESSION_ID, StartOptions
from agent_spend._runtimes.claude.totals import saves_totals
from agent_spend._runtimes.claude.transcript import Transcript
from agent_spend.plugin import Ended, Exit, Host, Launch, Location, Report, Turn, Unmetered, Usage
from agent_spend.plugin.tools import read_backwards

_FILE = re.compile(rf"[/\\]({SESSION_ID.pattern})([/\\]subagents[/\\].+)?\.jsonl(\.record)?$")
_LISTING_NS = 10 * 10**9  # a UI lists its session within this time of its launch


def folders(env: Mapping[str, str]) -> list["ClaudeFiles"]:
    """Return the CLI's folders, and those of Xcode and Claude Desktop if they are installed."""
    home = plugin.home_folder(env)
    usual, library = home / ".claude", home / "Library"
    roots = [Path(env.get(CONFIG) or usual, "projects"), usual / "projects"]
    if (xcode := library / "Developer/Xcode").is_dir():
        roots.append(xcode / "CodingAssistant/ClaudeAgentConfig/projects")
    apps = [library / "Application Support", Path(env.get("APPDATA") or home / ".config")]
    if local := env.get("LOCALAPPDATA"):  # an app from the Microsoft Store has its own folders
        apps += Path(local, "Packages").glob("Claude_*/LocalCache/Roaming")
    roots += [it / "Claude/local-agent-mode-sessions" for it in apps if (it / "Claude").is_dir()]
    return [ClaudeFiles(root) for root in dict.fromkeys(root.resolve() for root in roots)]


class ClaudeFiles(plugin.SessionFiles):
    """Describes a `projects` folder. A group is one session, with its subagents."""

    def is_session_file(self, path: str) -> bool:
        return _FILE.search(path) is not None

    def group_of(self, path: Path) -> str | None:
        return found[1] if (found := _FILE.search(str(path))) else None

    def parser(self, group: str, since_ns: int) -> Transcript:
        """Skip nothing: a saved total can be compared only with all of its session's requests."""
        return Transcript(group)

    def paths_of(self, group: str, since_ns: int) -> Sequence[Path]:
        return list(self.roots[0].glob(f"*/{group}.jsonl")) if SESSION_ID.fullmatch(group) else []

    def is_running(self, turn: Turn) -> bool | None:
        listed = sessions.processes([self.roots[0].parent])
        own = [process for process in listed if process.session_id == turn.session_id]
        if own:
            return not all(process.is_dead() for process in own)
        return False if self._moved_from(turn) else None

    def last_reports(self, turn: Turn) -> Sequence[Report]:
        if (path := self._moved_from(turn)) is None:
            return super().last_reports(turn)
        unfinished = {it.request_id: not it.is_final for it in turn.events if type(it) is Usage}
        # The move drops the reply that is under way. Only a saved total would include it.
        last = next(read_backwards(path, b'"version"'), {})
        is_cut = any(unfinished.values()) or not saves_totals(last.get("version"))
        return [*[Unmetered("cut_request")] * is_cut, Ended("passed", None, turn.last_ns)]

    def _moved_from(self, turn: Turn) -> Path | None:
        """Return the transcript of a turn that goes on in a background session."""
        paths = self.paths_of(turn.session_id, 0) if turn.typed else ()
        return next((it for it in paths if went_to_background(it, turn.started_ns)), None)

    def recover(self, location: Location) -> Iterable[Report]:
        """Return a dead send's requests, up to the first prompt that it did not know of."""
        transcript = Transcript(location.group, location.since_ns)
        found = transcript.read_requests(self.paths_of(location.group, 0))
        later = (at_ns for at_ns in transcript.prompts_ns if at_ns > location.prompted_ns)
        until_ns = min(later, default=math.inf)
        return [request for request in found if request.at_ns < until_ns]


class UiDecoder(plugin.FileDecoder):
    """Meters the terminal UI, through each session that its process lists in turn."""

    def __init__(self, host: Host, launch: Launch, start: StartOptions) -> None:
        files = [ClaudeFiles(config / "projects") for config in start.configs]
        settings = CONFIG, "HOME", "USERPROFILE"
        super().__init__(host, launch, files, settings=settings, interactive=True)
        self._start, self._is_listed = start, False

    def find_groups(self, pid: int | None) -> Collection[str] | None:
        listed, others = sessions.listed_session(self._start, pid, is_ui=True)
        if listed is not None:
            self._is_listed = True
            return [listed]
        if self._is_listed or (pid and time.time_ns() < self.launch.started_ns + _LISTING_NS):
            return None
        return set(super().find_groups(pid) or ()) - others  # as for a CLI in a container

    def ending(self, how: Exit) -> Ended:
        if not (self._is_listed or self.turns):
            self.send.report(Unmetered("no_usage"))
            self.send.warn_cannot_stop(f"its transcript was not found; check {CONFIG}")
        return super().ending(how)
