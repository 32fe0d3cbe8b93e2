"""A loopback stand-in for the OpenAI Responses API that keeps a bill.

The last user message is the script. The words after ``play`` are moves, one per model
request of that turn; when they run out the model gives a plain answer.

    answer     answer in text                 hang      start a stream, never finish it
    tool       run a no-op shell command      drop      cut the stream once, answer the retry
    slow       run a 20-second command        fail      HTTP 400
    escalate   run one that needs approval    overflow  "context window exceeded"
    delegate   start a subagent               silent    answer once with no usage (billed)
    clone      start one with the history     truncate  stop at max_output_tokens (billed)
    wait       wait for the subagent          search    search the web, open a page, answer
    blank      ``tool``, with a usage of zeros (billed), as some gateways give

``move@N`` sets that request's input tokens: ``play tool@150000 answer@160000``.
A request the runtime makes for itself (title, summary, review) is billed as an ``aside``.
``hang`` and ``slow`` moves end a ``wait_for_stall()``.
"""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass
from typing import Any

from harness.providers.base import Json, JsonHandler, Provider

LONG_CONTEXT = 272_000
# USD per million tokens: input, cache read, cache write, output; then whether a request over
# LONG_CONTEXT input tokens pays 2x for all its input and 1.5x for all its output.
PRICES: dict[str, tuple[float, float, float, float, bool]] = {
    "gpt-5.4": (2.5, 0.25, 0, 15, True),
    "gpt-5.4-mini": (0.75, 0.075, 0, 4.5, False),
    "gpt-5.4-nano": (0.2, 0.02, 0, 1.25, False),
    "gpt-5.5": (5, 0.5, 0, 30, True),
    "gpt-5.6-terra": (2, 0.2, 2.5, 12, True),
    "gpt-6-luna": (0.1, 0.01, 0.125, 0.5, True),
    "gpt-6.1-terra": (1, 0.05, 1.25, 5, True),
}
UNLISTED_MODEL = PRICES["gpt-5.4-mini"]  # a model no catalogue knows still costs money
WEB_SEARCH = 0.01  # USD for each search; opening a page is free
SUBAGENT_SCRIPT = "play tool answer"


@dataclass
class Charge:
    """One request. Cache reads and writes are inside input; reasoning is inside output."""

    n: int
    move: str
    model: str
    service_tier: str | None  # as requested; the price is always the standard one
    session: str | None
    input_tokens: int
    cached_input_tokens: int
    cache_write_tokens: int
    output_tokens: int
    reasoning_tokens: int
    usd: float = 0.0
    completed: bool = False

    def settle(self) -> None:
        fresh, read, write, out, tiered = PRICES.get(self.model, UNLISTED_MODEL)
        uncached = self.input_tokens - self.cached_input_tokens - self.cache_write_tokens
        sent = uncached * fresh + self.cached_input_tokens * read + self.cache_write_tokens * write
        received = self.output_tokens * out
        if tiered and self.input_tokens > LONG_CONTEXT:
            sent, received = sent * 2, received * 1.5
        fee = WEB_SEARCH if self.move == "search" else 0
        self.usd, self.completed = round((sent + received) / 1e6 + fee, 10), True

    def usage(self) -> Json:
        return {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {
                "cached_tokens": self.cached_input_tokens,
                "cache_write_tokens": self.cache_write_tokens,
            },
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.input_tokens + self.output_tokens,
        }


def offered_tools(request: Json) -> dict[str, str | None]:
    """Map each tool name to its namespace, whether declared up front or inside the input."""
    found: dict[str, str | None] = {}
    for holder in [request, *request["input"]]:
        for tool in holder.get("tools") or []:
            for member in tool.get("tools") or [tool]:
                found[member.get("name", "")] = tool["name"] if "tools" in tool else None
    return found


def is_review(request: Json) -> bool:
    return "outcome" in json.dumps(request.get("text", {}))


def is_compaction(request: Json) -> bool:
    return any(item.get("type") == "compaction_trigger" for item in request["input"])


def next_move(request: Json) -> str:
    """The script word for this request: one word is used up by each tool result so far."""
    if not offered_tools(request) or is_review(request) or is_compaction(request):
        return "aside"
    used = 0
    for item in reversed(request["input"]):
        if item.get("type", "").endswith("_call_output"):
            used += 1
        elif item.get("type") == "compaction":
            break
        elif item.get("role") == "user" or item.get("type") == "agent_message":
            script = re.search(r"play((?: [a-z]+(?:@\d+)?)+)", _prompt(item, request))
            moves = script[1].split() if script else []
            return moves[used] if used < len(moves) else "answer"
    return "answer"


def _prompt(message: Json, request: Json) -> str:
    """Codex 0.173 gives a goal's objective apart from the message that points to it."""
    text = json.dumps(message["content"])
    goals = [item["output"] for item in request["input"] if item.get("name") == "goal_objective"]
    return json.dumps(goals[-1]) if goals and "goal_objective" in text else text


def output_item(charge: Charge, request: Json) -> Json:
    """A tool call spelled the way this client (Codex or OpenCode) offers it, or a message."""
    if is_compaction(request):
        return {"type": "compaction", "encrypted_content": "summary"}
    command = "sleep 20" if charge.move == "slow" else "true"
    step = {"command": command, "description": "step"}
    shell = {"exec_command": {"cmd": command}, "bash": step, "shell": {"command": command}}
    approval = {"sandbox_permissions": "require_escalated", "justification": "scripted"}
    child = {"task_name": f"child{charge.n}", "message": SUBAGENT_SCRIPT}
    choices: dict[str, Json] = {
        "tool": shell,
        "slow": shell,
        "blank": shell,
        "escalate": {"exec_command": {"cmd": command, **approval}},
        "delegate": {
            "spawn_agent": {**child, "fork_turns": "none"},
            "task": {"description": "child", "prompt": SUBAGENT_SCRIPT, "subagent_type": "general"},
            "subagent": {"description": "child", "prompt": SUBAGENT_SCRIPT, "agent": "general"},
        },
        "clone": {"spawn_agent": {**child, "fork_turns": "all"}},
        "wait": {"wait_agent": {"timeout_ms": 30_000}},
    }
    tools = offered_tools(request)
    ids = {"id": f"fc_{charge.n}", "call_id": f"call_{charge.n}", "status": "completed"}
    for name, arguments in choices.get(charge.move, {}).items():
        if name in tools:
            call = {
                "type": "function_call",
                "name": name,
                "arguments": json.dumps(arguments),
                **ids,
            }
            return {**call, "namespace": tools[name]} if tools[name] else call
    if charge.move == "tool" and "exec" in tools:  # models whose only tool runs JavaScript
        return {"type": "custom_tool_call", "name": "exec", "input": "text('ok')", **ids}
    text = '{"outcome":"allow"}' if is_review(request) else f"answer {charge.n}"
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": f"msg_{charge.n}", "role": "assistant", "content": content}


class FakeOpenAI(Provider):
    """The server. Its ``url`` ends in /v1."""

    def __init__(self) -> None:
        super().__init__(_Handler, "/v1")
        self._charges: list[Charge] = []

    def bill(self) -> list[Json]:
        with self._lock:
            return [asdict(charge) for charge in self._charges]

    def open_charge(self, request: Json, session: str | None) -> Charge:
        move, _, size = next_move(request).partition("@")
        model = request["model"]
        with self._lock:
            if move in ("drop", "silent") and self._charges and self._charges[-1].move == move:
                move = "answer"  # this is the client's retry
            n = len(self._charges) + 1
            charge = Charge(
                n=n,
                move=move,
                model=model,
                service_tier=request.get("service_tier"),
                session=session,
                input_tokens=int(size) if size else 1000 * n + n * n,
                cached_input_tokens=256 * n,
                cache_write_tokens=64 * n if PRICES.get(model, UNLISTED_MODEL)[2] else 0,
                output_tokens=100 + 13 * n,
                reasoning_tokens=20 + 3 * n,
            )
            self._charges.append(charge)
        return charge


class _Handler(JsonHandler):
    server: FakeOpenAI

    def do_GET(self) -> None:
        if "Upgrade" in self.headers:  # tells Codex to use plain HTTP
            self.reply(426, {"error": {"message": "no WebSocket here"}})
        else:
            self.reply(404, {"error": {"message": "not found"}})

    def do_POST(self) -> None:
        request = self.read_json()
        if self.path != "/v1/responses":
            return self.reply(404, {"error": {"message": "not found"}})
        session = self.headers.get("thread-id") or request.get("prompt_cache_key")
        charge = self.server.open_charge(request, session)
        if charge.move == "fail":
            error = {"type": "invalid_request_error", "message": "scripted failure"}
            return self.reply(400, {"error": error})
        self.start_stream({})
        return self.stream(charge, output_item(charge, request))

    def stream(self, charge: Charge, item: Json) -> None:
        response = {"id": f"resp_{charge.n}", "created_at": 1, "model": charge.model}
        self.event("created", response=response)
        if charge.move == "overflow":
            error = {"code": "context_length_exceeded", "message": "scripted overflow"}
            self.event("failed", response={**response, "error": error})
            return
        for action in ("search", "open_page") if charge.move == "search" else ():
            call = {"type": "web_search_call", "id": f"ws_{action}", "action": {"type": action}}
            self.event("output_item.done", output_index=0, item=call)
        if item["type"] == "message":
            self.event("output_item.added", output_index=0, item={**item, "content": []})
            self.event("output_text.delta", item_id=item["id"], delta=item["content"][0]["text"])
        else:
            self.event("output_item.added", output_index=0, item=item)
        if charge.move == "hang":
            self.server.stalls.release()
            self.server.closing.wait()
        if charge.move in ("hang", "drop"):
            return
        self.event("output_item.done", output_index=0, item=item)
        self.pause_before_usage()
        charge.settle()
        response["output"] = [item]
        if charge.move == "blank":
            response["usage"] = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
        elif charge.move != "silent":
            response["usage"] = charge.usage()
        if charge.move == "truncate":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self.event("incomplete" if charge.move == "truncate" else "completed", response=response)
        if charge.move == "slow":
            self.server.stalls.release()

    def event(self, name: str, **fields: Any) -> None:
        self.send_event(f"response.{name}", sequence_number=0, **fields)
