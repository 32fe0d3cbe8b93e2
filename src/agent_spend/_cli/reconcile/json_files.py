"""Reads saved replies of Anthropic's cost report and of OpenAI's costs API.

Both come in pages of buckets, each a day in UTC. Anthropic counts cents, and OpenAI dollars.
"""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from agent_spend._base.values import Json, obj, text
from agent_spend._cli.reconcile.bills import (
    ANTHROPIC,
    OPENAI,
    BadFile,
    Day,
    Line,
    Page,
    model_in,
    nanos,
)

_NOT_A_REPLY = "it is not a reply from Anthropic's /cost_report or OpenAI's /costs"
_VALUE = re.compile(r"\S")


def read(file: str, content: str) -> list[Page]:
    """Reads a file that has one reply, a list of replies, or one reply after another."""
    try:
        return [_page(file, obj(reply)) for reply in _replies(content)]
    except json.JSONDecodeError as error:
        raise BadFile(f"it is not JSON: {error}") from None
    except (LookupError, TypeError, ValueError, ArithmeticError, OSError, RecursionError):
        raise BadFile(_NOT_A_REPLY) from None


def _replies(content: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(parse_float=Decimal), 0
    while start := _VALUE.search(content, end):
        value, end = decoder.raw_decode(content, start.start())
        yield from value if isinstance(value, list) else [value]


def _page(file: str, reply: Json) -> Page:
    if error := reply.get("error"):
        raise BadFile(f"it is the provider's error: {obj(error).get('message', error)!s:.200}")
    return Page(file, list(map(_day, reply["data"])), reply["has_more"])


def _day(bucket: Json) -> Day:
    if "starting_at" in bucket:
        start, end = (datetime.fromisoformat(bucket[it]) for it in ("starting_at", "ending_at"))
        provider, lines = ANTHROPIC, map(_anthropic_line, bucket["results"])
    else:
        start, end = (datetime.fromtimestamp(bucket[it], UTC) for it in ("start_time", "end_time"))
        provider, lines = OPENAI, map(_openai_line, bucket["results"])
    midnight = datetime.combine(start.astimezone(UTC).date(), time.min, UTC)
    if start != midnight or end - start > timedelta(1):
        raise BadFile(f"the bucket from {start} is not a day in UTC; ask from a midnight, by 1d")
    return Day(provider, midnight.date(), tuple(lines))


def _anthropic_line(result: Json) -> Line:
    cents = Decimal(result["amount"])
    return Line(text(result.get("model")), nanos(cents / 100, text(result.get("currency"))))


def _openai_line(result: Json) -> Line:
    amount = obj(result["amount"])
    model = text(result.get("model")) or model_in(text(result.get("line_item")) or "")
    return Line(model, nanos(Decimal(amount.get("value") or 0), text(amount.get("currency"))))
