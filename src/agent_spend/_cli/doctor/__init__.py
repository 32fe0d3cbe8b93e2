"""`agent-spend doctor`: answers "why is my chart empty?", and suggests fixes."""

import argparse
import json
import logging
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from importlib import import_module

from agent_spend._cli.doctor.finding import Finding, counted, problem, warning
from agent_spend._cli.terminal import printable, write

_CHECKS = ("sdks", "ledger", "export", "settings", "span_settings")
_MARGIN = 19


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="agent-spend doctor",
        description="Check the SDKs, the ledger, the OTLP endpoint and the prices. Run it with the"
        " Python and the variables of the program that you meter. It starts no agent and records"
        " no spend.",
        epilog="The exit status is 1 if there is a problem, and 0 if there are warnings at most.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    show = _as_json if parser.parse_args(argv).json else _as_text
    levels = show(finding for name in _CHECKS for finding in _run(name))
    return 1 if levels["problem"] else 0


def _as_text(findings: Iterable[Finding]) -> Counter[str]:
    """Prints each finding as it comes, since a check can take seconds. Counts them by level."""
    levels: Counter[str] = Counter()
    for finding in findings:
        levels[finding.level] += 1
        write(_lines(finding))
    problems = counted(levels["problem"], "problem") if levels["problem"] else "No problems"
    warnings = f", {counted(levels['warning'], 'warning')}" if levels["warning"] else ""
    write(f"\n{problems}{warnings}.\n")
    return levels


def _as_json(findings: Iterable[Finding]) -> Counter[str]:
    with redirect_stdout(sys.stderr):  # an SDK or a plug-in may print as it is imported
        found = [finding._asdict() for finding in findings]
    levels: Counter[str] = Counter(finding["level"] for finding in found)
    document = {"problems": levels["problem"], "warnings": levels["warning"], "findings": found}
    write(json.dumps(document) + "\n", "utf-8")
    return levels


def _run(name: str) -> Iterator[Finding]:
    """Runs one check. If it fails, as with a broken install, the other checks still run."""
    with _Warnings() as logged:
        try:
            yield from import_module(f"{__name__}.{name}").check()
        except Exception as error:
            # Only an import's message is sure to hold no secret.
            cause = error if isinstance(error, ImportError) else type(error).__name__
            remedy = "Run `pip check`, and install agent-spend again."
            yield problem(name, f"this check could not run: {cause}", remedy)
    yield from dict.fromkeys(logged)


class _Warnings(logging.Handler):
    """Turns each logged warning into a finding."""

    def __enter__(self) -> list[Finding]:
        self._findings: list[Finding] = []
        logging.root.addHandler(self)
        return self._findings

    def __exit__(self, *_: object) -> None:
        logging.root.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "agent_spend" and record.levelno >= logging.WARNING:
            text = record.getMessage().removeprefix("agent-spend: ")
            self._findings.append(warning("set-up", text, "Fix or remove what this names."))


def _lines(finding: Finding) -> str:
    head = f"{finding.level:9}{printable(finding.subject):9} "
    parts = [(head, finding.text)]
    if finding.remedy:
        parts.append(("-> ".rjust(_MARGIN), finding.remedy))
    # In a pipe each stays on one line, for grep.
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    wrapper.subsequent_indent = " " * _MARGIN
    lines = []
    for wrapper.initial_indent, text in parts:
        lines += wrapper.wrap(printable(text))
    return "\n".join([*lines, ""])
