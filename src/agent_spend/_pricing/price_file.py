"""Reads the user's rates and discounts from the TOML file that AGENT_SPEND_PRICES names.

Each model's entry is parsed alone, so that a mistake in one leaves the others in force.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from agent_spend._base.guard import warn_once
from agent_spend._base.values import MAX_USD, NANOS_PER_USD, count
from agent_spend._model.record import Tokens

_MAX_BYTES = 1 << 20
_RELEASE = re.compile(r"(?:[-@]\d{8}|-\d{4}-\d\d-\d\d)?(?:\[\w+\])?$")  # a date, and `[1m]`
_HEADING = re.compile(
    r"""\[(?P<list>\[)?[ \t]*+(?P<model>"[^"]+"|'[^']+'|[^\s"'#]+?)"""
    r"(?P<table>\.long_context|\.tiers)?[ \t]*+\](?(list)\])\s*+(?:#.*)?"
)
_RATES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
_FALLBACKS = {"cache_read": "input", "cache_write_1h": "cache_write", "cache_write": "input"}
_OTHER_TIER_NAME = {"fast": "priority", "priority": "fast"}
_ANY_LENGTH = -1

Rates = dict[str, int]
"""Nanodollars per million tokens, by the names in `_RATES`. Those of the cache may be missing."""


class Entry(NamedTuple):
    """All the rates that the file gives for one model."""

    by_length: Mapping[int, Rates]
    """By the number of input tokens above which they apply, to the whole request."""
    tiers: Mapping[str, Fraction]
    web_search: int | None

    def is_long(self, length: int) -> bool:
        return any(_ANY_LENGTH < above < length for above in self.by_length)

    def price(self, model: str, tokens: Tokens, length: int) -> int:
        """Return nanodollars, at the rates for a request with `length` input tokens."""
        rates = self.by_length[max(above for above in self.by_length if above < length)]
        counts = tokens._asdict()
        counts.update(input=tokens.uncached, cache_write=tokens.cache_write - tokens.cache_write_1h)
        for key, fallback in _FALLBACKS.items():
            if counts[key] and key not in rates:
                message = "the price file has no %s for %r; using its %s rate"
                warn_once(("rate", model, key), message, key, model, fallback)
                counts[fallback] += counts[key]
        per_million: int = sum(rate * counts[key] for key, rate in rates.items())
        return (per_million + 500_000) // 10**6


class Terms(NamedTuple):
    """What the file says under one heading. Without rates, the discount is off the list price."""

    rates: Entry | None = None
    discount: float = 0
    broken: bool = False
    """The entry cannot be read. The user does not pay the list price, so that is only a guess."""


class PriceFile:
    def __init__(self, models: Mapping[str, Terms], mistakes: Sequence[str] = ()) -> None:
        self.models = {name.strip().lower(): terms for name, terms in models.items()}
        self.mistakes = mistakes
        """Each names the file, and the key or line."""
        self._patterns = sorted((n for n in self.models if "*" in n), key=len, reverse=True)
        self.terms_for = lru_cache(maxsize=1024)(self._terms_for)

    def _terms_for(self, model: str | None) -> Terms:
        """Find the model's exact name, else a shorter spelling, else the longest `*` pattern.

        One heading decides everything, so a general discount does not come off negotiated rates.
        """
        whole = (model or "").lower()
        short = whole.rpartition("/")[2]
        names = whole, _RELEASE.sub("", whole), short, _RELEASE.sub("", short)
        for name in names:
            if name in self.models:
                return self.models[name]
        for pattern in self._patterns:
            if any(fnmatchcase(name, pattern.replace("[", "[[]")) for name in names):
                return self.models[pattern]
        return Terms()


@cache
def configured() -> PriceFile:
    """Load the user's price file once, and warn of its mistakes."""
    if not (path := os.environ.get("AGENT_SPEND_PRICES", "").strip()):
        return PriceFile({})
    found = load(Path(os.path.expanduser(path)))  # noqa: PTH111 - this one never raises
    for mistake in found.mistakes:
        warn_once(("price file", mistake), "%s; until it is fixed, that is left out", mistake)
    return found


def load(path: Path) -> PriceFile:
    """Read a price file. This never raises: see `PriceFile.mistakes`."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError("it is larger than the limit of 1 MiB")
        text = data.decode("utf-8-sig")
    except (OSError, ValueError) as error:
        why = "it is not UTF-8; save it as UTF-8" if type(error) is UnicodeDecodeError else error
        return PriceFile({"*": Terms(broken=True)}, [f"price file {path}: {why}"])
    models, mistakes = {}, []

    @contextmanager
    def entry_for(model: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            mistakes.append(f"price file {path}: {error}")
            models[model] = Terms(broken=True)

    for heading, lines in _sections(text).items():
        with entry_for(heading):
            # Before any heading, one can write `name = { input = ... }`.
            for name, table in _parse(lines).items():
                with entry_for(model := heading or name):
                    models[model] = _terms(model, table)
    models.pop("", None)
    return PriceFile(models, mistakes)


def _sections(text: str) -> dict[str, dict[int, str]]:
    """Group the numbered lines by model. Those before the first heading are under "".

    Each heading's name is replaced by `model`, because TOML would split `gpt-5.5` at the dot and
    refuse `local/*`.
    """
    sections: dict[str, dict[int, str]] = {}
    model = ""
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        renamed = line
        if heading := _HEADING.fullmatch(line):
            model = heading["model"].strip("\"'")
            renamed = line[: heading.start("model")] + "model" + line[heading.end("model") :]
        elif line.startswith("["):  # a mistyped heading must not spoil the entry above it
            model = line.strip("[]\"' ")
        sections.setdefault(model, {})[number] = renamed
    return sections


def _parse(lines: Mapping[int, str]) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads("\n".join(lines.values()))
    except tomllib.TOMLDecodeError as error:
        what, _, where = str(error).rpartition(" (at ")
        index = int(found[1]) - 1 if (found := re.match(r"line (\d+)", where)) else -1
        raise ValueError(f"line {list(lines)[index]}: {what}") from None


def _terms(model: str, table: Any) -> Terms:
    if not isinstance(table, dict):
        raise ValueError(
            f'{model!r} must stand under a model\'s heading, such as ["acme-coder"] or ["*"]'
        )
    discount = _unquoted(table.get("discount", 0))
    # A 1 may be meant as 1%, and would make everything free.
    if type(discount) not in (int, float) or not 0 <= discount < 1:
        raise ValueError(
            f"[{model}] discount must be a number below 1, such as 0.15 for 15% off,"
            f" not {discount!r}"
        )
    return Terms(None if table.keys() == {"discount"} else _entry(model, table), discount)


def _entry(model: str, table: dict[str, Any]) -> Entry:
    short = _rates(model, table, "web_search", "long_context", "tiers", "discount")
    search = _nanodollars(model, table, "web_search") if "web_search" in table else None
    by_length = {_ANY_LENGTH: short, **_long_context(model, table.get("long_context", []), short)}
    if not isinstance(given := table.get("tiers", {}), dict):
        raise ValueError(f"[{model}] tiers must be multipliers, like tiers = {{ priority = 2 }}")
    tiers = {name.lower(): _number(f"{model}.tiers", given, name) for name in given}
    other_names = {_OTHER_TIER_NAME.get(name, name): factor for name, factor in tiers.items()}
    return Entry(by_length, other_names | tiers, search)


def _rates(heading: str, table: dict[str, Any], *other_keys: str) -> Rates:
    known = *_RATES, *other_keys
    for key in table.keys() - known:
        raise ValueError(f"[{heading}] has the key {key!r}; use {', '.join(known)}")
    rates = {key: _nanodollars(heading, table, key) for key in _RATES if key in table}
    if missing := [key for key in ("input", "output") if key not in table]:
        raise ValueError(f"[{heading}] lacks {' and '.join(missing)}")
    return rates


def _long_context(model: str, given: Any, short: Rates) -> dict[int, Rates]:
    """Read the long-context rates. A cache rate that is left out rises as the input rate does."""
    heading, found = f"{model}.long_context", {}
    for table in given if isinstance(given, list) else [given]:
        if not isinstance(table, dict) or (above := count(_unquoted(table.get("above")))) is None:
            raise ValueError(
                f"[{heading}] must say where it begins, like"
                " long_context = { above = 272_000, input = 10, output = 45 }"
            )
        if above in found:
            raise ValueError(f"[{heading}] has two tiers above {above}")
        long, base = _rates(heading, table, "above"), short["input"]
        found[above] = {key: it * long["input"] // base for key, it in short.items() if base} | long
    return found


def _nanodollars(heading: str, table: dict[str, Any], key: str) -> int:
    return round(_number(heading, table, key) * NANOS_PER_USD)


def _number(heading: str, table: dict[str, Any], key: str) -> Fraction:
    value = _unquoted(given := table[key])
    if type(value) not in (int, float) or not 0 <= value <= MAX_USD:
        raise ValueError(f"[{heading}] {key} must be a plain number such as 1.25, not {given!r}")
    return Fraction(str(value))


def _unquoted(value: Any) -> Any:
    """Read a number that was written in quotes. Anything else is returned as it is."""
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value
