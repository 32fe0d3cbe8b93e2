"""Defines the lines that Claude Code prints and stores, and turns its replies into requests.

A line that does not fit its type is skipped. So a field that tools fill in, or that does not
affect a cost, has the type `Any`.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Struct, field, structs

from agent_spend.plugin import Tokens, Usage
from agent_spend.plugin.tools import text, time_ns

Count = Annotated[int, msgspec.Meta(ge=0, le=10**10)]
Known = dict[object, Usage]
"""The replies that have been read, by the ids that their lines give."""

MESSAGES = ("user", "assistant", "system", "attachment")
BEDROCK, VERTEX = "aws.bedrock", "gcp.vertex_ai"

_ANTHROPIC_ID = re.compile(r"msg_(?:[a-z]+_)?01[0-9A-Za-z]{22}")
_OWN_ITERATIONS = ("message", "fallback_message")
_CONTEXT = re.compile(r"\[\w+\]$")  # as in `claude-sonnet-4-6[1m]`
_DECORATION = re.compile(r".*(anthropic\.|/)|([-@]20\d\d-?\d\d-?\d\d)?(-v\d(:\d)?)?(\[\w+\])?$")


class _Details(Struct, gc=False):
    ephemeral_1h_input_tokens: Count | None = None
    web_search_requests: Count | None = None


class ApiUsage(Struct, gc=False):
    """The `usage` of a reply, of one of its iterations, or of a result."""

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_creation: _Details | None = None
    server_tool_use: _Details | None = None
    service_tier: Any = None
    speed: Any = None
    inference_geo: Any = None
    iterations: "list[ApiUsage] | None" = None
    type: Any = None
    model: Any = None

    @property
    def tokens(self) -> Tokens | None:
        if self.input_tokens is None:
            return None
        hour = self.cache_creation and self.cache_creation.ephemeral_1h_input_tokens
        searches = self.server_tool_use and self.server_tool_use.web_search_requests
        return _tokens(self, hour or 0, searches or 0)


class ModelUsage(Struct, rename="camel", gc=False):
    """One model's entry in a running total."""

    input_tokens: Count = 0
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    hour: Count | None = field(default=None, name="cacheCreationEphemeral1hInputTokens")
    web_search_requests: Count | None = None
    cost_usd: Any = field(default=None, name="costUSD")
    cost_basis: Any = None

    @property
    def tokens(self) -> Tokens:
        return _tokens(self, self.hour or 0, self.web_search_requests or 0)


def _tokens(usage: ApiUsage | ModelUsage, hour: int, searches: int) -> Tokens:
    """Convert Anthropic's counts, whose input leaves the cache out."""
    read, write = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    whole = (usage.input_tokens or 0) + read + write
    return Tokens(whole, usage.output_tokens or 0, read, write, min(hour, write), searches)


class _Block(Struct, gc=False):
    text: Any = None


class _Message(Struct, frozen=True, gc=False):
    id: Any = None
    model: Any = None
    stop_reason: Any = None
    usage: ApiUsage | None = None
    content: str | list[_Block | str] | None = None


class Extra(Struct, rename="camel", frozen=True, gc=False):
    """The fields that matter in a line's attachment, tool result or other small objects."""

    type: Any = None
    kind: Any = None
    timestamp: Any = None
    trigger: Any = None
    duration_ms: Any = None
    agent_id: Any = None
    status: Any = None
    usage: Any = None
    source: Any = None
    sent: Any = None
    came: Any = None


class Line(Struct, rename="camel", gc=False):
    """A line of a transcript, or an `assistant` line of the stream."""

    type: Any = None
    subtype: Any = None
    uuid: str | None = None
    parent_uuid: Any = None
    timestamp: Any = None
    session_id: Any = None
    version: Any = None
    entrypoint: Any = None
    cwd: Any = None
    git_branch: Any = None
    message: _Message = _Message()
    # Replies
    request_id: Any = None
    streamed_request_id: Any = field(default=None, name="request_id")
    requested_model: Any = None
    is_api_error_message: Any = None
    is_sidechain: Any = None
    attribution_agent: Any = None
    parent_tool_use_id: Any = field(default=None, name="parent_tool_use_id")
    subagent_type: Any = field(default=None, name="subagent_type")
    # Prompts
    prompt_id: str | None = None
    prompt_source: Any = None
    is_meta: Any = None
    is_compact_summary: Any = None
    origin: Extra | str | None = None
    # Signs of a copy
    forked_from: Any = None
    request_session_id: Any = None
    turn_prompt_id: Any = None
    session_kind: Any = None
    snapshot: Extra | None = None
    message_id: Any = None
    # Other kinds of line
    attachment: Extra = Extra()
    tool_use_result: Extra | list[Extra | str] | str | float | bool | None = None
    compact_metadata: Extra = Extra()
    operation: Any = None
    content: Any = None
    credential: Any = None
    total_cost_usd: Any = field(default=None, name="totalCostUSD")
    model_usage: Any = None
    has_unknown_model_cost: Any = None
    start_time: Any = None
    total_duration: Any = None
    at_ns: int = 0

    def __post_init__(self) -> None:
        self.at_ns = 0 if self.timestamp is None else time_ns(self.timestamp)

    @property
    def text(self) -> str | None:
        """The first text of a `user` line. A tool's result has none."""
        content: Any = self.message.content
        if isinstance(content, list) and content:
            content = getattr(content[0], "text", None)
        return content if isinstance(content, str) else None

    @property
    def is_interrupt(self) -> bool:
        said = self.text or ""
        return self.prompt_source is None and said.startswith("[Request interrupted by user")


class Replies:
    """Turns one agent's `assistant` lines into requests.

    A reply has a line for each content block. Without a `stop_reason` its output count is a
    placeholder. That is so on every line of the stream, and on many lines of older transcripts.
    """

    def __init__(self, known: Known | None = None) -> None:
        """A stream and a transcript that share `known` agree on a reply whose input has grown."""
        self.unfinished: Usage | None = None
        self._known = {} if known is None else known
        self._latest: tuple[str, Line, str | None] | None = None
        self._repeat: object = None

    def read(self, session_id: str, line: Line, asked: str | None = None) -> list[Usage]:
        """Return the requests on a line. `asked` is the model that the session was asked to use."""
        reply = line.message
        repeat = reply.id, line.request_id, line.streamed_request_id, reply.stop_reason, reply.usage
        if repeat == self._repeat or reply.usage is None:
            return []
        if found := self._requests(session_id, line, asked, reply.usage, bool(reply.stop_reason)):
            self._repeat, self._latest = repeat, (session_id, line, asked)
            self.unfinished = None if found[0].is_final else found[0]
        return found

    def finish(self, final: ApiUsage | None = None) -> list[Usage]:
        """End the latest reply. Return it if it was unfinished, or if its `final` usage is new."""
        request, self.unfinished = self.unfinished, None
        if final is None or self._latest is None:
            return [request] if request else []
        given = {name: it for name, it in structs.asdict(final).items() if it is not None}
        usage = structs.replace(self._latest[1].message.usage or final, **given)
        return self._requests(*self._latest, usage, is_final=True)

    def forget(self, prompt_ns: int) -> None:
        """Forget the replies before a prompt. A later one that looks the same is new."""
        self.unfinished = self._repeat = None
        for reply in [it for it, request in self._known.items() if 0 < request.at_ns < prompt_ns]:
            del self._known[reply]

    def _requests(
        self, session_id: str, line: Line, asked: str | None, usage: ApiUsage, is_final: bool
    ) -> list[Usage]:
        model = text(line.message.model)
        if model is None or model == "<synthetic>":  # the CLI's own notice
            return []
        agent = None
        if line.parent_tool_use_id or line.is_sidechain:
            agent = text(line.subagent_type or line.attribution_agent) or "subagent"
        model = name_to_price(model, text(line.requested_model) or asked)
        if not (parts := iterations(usage, model, agent)):
            return []
        reply_id, size = text(line.message.id), parts[0][1].input
        reply = reply_id, text(line.request_id or line.streamed_request_id) or size
        known = self._known.get(reply)
        if known and known.is_final and is_final and known.input_tokens != size:
            known = None  # a gateway repeats both ids
        at_ns = (known and known.at_ns) or line.at_ns
        # A copy of a reply keeps its id, its counts and its time, but not its session or request
        # id. A gateway may repeat an id, so the time is added unless the id is Anthropic's own.
        apart = f"/{at_ns // 10**6 or session_id}"
        if _ANTHROPIC_ID.fullmatch(reply_id or ""):
            apart = ""
        found = []
        for suffix, tokens, fields in parts:
            key = f"claude/{reply_id}/{tokens.input}{apart}{suffix}"
            if known and not suffix:
                key = known.request_id or key
            found.append(Usage.of(tokens, request_id=key, at_ns=at_ns, is_final=is_final, **fields))
        if size and (is_final or not known):
            self._known[reply] = found[0]
        return found


def iterations(
    usage: ApiUsage, model: str | None, agent: str | None
) -> list[tuple[str, Tokens, dict[str, Any]]]:
    """Split a request into the parts that are priced apart, the main one first.

    Each has a suffix for its id, its tokens and other fields of `Usage`. The outer counts leave out
    the iterations of an advisor and of a compaction.
    """
    if (whole := usage.tokens) is None:
        return []
    tier = "fast" if usage.speed == "fast" else usage.service_tier
    fields = {
        "model": model,
        "subagent": agent,
        "service_tier": None if tier == "standard" else text(tier),
        "regional": usage.inference_geo == "us",
    }
    own, others = [], []
    for number, step in enumerate(usage.iterations or ()):
        kind, tokens = text(step.type), step.tokens
        if kind and tokens and tokens.input and tokens.output:  # one that was declined is free
            named = fields | {"model": name_to_price(text(step.model) or model or "", model)}
            if kind in _OWN_ITERATIONS:
                own.append((f"/{number}", tokens, named))
            else:
                named |= {"subagent": kind.removesuffix("_message"), "service_tier": None}
                others.append((f"/{number}", tokens, named))
    if len(own) > 1:
        whole = own[-1][1]._replace(web_searches=whole.web_searches)
    return [("", whole, fields), *own[:-1], *others]


# A model has several names: the one that was asked for, a cloud's id, and the one in its replies.


def is_foreign(model: str) -> bool:
    """Return whether it is another vendor's model, behind a gateway."""
    return "claude" not in model and not model.startswith("arn:")


def cloud_of(model: str) -> str | None:
    if "anthropic.claude" in model or model.startswith("arn:"):
        return BEDROCK
    return VERTEX if "@20" in model else None


def without_context(model: str) -> str:
    return _CONTEXT.sub("", model)


@lru_cache(256)
def family(model: str) -> str:
    return _DECORATION.sub("", model)


def name_to_price(replied: str, asked: str | None) -> str:
    """Prefer a cloud's id, which shows the region, to the reply's name for the same model."""
    if asked and cloud_of(asked) and family(asked) == family(replied):
        return without_context(asked)
    return replied


def among(model: str | None, names: Collection[str]) -> str | None:
    """Return which of a total's names is this model's."""
    if model is None or model in names:
        return model
    return next((name for name in names if family(name) == family(model)), None)
