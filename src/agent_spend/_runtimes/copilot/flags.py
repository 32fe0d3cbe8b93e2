"""What a command line says of a run. It is only a hint, since a wrapper script can add to it."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agent_spend._contract.wrapped import own_command

_SHORT = re.compile(r"-s*([pirnC])=?(.*)", re.DOTALL)  # `-s` alone takes no value
_LONG = {"p": "--prompt", "i": "--interactive", "r": "--resume", "n": "--name", "C": "-C"}
_TAKE_TEXT = ("--prompt", "--interactive", "--name")
_RESUMING = ("--resume", "--continue", "--session-id", "--connect")
_SESSION_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Flags(NamedTuple):
    prints_events: bool
    prompt: str | None
    """That of a headless run."""
    resumes: bool
    session_id: str | None
    folder: str
    """Where the CLI goes before it does anything else."""
    config_dir: str | None


def flags_of(command: Sequence[str]) -> Flags:
    given = dict(_options((own_command(command, "copilot") or command)[1:]))
    # `--resume` also takes a session's name or the start of its id.
    named = given.get("--session-id") or given.get("--resume") or ""
    return Flags(
        prints_events=given.get("--output-format") == "json",
        prompt=given.get("--prompt"),
        resumes=any(flag in given for flag in _RESUMING),
        session_id=named if _SESSION_ID.fullmatch(named) else None,
        folder=given.get("-C") or "",
        config_dir=given.get("--config-dir"),
    )


def _options(args: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each by its long name, with the word after it if that can be its value."""
    rest = list(reversed(args))
    while rest:
        arg = rest.pop()
        short = _SHORT.fullmatch(arg)
        name, _, value = (_LONG[short[1]], "", short[2]) if short else arg.partition("=")
        if name.startswith("-"):
            takes_next = not value and rest and (name in _TAKE_TEXT or rest[-1][:1] != "-")
            yield name, rest.pop() if takes_next else value or None
