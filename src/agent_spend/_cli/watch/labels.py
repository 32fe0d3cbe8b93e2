"""The labels of `watch`, whose values may be filled in from each turn."""

import getpass
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from agent_spend._base.labels import check_label
from agent_spend._contract.files import Turn

_FIELD = re.compile(r"\{([^{}]*)\}")


def _project(turn: Turn) -> str | None:
    return turn.cwd and re.split(r"[/\\]", turn.cwd.rstrip("/\\"))[-1]


def _user(_: Turn) -> str | None:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return None


_VALUES: dict[str, Callable[[Turn], str | None]] = {
    "project": _project,
    "branch": lambda turn: turn.branch,
    "user": _user,
}


def check(labels: Mapping[str, str]) -> None:
    """Raises `ValueError` for a field that is none of ours."""
    for name, value in labels.items():
        if unknown := [field for field in _FIELD.findall(value) if field not in _VALUES]:
            known = ", ".join(f"{{{field}}}" for field in _VALUES)
            raise ValueError(f"the label {name!r} has {'{' + unknown[0] + '}'!r}; use {known}")


def filled_in(labels: Mapping[str, str], turn: Turn) -> dict[str, str]:
    def value_of(field: re.Match[str]) -> str:
        return _VALUES[field[1]](turn) or "unknown"

    return {name: check_label(name, _FIELD.sub(value_of, it)) for name, it in labels.items()}
