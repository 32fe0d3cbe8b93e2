"""Reads the messages of both releases of OpenCode, and says what each step cost.

Times are in milliseconds, by OpenCode's clock.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from agent_spend._runtimes.opencode import NAME
from agent_spend.plugin import FREE, Ended, Report, SendInfo, Tokens, Unmetered, Usage
from agent_spend.plugin.tools import Json, count, items, obj, parse, quote, request_key, text, usd

ABORTED = "MessageAbortedError"
NS_PER_MS = 10**6
SHELL_COMMAND = "The following tool was executed by the user"
"""The text of the message that OpenCode 1 stores for a person's `!command`."""
STEP_TYPES_2 = ("assistant", "compaction")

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


class StepUsage(NamedTuple):
    """One model request that ran to its end. None stands for a malformed value."""

    cost: int | None
    tokens: Tokens | None

    @classmethod
    def of(cls, cost: object, *counts: object) -> "StepUsage":
        """Check a cost and OpenCode's five counts, which do not overlap."""
        if None in map(count, counts):
            return cls(usd(cost), None)
        fresh, output, reasoning, read, written = (count(number) or 0 for number in counts)
        return cls(usd(cost), Tokens(fresh + read + written, output + reasoning, read, written))

    @classmethod
    def read(cls, holder: Json) -> "StepUsage":
        tokens = obj(holder.get("tokens"))
        cached = map(obj(tokens.get("cache")).get, ("read", "write"))
        uncached = map(tokens.get, ("input", "output", "reasoning"))
        return cls.of(holder.get("cost"), *uncached, *cached)

    @property
    def was_paid(self) -> bool:
        return bool(self.cost) or any(self.tokens or ())


@dataclass(slots=True)
class Step:
    """One assistant message: a model request, or several if OpenCode tried again."""

    id: str
    session_id: str
    created: int
    completed: int | None = None
    model: str | None = None
    provider: str | None = None
    error: str | None = None
    subagent: str | None = None
    starts: int = 0
    """How many requests began."""
    requests: list[StepUsage] = field(default_factory=list)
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
    kind: Literal["step", "prompt", "damaged"] = "step"
    """OpenCode 2's `/compact` is its own prompt."""

    @classmethod
    def damaged(cls, key: object, session_id: str, at: int) -> "Step":
        """Stand in for a message that cannot be read, and may have been a step."""
        return cls(str(key), session_id, at, at, kind="damaged")

    @property
    def has_begun(self) -> bool:
        """Whether it has asked a model. A shell command that a person types never does."""
        return bool(self.starts or self.requests or self.error) or self.kind == "damaged"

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
            self.requests.append(StepUsage.read(part))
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
        if self.kind == "damaged":
            yield Unmetered("invalid")
        elif self.cut:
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


class Boundary(NamedTuple):
    """A message that begins or ends work. OpenCode writes `automatic` prompts when it compacts."""

    id: str
    session_id: str
    created: int
    kind: Literal["prompt", "automatic", "idle"]
    error: str | None = None


Message = Step | Boundary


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


def read_message_1(session_id: str, message: Json) -> Message | None:
    """Read the `info` and `parts` of a message of OpenCode 1. Return None if it is malformed."""
    info, parts = obj(message.get("info")), map(obj, items(message.get("parts")))
    key, created = text(info.get("id")), time_of(info)
    if key is None or created is None or info.get("role") not in ("user", "assistant"):
        return None
    if info["role"] == "user":
        is_automatic = any(map(_is_automatic, parts))
        return Boundary(key, session_id, created, "automatic" if is_automatic else "prompt")
    step = Step(key, session_id, created, time_of(info, "completed"))
    step.model, step.provider = text(info.get("modelID")), text(info.get("providerID"))
    step.error, step.subagent = error_name(info.get("error")), text(info.get("agent"))
    step.is_last = step.error is not None or is_answer(info.get("finish"))
    step.is_summary = info.get("summary") is True
    for part in parts:
        step.add_part(part)
    if not step.requests and (summed := StepUsage.read(info)) != (0, Tokens()):
        step.requests.append(summed)
    return step


def _is_automatic(part: Json) -> bool:
    compacts = part.get("type") == "compaction" and part.get("auto")
    shell = part.get("synthetic") and part.get("text") == SHELL_COMMAND
    return bool(compacts or shell or obj(part.get("metadata")).get("compaction_continue"))


def read_message_2(session_id: str, row: Sequence[Any], start: int) -> Message | None:
    """Read a row of OpenCode 2 from `start` on. Return None if it is of no use to us."""
    key, kind, created, updated, raw = row
    if (data := parse(raw or b"")) is None or not (text(key) and millis(created)):
        return Step.damaged(key, session_id, millis(created) or start)
    error, has_usage = error_name(data.get("error")), "cost" in data or "tokens" in data
    if kind in ("user", "idle"):
        error = ABORTED if data.get("outcome") == "interrupted" else error
        return Boundary(key, session_id, created, "idle" if kind == "idle" else "prompt", error)
    if kind not in STEP_TYPES_2 and not has_usage:
        return None
    step = Step(key, session_id, created, time_of(data, "completed"), error=error)
    if kind != "assistant":  # it gives no time for its end, and sums its attempts
        step.completed = None if data.get("status") == "running" else millis(updated)
        step.is_sum, step.kind = True, "prompt" if data.get("reason") == "manual" else "step"
    model, step.subagent = obj(data.get("model")), text(data.get("agent"))
    step.model, step.provider = text(model.get("id")), text(model.get("providerID"))
    step.tier = text(obj(data.get("native")).get("serviceTier"))
    step.starts = int(error is None or "streamed" in obj(data.get("time")))  # else refused
    step.requests = [StepUsage.read(data)] if has_usage else []
    calls = (it for it in map(obj, items(data.get("content"))) if it.get("name") == "subagent")
    results = (obj(obj(call.get("state")).get("metadata")) for call in calls)
    step.detaches = any(result.get("status") == "running" for result in results)
    return step
