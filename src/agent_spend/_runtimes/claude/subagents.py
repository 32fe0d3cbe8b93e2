"""Reads the requests that are kept beside a transcript: its subagents', and its compactions'."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agent_spend._base.json_lines import Tail
from agent_spend._base.wire import Json, obj, text
from agent_spend._model.events import Charge, request_key
from agent_spend._runtimes.claude import wire
from agent_spend._runtimes.claude.events import Cut, Paid
from agent_spend._runtimes.claude.requests import Replies, charges_of

COMPACTION = "compaction"
_MTIME_SLACK_NS = 2 * 10**9


class Subagents:
    def __init__(self, transcript: Path, after_ns: int) -> None:
        """Files that have not changed since `after_ns` are left alone."""
        self._session_id, self._folder = transcript.stem, transcript.with_suffix("") / "subagents"
        self._after_ns = after_ns - _MTIME_SLACK_NS
        self._files: dict[Path, _File] = {}
        self.completed: dict[str, tuple[int, Json]] = {}
        """By agent: when its parent learnt that it had answered, and that reply's usage if told."""

    @property
    def are_replying(self) -> bool:
        return any(file.replies.under_way for file in self._files.values())

    def read(self, exited_ns: float) -> list[Paid | Cut]:
        """What is new, in order of time. No reply that began before `exited_ns` will go on."""
        with suppress(OSError):
            for path in self._folder.rglob("*.jsonl*"):
                if path not in self._files and self._is_wanted(path):
                    self._files[path] = _File(path, self._session_id)
        found: list[Paid | Cut] = []
        for path, file in self._files.items():
            found += file.read()
            if (reply := file.replies.under_way) is not None:
                until_ns, usage = self.completed.get(path.stem.removeprefix("agent-"), (0, {}))
                if reply.at_ns <= until_ns:
                    found += file.paid(file.replies.complete(_usage_of(reply, usage)))
                elif reply.at_ns < exited_ns:
                    found.append(file.cut(reply.at_ns))
        return sorted(found, key=lambda event: event.at_ns)

    def _is_wanted(self, path: Path) -> bool:
        named = path.name.endswith((".jsonl", ".jsonl.record"))
        return named and os.access(path, os.R_OK) and path.stat().st_mtime_ns > self._after_ns


def _usage_of(reply: Charge, usage: Json) -> Json | None:
    """The parent can have the usage of a reply that the subagent's file does not have yet."""
    told, begun = wire.api_tokens(usage), reply.tokens
    return usage if told and begun and begun.input in (0, told.input) else None


class _File:
    def __init__(self, path: Path, session_id: str) -> None:
        self._tail, self._session_id = Tail(path), session_id
        self.replies = Replies()
        self._prompt_id = ""
        self._model: str | None = None

    def read(self) -> Iterator[Paid | Cut]:
        for line in self._tail.read(b'"parentUuid"', b'"usage"', b'"model_call"'):
            if line.get("sessionId", self._session_id) != self._session_id:  # `/branch` copied it
                continue
            match line.get("type"):
                case "assistant":
                    yield from self.paid(self.replies.read(self._session_id, line))
                case "user" if wire.interruption(line):
                    yield self.cut(wire.time_ns(line.get("timestamp")))
                case "user":
                    yield from self.paid(self.replies.complete())
                    if wire.first_text(line) is not None:  # a task, and no tool's result
                        self._prompt_id = text(line.get("promptId")) or self._prompt_id
                case "attachment":
                    yield from self.paid(self._model_call(line))

    def paid(self, requests: list[Charge]) -> list[Paid]:
        return [Paid(request.at_ns, request, self._prompt_id) for request in requests]

    def cut(self, at_ns: int) -> Cut:
        return Cut(at_ns, next(iter(self.replies.complete()), None), self._prompt_id)

    def _model_call(self, line: Json) -> list[Charge]:
        """One line has the model, and a later one the usage."""
        call = obj(line.get("attachment"))
        if call.get("type") != "model_call":
            return []
        self._model = text(obj(call.get("sent")).get("model")) or self._model
        source = text(call.get("source"))
        request = Charge(
            request_key("claude", self._session_id, "call", text(line.get("uuid"))),
            wire.time_ns(line.get("timestamp")),
            self._model,
            agent=COMPACTION if source == "compact" else source or "subagent",
        )
        return charges_of(request, obj(obj(call.get("came")).get("usage")))
