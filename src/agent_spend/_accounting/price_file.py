"""Reads the TOML file of private models and negotiated rates that AGENT_SPEND_PRICES names."""

import os
from collections.abc import Mapping
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from agent_spend._accounting.record import Tokens
from agent_spend._guard import warn_once
from agent_spend._wire import MAX_USD, NANOS_PER_USD

_MAX_BYTES = 1 << 20


class PriceFileError(ValueError):
    """The price file cannot be used. The message names the file, and the key or line."""


class Rates(NamedTuple):
    """Dollars per million tokens, and per web search."""

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal
    cache_write_1h: Decimal
    web_search: Decimal

    def price(self, tokens: Tokens) -> int:
        per_million = (
            tokens.uncached * self.input
            + tokens.output * self.output
            + tokens.cache_read * self.cache_read
            + (tokens.cache_write - tokens.cache_write_1h) * self.cache_write
            + tokens.cache_write_1h * self.cache_write_1h
        )
        return round((per_million / 10**6 + tokens.web_searches * self.web_search) * NANOS_PER_USD)


class PriceFile:
    def __init__(self, models: Mapping[str, Rates]) -> None:
        self.models = models
        self._patterns = sorted((name for name in models if "*" in name), key=len, reverse=True)

    def rates_for(self, model: str) -> Rates | None:
        """The entry of that name, else the longest `*` pattern that matches."""
        if model in self.models:
            return self.models[model]
        for pattern in self._patterns:
            if fnmatchcase(model, pattern.replace("[", "[[]")):
                return self.models[pattern]
        return None


@cache
def configured() -> PriceFile:
    """The user's prices. A file with an error is reported once and left out whole."""
    if path := os.environ.get("AGENT_SPEND_PRICES"):
        try:
            return load(Path(path).expanduser())
        except PriceFileError as error:
            warn_once("price file", "%s; using list prices", error)
    return PriceFile({})


def load(path: Path) -> PriceFile:
    import tomllib

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError("it is larger than the limit of 1 MiB")
        document = tomllib.loads(data.decode("utf-8-sig"), parse_float=Decimal)
        return PriceFile({name: _rates(name, entry) for name, entry in document.items()})
    except UnicodeDecodeError as error:
        raise PriceFileError(f"price file {path}: it is not UTF-8; save it as UTF-8") from error
    except (OSError, ValueError) as error:
        raise PriceFileError(f"price file {path}: {error}") from error


def _rates(model: str, entry: Any) -> Rates:
    if not isinstance(entry, dict):
        raise ValueError(f'{model!r} must stand under a model\'s heading, such as ["acme-coder"]')
    for key, value in entry.items():
        if isinstance(value, dict):
            raise ValueError(
                f"[{model}.{key}] is a nested table; a heading is the model's name alone, "
                'in quotes if it has a dot: ["gpt-5.5"]'
            )
        if key not in Rates._fields:
            raise ValueError(f"[{model}] has the key {key!r}; use {', '.join(Rates._fields)}")
        number = type(value) in (int, Decimal) and Decimal(value).is_finite()
        if not number or not 0 <= value <= MAX_USD:
            raise ValueError(f"[{model}] {key} must be a plain number such as 1.25, not {value!r}")
    if missing := [key for key in ("input", "output") if key not in entry]:
        raise ValueError(f"[{model}] lacks {' and '.join(missing)}")
    cache_write = entry.get("cache_write", entry["input"])
    defaults = {
        "cache_read": entry["input"],
        "cache_write": cache_write,
        "cache_write_1h": cache_write,
        "web_search": 0,
    }
    return Rates(**{key: Decimal(value) for key, value in (defaults | entry).items()})
