"""One loopback server for the APIs that model clients and agent frameworks call. It keeps a bill.

    OpenAI     /chat/completions, /responses (also over WebSocket), /embeddings, /images/generations
    Anthropic  /messages, and Vertex's :rawPredict and :streamRawPredict
    Gemini     :generateContent, :streamGenerateContent, :countTokens
    Bedrock    /converse, /converse-stream, /invoke, /invoke-with-response-stream

``script: tool tool say`` in the prompt gives one step to each request of that turn:

    say, tool, helper   an answer, a call of the tool `step` (or a shell), a call of `helper`
    loop                `tool` until the 40th result
    hang                start a stream and wait for the client to leave (never completed)
    late                the first attempt is billed but never answered; a retry is answered at once
    429, 500, 529       that error on the first attempt, never billed
    search              an answer that also bills two web searches (Anthropic, Responses)

Flags anywhere in the script: `gzip` compresses the reply if it may, `cost` adds OpenRouter's
`usage.cost`, and `header` adds LiteLLM's `x-litellm-response-cost`. With either of the last two the
bill is 5% over list. The service tier `flex` halves the price.
"""

from __future__ import annotations

import base64
import hashlib
import json
import re
import struct
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from harness.providers import model_replies as replies
from harness.providers.base import Json, JsonHandler, Provider
from harness.providers.model_replies import Charge

_FLAGS = {"gzip", "cost", "header"}
_TOOLS = {
    "tool": ("step", "run_shell_command"),
    "helper": ("helper", "invoke_agent"),
    "say": ("complete_task",),
}
_RESULT = re.compile(
    r'"tool_call_id"|"function_call_output"|"tool_result"|"functionResponse"|"toolResult"'
)
_ROUTES = {
    "/chat/completions": replies.chat,
    "/responses": replies.responses,
    "/embeddings": replies.embeddings,
    "/images/generations": replies.images,
    "/messages": replies.messages,
    "awPredict": replies.messages,
    "enerateContent": replies.gemini,
    "/converse": replies.converse,
    "/invoke": replies.invoke,
}
_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455


class FakeModels(Provider):
    def __init__(self) -> None:
        super().__init__(_Handler)
        self.charges: list[Charge] = []
        self._failed_once = False

    def bill(self) -> list[Json]:
        return [dict(vars(charge)) for charge in self.charges]

    def environment(self) -> dict[str, str]:
        """Returns the variables that point every client here, and keep it from calling others."""
        keys = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"]
        keys += ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
        roots = ["ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "AWS_ENDPOINT_URL"]
        on = ["AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "OPENAI_AGENTS_DISABLE_TRACING"]
        on += ["CREWAI_DISABLE_TELEMETRY", "CREWAI_DISABLE_VERSION_CHECK", "HF_HUB_OFFLINE"]
        on += ["LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"]
        off = ["CREWAI_TRACING_ENABLED", "LANGSMITH_TRACING", "LOGFIRE_SEND_TO_LOGFIRE"]
        return {
            **dict.fromkeys(keys, "dummy"),
            **dict.fromkeys(roots, self.url),
            **dict.fromkeys(on, "true"),
            **dict.fromkeys(off, "false"),
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def charge(self, api: str, path: str, request: Json) -> Charge | int:
        """Puts a request on the bill, or returns the error status that its script asks for."""
        history = request.get("messages") or request.get("input") or request.get("contents")
        _, found, rest = json.dumps(history).rpartition("script:")
        words = re.split(r"[^a-z0-9 ]", rest)[0].split() if found else []
        steps = ["tool"] * 40 if "loop" in words else [w for w in words if w not in _FLAGS]
        answered = len(_RESULT.findall(rest))
        step = steps[answered] if answered < len(steps) else "say"
        model = request.get("model") or re.findall(r"/models?/([^/]+?)(?::\w+$|/)", path)[0]
        with self._lock:
            if step.isdigit() or step == "late":
                self._failed_once = not self._failed_once
                step = step if self._failed_once else "say"
            if step.isdigit():
                return int(step)
            flags = [word for word in words if word in _FLAGS]
            tier = request.get("service_tier")
            self.charges.append(c := Charge(len(self.charges) + 1, api, model, step, flags, tier))
        offered = json.dumps(request.get("tools") or request.get("toolConfig"))
        c.tool = next((name for name in _TOOLS.get(step, ()) if f'"{name}"' in offered), None)
        c.streamed = bool(request.get("stream")) or "stream" in path
        c.completed = step != "hang"
        return c


class _Handler(JsonHandler):
    server: FakeModels

    def do_GET(self) -> None:
        if key := self.headers.get("Sec-WebSocket-Key"):
            self._serve_websocket(key)
        else:
            self.reply(404, {"error": {"message": "not found"}})

    def do_POST(self) -> None:
        request, path = self.read_json(), unquote(self.path.partition("?")[0])
        api = next((api for part, api in _ROUTES.items() if part in path), None)
        if path.endswith((":countTokens", "/count_tokens")):
            self.reply(200, {"totalTokens": 100, "input_tokens": 100})
        elif path.startswith("/sms/"):  # another service, with a path like a model's
            self.reply(200, {"id": "sms_1", "echo": request})
        elif api is None:
            self.reply(404, {"error": {"message": "not found"}})
        elif isinstance(c := self.server.charge(api.__name__, path, request), int):
            self.reply(c, {"error": {"message": "scripted", "code": c}})
        else:
            self._answer(c, *api(c, request))

    def _answer(self, c: Charge, whole: Json, events: list[Any]) -> None:
        if c.step == "late":
            self._wait_for_client_to_leave()
            return
        aws = c.api in ("converse", "invoke")
        headers = {"x-amzn-requestid": f"aws_{c.n}"} if aws else {}
        if c.streamed:
            kind = "application/vnd.amazon.eventstream" if aws else "text/event-stream"
            parts = list(map(replies.frame, events[:1] if c.step == "hang" else events))
        else:
            kind, parts = "application/json", [json.dumps(whole).encode()]
            headers |= {"x-litellm-response-cost": str(c.usd)} if "header" in c.flags else {}
        if "gzip" in c.flags and "gzip" in self.headers.get("Accept-Encoding", ""):
            headers["Content-Encoding"], parts = "gzip", _compressed(parts)
        if c.streamed:
            headers["Transfer-Encoding"] = "chunked"
            parts += [] if c.step == "hang" else [b""]
            parts = [b"%x\r\n%s\r\n" % (len(part), part) for part in parts]
        else:
            headers["Content-Length"] = str(sum(map(len, parts)))
        self.server.closing.wait(self.server.reply_seconds)
        self._head(200, {"Content-Type": kind, **headers})
        for part in parts:
            self.wfile.write(part)
        if c.step == "hang":
            self._wait_for_client_to_leave()

    def _wait_for_client_to_leave(self) -> None:
        self.server.stalls.release()
        self.close_connection = True
        self.rfile.read(1)

    def _serve_websocket(self, key: str) -> None:
        accept = base64.b64encode(hashlib.sha1((key + _WEBSOCKET_GUID).encode()).digest())
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", accept.decode())
        self.end_headers()
        self.close_connection = True
        while (request := self._read_message()) is not None:
            c = self.server.charge("responses", self.path, request)
            assert isinstance(c, Charge)
            for event in replies.responses(c, request)[1][: 1 if c.step == "hang" else None]:
                data = json.dumps(event).encode()
                size = bytes([len(data)]) if len(data) < 126 else struct.pack(">BH", 126, len(data))
                self.wfile.write(b"\x81" + size + data)
        with suppress(OSError):
            self.wfile.write(b"\x88\x02\x03\xe8")  # a normal close

    def _read_message(self) -> Json | None:
        """Reads one text frame. Any other frame ends the connection."""
        head = self.rfile.read(2)
        if head[:1] != b"\x81":
            return None
        if (size := head[1] & 127) >= 126:
            size = int.from_bytes(self.rfile.read(2 if size == 126 else 8))
        mask, data = self.rfile.read(4), self.rfile.read(size)
        return json.loads(bytes(byte ^ mask[at % 4] for at, byte in enumerate(data)))


def _compressed(parts: Iterable[bytes]) -> list[bytes]:
    packer = zlib.compressobj(wbits=31)
    return [*(packer.compress(p) + packer.flush(zlib.Z_SYNC_FLUSH) for p in parts), packer.flush()]
