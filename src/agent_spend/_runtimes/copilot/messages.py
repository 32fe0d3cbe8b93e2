"""Reads the usage in Copilot's events, which are alike on stdout, in the SDK and in the journal."""

from collections import Counter
from typing import NamedTuple

from agent_spend.plugin import Tokens, Usage
from agent_spend.plugin.tools import Json, count, obj, request_key, text, time_ns, usd

_NANO_AIU_PER_USD = 10**11  # an AI credit is a billion nano-AIU, and one cent
OPENINGS = ("session.start", "session.resume")
"""Each begins a run, which is one process's use of a session."""
SUBAGENT_ENDS = ("subagent.completed", "subagent.failed")
TOKEN_FIELDS = ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens")


class CopilotEvent(NamedTuple):
    """Holds one line of the output or of the journal, or one event of the SDK."""

    type: str
    data: Json
    id: str | None
    agent: str | None
    """A subagent's id. None is the main agent."""
    at_ns: int

    @classmethod
    def of(cls, line: Json) -> "CopilotEvent":
        kind, at_ns = text(line.get("type")) or "", time_ns(line.get("timestamp"))
        ids = text(line.get("id")), text(line.get("agentId"))
        return cls(kind, obj(line.get("data")), *ids, at_ns)

    @property
    def message_id(self) -> str | None:
        """The id of a `user.message`. The SDK gives it to the sender, except on CLI 1.0.80."""
        return text(self.data.get("messageId")) or self.id

    @property
    def error_type(self) -> str | None:
        """The category of a `session.error`, never its text."""
        category = text(self.data.get("errorType"))
        return category if category and category.isidentifier() else None

    @property
    def snapshot(self) -> Json:
        """The details of a `session.usage_checkpoint` or a `session.shutdown`."""
        return obj(self.data.get("accountingSnapshot"))

    @property
    def total(self) -> int | None:
        """GitHub's charge for the whole session so far, in one of those two events."""
        return credits_of(self.data.get("totalNanoAiu"), self.snapshot.get("aiCreditsStatus"))

    @property
    def is_checkpoint(self) -> bool:
        return self.type == "session.usage_checkpoint" and self.total is not None

    @property
    def is_subtotal(self) -> bool:
        return self.total is not None and self.snapshot.get("aiCreditsStatus") == "partial"


class CopilotUsage(Usage, frozen=True, kw_only=True):
    """Holds a request whose cost is GitHub's credits. An event's `cost` is only a multiplier."""

    steps: int = 1
    """How many steps of an agent it stands for. A compaction or a side question is none."""
    is_subtotal: bool = False
    own_key: bool | None = None
    """Whether it went to the user's own provider instead of GitHub, if Copilot says."""
    agent: str | None = None
    """The subagent's id. Only `subagent.started` has its name."""

    @property
    def has_final_cost(self) -> bool:
        """Whether no checkpoint can change what it cost."""
        return self.cost_usd is not None or not self.in_session_total

    def outside_total(self) -> "CopilotUsage":
        """Mark a request as not GitHub's, unless it has credits after all."""
        return self.replace(in_session_total=self.cost_usd is not None)

    def with_name(self, subagent: str | None) -> "CopilotUsage":
        return self.replace(subagent=subagent or "subagent") if self.agent else self


class RequestIds:
    """Names the requests of one run, so that the SDK's events, the journal and the store agree.

    The provider's id will not do: the store has none, a compaction has none, and a gateway can
    repeat one. All three have the token counts, and the id of the event that opened the run.
    """

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._alike = Counter[tuple[int, int]]()

    def assign(self, request: CopilotUsage) -> CopilotUsage:
        """Give a request its id. Those with equal counts are numbered, in whatever order."""
        counts = request.input_tokens or 0, request.output_tokens or 0
        self._alike[counts] += 1
        key = request_key("copilot", self._run_id, *counts, self._alike[counts])
        return request.replace(request_id=key)


def credits_of(nano_aiu: object, status: object = None) -> int | None:
    """Return nanodollars. Copilot also writes 0 for unknown, so that counts only if complete."""
    if not isinstance(nano_aiu, int | float) or status == "unavailable":
        return None
    amount = usd(nano_aiu / _NANO_AIU_PER_USD) if 0 <= nano_aiu < 10**20 else None
    return amount if amount or status == "complete" else None


def tokens_of(*given: object) -> Tokens | None:
    """Check input, output, cache reads and cache writes. The input includes the last two."""
    values = [*given[:2], *(value or 0 for value in given[2:])]
    counts = [found for value in values if (found := count(value)) is not None]
    return Tokens(*counts) if len(counts) == len(values) and any(counts) else None


def request_in(event: CopilotEvent) -> CopilotUsage | None:
    data = event.data
    if event.type == "assistant.usage":
        return _request(event, data)
    if event.type == "session.usage_record":
        return _request(event, obj(data.get("usage")))
    if event.type == "session.compaction_complete":  # its request has no usage event
        used = obj(data.get("compactionTokensUsed"))
        if used or data.get("success") is True:
            is_sum = (count(used.get("requestCount")) or 1) > 1
            return _request(event, used).replace(steps=0, is_sum=is_sum)
    return None


def side_question_in(event: CopilotEvent) -> CopilotUsage | None:
    """Read the only trace of `/ask`. The other events of its type have an initiator."""
    data = event.data
    call, used = obj(data.get("modelCall")), obj(data.get("responseUsage"))
    is_question = call.get("initiator") is None and data.get("toolCount") == 0
    if event.type != "model.model_call_success" or not is_question:
        return None
    cache = obj(used.get("prompt_tokens_details"))
    counts = [used.get("prompt_tokens"), used.get("completion_tokens")]
    tokens = tokens_of(*counts, cache.get("cached_tokens"), cache.get("cache_creation_tokens"))
    return _request(event, data).replace(tokens=tokens, model=text(call.get("model")), steps=0)


def _request(event: CopilotEvent, used: Json) -> CopilotUsage:
    status, own_key = used.get("aiCreditsStatus"), used.get("isByok")
    cost = credits_of(obj(used.get("copilotUsage")).get("totalNanoAiu"), status)
    return CopilotUsage.of(
        tokens_of(*map(used.get, TOKEN_FIELDS)),
        cost,
        model=text(used.get("model")),
        at_ns=event.at_ns,
        agent=event.agent,
        is_subtotal=cost is not None and status == "partial",
        in_session_total=cost is not None or not (own_key is True or status == "unavailable"),
        own_key=own_key if isinstance(own_key, bool) else None,
    )
