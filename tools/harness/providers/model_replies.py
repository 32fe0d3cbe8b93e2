"""What `FakeModels` charges for a request, and its reply in each API's format."""

from __future__ import annotations

import base64
import binascii
import json
import math
import re
import struct
from typing import Any

from harness.providers.base import Json

Reply = tuple[Json, list[Any]]
"""The whole reply, and the same as a stream's events."""

# USD per million tokens: input, cache read, cache write, output
PRICES = {
    "gpt-5.4-mini": (0.75, 0.075, 0, 4.5),
    "gpt-5.4": (2.5, 0.25, 0, 15),
    "text-embedding-3-small": (0.02, 0, 0, 0),
    "claude-sonnet-4-5": (3, 0.3, 3.75, 15),
    "gemini-2.5-flash": (0.3, 0.03, 0, 2.5),
    "gemini-3.1-pro": (2, 0.2, 0, 12),
    "gemini-3.5-flash-lite": (0.3, 0.03, 0, 2.5),
    "dall-e-3": (0, 0, 0, 0),
    "gemini": (1.25, 0.125, 0, 10),
}
ARGUMENTS = {
    "step": {},
    "helper": {"input": "help"},
    # Gemini CLI's tools. Its subagents answer by calling `complete_task`.
    "run_shell_command": {"command": "echo step"},
    "invoke_agent": {"agent_name": "generalist", "prompt": "script: tool say"},
    "complete_task": {"result": {"response": "ok"}},
}


class Charge:
    """One request on the bill. Its token counts grow with its number, so no two are alike."""

    def __init__(
        self, n: int, api: str, model: str, step: str, flags: list[str], tier: str | None
    ) -> None:
        self.n, self.api, self.model, self.step, self.flags, self.tier = (
            n,
            api,
            model,
            step,
            flags,
            tier,
        )
        rates = next(p for name, p in PRICES.items() if name in model)
        self.fresh, self.read = 1000 + 7 * n, (256 + n) * bool(rates[1])
        self.write, self.out = (300 + n) * bool(rates[2]), (100 + 3 * n) * bool(rates[3])
        self.thought, self.searches = 20, 2 * (step == "search")  # thoughts are inside `out`
        counts = self.fresh, self.read, self.write, self.out
        if tier == "flex":  # half the rates, of which OpenAI rounds the cache's up to a whole cent
            rates = rates[0] / 2, math.ceil(rates[1] * 50) / 100, 0, rates[3] / 2
        usd = sum(count * rate for count, rate in zip(counts, rates, strict=True)) / 1e6
        usd += 0.01 * self.searches
        self.usd = round(usd * (1.05 if {"cost", "header"} & set(flags) else 1), 10)
        self.completed = self.streamed = False
        self.tool: str | None = None


def chat(c: Charge, request: Json) -> Reply:
    total = c.fresh + c.read + c.write
    usage = {
        "prompt_tokens": total,
        "completion_tokens": c.out,
        "total_tokens": total + c.out,
        "prompt_tokens_details": {"cached_tokens": c.read},
        "completion_tokens_details": {"reasoning_tokens": c.thought},
    }
    if "cost" in c.flags:
        usage["cost"] = c.usd
    message = {"role": "assistant", "content": "ok"}
    if c.tool:
        function = {"name": c.tool, "arguments": json.dumps(ARGUMENTS[c.tool])}
        call = {"index": 0, "id": f"call_{c.n}", "type": "function", "function": function}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
    head = {
        "id": f"chatcmpl-{c.n}",
        "created": 1,
        "model": c.model,
        "service_tier": c.tier or "default",
    }
    end = {"index": 0, "finish_reason": "tool_calls" if c.tool else "stop"}
    chunk = {**head, "object": "chat.completion.chunk"}
    events = [
        {**chunk, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**chunk, "choices": [{**end, "delta": {}}]},
    ]
    if (request.get("stream_options") or {}).get("include_usage"):
        events.append({**chunk, "choices": [], "usage": usage})
    whole = {
        **head,
        "object": "chat.completion",
        "choices": [{**end, "message": message}],
        "usage": usage,
    }
    return whole, [*events, "[DONE]"]


def responses(c: Charge, request: Json) -> Reply:
    total = c.fresh + c.read
    usage = {
        "input_tokens": total,
        "output_tokens": c.out,
        "total_tokens": total + c.out,
        "input_tokens_details": {"cached_tokens": c.read, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": c.thought},
    }
    item = {
        "type": "message",
        "id": f"msg_{c.n}",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": "ok", "annotations": []}],
    }
    if c.tool:
        item = {
            "type": "function_call",
            "id": f"fc_{c.n}",
            "call_id": f"call_{c.n}",
            "name": c.tool,
            "arguments": json.dumps(ARGUMENTS[c.tool]),
            "status": "completed",
        }
    searches = [
        {
            "type": "web_search_call",
            "id": f"ws_{c.n}_{i}",
            "status": "completed",
            "action": {"type": "search", "query": "q"},
        }
        for i in range(c.searches)
    ]
    head = {
        "id": f"resp_{c.n}",
        "object": "response",
        "created_at": 1,
        "model": c.model,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "service_tier": c.tier or "default",
    }
    whole = {**head, "status": "completed", "output": [*searches, item], "usage": usage}
    at = {"output_index": 0, "item_id": item["id"], "content_index": 0}
    events = [
        {
            "type": "created",
            "response": {**head, "status": "in_progress", "output": [], "usage": None},
        },
        {"type": "output_item.added", **at, "item": item if c.tool else {**item, "content": []}},
    ]
    if not c.tool:
        events += [
            {"type": "content_part.added", **at, "part": {**item["content"][0], "text": ""}},
            {"type": "output_text.delta", **at, "delta": "ok", "logprobs": []},
        ]
    events += [
        {"type": "output_item.done", **at, "item": item},
        {"type": "completed", "response": whole},
    ]
    return whole, [
        {**e, "type": "response." + e["type"], "sequence_number": i} for i, e in enumerate(events)
    ]


def embeddings(c: Charge, request: Json) -> Reply:
    data = [{"object": "embedding", "index": 0, "embedding": [0.5] * 8}]
    usage = {"prompt_tokens": c.fresh, "total_tokens": c.fresh}
    return {"object": "list", "model": c.model, "data": data, "usage": usage}, []


def messages(c: Charge, request: Json) -> Reply:
    usage = {
        "input_tokens": c.fresh,
        "cache_read_input_tokens": c.read,
        "cache_creation_input_tokens": c.write,
        "output_tokens": c.out,
    }
    first = {
        **usage,
        "output_tokens": 1,
        "service_tier": "standard",
        "cache_creation": {
            "ephemeral_5m_input_tokens": c.write - 100,
            "ephemeral_1h_input_tokens": 100,
        },
    }
    c.usd = round(c.usd + 100 * (6 - 3.75) / 1e6, 10)  # 100 of the writes are kept for an hour
    if c.searches:
        usage["server_tool_use"] = {"web_search_requests": c.searches, "web_fetch_requests": 0}
    block, empty, delta = (
        {"type": "text", "text": "ok"},
        {"text": ""},
        {"type": "text_delta", "text": "ok"},
    )
    if c.tool:
        block = {
            "type": "tool_use",
            "id": f"toolu_{c.n}",
            "name": c.tool,
            "input": ARGUMENTS[c.tool],
        }
        empty, delta = (
            {"input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
        )
    head = {"id": f"msg_{c.n}", "type": "message", "role": "assistant", "model": c.model}
    end = {"stop_reason": "tool_use" if c.tool else "end_turn", "stop_sequence": None}
    return {**head, **end, "content": [block], "usage": {**first, **usage}}, [
        {
            "type": "message_start",
            "message": {**head, **dict.fromkeys(end), "content": [], "usage": first},
        },
        {"type": "content_block_start", "index": 0, "content_block": {**block, **empty}},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": end, "usage": usage},
        {"type": "message_stop"},
    ]


def gemini(c: Charge, request: Json) -> Reply:
    total = c.fresh + c.read
    usage = {
        "promptTokenCount": total,
        "cachedContentTokenCount": c.read,
        "thoughtsTokenCount": c.thought,
        "candidatesTokenCount": c.out - c.thought,
        "totalTokenCount": total + c.out,
    }
    part = (
        {"functionCall": {"name": c.tool, "args": ARGUMENTS[c.tool]}} if c.tool else {"text": "ok"}
    )
    if request.get("generationConfig", {}).get("responseMimeType") == "application/json":
        part = {
            "text": '{"complexity_reasoning": "-", "complexity_score": 99, "next_speaker": "user"}'
        }
    head = {"responseId": f"gem_{c.n}", "modelVersion": c.model}
    last = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP", "index": 0}
    whole = {**head, "candidates": [last], "usageMetadata": usage}
    first = {
        **head,
        "candidates": [{"content": {"role": "model", "parts": [{"text": " "}]}, "index": 0}],
        "usageMetadata": {"promptTokenCount": total, "totalTokenCount": total},
    }
    return whole, [first, whole]


def converse(c: Charge, request: Json) -> Reply:
    usage = {
        "inputTokens": c.fresh,
        "cacheReadInputTokens": c.read,
        "cacheWriteInputTokens": c.write,
        "outputTokens": c.out,
        "totalTokens": c.fresh + c.read + c.write + c.out,
    }
    block, events = {"text": "ok"}, [("contentBlockDelta", {"delta": {"text": "ok"}})]
    if c.tool:
        call = {"toolUseId": f"tooluse_{c.n}", "name": c.tool}
        block = {"toolUse": {**call, "input": ARGUMENTS[c.tool]}}
        events = [
            ("contentBlockStart", {"start": {"toolUse": call}}),
            ("contentBlockDelta", {"delta": {"toolUse": {"input": json.dumps(ARGUMENTS[c.tool])}}}),
        ]
    end = {"stopReason": "tool_use" if c.tool else "end_turn"}
    meta = {"usage": usage, "metrics": {"latencyMs": 1}}
    events = [
        (name, {**e, "contentBlockIndex": 0}) for name, e in [*events, ("contentBlockStop", {})]
    ]
    whole = {"output": {"message": {"role": "assistant", "content": [block]}}, **end, **meta}
    return whole, [
        ("messageStart", {"role": "assistant"}),
        *events,
        ("messageStop", end),
        ("metadata", meta),
    ]


def invoke(c: Charge, request: Json) -> Reply:
    """Bedrock passes Anthropic's reply on, and in a stream wraps each event in base64."""
    whole, events = messages(c, request)
    name = re.sub(r"^.*anthropic\.|-v\d:\d$", "", c.model)
    whole["model"] = events[0]["message"]["model"] = name
    encoded = (base64.b64encode(json.dumps(event).encode()).decode() for event in events)
    return whole, [("chunk", {"bytes": data}) for data in encoded]


def images(c: Charge, request: Json) -> Reply:
    c.usd = 0.04
    return {"created": 1, "data": [{"b64_json": ""}]}, []


def frame(event: str | Json | tuple[str, Json]) -> bytes:
    """Encodes a server-sent event, or a (name, payload) pair as a frame of AWS's event stream."""
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    if isinstance(event, dict):
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n".encode()
    pairs = {":event-type": event[0], ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(k)]) + k.encode() + struct.pack(">BH", 7, len(v)) + v.encode()
        for k, v in pairs.items()
    )
    payload = json.dumps(event[1]).encode()
    data = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    data += struct.pack(">I", binascii.crc32(data)) + headers + payload
    return data + struct.pack(">I", binascii.crc32(data))
