"""A loopback stand-in for the Anthropic Messages API that keeps a bill.

A prompt scripts the replies: ``script: tool tool hang`` answers the first two requests
of that turn with a tool call and stalls the third. Once the steps run out, and for any
request that offers no tools (a side call), the reply is a plain answer.

    say            plain answer
    big            plain answer with ten times the tokens
    slow           plain answer that pauses three seconds mid-stream
    search         plain answer that also bills two web searches
    tool           a text block, then a Bash call that returns at once
    sleep3         the same, but the call takes that many seconds
    long           the same as tool, with 100,000 input tokens, nearly all from the cache
    advise         the same as tool, after an iteration on the advisor's model
    us             the same as tool, held to the United States for a tenth more
    hold           the same, but the call waits for a file named "released" in its folder
    agent:a+b      start a foreground subagent whose own script is "a b"
    background:a+b the same, in the background
    hang           one finished text block, then silence until the client leaves
    drop           one finished text block, then the connection closes
    400, 429, 500  that HTTP error (any three digits), which is never billed

``hang``, ``slow`` and ``sleep`` steps end a ``wait_for_stall()``.
Each record on the bill has ``usd``, the price of the whole reply, and ``start_usd``, the
price of what ``message_start`` announced, which is all a client can know of a cut reply.

It also answers at Bedrock's and Vertex's paths, where all but the global endpoints cost a tenth
more. Every application inference profile of Bedrock is Haiku. ``gateway`` gives it the faults of
a gateway.
"""

from __future__ import annotations

import base64
import json
import re
import struct
import time
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from harness.providers.base import Json, JsonHandler, Provider

# USD per million (input, output) tokens, by model id prefix.
PRICES = {
    "claude-haiku-4-5": (1.0, 5.0),
    "claude-sonnet-4": (3.0, 15.0),
    "claude-opus-4-5": (5.0, 25.0),
    "claude-opus-4-6": (5.0, 25.0),
    "gpt-5.4": (2.5, 15.0),
    "acme-coder": (0.5, 2.0),  # made up, so that no client can know it
}
WEB_SEARCH_USD = 0.01
ERROR_TYPES = {400: "invalid_request_error", 429: "rate_limit_error"}
ADVICE = {"model": "claude-opus-4-6", "input_tokens": 100_000, "output_tokens": 2000}
ADVICE_USD = 0.55
BEDROCK = re.compile(r"/model/(?:([a-z]+)\.)?anthropic\.(.+)-v\d.*/invoke(-with-response-stream)?")
PROFILE = re.compile(
    r"/model/arn:.*application-inference-profile/.*/invoke(-with-response-stream)?"
)
VERTEX = re.compile(r".*/locations/([^/]+)/publishers/anthropic/models/(.+):\w*[rR]awPredict")
SCRIPT = re.compile(r"script:([a-z0-9:+ ]*)")


@dataclass
class Charge:
    """One request that was answered with a 200."""

    message_id: str
    model: str
    step: str
    input_tokens: int
    output_tokens: int
    cache_write_5m_tokens: int
    cache_write_1h_tokens: int
    cache_read_tokens: int
    web_searches: int
    completed: bool = False
    regional: bool = False

    def price(self, *, final: bool) -> float:
        """List price of the whole reply, or of just the usage that message_start announces."""
        rate_in, rate_out = next(p for m, p in PRICES.items() if self.model.startswith(m))
        weighted_input = (
            self.input_tokens
            + 1.25 * self.cache_write_5m_tokens
            + 2 * self.cache_write_1h_tokens
            + 0.1 * self.cache_read_tokens
        )
        output, searches = (self.output_tokens, self.web_searches) if final else (1, 0)
        token_usd = (weighted_input * rate_in + output * rate_out) / 1e6
        if self.regional:
            token_usd *= 1.1
        if final and self.step == "advise":
            token_usd += ADVICE_USD
        return round(token_usd + searches * WEB_SEARCH_USD, 10)

    def usage(self, *, final: bool) -> Json:
        """The API's usage object. Until the reply ends, its output count is a placeholder."""
        usage: Json = {
            "input_tokens": self.input_tokens,
            "cache_creation_input_tokens": self.cache_write_5m_tokens + self.cache_write_1h_tokens,
            "cache_read_input_tokens": self.cache_read_tokens,
            "cache_creation": {
                "ephemeral_5m_input_tokens": self.cache_write_5m_tokens,
                "ephemeral_1h_input_tokens": self.cache_write_1h_tokens,
            },
            "output_tokens": self.output_tokens if final else 1,
            "service_tier": "standard",
        }
        if self.step == "us":
            usage["inference_geo"] = "us"
        if final and self.step == "advise":
            usage["iterations"] = [
                {"type": "advisor_message", **ADVICE},
                {"type": "message", **usage},
            ]
        if final and self.web_searches:
            usage["server_tool_use"] = {"web_search_requests": self.web_searches}
        return usage


def next_step(request: Json) -> str:
    """Find the latest script and skip the steps that were already answered."""
    if request.get("max_tokens") == 1:
        return "probe"
    if not request.get("tools"):
        return "side-call"
    answered = 0
    for message in reversed(request["messages"]):
        if message["role"] == "assistant":
            answered += 1
            continue
        content = message["content"]
        texts = [content] if isinstance(content, str) else [b.get("text", "") for b in content]
        if scripts := SCRIPT.findall("\n".join(texts)):
            steps: list[str] = scripts[-1].split()
            return steps[answered] if answered < len(steps) else "say"
    return "say"


def content_for(charge: Charge) -> list[Json]:
    """The content blocks that a step answers with."""
    text: Json = {"type": "text", "text": "ok"}
    call: Json = {"type": "tool_use", "id": charge.message_id.replace("msg", "toolu")}
    kind, _, inner = charge.step.partition(":")
    if kind in ("tool", "long", "advise", "us") or kind.startswith("sleep"):
        command = f"echo step && sleep {kind[5:]}" if kind.startswith("sleep") else "echo step"
        return [text, {**call, "name": "Bash", "input": {"command": command}}]
    if kind == "hold":
        command = "until [ -e released ]; do sleep 0.1; done"
        return [text, {**call, "name": "Bash", "input": {"command": command}}]
    if kind in ("agent", "background"):
        task = {
            "description": "subtask",
            "subagent_type": "general-purpose",
            "prompt": "script: " + inner.replace("+", " "),
            "run_in_background": kind == "background",
        }
        return [{**call, "name": "Agent", "input": task}]
    return [text]


class FakeAnthropic(Provider):
    """The server. Its ``url`` is the value for ANTHROPIC_BASE_URL."""

    def __init__(self) -> None:
        super().__init__(_Handler)
        self._charges: list[Charge] = []
        self.gateway: str | None = None
        """``late_usage``, which is zeros until the reply ends, ``no_usage`` or ``same_id``."""

    def open_charge(self, model: str, step: str, *, regional: bool = False) -> Charge:
        """Record a request, with token counts that no other request has."""
        with self._lock:
            n = len(self._charges) + 1
            scale = 10 if step == "big" else 1
            charge = Charge(
                message_id=f"msg_{n:04d}",
                model=model,
                step=step,
                input_tokens=scale * (100 + 7 * n),
                output_tokens=scale * (200 + 13 * n + n * n),
                cache_write_5m_tokens=scale * (400 + 17 * n),
                cache_write_1h_tokens=scale * (300 + 19 * n),
                cache_read_tokens=scale * (1000 + 101 * n),
                web_searches=2 if step == "search" else 0,
            )
            if step == "probe":  # a one-token check that a model exists
                charge = Charge(charge.message_id, model, step, 8 + n, 1, 0, 0, 0, 0)
            if step == "long":
                charge = Charge(charge.message_id, model, step, 2000 + n, 1000, 0, 0, 98_000, 0)
            if model.startswith("gpt"):  # it charges nothing extra for writing to the cache
                charge.cache_write_5m_tokens = charge.cache_write_1h_tokens = 0
            charge.regional = regional or step == "us"
            self._charges.append(charge)
            return charge

    def bill(self) -> list[Json]:
        with self._lock:
            return [
                {**asdict(c), "usd": c.price(final=True), "start_usd": c.price(final=False)}
                for c in self._charges
            ]


def wait_until_hung_and_written(provider: Provider, home: Path) -> None:
    """The CLI writes its transcript a moment after each reply, and a SIGKILL would lose that."""
    provider.wait_for_stall()
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        files = b"".join(path.read_bytes() for path in home.rglob("*.jsonl"))
        if all(r["message_id"].encode() in files for r in provider.bill() if r["completed"]):
            return
        time.sleep(0.05)
    raise TimeoutError(f"The transcripts lack part of this bill: {provider.bill()}")


def _frame(event: Json) -> bytes:
    """One message of an AWS event stream."""
    body = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name, 7, len(value), value)
        for name, value in ((b":event-type", b"chunk"), (b":message-type", b"event"))
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


class _Handler(JsonHandler):
    server: FakeAnthropic
    _frames = False
    """Events go in Bedrock's binary frames."""

    def do_GET(self) -> None:
        self._fail(404, "no such path")

    def do_POST(self) -> None:
        request = self.read_json()
        path = unquote(self.path.partition("?")[0])
        if path.endswith(("/count_tokens", "/count-tokens", "count-tokens:rawPredict")):
            self.reply(200, {"input_tokens": 100})
        elif path == "/v1/messages":
            self._answer(request)
        elif found := BEDROCK.fullmatch(path):
            self._frames = bool(found[3])
            request |= {"model": found[2], "stream": self._frames}
            self._answer(request, regional=found[1] != "global")
        elif found := PROFILE.fullmatch(path):
            self._frames = bool(found[1])
            self._answer(request | {"model": "claude-haiku-4-5", "stream": self._frames})
        elif found := VERTEX.fullmatch(path):
            request["model"] = found[2].replace("@", "-")
            self._answer(request, regional=found[1] != "global")
        else:
            self._fail(404, "no such path")

    def send_event(self, name: str, **fields: Any) -> None:
        if not self._frames:
            return super().send_event(name, **fields)
        self.wfile.write(_frame({"type": name, **fields}))
        return None

    def _usage(self, charge: Charge, *, final: bool) -> Json:
        gateway = self.server.gateway
        if gateway == "no_usage" or (gateway == "late_usage" and not final):
            return {"input_tokens": 0, "output_tokens": 0}
        return charge.usage(final=final)

    def _answer(self, request: Json, *, regional: bool = False) -> None:
        step, model = next_step(request), request["model"]
        if step.isdigit():
            return self._fail(int(step), "scripted failure")
        if not model.startswith(tuple(PRICES)):
            return self._fail(404, f"model: {model}")
        charge = self.server.open_charge(model, step, regional=regional)
        content = content_for(charge)
        stop_reason = "tool_use" if content[-1]["type"] == "tool_use" else "end_turn"
        end = {"stop_reason": stop_reason, "stop_sequence": None}
        head = {"id": charge.message_id, "type": "message", "role": "assistant", "model": model}
        if self.server.gateway == "same_id":
            head["id"] = "chatcmpl-1"
        if not request.get("stream"):
            charge.completed = True
            usage = self._usage(charge, final=True)
            return self.reply(200, {**head, **end, "content": content, "usage": usage})
        return self._stream(charge, head, content, end)

    def _stream(self, charge: Charge, head: Json, content: list[Json], end: Json) -> None:
        step = charge.step
        headers = {"request-id": charge.message_id.replace("msg", "req")}
        if self._frames:
            headers["Content-Type"] = "application/vnd.amazon.eventstream"
        self.start_stream({} if self.server.gateway else headers)
        usage = self._usage(charge, final=False)
        start = {**head, **dict.fromkeys(end), "content": [], "usage": usage}
        self.send_event("message_start", message=start)
        for index, block in enumerate(content):
            self._block(index, block)
        if step in ("hang", "slow"):
            self.server.stalls.release()
        if step == "hang":
            self.rfile.read(1)  # returns when the client closes the connection
        if step in ("hang", "drop"):
            return
        if step == "slow":
            time.sleep(3)
            self.send_event("ping")  # with the next write, this finds out if the client has left
            time.sleep(0.05)
        self.pause_before_usage()
        usage = self._usage(charge, final=True)
        for name in ("cache_creation", "service_tier", "inference_geo"):
            usage.pop(name, None)  # only message_start has these
        self.send_event("message_delta", delta=end, usage=usage)
        charge.completed = True
        self.send_event("message_stop")
        if step.startswith("sleep"):
            self.server.stalls.release()

    def _block(self, index: int, block: Json) -> None:
        if block["type"] == "text":
            empty, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty = {**block, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        self.send_event("content_block_start", index=index, content_block=empty)
        self.send_event("content_block_delta", index=index, delta=delta)
        self.send_event("content_block_stop", index=index)

    def _fail(self, status: int, message: str) -> None:
        kind = "not_found_error" if status == 404 else ERROR_TYPES.get(status, "api_error")
        self.reply(status, {"type": "error", "error": {"type": kind, "message": message}})
