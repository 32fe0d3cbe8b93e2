"""Picks the usage out of a reply's bytes as they pass. No text of the reply is kept."""

import re
import struct
from contextlib import suppress
from typing import Any

import msgspec


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Grounding(msgspec.Struct, rename="camel"):
    web_search_queries: list[msgspec.Raw] = []


class _Candidate(msgspec.Struct, rename="camel"):
    finish_reason: str | None = None
    grounding_metadata: _Grounding | None = None


class _Item(msgspec.Struct):
    """One item of the Responses API's output."""

    type: str | None = None
    action: "_Item | None" = None


class _Event(msgspec.Struct):
    """A whole reply, or one event of a stream, in any of the APIs."""

    type: str | None = None
    model: str | None = None
    usage: dict[str, Any] | None = None
    service_tier: str | None = None
    choices: list[_Choice] | None = None
    output: list[_Item] | _Item | None = None
    response: "_Event | None" = None
    message: "_Event | None" = None
    candidates: list[_Candidate] = []
    gemini_model: str | None = msgspec.field(default=None, name="modelVersion")
    gemini_usage: dict[str, Any] | None = msgspec.field(default=None, name="usageMetadata")
    blocked_prompt: _Item | None = msgspec.field(default=None, name="promptFeedback")
    bedrock_tier: _Item | str | None = msgspec.field(default=None, name="serviceTier")
    bedrock_counts: dict[str, Any] | None = msgspec.field(
        default=None, name="amazon-bedrock-invocationMetrics"
    )


class _Frame(msgspec.Struct):
    """Bedrock's InvokeModel wraps each of the model's own events like this."""

    inner: bytes | None = msgspec.field(default=None, name="bytes")


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_whole = msgspec.json.Decoder(_Event | list[_Event]).decode  # Gemini can stream an array
_decode_frame = msgspec.json.Decoder(_Frame).decode

# Most events have no usage, and are not parsed. Quotes in a model's text are escaped, so that text
# cannot match.
_USAGE = re.compile(rb'"(?:usage(?:Metadata)?|amazon-bedrock-invocationMetrics)"\s*:\s*\{')
_FRAME_HEAD = struct.Struct(">II4x")  # the frame's length, its headers' length, and a checksum
_PAID_TOOLS = ("image_generation_call", "code_interpreter_call", "file_search_call")


class Reply:
    """Holds what a reply has said so far about its cost. This base class reads a whole reply."""

    def __init__(self) -> None:
        self.usage: dict[str, Any] = {}
        self.bedrock_counts: dict[str, Any] = {}
        self.model: str | None = None
        self.tier: str | None = None
        self.web_searches = 0
        self.used_unpriced_tool = False
        self.is_complete = False
        """Nothing that may follow changes the cost."""
        self._unread = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Read the next bytes, and return those that the program should get."""
        self._unread += data
        return data

    def finish(self) -> bytes:
        """Read what is left when no more will come, and return any bytes that were held back."""
        self.is_complete = self.is_complete or bool(self.bedrock_counts)  # from the headers
        with suppress(msgspec.DecodeError, UnicodeError):
            whole = _decode_whole(self._unread)
            for event in whole if isinstance(whole, list) else [whole]:
                self._add(event)
            self.is_complete = True
        self._unread = bytearray()
        return b""

    def read_event(self, data: bytes | bytearray) -> _Event | None:
        """Read one event of a stream, and return it if it has usage."""
        if not _USAGE.search(data):
            return None
        try:
            event = _decode_event(data)
        except (msgspec.DecodeError, UnicodeError):
            return None
        if event.choices is not None and not (event.usage or {}).get("prompt_tokens"):
            return None  # some gateways put zeros in every chunk
        self._add(event)
        self.is_complete = self.is_complete or _is_last(event)
        return event

    def _add(self, outer: _Event) -> None:
        """Merge an event into the earlier ones. Anthropic gives some counts only in the first."""
        event = outer.response or outer.message or outer
        usage = event.usage or event.gemini_usage or {}
        self.usage |= {name: value for name, value in usage.items() if value is not None}
        self.bedrock_counts = event.bedrock_counts or self.bedrock_counts
        self.model = event.model or event.gemini_model or self.model
        tier = event.service_tier or event.bedrock_tier
        self.tier = (tier.type if isinstance(tier, _Item) else tier) or self.tier
        if isinstance(event.output, list):
            self.web_searches = sum(map(_is_search, event.output))
            self.used_unpriced_tool = any(item.type in _PAID_TOOLS for item in event.output)
        for candidate in event.candidates:
            if candidate.grounding_metadata and candidate.grounding_metadata.web_search_queries:
                self.used_unpriced_tool = True


class ServerSentEvents(Reply):
    """Reads a stream line by line. It can hide the usage chunk that we asked for."""

    def __init__(self, *, hides_usage: bool = False) -> None:
        super().__init__()
        self._hides_usage = hides_usage

    def feed(self, data: bytes) -> bytes:
        head, newline, tail = data.rpartition(b"\n")
        if newline:
            lines, self._unread = b"".join((self._unread, head, newline)), bytearray(tail)
            return self._read(lines, data)
        self._unread += data
        return b"" if self._hides_usage else data

    def finish(self) -> bytes:
        lines, self._unread = bytes(self._unread), bytearray()
        return self._read(lines, b"")

    def _read(self, lines: bytes, received: bytes) -> bytes:
        if b"[DONE]" in lines or _USAGE.search(lines):
            lines = b"".join(line for line in lines.splitlines(True) if self._read_line(line))
        return lines if self._hides_usage else received

    def _read_line(self, line: bytes) -> bool:
        """Read one line, and return False if it is the chunk that has only usage."""
        if not line.startswith(b"data:"):
            return True
        if line[5:].strip() == b"[DONE]":
            self.is_complete = True
        event = self.read_event(line[5:])
        return event is None or event.choices != []


class AwsEventStream(Reply):
    """Reads the binary frames of Bedrock's streams."""

    def feed(self, data: bytes) -> bytes:
        unread = self._unread
        unread += data
        while len(unread) >= _FRAME_HEAD.size:
            length, headers = _FRAME_HEAD.unpack_from(unread)
            if len(unread) < length:
                break
            payload = unread[_FRAME_HEAD.size + headers : length - 4]
            del unread[: max(length, _FRAME_HEAD.size)]
            with suppress(msgspec.DecodeError, UnicodeError):
                self.read_event(_decode_frame(payload).inner or payload)
        return data

    def finish(self) -> bytes:
        return b""


def _is_last(event: _Event) -> bool:
    """Return whether an event's usage is final, and not a count so far."""
    if event.bedrock_counts:
        return True
    if event.choices is not None:
        return all(choice.finish_reason for choice in event.choices)
    if event.gemini_usage is not None:
        has_ended = [candidate.finish_reason for candidate in event.candidates]
        return all(has_ended) if has_ended else event.blocked_prompt is not None
    if event.response is not None:
        return event.type in ("response.completed", "response.incomplete", "response.failed")
    return event.message is None


def _is_search(item: _Item) -> bool:
    """Return whether an item is a paid search. Opening a page or finding text in one is free."""
    return item.type == "web_search_call" and (item.action is None or item.action.type == "search")
