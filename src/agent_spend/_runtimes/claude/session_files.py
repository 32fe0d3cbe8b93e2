"""Turns a session's files into events as they grow, for the hooks and the watcher alike."""

import math
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from agent_spend._base.json_lines import Tail
from agent_spend._base.wire import Json, count, obj, text
from agent_spend._model.events import Ended
from agent_spend._model.record import Billing, Outcome
from agent_spend._runtimes.claude import events, wire
from agent_spend._runtimes.claude.events import Cut, LogEvent, Paid, Prompted, Saved, Stopped
from agent_spend._runtimes.claude.requests import Replies
from agent_spend._runtimes.claude.subagents import Subagents

_MARKERS = (
    b'"parentUuid"',  # every message begins with it
    b'"usage"',
    b'"enqueue"',
    b'"cost-state"',
    b'"api-request-route"',
    b'"file-history-snapshot"',
)
_BILLING: dict[str | None, Billing] = {"key": "api", "cloud": "api", "login": "subscription"}
_GOES_ON = (None, "tool_use", "pause_turn", "max_tokens", "compaction")
_TASK = re.compile(r"<task-notification>\s*<task-id>(\w+)<")


class SessionFiles:
    def __init__(self, tail: Tail, after_ns: int = 0, model: str | None = None) -> None:
        """`model` is the one that the session was asked to use, if that is known."""
        self.path: Path = tail.path
        self.subagents = Subagents(tail.path, after_ns)
        self.version: object = None
        """Of the CLI that wrote the latest message."""
        self.inherits = False
        """It is a fork whose total began at its parent's."""
        self._tail, self._model = tail, model
        self._replies = Replies()
        self._launched: set[str] = set()
        self._billing: Billing | None = None
        self._born: tuple[int, object] = 0, None
        self._has_messages = self._has_replies = tail.offset > 0

    def read(self) -> Iterator[LogEvent]:
        """The transcript's events in its order, and among them the subagents' by their times."""
        own = [event for line in self._tail.read(*_MARKERS) for event in self._events(line)]
        limits = [math.inf]
        for event in reversed(own):  # a total comes after all that precedes the next event
            limits.append(limits[-1] if isinstance(event, Saved) else event.at_ns)
        timed = list(zip(own, reversed(limits), strict=False))
        exited_ns = max((limit for event, limit in timed if isinstance(event, Saved)), default=0)
        others = deque(self.subagents.read(exited_ns))
        for event, limit in timed:
            while others and others[0].at_ns <= limit:
                yield others.popleft()
            yield event
        yield from others

    def _events(self, line: Json) -> Iterator[LogEvent]:
        at_ns, kind = wire.time_ns(line.get("timestamp")), line.get("type")
        if kind in ("user", "assistant", "system", "attachment"):
            self._has_messages = True
            if not self._is_copy(line, at_ns):
                self.version = line.get("version") or self.version
                yield from self._message(line, at_ns)
        elif kind == "queue-operation" and line.get("operation") == "enqueue":
            self._note_birth(at_ns, None)
            yield self._finished(str(line.get("content")), at_ns) or events.Queued(at_ns)
        elif kind == "file-history-snapshot":
            taken_ns = wire.time_ns(obj(line.get("snapshot")).get("timestamp"))
            self._note_birth(taken_ns, line.get("messageId"))
        elif kind == "api-request-route":
            self._billing = _BILLING.get(text(line.get("credential")))
        elif kind == "cost-state":
            yield from self._cut(0)
            self._billing = None  # the next process may be of a version that does not say
            yield Saved(_saved_ns(line), wire.saved_total(line))

    def _note_birth(self, at_ns: int, prompt: object) -> None:
        """A fork notes its own first prompt before it copies the older messages."""
        if not self._has_messages and (prompt or not self._born[0]):
            self._born = at_ns, prompt

    def _is_copy(self, line: Json, at_ns: int) -> bool:
        if "forkedFrom" in line:  # such a session's total starts at zero
            return True
        born_ns, first_prompt = self._born
        older = 0 < at_ns < born_ns and (not first_prompt or line.get("uuid") != first_prompt)
        if line.get("type") == "assistant":
            copied = older or line.get("requestSessionId", self.path.stem) != self.path.stem
            self.inherits |= copied
            self._has_replies |= not copied
            return copied
        renamed = line.get("turnPromptId", line.get("promptId")) != line.get("promptId")
        return older or (renamed and not self._has_replies)

    def _message(self, line: Json, at_ns: int) -> Iterator[LogEvent]:
        kind, attachment = line["type"], obj(line.get("attachment"))
        if kind == "assistant":
            yield from self._reply(line, at_ns)
        elif kind == "user":
            yield from self._user(line, at_ns)
        elif attachment.get("type") == "max_turns_reached":
            yield _stopped(at_ns, "failed", "error_max_turns")
        elif (
            line.get("subtype") == "turn_duration" or attachment.get("type") == "structured_output"
        ):
            yield _stopped(at_ns, "passed")
        elif line.get("subtype") == "compact_boundary":
            about = obj(line.get("compactMetadata"))
            began_ns = at_ns - (count(about.get("durationMs")) or 0) * 10**6
            manual = about.get("trigger") == "manual"
            yield events.Compacted(at_ns, _prompted(line, began_ns) if manual else None)

    def _reply(self, line: Json, at_ns: int) -> Iterator[LogEvent]:
        if line.get("isApiErrorMessage"):
            yield from self._cut(at_ns)
            yield _stopped(at_ns, "failed", "api_error")
        elif requests := self._replies.read(self.path.stem, line, self._model):
            yield from (Paid(it.at_ns, it, None, self._billing) for it in requests)
            if line["message"].get("stop_reason") not in _GOES_ON:
                yield _stopped(at_ns, "passed")

    def _user(self, line: Json, at_ns: int) -> Iterator[LogEvent]:
        if interruption := wire.interruption(line):
            if self._replies.under_way or interruption == "reply":
                yield Cut(at_ns, next(iter(self._replies.complete()), None))
            yield _stopped(at_ns, "cancelled")
        elif wire.first_text(line) is None and "promptSource" not in line:  # a tool's result
            yield from (Paid(it.at_ns, it, None, self._billing) for it in self._replies.complete())
            result = obj(line.get("toolUseResult"))
            agent_id = text(result.get("agentId"))
            if agent_id and result.get("status") == "async_launched":
                self._launched.add(agent_id)
                yield events.Launched(at_ns, agent_id)
            elif agent_id and result.get("status") == "completed":
                self.subagents.completed[agent_id] = at_ns, obj(result.get("usage"))
        elif "promptSource" in line:
            yield from self._cut(at_ns)
            yield _prompted(line, at_ns)
        elif not (line.get("isMeta") or line.get("isCompactSummary")):
            yield _prompted(line, at_ns)._replace(sure=False)

    def _cut(self, at_ns: int) -> Iterator[Cut]:
        return (Cut(at_ns or it.at_ns, it) for it in self._replies.complete())

    def _finished(self, notice: str, at_ns: int) -> events.Finished | None:
        if (task := _TASK.match(notice)) is None:
            return None
        if "<status>completed<" in notice:
            self.subagents.completed[task[1]] = at_ns, {}
        is_stranger = "<summary>Agent " in notice and task[1] not in self._launched
        return events.Finished(at_ns, task[1], is_stranger)


def _saved_ns(line: Json) -> int:
    """The duration leaves out the time between the session's processes."""
    since_ms, lasted_ms = line.get("startTime"), count(line.get("totalDuration")) or 0
    return (since_ms + lasted_ms) * 10**6 if type(since_ms) is int and since_ms < 2**42 else 0


def _stopped(at_ns: int, outcome: Outcome, error_type: str | None = None) -> Stopped:
    return Stopped(at_ns, Ended(outcome, error_type, at_ns))


def _prompted(line: Json, at_ns: int) -> Prompted:
    origin, branch = obj(line.get("origin")).get("kind"), text(line.get("gitBranch"))
    return Prompted(
        at_ns,
        text(line.get("uuid")) or str(at_ns),
        text(line.get("promptId")),
        typed=line.get("entrypoint") == "cli",
        unprompted=origin == "task-notification" or line.get("promptSource") == "system",
        cwd=text(line.get("cwd")),
        branch=None if branch == "HEAD" else branch,
    )
