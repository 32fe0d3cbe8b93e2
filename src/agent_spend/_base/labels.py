"""Checks the names and labels that users give, and reads them as they are typed."""

import re
from collections.abc import Mapping
from contextlib import suppress

from agent_spend._base.values import MAX_TEXT, text

SETTING = "AGENT_SPEND_LABELS"
UNKNOWN = "unknown"
FIELDS = ("{project}", "{branch}", "{user}")

_RESERVED = ("agent_spend.", "gen_ai.", "otel.", "error.")

# An env file, a Compose list or cmd.exe hands on the quotes that a shell would have taken off.
# The curly ones come with text that is pasted from a document.
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_OPENING = "".join(_QUOTES)
_QUOTED = "|".join(f"{left}[^{right}]*{right}" for left, right in _QUOTES.items())
# A value may hold spaces, so they end it only where another `name=` follows.
_END = rf"(?=[,\r\n]|;?\s*$|[\s;][{_OPENING}]?[\w.-]+[{_OPENING}]? *=)"
_ENTRY = rf"(?=[^\s,;])(?:(?:{_QUOTED}){_END}|[^=,;\r\n]*(?:=(?: *(?:{_QUOTED}))?.*?{_END})?)"


def check_name(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if text(value) is None:
        raise ValueError(f"{what} must be 1 to {MAX_TEXT} printable characters, not {value!r:.60}")
    return value


def check_label(key: str, value: object) -> str:
    """Return a label's value as it is exported. Values are often data, so any text is taken."""
    if check_name("a label's name", key).startswith(_RESERVED):
        raise ValueError(f"the label name {key!r} is reserved; choose one such as 'team'")
    if not isinstance(value, str | int | float):
        raise TypeError(f"the label {key!r} must be text or a number, not {type(value).__name__}")
    spelled = str(value).lower() if isinstance(value, bool) else str(value)
    return spelled[:MAX_TEXT].encode(errors="replace").decode()


def unquoted(typed: str) -> str:
    """Return the text without the white space and the one pair of quotes around it."""
    typed = typed.strip()
    closing = _QUOTES.get(typed[:1])
    if closing and typed.find(closing, 1) == len(typed) - 1:
        return typed[1:-1].strip()
    return typed


def typed_label(key: str, value: str) -> tuple[str, str]:
    """Read a label from a setting or a command line, where quotes are no part of it."""
    key, value = unquoted(key), unquoted(value)
    if key.startswith(tuple(_QUOTES)) or key.endswith(tuple(_QUOTES.values())):
        raise ValueError(f"the label name {key!r:.60} has a stray quote")
    if (closing := _QUOTES.get(value[:1])) and closing not in value[1:]:
        raise ValueError(f"the value {value!r:.60} has a quote that is not closed")
    return key, check_label(key, value)


def parse_label(pair: str) -> tuple[str, str]:
    key, equals, value = unquoted(pair).partition("=")
    if not equals:
        raise ValueError(f"{pair.strip()!r} is not a label; write it as name=value")
    return typed_label(key, value)


def parse_options(pairs: list[str]) -> dict[str, str]:
    """Read the values of a command's `--label`."""
    labels: dict[str, str] = {}
    for name, value in map(parse_label, pairs):
        if labels.setdefault(name, value) != value:
            raise ValueError(f"--label {name!r} is given twice, and a label has only one value")
    return labels


def read_labels(
    setting: str, folder: str | None = ".", branch: str | None = None
) -> tuple[dict[str, str], list[str]]:
    """Return the labels of `team=search,repo={project}`, and the mistake in each bad entry."""
    labels, mistakes = [], []
    for entry in re.findall(_ENTRY, unquoted(setting)):
        try:
            labels.append(parse_label(entry.rstrip("; ")))
        except ValueError as error:
            mistakes.append(str(error))
    return filled_in(dict(labels), folder, branch), mistakes


def filled_in(labels: Mapping[str, str], folder: str | None, branch: str | None) -> dict[str, str]:
    """Replace the `FIELDS` in the values. Without a `branch`, it takes the folder's own."""

    def value_of(field: re.Match[str]) -> str:
        from agent_spend._base.projects import checkout_of

        if field[0] == "{user}":
            return user_name()
        checkout = checkout_of(folder)
        return (checkout.name if field[0] == "{project}" else branch or checkout.branch) or UNKNOWN

    fields = "|".join(FIELDS)
    return {name: check_label(name, re.sub(fields, value_of, it)) for name, it in labels.items()}


def user_name() -> str:
    import getpass

    with suppress(KeyError, OSError, ImportError):  # a container's user may have no name
        return getpass.getuser()
    return UNKNOWN


def parse_labels(setting: str) -> dict[str, str]:
    """Read AGENT_SPEND_LABELS. A bad entry is left out, and the others still apply."""
    from agent_spend._base.guard import warn_once  # `run` starts its child before `logging` loads

    labels, mistakes = read_labels(setting)
    for mistake in mistakes:
        warn_once(("labels", mistake), "an entry of AGENT_SPEND_LABELS is ignored: %s", mistake)
    return labels
