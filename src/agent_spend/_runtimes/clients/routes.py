"""Decides whether an HTTP request is a paid call to a model API, and to which one.

A path is often not enough, because `/sms/messages` ends like Anthropic's. So most paths also need a
provider's host, a model client's header, or a body that names a model.

It also changes a chat stream's request to ask for usage, which OpenAI's format omits by default.
"""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from agent_spend.plugin.tools import guarded, warn_once

OPENAI, ANTHROPIC, GEMINI, BEDROCK = "openai-api", "anthropic-api", "gemini-api", "bedrock-api"

_PATHS = {
    "chat": r"/chat/completions",
    "openai": r"/(?:responses(?:/compact)?|embeddings|completions)",
    "messages": r"/messages",
    "vertex": r"/publishers/\w+/models/(?!count-tokens)[^/]+:(?:streamR|r)awPredict",
    "gemini": r"/[^/]+:(?:streamG|g)enerateContent",
    "converse": r"/model/.+/converse(?:-stream)?",
    "invoke": r"/model/.+/invoke(?:-with-response-stream)?",
    # These cost money, but their replies have no usage that can be priced.
    "other_anthropic": r"/messages/batches",
    "other_openai": r"/(?:batches|videos|fine_tuning/jobs|realtime/calls|threads/(?:[^/]+/)?runs"
    r"|audio/(?:speech|transcriptions|translations)|images/(?:generations|edits|variations))",
    "other_gemini": r"/(?:interactions|cachedContents|batchPredictionJobs|[^/]+:(?:embedContent"
    r"|batchEmbedContents|asyncBatchEmbedContent|batchGenerateContent|predict(?:LongRunning)?))",
    "other_bedrock": r"/(?:model-invocation-job|async-invoke|retrieveAndGenerate(?:Stream)?|rerank"
    r"|agentAliases/.+/text)",
}
_PATH = re.compile("|".join(f"(?P<{kind}>{path})/?$" for kind, path in _PATHS.items()))
_RUNTIMES = {
    **dict.fromkeys(("chat", "openai", "other_openai"), OPENAI),
    **dict.fromkeys(("messages", "vertex", "other_anthropic"), ANTHROPIC),
    **dict.fromkeys(("gemini", "other_gemini"), GEMINI),
    **dict.fromkeys(("converse", "invoke", "other_bedrock"), BEDROCK),
}
_HOST = re.compile(
    r"https://(?:[\w-]+\.)*(?:api\.openai\.com|api\.anthropic\.com|openai\.azure\.com"
    r"|(?:generativelanguage|[\w-]*aiplatform)\.googleapis\.com|bedrock[\w.-]*\.amazonaws\.com)[:/]"
)
_CLIENT = re.compile(r"OpenAI\w*/|Anthropic\w*/|Agents/Python|litellm/|google-genai-sdk/")
_MODEL_IN_URL = re.compile(r"/model/(.+)/[\w-]+$|/models/([^/]+):\w+$")

_STREAM_USAGE = "AGENT_SPEND_STREAM_USAGE"
_ACCEPTS_INCLUDE_USAGE = re.compile(
    r"https://(?:(?:\w+\.)?api\.openai\.com/|generativelanguage\.googleapis\.com/"
    # Azure refuses the option in versions of its API from before September 2024.
    r"|[\w-]+\.(?:openai|cognitiveservices|services\.ai)\.azure\.com/openai/"
    r"(?:v1/|.*api-version=(?:2024-(?:09|1)|202[5-9]|20[3-9])))"
)


class _RequestFields(msgspec.Struct):
    """The few fields of a request that we read. The prompt is skipped."""

    model: str | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


class Route(NamedTuple):
    """Describes one call to a model API."""

    runtime: str
    url: str
    """It has no query, which can hold a key."""
    model: str | None
    has_price: bool = True
    is_streamed: bool = False
    omits_usage: bool = False
    """It is a chat stream that does not ask for its usage."""


_decode_body = msgspec.json.Decoder(_RequestFields).decode


@guarded
def find_route(url: str, headers: Mapping[str, Any], content: object) -> Route | None:
    """Return the route of a POST request, or None if the request is not for a model."""
    url = unquote(url.partition("?")[0])
    if (path := _PATH.search(url)) is None or (kind := path.lastgroup) is None:
        return None
    body = _read_body(content)
    if not _is_for_model(kind, url, headers, body):
        return None
    in_url = _MODEL_IN_URL.search(url)
    asks_usage = (body.stream_options or {}).get("include_usage")
    return Route(
        _RUNTIMES[kind],
        url,
        model=in_url[1] or in_url[2] if in_url else body.model,
        has_price=not kind.startswith("other"),
        is_streamed=bool(body.stream),
        omits_usage=url.endswith("/completions") and bool(body.stream) and not asks_usage,
    )


def _is_for_model(kind: str, url: str, headers: Mapping[str, Any], body: _RequestFields) -> bool:
    if kind in ("chat", "vertex", "gemini", "converse"):
        return True
    if kind == "messages":
        return "anthropic-version" in headers and body.model is not None
    return bool(
        (kind == "openai" and body.model)
        or _HOST.match(url)
        or _CLIENT.search(str(headers.get("user-agent")))
        or "/bedrock/aws4_request" in str(headers.get("authorization"))
    )


def _read_body(content: object) -> _RequestFields:
    """Read a JSON body, or the dictionary that will become one. An upload reads as empty."""
    try:
        if isinstance(content, bytes | bytearray | str):
            return _decode_body(content)
        return msgspec.convert(content, _RequestFields)
    except (msgspec.DecodeError, UnicodeError):
        return _RequestFields()


@guarded
def ask_for_usage(url: str, headers: Mapping[str, str], content: bytes) -> bytes | None:
    """Return the body with `include_usage` set, or None if it must stay as it is."""
    choice = os.environ.get(_STREAM_USAGE, "").strip(" \t\r\n\"'").lower()
    if choice not in ("always", "never", ""):
        message = "%s must be always or never, not %.40r; it is ignored"
        warn_once(_STREAM_USAGE, message, _STREAM_USAGE, choice)
    if choice == "never" or not (choice == "always" or _ACCEPTS_INCLUDE_USAGE.match(url)):
        return None
    body = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
    # AWS's signature covers the body, and Azure refuses the option beside `data_sources`.
    if headers.get("authorization", "").startswith("AWS4") or "data_sources" in body:
        return None
    options = msgspec.json.decode(body.get("stream_options") or b"null") or {}
    return msgspec.json.encode({**body, "stream_options": {**options, "include_usage": True}})


def warn_of_missing_usage() -> None:
    warn_once(
        "stream usage",
        "a chat stream had no usage, so its cost is unknown; if the server accepts"
        " stream_options.include_usage, pass that or set %s=always",
        _STREAM_USAGE,
    )
