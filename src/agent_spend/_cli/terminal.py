"""Prints text from outside so that it stays text."""

import os
import sys
import unicodedata


def printable(text: str) -> str:
    """Spell out escape codes, line breaks and invisible characters, as `\\x1b` or `\\n`."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1]
        for char in text
    )


def encodable(text: str) -> str:
    """Spell out the characters that standard output's encoding lacks."""
    encoding = sys.stdout.encoding
    return text.encode(encoding, "backslashreplace").decode(encoding)


def screen_width() -> int | None:
    """Return the terminal's width, or None for a pipe or a file."""
    import shutil  # it is slow to load, and the status line does not need it

    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def write(text: str, encoding: str | None = None) -> None:
    """Write to standard output. A reader that has left, as `head` does, is no error."""
    try:
        sys.stdout.buffer.write(text.encode(encoding or sys.stdout.encoding, "backslashreplace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes once more at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            sys.exit(f"agent-spend: cannot write the output: {error.strerror}")
