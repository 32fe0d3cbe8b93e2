"""Reads OpenCode's assistant messages into steps, and says what each step cost."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from agent_spend._runtimes.opencode import NAME
from agent_spend.plugin import FREE, Ended, Report, SendInfo, Tokens, Unmetered, Usage
from agent_spend.plugin.tools import Json, count, items, obj, quote, request_key, text, usd

ABORTED = "MessageAbortedError"
NS_PER_MS = 10**6

# After one of these errors of a tool, OpenCode 1 waits for the next prompt.
_DECLINED = (
    "The user rejected permission to use this specific tool call.",
    "The user dismissed this question",
)
# OpenCode's ids, where the GenAI conventions have another name.
_PROVIDERS = {
    "amazon-bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gemini",
    "google-vertex": "gcp.vertex_ai",
    "google-vertex-anthropic": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_FAST_TIERS = {"openai": "priority", "anthropic": "fast"}
_THEIR_LONG_INPUT, _LONG_INPUT = 200_000, 272_000


class Request(NamedTuple):
    """One model request that ran to its end. None stands for a malformed value."""

    cost: int | None
    tokens: Tokens | None

    @classmethod
    def read(cls, holder: Json) -> "Request":
        """Read `cost` and `tokens`. OpenCode's five counts do not overlap."""
        usage, cost = obj(holder.get("tokens")), usd(holder.get("cost"))
        given = [*map(usage.get, ("input", "output", "reasoning"))]
        given += map(obj(usage.get("cache")).get, ("read", "write"))
        if None in map(count, given):
            return cls(cost, None)
        fresh, output, reasoning, read, written = (count(number) or 0 for number in given)
        return cls(cost, Tokens(fresh + read + written, output + reasoning, read, written))

    @property
    def was_paid(self) -> bool:
        return bool(self.cost) or any(self.tokens or ())


@dataclass(slots=True)
class Step:
    """One assistant message: a model request, or several if OpenCode tried again."""

    id: str
    session_id: str
    model: str | None = None
    provider: str | None = None
    created: int = 0
    """In milliseconds, by OpenCode's clock, as is `completed`."""
    completed: int | None = None
    error: str | None = None
    subagent: str | None = None
    starts: int = 0
    """How many requests began."""
    requests: list[Request] = field(default_factory=list)
    detaches: bool = False
    """It started a subagent in the background, which may run for longer than the turn."""
    stored: bool = True
    """False if it is known only from the CLI's output, which leaves out the model."""
    tier: str | None = None
    """The service tier that the provider says it used. Only OpenCode 2 keeps it."""
    is_sum: bool = False
    is_last: bool = False
    """OpenCode 1 stops after it, unless it is a summary that OpenCode itself asked for."""
    is_summary: bool = False

    @property
    def cut(self) -> bool:
        """Whether a request began, and OpenCode never recorded its usage."""
        stopped = self.completed is None or self.error == ABORTED
        return self.starts > len(self.requests) or (stopped and not self.requests)

    @property
    def paid_at(self) -> int:
        return self.completed or self.created

    @property
    def info(self) -> SendInfo:
        provider = _PROVIDERS.get(self.provider or "", self.provider)
        return SendInfo(model=self.model, provider=provider)

    def add_part(self, part: Json) -> None:
        state = obj(part.get("state"))
        if part.get("type") == "step-start":
            self.starts += 1
        elif part.get("type") == "step-finish":
            self.requests.append(Request.read(part))
        elif state.get("error") in _DECLINED:
            self.is_last = True
        elif part.get("tool") == "task":
            self.detaches |= obj(state.get("metadata")).get("background") is True

    def usages(self) -> Iterator[Usage]:
        """Yield the paid requests. OpenCode makes a message's id, so no gateway can repeat it."""
        for number, request in enumerate(self.requests):
            if request.was_paid:
                usage = Usage.of(
                    request.tokens,
                    request.cost,
                    request_id=request_key(NAME, self.session_id, self.id, number),
                    at_ns=self.paid_at * NS_PER_MS,
                    model=self.model,
                    provider=self.info.provider,
                    subagent=self.subagent,
                    is_final=self.stored,
                    is_sum=self.is_sum,
                )
                yield self._priced(usage)

    def gaps(self) -> Iterator[Report]:
        """Yield what its cost lacks. Ask only when it is over, as it looks cut until then."""
        for request in self.requests:
            if not request.was_paid:
                yield Unmetered("invalid" if request.tokens is None else "no_usage")
        if self.cut:
            yield Unmetered("cut_request")
        elif not self.requests:  # the provider refused it, or it only holds a subagent
            yield FREE

    def _priced(self, theirs: Usage) -> Usage:
        """Keep OpenCode's price, unless it has none or is known to differ from the provider's."""
        model, asked = self.model, None
        if model and model.endswith("-fast") and (asked := _FAST_TIERS.get(self.provider or "")):
            model = model.removesuffix("-fast")  # OpenCode lists this tier as a model of its own
        used = None if self.tier in ("auto", "default", "standard") else self.tier or asked
        ours = theirs.replace(model=model, cost=None, cost_source="estimated", service_tier=used)
        if not theirs.cost:
            return ours
        if self.provider == "github-copilot":  # OpenCode passes on what GitHub billed
            return theirs
        if (tokens := theirs.tokens) and (used != asked or self._may_be_wrong(tokens.input, used)):
            listed = quote(ours, "openai")
            if (listed.unpriced or listed.guessed) and used == asked:
                return theirs.replace(cost_source="estimated")
            if listed.unpriced or listed.cost != theirs.cost:
                return ours
        return theirs.replace(cost_source="listed")

    def _may_be_wrong(self, length: int, tier: str | None) -> bool:
        """Say whether OpenCode 1 is known to misprice such a request.

        It starts OpenAI's long-context rate too early, and has none for a fast tier. It also sends
        a Bedrock id without a region to the regional profile, at the global price.
        """
        if self.provider == "amazon-bedrock":
            return (self.model or "").startswith("anthropic.")
        is_long = self.provider in ("openai", None) and length > _THEIR_LONG_INPUT
        return is_long and not self.is_sum and (length <= _LONG_INPUT or tier is not None)


def millis(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 2**63 // NS_PER_MS else None


def time_of(holder: Json, name: str = "created") -> int | None:
    return millis(obj(holder.get("time")).get(name))


def error_name(error: object) -> str | None:
    """Return an error's class. Its message is never kept, because it can quote the prompt."""
    if error is None:
        return None
    name = text(obj(error).get("name") or obj(error).get("type")) or ""
    if name == "aborted":  # OpenCode 2's word
        return ABORTED
    return name if re.fullmatch(r"[A-Za-z_][\w.-]{0,63}", name) else "UnknownError"


def ended_by(error: str | None, at_ns: int) -> Ended:
    """Return the end of a turn that stopped with this error, or with none."""
    if error == ABORTED:
        return Ended("cancelled", None, at_ns)
    return Ended("failed" if error else "passed", error, at_ns)


def is_answer(finish: object) -> bool:
    """Say whether a request that finished for this reason was the last of its turn."""
    return finish not in (None, "tool-calls", "unknown")


def read_step_1(session_id: str, info: Json, parts: Iterable[object]) -> Step | None:
    """Read a message of OpenCode 1. Return None for a user's message, and for a malformed one."""
    message_id, created = text(info.get("id")), time_of(info)
    if info.get("role") != "assistant" or message_id is None or created is None:
        return None
    step = Step(message_id, session_id, text(info.get("modelID")), text(info.get("providerID")))
    step.created, step.completed = created, time_of(info, "completed")
    step.error, step.subagent = error_name(info.get("error")), text(info.get("agent"))
    step.is_last = step.error is not None or is_answer(info.get("finish"))
    step.is_summary = info.get("summary") is True
    for part in parts:
        step.add_part(obj(part))
    if not step.requests and (summed := Request.read(info)) != (0, Tokens()):
        step.requests.append(summed)
    return step


def read_step_2(session_id: str, row_id: str, created: int, data: Json) -> Step:
    """Read a row of OpenCode 2, which holds a whole step."""
    model = obj(data.get("model"))
    step = Step(row_id, session_id, text(model.get("id")), text(model.get("providerID")), created)
    step.completed, step.error = time_of(data, "completed"), error_name(data.get("error"))
    step.subagent = text(data.get("agent"))
    step.tier = text(obj(data.get("native")).get("serviceTier"))
    step.starts = int(step.error is None or "streamed" in obj(data.get("time")))  # else refused
    if "cost" in data or "tokens" in data:
        step.requests.append(Request.read(data))
    calls = (obj(part) for part in items(data.get("content")))
    states = (obj(call.get("state")) for call in calls if call.get("name") == "subagent")
    step.detaches = any(obj(state.get("metadata")).get("status") == "running" for state in states)
    return step
