"""Parses a session's transcript and its subagents' files, for watchers and live sends alike."""

import heapq
import math
import re
import time
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from agent_spend._runtimes.claude import messages, sessions
from agent_spend._runtimes.claude.messages import ApiUsage, Line, Replies, among, convert, extra
from agent_spend._runtimes.claude.start import CONFIG, SESSION_ID, Start, home
from agent_spend._runtimes.claude.totals import Spend, saved_total, saves_totals
from agent_spend.plugin import (
    Billing,
    Ended,
    Exit,
    Exited,
    FileDecoder,
    FileEvent,
    Host,
    InTurn,
    Launch,
    Location,
    Outcome,
    Parser,
    Prompt,
    Reason,
    Report,
    SendInfo,
    SessionFiles,
    Subagent,
    Tokens,
    Turn,
    Unmetered,
    Usage,
)  # fmt: skip
from agent_spend.plugin.tools import (
    Tail,
    count,
    decode,
    obj,
    read_backwards,
    request_key,
    text,
    time_ns,
)

_FILE = re.compile(rf"[/\\]({SESSION_ID.pattern})([/\\]subagents[/\\].+)?\.jsonl(\.record)?$")
_TASK = re.compile(r"<task-notification>\s*<task-id>(\w+)<")
_BILLING: dict[str | None, Billing] = {"key": "api", "cloud": "api", "login": "subscription"}
_GOES_ON = (None, "tool_use", "pause_turn", "max_tokens", "compaction")
_NO_TOKENS = Tokens()
_MERGED_NS = 10**9  # prompts that the CLI answers together are written within this time
_MOVING_NS = 5 * 10**9  # `/background` names the new session within this time of saving its total
_LISTING_NS = 10 * 10**9  # a UI lists its session within this time of its launch


def folders(env: Mapping[str, str]) -> list["ClaudeFiles"]:
    """Return the CLI's folders, and those of Xcode and Claude Desktop if they are installed."""
    usual, library = home(env) / ".claude", home(env) / "Library"
    roots = [Path(env.get(CONFIG) or usual, "projects"), usual / "projects"]
    if (xcode := library / "Developer/Xcode").is_dir():
        roots.append(xcode / "CodingAssistant/ClaudeAgentConfig/projects")
    apps = [library / "Application Support", Path(env.get("APPDATA") or home(env) / ".config")]
    if local := env.get("LOCALAPPDATA"):  # an app from the Microsoft Store has its own folders
        apps += Path(local, "Packages").glob("Claude_*/LocalCache/Roaming")
    roots += [it / "Claude/local-agent-mode-sessions" for it in apps if (it / "Claude").is_dir()]
    return [ClaudeFiles(root) for root in dict.fromkeys(root.resolve() for root in roots)]


class ClaudeFiles(SessionFiles):
    """Describes a `projects` folder. A group is one session, with its subagents."""

    def is_session_file(self, path: str) -> bool:
        return _FILE.search(path) is not None

    def group_of(self, path: Path) -> str | None:
        return found[1] if (found := _FILE.search(str(path))) else None

    def parser(self, group: str, since_ns: int) -> Parser:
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
        is_cut = any(unfinished.values()) or saves_totals(last.get("version")) is False
        return [*[Unmetered("cut_request")] * is_cut, Ended("passed", None, turn.last_ns)]

    def _moved_from(self, turn: Turn) -> Path | None:
        """Return the transcript of a turn that goes on in a background session."""
        paths = self.paths_of(turn.session_id, 0) if turn.typed else ()
        return next((path for path in paths if sessions.went_to_background(path, turn.id)), None)

    def recover(self, location: Location) -> Iterable[Report]:
        """Return a dead send's requests, up to the first prompt that it did not know of."""
        transcript = Transcript(location.group, location.since_ns)
        found = requests_in(transcript.read(self.paths_of(location.group, 0)))
        later = (at_ns for at_ns in transcript.prompts_ns if at_ns > location.prompted_ns)
        until_ns = min(later, default=math.inf)
        return [request for request in found if request.at_ns < until_ns]


class UiDecoder(FileDecoder):
    """Meters the terminal UI, through each session that its process lists in turn."""

    def __init__(self, host: Host, launch: Launch, start: Start) -> None:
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


class _State(msgspec.Struct, omit_defaults=True):
    """What a later watcher needs in order to go on reading."""

    offsets: dict[str, int] = {}
    """By file name. The transcript's is under the empty name."""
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


class _AgentFile:
    def __init__(self, tail: Tail, known: dict[object, Usage] | None) -> None:
        self.tail, self.replies = tail, Replies(known)
        self.prompt_id = ""
        self.model: str | None = None


class Transcript(Parser):
    """Turns one session's files into events.

    Only the terminal UI marks the end of a turn, so a reply that calls no tool stands for it.
    A live send gives `since_ns`, and gets only what is newer, without what the saved totals add.
    """

    def __init__(
        self,
        session_id: str,
        since_ns: int = 0,
        model: str | None = None,
        main: Replies | None = None,
        agent_replies: dict[object, Usage] | None = None,
    ) -> None:
        """`model` is the one that the session was asked to use. A live send shares the replies
        that it knows, so that each has one id in its stream and in the files."""
        self._agent_replies = agent_replies
        self.session_id, self._since_ns, self._model = session_id, since_ns, model
        self.path: Path | None = None
        self.version: object = None
        self.info = SendInfo(provider="anthropic", covered_later=False)
        self.prompts_ns: list[int] = []
        """When the process was given each prompt."""
        self.is_headless = self.has_stopped = False
        self.flags: set[Reason] = set()
        self._state, self._replies = _State(), main or Replies()
        self._tails: list[Tail] = []  # one for each project folder that has the session
        self._sources: dict[str | None, Tail] = {}  # where each message was first read
        self._agents: dict[str, _AgentFile] = {}
        self._answers: dict[str, tuple[int, ApiUsage | None]] = {}  # when each subagent finished
        self._events: list[FileEvent] = []
        self._turn: Prompt | None = None
        self._turn_info: SendInfo | None = None  # set by the turn's first request
        self._turn_ids: dict[str | None, str] = {}  # by `promptId`, and by their own ids
        self._tokens: dict[str | None, Tokens | None] = {}  # by request
        self._compactions: list[Usage] = []  # they come before the line that shows their turn
        self._totals: list[Line] = []
        self._copied: set[str | None] = set()
        self._born: tuple[int, object] = 0, None
        self._has_messages = self._has_replies = self._has_copies = self._has_moved = False
        self._last_ns = 0

    @property
    def unfinished(self) -> set[str | None]:
        """The ids of the replies that may still be running."""
        sources = self._replies, *(agent.replies for agent in self._agents.values())
        return {it.unfinished.request_id for it in sources if it.unfinished}

    def read(self, paths: Sequence[Path]) -> list[FileEvent]:
        for tail in self._open(paths):
            own = list(_lines(tail))
            others = deque(heapq.merge(*self._agent_lines(tail.path), key=lambda it: it[0].at_ns))
            for line in own:
                if line.uuid and self._sources.setdefault(line.uuid, tail) is not tail:
                    continue
                self._has_moved |= line.type == "continued-in"
                if line.at_ns and (others or self._totals):
                    self._catch_up(others, line.at_ns)
                self._take(line, tail.path)
            self._catch_up(others, math.inf, with_totals=not self._may_be_moving(tail.path))
        events, self._events = self._events, []
        return events

    def save(self) -> str | None:
        if len(self._tails) != 1 or self._compactions or not self._has_replies:
            return None
        state, (tail,) = self._state, self._tails
        state.offsets |= {name: agent.tail.offset for name, agent in self._agents.items()}
        state.offsets[""], state.checksum = tail.offset, _checksum(tail.path, tail.offset)
        return msgspec.json.encode(state).decode()

    def restore(self, state: str) -> None:
        self._state = decode(state, _State) or self._state

    # Files

    def _open(self, paths: Sequence[Path]) -> list[Tail]:
        """Follow the transcript when it moves, and also each copy in another project folder."""
        copies = [path for path in paths if path.name == f"{self.session_id}.jsonl"]
        for path in sorted(set(copies) - {tail.path for tail in self._tails}, key=_modified_ns):
            self.path = path
            if moved := next((tail for tail in self._tails if tail.path not in copies), None):
                moved.path = path
                continue
            offset = 0 if self._tails else self._state.offsets.get("", 0)
            if offset and (len(copies) > 1 or _checksum(path, offset) != self._state.checksum):
                self._state, offset = _State(), 0
            offset = offset or sessions.offset_before(path, self._since_ns)
            self._tails.append(Tail(path, offset, whole=True))
            if offset:
                self._has_messages = self._has_replies = True
        return self._tails

    def _may_be_moving(self, path: Path) -> bool:
        """Return whether a total that was just saved may be from `/background`."""
        if self._has_moved or not (self._totals and self._turn and self._turn.typed):
            return False
        return 0 <= time.time_ns() - _modified_ns(path) < _MOVING_NS

    def _agent_lines(self, transcript: Path) -> Iterator[list[tuple[Line, _AgentFile]]]:
        """Yield the new lines of each file beside the transcript. A watcher's list can lag."""
        with suppress(OSError):
            for path in sorted((transcript.with_suffix("") / "subagents").rglob("*.jsonl*")):
                name = path.name.removeprefix("agent-").removesuffix(".jsonl")
                is_new = _modified_ns(path) > self._since_ns - sessions.MTIME_SLACK_NS
                if is_new and path.name.endswith((".jsonl", ".jsonl.record")):
                    tail = Tail(path, self._state.offsets.get(name, 0))
                    agent = self._agents.setdefault(name, _AgentFile(tail, self._agent_replies))
                    agent.tail.path = path
                    yield [(line, agent) for line in _lines(agent.tail)]

    def _catch_up(
        self, others: deque[tuple[Line, _AgentFile]], until_ns: float, *, with_totals: bool = True
    ) -> None:
        """Take the subagents' lines up to a time, and then the totals that include them."""
        while others and others[0][0].at_ns < until_ns:
            self._agent_line(*others.popleft())
        while with_totals and self._totals:
            self._exited(self._totals.pop(0))

    # The transcript's lines

    def _take(self, line: Line, path: Path) -> None:
        if line.type in sessions.MESSAGES:
            if not (self._has_messages or self._since_ns):
                self._copied = sessions.copied_messages(path)
            self._has_messages = True
            if not self._is_copy(line) and (line.at_ns > self._since_ns or not self._since_ns):
                self.version = line.version or self.version
                self._last_ns = max(self._last_ns, line.at_ns)
                self._message(line)
        elif line.operation == "enqueue":
            self._note_first_prompt(line.at_ns, None)
            self._queued(line)
        elif line.snapshot is not None:
            self._note_first_prompt(time_ns(line.snapshot.timestamp), line.message_id)
        elif line.type == "api-request-route":
            self._state.billing = _BILLING.get(text(line.credential))
        elif line.type == "cost-state":
            self._state.billing = None  # the next process may be of a version that does not say
            self._totals.append(line)
        elif line.type == "damaged" and not self._since_ns:
            self._flag("invalid")

    def _note_first_prompt(self, at_ns: int, prompt_id: object) -> None:
        """Note when the session began. A fork writes this before the messages that it copies."""
        if not self._has_messages and (prompt_id or not self._born[0]):
            self._born = at_ns, prompt_id

    def _is_copy(self, line: Line) -> bool:
        if line.forked_from is not None:  # such a session's total starts at zero
            return True
        born_ns, first_prompt = self._born
        copied = 0 < line.at_ns < born_ns and (not first_prompt or line.uuid != first_prompt)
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

    def _message(self, line: Line) -> None:
        attachment = extra(line.attachment).type
        if line.type == "assistant":
            self._reply(line)
        elif line.type == "user":
            self._user(line)
        elif attachment == "max_turns_reached":
            self._stop(line, "failed", "error_max_turns")
        elif line.subtype == "turn_duration" or attachment == "structured_output":
            self._stop(line, "passed")
        elif line.subtype == "compact_boundary":
            self._compacted(line)

    def _reply(self, line: Line) -> None:
        if line.is_api_error_message:
            self._cut_short(line, "failed", "api_error", is_cut=bool(self._replies.unfinished))
            return
        requests = self._replies.read(self.session_id, line, self._model)
        if requests and requests[0].request_id not in self._tokens:
            if self._state.added and self._was_added(requests):
                return
            # A hook can make the main loop go on after it has stopped.
            if self._state.command or self._turn is None:
                follows = bool(self._state.latest.id) or self._has_copies
                own = _prompt(line)._replace(id=str(requests[0].request_id), unprompted=follows)
                self._begin(self._state.command or own)
            provider = messages.cloud_of(requests[0].model or "") or "anthropic"
            if (provider, self._state.billing) != (self.info.provider, self.info.billing):
                self.info = self.info._replace(provider=provider, billing=self._state.billing)
        self._pay(requests)
        if requests and line.message.stop_reason not in _GOES_ON and not line.is_sidechain:
            self._stop(line, "passed")

    def _user(self, line: Line) -> None:
        if line.is_interrupt:
            in_reply = not (line.text or "").endswith("tool use]")
            self._cut_short(line, "cancelled", is_cut=in_reply or bool(self._replies.unfinished))
        elif line.text is None and line.prompt_source is None:  # a tool's result
            self._finish(self._replies)
            result = extra(line.tool_use_result)
            if (agent_id := text(result.agent_id)) and result.status == "async_launched":
                self._state.launched.add(agent_id)
                self._events.append(Subagent(agent_id, is_running=True))
            elif agent_id and result.status == "completed":
                if agent_id not in self._agents:  # its file is lost, or in an older layout
                    self._flag("no_usage")
                self._answered(agent_id, line.at_ns, convert(result.usage, ApiUsage))
        elif line.prompt_source or not (
            line.is_meta or line.is_compact_summary or line.is_sidechain
        ):
            self._prompted(line)

    def _queued(self, line: Line) -> None:
        notice = str(line.content)
        if (task := _TASK.match(notice)) is None:
            self.prompts_ns.append(line.at_ns)
            return
        if "<status>completed<" in notice:
            self._answered(task[1], line.at_ns, None)
        # A subagent that outlived `/clear` is in this total, and in another session's files.
        if "<summary>Agent " in notice and task[1] not in self._state.launched:
            self._state.skips_total = True
        self._events.append(Subagent(task[1], is_running=False, at_ns=line.at_ns))

    # Turns

    def _prompted(self, line: Line) -> None:
        prompt, turn = _prompt(line), self._turn
        if prompt.id in self._turn_ids:
            return
        if prompt.typed and not prompt.unprompted:
            self.prompts_ns.append(prompt.at_ns)
        self.is_headless, self._state.added = not prompt.typed, {}
        self._replies.forget(prompt.at_ns)
        if turn and not self._turn_info and prompt.at_ns - turn.at_ns < _MERGED_NS:
            self._turn_ids[prompt.id] = self._turn_ids[line.prompt_id] = turn.id
            return
        self._turn_ids[prompt.id] = self._turn_ids[line.prompt_id] = prompt.id
        if line.prompt_source is None:  # a slash command, or any prompt of an old version
            self._state.command = prompt
        else:
            self._begin(prompt)

    def _begin(self, prompt: Prompt) -> None:
        self._pay_compactions()
        self._events.append(prompt)
        self._turn = self._state.latest = prompt
        self._state.command = self._turn_info = None
        self.has_stopped = self._has_moved = False

    def _stop(self, line: Line, outcome: Outcome, error_type: str | None = None) -> None:
        if self._turn is not None:
            if self._turn_info is None:
                self._events += self.info, Usage(cost_usd=0, at_ns=line.at_ns)
            self._events.append(Ended(outcome, error_type, line.at_ns))
        self._turn, self.has_stopped = None, True

    def _cut_short(
        self, line: Line, outcome: Outcome, error_type: str | None = None, *, is_cut: bool
    ) -> None:
        if self._state.command is not None:
            self._begin(self._state.command)
        if is_cut:
            self._replies.finish()
            self._flag("cut_request")
        self._stop(line, outcome, error_type)

    def _compacted(self, line: Line) -> None:
        about, paid, self._compactions = extra(line.compact_metadata), self._compactions, []
        if about.trigger == "manual":
            began_ns = line.at_ns - (count(about.duration_ms) or 0) * 10**6
            self._begin(_prompt(line)._replace(at_ns=began_ns))
        self._pay(paid)
        if not paid:  # older CLIs keep no record of the request
            self._flag("no_usage")
        if about.trigger == "manual":
            self._stop(line, "passed")

    # Subagents

    def _agent_line(self, line: Line, agent: _AgentFile) -> None:
        is_copy = line.session_id not in (None, self.session_id)  # `/branch` copies these files
        if is_copy or (self._since_ns and line.at_ns <= self._since_ns):
            return
        self._last_ns = max(self._last_ns, line.at_ns)
        if line.type == "assistant":
            self._pay(agent.replies.read(self.session_id, line), agent)
            name = agent.tail.path.stem.removeprefix("agent-")
            if name in self._answers:  # the parent's file was written first
                self._answered(name, *self._answers[name])
        elif line.type == "user" and line.is_interrupt:
            agent.replies.finish()
            self._flag("cut_request", agent)
        elif line.type == "user":
            self._finish(agent.replies, agent)
            if line.text is not None:  # a task, not a tool's result
                agent.prompt_id = line.prompt_id or agent.prompt_id
        elif line.attachment is not None and line.attachment.type == "model_call":
            # One line has the model, and a later one has the usage.
            call = line.attachment
            agent.model = text(obj(call.sent).get("model")) or agent.model
            usage = convert(obj(call.came).get("usage"), ApiUsage) or ApiUsage()
            key = request_key("claude", self.session_id, "call", line.uuid)
            name = "compaction" if call.source == "compact" else text(call.source) or "subagent"
            found = [
                Usage.of(tokens, request_id=key + suffix, at_ns=line.at_ns, **fields)
                for suffix, tokens, fields in messages.iterations(usage, agent.model, name)
            ]
            if name == "compaction":
                self._compactions += found
            else:
                self._pay(found, agent)

    def _answered(self, agent_id: str, at_ns: int, usage: ApiUsage | None) -> None:
        """Finish a subagent's last reply, whose usage may be only in its parent's file."""
        self._answers[agent_id], agent = (at_ns, usage), self._agents.get(agent_id)
        if agent and (reply := agent.replies.unfinished) and reply.at_ns <= at_ns:
            if usage and (tokens := usage.tokens) and reply.input_tokens in (0, tokens.input):
                self._pay(agent.replies.finish(usage), agent)
            self._finish(agent.replies, agent)

    # Requests

    def _pay(self, requests: Iterable[Usage], agent: _AgentFile | None = None) -> None:
        for request in requests:
            if not request.input_tokens:  # a gateway gives no counts, or only as the reply ends
                if request.is_final:
                    self._flag("no_usage", agent)
                continue
            tokens = request.tokens or _NO_TOKENS
            known = self._tokens.get(request.request_id, _NO_TOKENS)
            if known is None or (sum(tokens) <= sum(known) and not request.is_final):
                continue
            if sum(tokens) > sum(known):
                self._tokens[request.request_id] = tokens
                counted, model = self._state.counted, request.model or ""
                counted[model] = counted.get(model, _NO_TOKENS).plus(tokens.minus(known))
            if agent is None and self._turn is not None and self._turn_info is not self.info:
                self._turn_info = self.info
                self._events.append(self.info)
            self._add(request.replace(provider=self.info.provider) if agent else request, agent)

    def _pay_compactions(self) -> None:
        waiting, self._compactions = self._compactions, []
        self._pay(waiting)

    def _finish(self, replies: Replies, agent: _AgentFile | None = None) -> None:
        if any(not request.input_tokens for request in replies.finish()):
            self._flag("no_usage", agent)

    def _flag(self, reason: Reason, agent: _AgentFile | None = None) -> None:
        self.flags.add(reason)
        if agent is None and self._turn is not None:
            self._turn_info = self._turn_info or self.info._replace()
        self._add(Unmetered(reason), agent)

    def _add(self, report: Report, agent: _AgentFile | None) -> None:
        """Give a subagent's report to the turn that started it, and others to the current turn."""
        turn_id = self._turn_ids.get(agent.prompt_id) if agent else None
        self._events.append(InTurn(turn_id or (self._turn or self._state.latest).id or "-", report))

    # Saved totals

    def _exited(self, line: Line) -> None:
        """End the open turns, and add the requests that only the total shows, such as titles."""
        state, turn = self._state, self._turn
        self._pay_compactions()
        if self.unfinished:
            self._flag("cut_request")
        for replies in self._replies, *(agent.replies for agent in self._agents.values()):
            replies.finish()
        if self._since_ns:
            return
        if turn and self._has_moved:
            self._events.append(Ended("passed"))
        self._events.append(Exited())
        self._turn = state.command = None
        if (total := saved_total(line)) is None:
            return
        state.totals += 1
        added = _add_uncounted(total, state.counted)
        if added and not state.skips_total:
            # The line has no time, and its duration leaves out the time between processes.
            saved_ms = (line.start_time or 0) if type(line.start_time) is int else 0
            saved_ns = (saved_ms + (count(line.total_duration) or 0)) * 10**6
            at_ns = max(self._last_ns, saved_ns if saved_ns < 2**62 else 0) + 1
            key = request_key("claude", self.session_id, "total", state.totals)
            prompt = state.latest._replace(id=f"{key}/{next(iter(added))}", at_ns=at_ns)
            self._events += prompt._replace(unprompted=True), self.info
            for model, tokens in added.items():
                usage = Usage.of(tokens, model=model, at_ns=at_ns, is_sum=True)
                self._events.append(usage.replace(request_id=f"{key}/{model}"))
            self._events.append(Ended("passed", None, at_ns))
            state.added = added if turn else {}
        state.skips_total = False

    def _was_added(self, requests: list[Usage]) -> bool:
        """Return whether a total has counted a reply already. `/background` saves it early."""
        added, tokens = self._state.added, requests[0].tokens or Tokens()
        model = among(requests[0].model, added)
        if model is None or min(added[model].minus(tokens)[:4]) < 0:
            return False
        added[model] = added[model].minus(tokens)
        self._tokens |= {request.request_id: None for request in requests}
        return True


def requests_in(events: Iterable[FileEvent]) -> list[Usage]:
    reports = (event.event if isinstance(event, InTurn) else event for event in events)
    return [report for report in reports if isinstance(report, Usage) and report.request_id]


def _lines(tail: Tail) -> Iterator[Line]:
    for raw in tail.lines():
        if (line := decode(raw, Line)) is not None:
            yield line
        elif b'"input_tokens"' in raw:
            yield Line(type="damaged")


def _modified_ns(path: Path) -> int:
    return path.stat().st_mtime_ns


def _checksum(path: Path, offset: int) -> int:
    with suppress(OSError), path.open("rb") as file:
        return zlib.crc32(file.read(offset - file.seek(max(0, offset - 1024))))
    return -1


def _prompt(line: Line) -> Prompt:
    branch = text(line.git_branch)
    return Prompt(
        text(line.uuid) or str(line.at_ns),
        line.at_ns,
        unprompted=extra(line.origin).kind == "task-notification" or line.prompt_source == "system",
        typed=line.entrypoint == "cli",
        cwd=text(line.cwd),
        branch=None if branch == "HEAD" else branch,
    )


def _add_uncounted(total: Spend, counted: dict[str, Tokens]) -> dict[str, Tokens]:
    """Return the tokens of a total that are not yet counted, by model, and count them.

    This compares the session's whole life. So a total that lacks something, as after a kill, can
    make the result too low, but nothing is ever counted twice.
    """
    rests: dict[str, Tokens] = {}
    for asked, share in total.models.items():
        name = among(asked, rests) or messages.without_context(asked)
        rests[name] = rests.get(name, Tokens()).plus(share.tokens)
    if not rests:
        return {}
    main = priced_as = among(total.main_model, rests) or ""
    for model, tokens in counted.items():
        if (own := among(model, rests)) is None and messages.is_foreign(model):
            priced_as = model  # a gateway answered with another model
        rests[own or main] = rests[own or main].minus(tokens)
    found = {}
    for name, rest in rests.items():
        name = priced_as if name == main else name
        counted[name] = counted.get(name, Tokens()).plus(Tokens._make(max(0, n) for n in rest))
        # Only some versions count one-hour writes apart.
        found[name] = rest._replace(cache_write_1h=max(0, rest.cache_write_1h))
    is_sound = all(tokens.consistent for tokens in found.values())
    return {name: tokens for name, tokens in found.items() if is_sound and any(tokens)}
