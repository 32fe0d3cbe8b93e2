"""Asks a chat stream for its usage, which OpenAI's format leaves out by default."""

import os
import re
from collections.abc import Mapping

import msgspec

from agent_spend.plugin.tools import guarded, warn_once

SETTING = "AGENT_SPEND_STREAM_USAGE"

_ACCEPTING_URL = re.compile(
    r"https://(?:(?:\w+\.)?api\.openai\.com/|generativelanguage\.googleapis\.com/"
    # Azure refuses the option in versions of its API from before September 2024.
    r"|[\w-]+\.(?:openai|cognitiveservices|services\.ai)\.azure\.com/openai/"
    r"(?:v1/|.*api-version=(?:2024-(?:09|1)|202[5-9]|20[3-9])))"
)


@guarded
def ask_for_usage(url: str, headers: Mapping[str, str], content: bytes) -> bytes | None:
    """Return the body with `include_usage` set, or None if it must stay as it is."""
    choice = os.environ.get(SETTING, "").strip(" \t\r\n\"'").lower()
    if choice not in ("always", "never", ""):
        warn_once(SETTING, "%s must be always or never, not %.40r; it is ignored", SETTING, choice)
    if choice == "never" or not (choice == "always" or _ACCEPTING_URL.match(url)):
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
        SETTING,
    )
