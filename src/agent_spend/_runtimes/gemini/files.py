"""Reads Gemini CLI's session files, in `.gemini/tmp/PROJECT/chats`.

A session's file is `session-TIME-ID.jsonl`, and each subagent has one in a folder beside it. A
message is written again, under the same id, whenever one of its tool calls changes.
"""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from agent_spend import plugin
from agent_spend.plugin import Ended, FileEvent, InTurn, Outcome, Prompt, SendInfo, Unmetered, Usage
from agent_spend.plugin.tools import Tail, decode, read_backwards, request_key, text, time_ns

SETTINGS = ("GEMINI_CLI_HOME", "HOME", "USERPROFILE")
SIDE_REQUESTS = Unmetered("no_usage")
"""Routing, compression, loop checks and retries leave no usage in the files, and most no trace."""
WEB_FEES = Unmetered("unpriced")
"""No source has the number of searches, or says whether the fetched text was charged for."""
WEB_TOOLS = ("google_web_search", "web_fetch")


class _Counts(Struct):
    input: int
    output: int
    cached: int = 0
    thoughts: int = 0


class _Arguments(Struct):
    agent_name: object = None


class _ToolCall(Struct):
    name: str = ""
    args: _Arguments | None = None


class _Part(Struct, rename="camel"):
    text: str = ""
    function_response: _ToolCall | None = None


class _Line(Struct, rename="camel"):
    id: str = ""
    type: str = ""
    timestamp: str = ""
    content: str | list[_Part] = ""
    model: str | None = None
    tokens: _Counts | None = None
    tool_calls: list[_ToolCall] = []
    rewind_to: str | None = field(default=None, name="$rewindTo")


class _Header(Struct, rename="camel"):
    session_id: str
    start_time: str = ""


class Parser(plugin.Parser):
    """Follows a session's file and those of its subagents, in the order of their times."""

    def __init__(self) -> None:
        self._tails: dict[Path, Tail] = {}
        self._now_ns: dict[Path, int] = {}
        self._turn_id = ""
        self._subagent: str | None = None

    def read(self, paths: Sequence[Path]) -> Iterator[FileEvent]:
        """Yield new events. A prompt and an ending wait, as the next line can overrule them."""
        prompt: Prompt | None = None
        ending: Ended | None = None
        for at_ns, path, line in sorted(self._new_lines(paths), key=lambda it: it[0]):
            is_reply = line.type == "gemini" and bool(line.model or line.tokens)
            if path.parent.name != "chats":
                reports = self._reply(line, self._subagent or "subagent") if is_reply else ()
                yield from (InTurn(self._turn_id, report) for report in reports)
            elif line.type == "user" and (found := _prompt(line, at_ns, path)):
                prompt = found
            elif line.type == "gemini" and not is_reply:
                prompt = None  # a compression has written old messages again
            elif is_reply or _outcome(line):
                if prompt:
                    yield from self._start(ending, prompt)
                yield from self._reply(line, None) if is_reply else ()
                outcome = _outcome(line)
                prompt, ending = None, Ended(outcome, None, at_ns) if outcome else None
        yield from self._start(ending, prompt)

    def _new_lines(self, paths: Sequence[Path]) -> Iterator[tuple[int, Path, _Line]]:
        """Give each line a time that keeps it in its place within its file."""
        for path in paths:
            tail = self._tails.setdefault(path, Tail(path, strict=True))
            for line in tail.read_as(_Line, b'"timestamp"', b'"$rewindTo"'):
                self._now_ns[path] = max(self._now_ns.get(path, 0), time_ns(line.timestamp))
                line.content = line.content[:1]  # only a prompt's first part is needed
                yield self._now_ns[path], path, line

    def _start(self, ending: Ended | None, prompt: Prompt | None) -> Iterator[FileEvent]:
        if ending:
            yield ending
        if prompt:
            self._turn_id = prompt.id
            yield from (prompt, SendInfo(provider="gcp.gemini"), SIDE_REQUESTS)

    def _reply(self, line: _Line, subagent: str | None) -> Iterator[Usage | Unmetered]:
        if used := line.tokens:
            yield Usage(
                # A message keeps its id when its session is imported under another.
                request_id=request_key("gemini", line.id),
                at_ns=time_ns(line.timestamp),
                model=line.model,
                input_tokens=used.input,
                output_tokens=used.output + used.thoughts,
                cache_read_tokens=used.cached,
                subagent=subagent,
            )
        if any(call.name in WEB_TOOLS for call in line.tool_calls):
            yield WEB_FEES
        if names := {text(it.args.agent_name) for it in line.tool_calls if it.args} - {None}:
            self._subagent = names.pop() if len(names) == 1 else None  # its file has no name


def _prompt(line: _Line, at_ns: int, path: Path) -> Prompt | None:
    first = line.content[0] if isinstance(line.content, list) and line.content else _Part()
    if first.function_response or first.text.startswith("<session_context>"):
        return None
    return Prompt(line.id, at_ns, cwd=_project_of(path.parents[1]), text_hash=hash(first.text))


def _outcome(line: _Line) -> Outcome | None:
    """Return how the turn ended, if this line shows that it did."""
    if line.type == "gemini":
        return "passed" if line.content and not line.tool_calls else None
    return "failed" if line.type == "error" else "cancelled" if line.rewind_to else None


class Files(plugin.SessionFiles):
    """Describes one `tmp` folder. A group is a session with its subagents."""

    def is_session_file(self, path: str) -> bool:
        return path.endswith(".jsonl") and "chats" in path.split(os.sep)[-3:-1]  # noqa: PTH206

    def group_of(self, path: Path) -> str | None:
        if path.parent.name != "chats":
            return text(path.parent.name)
        return text(header.session_id) if (header := _header(path)) else None

    def parser(self, group: str, since_ns: int) -> Parser:
        return Parser()

    def paths_of(self, group: str, since_ns: int) -> list[Path]:
        names = f"session-*-{glob.escape(group[:8])}.jsonl", f"{glob.escape(group)}/*.jsonl"
        found = (path for name in names for path in self.roots[0].glob(f"*/chats/{name}"))
        return sorted(path for path in found if self.group_of(path) == group)


def session_files(env: Mapping[str, str]) -> list[Files]:
    """Return the usual folder, and the one that the CLI uses in the sandbox of macOS."""
    home = Path(env.get("GEMINI_CLI_HOME") or plugin.home_folder(env))
    return [Files(home / ".gemini/tmp"), Files(home / ".cache/.gemini/tmp")]


def resumed_session(launch: plugin.Launch, wanted: str) -> str | None:
    """Return the session that `--resume` means by an id, a number in the list, or `latest`."""
    if wanted != "latest" and not wanted.isdecimal():
        return text(wanted)
    sessions, cwd = [], os.path.realpath(launch.cwd)
    projects = session_files(launch.env)[0].roots[0].glob("*")
    for project in (it for it in projects if _project_of(it) == cwd):
        for path in project.glob("chats/session-*.jsonl"):
            # The CLI does not list a session that has no conversation.
            last = next(read_backwards(path, b'"type":"gemini"'), None)
            if last and (header := _header(path)):
                order = last.get("timestamp") if wanted == "latest" else header.start_time
                sessions.append((str(order), header.session_id))
    number = len(sessions) if wanted == "latest" else int(wanted)
    return text(sorted(sessions)[number - 1][1]) if 0 < number <= len(sessions) else None


def _header(path: Path) -> _Header | None:
    return decode(next(Tail(path).lines(), b""), _Header)


def _project_of(folder: Path) -> str | None:
    with suppress(OSError, ValueError):
        return text((folder / ".project_root").read_text("utf-8").strip())
    return None
