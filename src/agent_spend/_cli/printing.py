"""Formats amounts and names for people, and writes them to standard output.

A name can come from anywhere, so it is escaped before a terminal or Markdown can act on it.
"""

import os
import re
import sys
import unicodedata

from agent_spend._base.values import NANOS_PER_USD, dollars
from agent_spend._model import budgets

NONE = "(none)"
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$]")


def money(nanos: int, decimals: int = 2) -> str:
    """Format nanodollars as dollars, with more decimals if the amount would round to zero."""
    while 0 < abs(nanos) * 10**decimals < NANOS_PER_USD:
        decimals += 1
    return f"{'-' * (nanos < 0)}${dollars(abs(nanos)):,.{decimals}f}"


def counted(count: int, thing: str) -> str:
    """Format a count with its noun, as in `1 send` and `2 sends`."""
    return f"{count:,} {thing}{'s' * (count != 1)}"


def sends_of(count: int, nanos: int) -> str:
    """Format sends with their exact cost, as in `2 sends of $0.125`."""
    return f"{counted(count, 'send')} of {budgets.money(nanos)}"


def display_name(value: str | None) -> str:
    """Format a name that may be missing or empty."""
    return NONE if value is None else value or '""'


def printable(text: str) -> str:
    """Escape control codes, line breaks and invisible characters, as `\\x1b` or `\\n`."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1]
        for char in text
    )


def encodable(text: str) -> str:
    """Escape the characters that standard output's encoding lacks."""
    encoding = sys.stdout.encoding
    return text.encode(encoding, "backslashreplace").decode(encoding)


def escape_markdown(text: str) -> str:
    """Escape Markdown, and also dollar signs, which GitHub takes for a formula."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def screen_width() -> int | None:
    """Return the terminal's width, or None for a pipe or a file."""
    import shutil  # it is slow to load, and the status line does not need it

    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def write(text: str, encoding: str | None = None) -> None:
    """Write to standard output. It is no error if the reader closes the pipe, as `head` does."""
    try:
        sys.stdout.buffer.write(text.encode(encoding or sys.stdout.encoding, "backslashreplace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes once more at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            sys.exit(f"agent-spend: cannot write the output: {error.strerror}")
