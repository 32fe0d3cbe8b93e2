"""The model requests that the stream has shown since the last result."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agent_spend._accounting.record import Tokens
from agent_spend._runtimes.claude import wire
from agent_spend._wire import Json, obj, text

MAX_REQUESTS = 20_000


class Request(NamedTuple):
    """As it came. It is checked only if needed, and a result usually makes it needless."""

    model: object
    usage: object


def checked(requests: Iterable[Request]) -> Iterator[tuple[str, Tokens, str | None]]:
    """Each request's model, tokens and price tier."""
    for request in requests:
        model, tokens = text(request.model), wire.api_tokens(request.usage)
        if model and tokens and any(tokens):
            yield model, tokens, "fast" if obj(request.usage).get("speed") == "fast" else None


class Requests:
    """An `assistant` line has its request's exact input, but a placeholder for its output."""

    def __init__(self) -> None:
        self.seen: dict[str, tuple[object, object]] = {}
        self.streaming: dict[object, str | None] = {}
        """The request that may still be under way, by subagent; None is the main loop."""
        self.last_reply: object = None
        """The CLI's timestamp on its latest `assistant` line."""

    def reply(self, line: Json) -> None:
        """This runs for most lines of a stream, so it does as little as it can."""
        self.last_reply = line.get("timestamp")
        try:
            message = line["message"]
            name = message["id"]
            if name not in self.seen and len(self.seen) < MAX_REQUESTS:
                self.streaming[line.get("parent_tool_use_id")] = name
                self.seen[name] = message["model"], message["usage"]
        except (KeyError, TypeError):
            pass

    def final_usage(self, agent: str | None, usage: Json) -> None:
        """From a `message_delta`, which only `--include-partial-messages` prints."""
        if (name := self.streaming.pop(agent, None)) is not None and name in self.seen:
            model, first = self.seen[name]
            self.seen[name] = model, obj(first) | {k: v for k, v in usage.items() if v is not None}

    def completed(self) -> dict[str, Request]:
        cut = set(self.streaming.values())
        return {name: Request(*seen) for name, seen in self.seen.items() if name not in cut}

    def all(self) -> list[Request]:
        return [Request(*seen) for seen in self.seen.values()]
