"""Drives the real Claude Agent SDK over an in-memory transport. No CLI runs."""

import asyncio
import json
import os
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from claude_agent_sdk import ClaudeSDKClient, Transport

Json = dict[str, Any]

MODEL = "claude-sonnet-4-5"
VERSION = "2.1.358"
USAGE = {"input_tokens": 12, "output_tokens": 1, "cache_read_input_tokens": 9000}


class Replay(Transport):
    """Answers each prompt with `messages` messages, whose result has the next running total.

    Like the CLI, it gives each request a new id, and writes a transcript in CLAUDE_CONFIG_DIR.
    """

    def __init__(self, messages: int, totals: Iterable[float]) -> None:
        self._session = str(uuid.uuid4())
        self._steps, self._requests = messages - 2, 0
        self._totals, self._total = iter(totals), 0.0
        self._inbox: asyncio.Queue[Json | None] = asyncio.Queue()

    async def connect(self) -> None:
        """There is nothing to start."""

    def is_ready(self) -> bool:
        return True

    async def write(self, data: str) -> None:
        self._inbox.put_nowait(json.loads(data))

    async def end_input(self) -> None:
        self._inbox.put_nowait(None)

    close = end_input

    async def read_messages(self) -> AsyncIterator[Json]:
        while line := await self._inbox.get():
            if line["type"] == "control_request":
                reply = {"subtype": "success", "request_id": line["request_id"], "response": {}}
                yield {"type": "control_response", "response": reply}
            else:
                for message in self._turn():
                    yield message

    def _turn(self) -> Iterator[Json]:
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        common = {"session_id": self._session, "timestamp": now}
        steps = [self._step(number) | common for number in range(self._steps)]
        self._save(steps, now)
        init = {"model": MODEL, "claude_code_version": VERSION}
        yield {"type": "system", "subtype": "init", **init, **common}
        yield from steps
        requests = (self._steps + 1) // 2
        self._requests += requests
        before, self._total = self._total, next(self._totals)
        yield {
            "type": "result",
            "subtype": "success",
            "is_error": False,
            "duration_ms": 1,
            "duration_api_ms": 1,
            "num_turns": 1,
            "result": "Done.",
            "total_cost_usd": self._total,
            "usage": {name: requests * tokens for name, tokens in USAGE.items()},
            "modelUsage": _by_model(self._total, self._requests),
            "model_usage_since_last_result": _by_model(self._total - before, requests),
            **common,
        }

    def _step(self, number: int) -> Json:
        """Replies that call a tool take turns with the tool's results."""
        call, unique = f"toolu_{number // 2}", os.urandom(11).hex()
        line = {"parent_tool_use_id": None, "uuid": unique}
        if number % 2:
            content = [{"type": "tool_result", "tool_use_id": call, "content": "ok"}]
            return line | {"type": "user", "message": {"role": "user", "content": content}}
        content = [{"type": "tool_use", "id": call, "name": "Bash", "input": {"command": "ls"}}]
        message = {"id": f"msg_01{unique}", "model": MODEL, "content": content, "usage": USAGE}
        return line | {"type": "assistant", "message": message, "request_id": f"req_{unique}"}

    def _save(self, steps: list[Json], now: str) -> None:
        """Add a turn to the transcript, where each reply also says why it stopped."""
        prompt = {"type": "user", "message": {"content": "Go on."}, "promptSource": "sdk"}
        common = {"sessionId": self._session, "version": VERSION, "timestamp": now}
        lines = [{"type": "queue-operation", "operation": "enqueue", **common}]
        for step in prompt, *steps:
            line = {"parentUuid": None, "type": step["type"], **common, "entrypoint": "sdk-py"}
            if step["type"] == "assistant":
                stop = "end_turn" if step is steps[-1] else "tool_use"
                message = step["message"] | {"stop_reason": stop}
                lines.append(line | {"message": message, "requestId": step["request_id"]})
            else:
                lines.append(line | step)
        folder = Path(os.environ["CLAUDE_CONFIG_DIR"], "projects", "-app")
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{self._session}.jsonl").open("a") as file:
            file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


class _Unfinished(Replay):
    def _turn(self) -> Iterator[Json]:
        return (message for message in super()._turn() if message["type"] != "result")

    def _save(self, steps: list[Json], now: str) -> None:
        """It has no transcript."""


def _by_model(usd: float, requests: int) -> Json:
    names = "inputTokens", "outputTokens", "cacheReadInputTokens"
    counts = {name: requests * tokens for name, tokens in zip(names, USAGE.values(), strict=True)}
    return {MODEL: {**counts, "cacheCreationInputTokens": 0, "costUSD": usd, "costBasis": "list"}}


async def send(client: ClaudeSDKClient) -> None:
    await client.query("Go on.")
    async for _ in client.receive_response():
        pass


async def session(messages: int, totals: list[float]) -> None:
    """One send for each running total."""
    async with ClaudeSDKClient(transport=Replay(messages, totals)) as client:
        for _ in totals:
            await send(client)


async def unfinished(requests: int) -> object:
    """Leave a send open after so many model requests. It stays open while the value is kept."""
    client = ClaudeSDKClient(transport=_Unfinished(2 * requests + 2, [0]))
    await client.connect()
    await client.query("Go on.")
    messages = client.receive_messages()
    for _ in range(2 * requests + 1):
        await anext(messages)
    return client, messages
