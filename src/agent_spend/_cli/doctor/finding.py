"""Defines the result of a check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "absent", "warning", "problem"]
    """A problem loses spend or keeps it from the chart. A warning may be as the user wants it."""
    subject: str
    text: str
    remedy: str | None = None


def ok(subject: str, text: str) -> Finding:
    return Finding("ok", subject, text)


def warning(subject: str, text: str, remedy: str) -> Finding:
    return Finding("warning", subject, text, remedy)


def problem(subject: str, text: str, remedy: str) -> Finding:
    return Finding("problem", subject, text, remedy)
