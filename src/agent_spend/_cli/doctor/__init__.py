"""`agent-spend doctor`: checks the setup, and suggests fixes."""

import argparse
import json
import logging
import sys
import textwrap
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from logging.handlers import BufferingHandler
from typing import Literal, NamedTuple

from agent_spend._cli.printing import counted, printable, screen_width, write

_MARGIN = 19


class Finding(NamedTuple):
    level: Literal["ok", "absent", "warning", "problem"]
    """A problem loses spend or keeps it off the charts. A warning may be intended."""
    subject: str
    text: str
    remedy: str | None = None


ok = partial(Finding, "ok")
warning = partial(Finding, "warning")
problem = partial(Finding, "problem")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="agent-spend doctor",
        description="Check the SDKs, the ledger, the OTLP endpoint, the prices and the settings."
        " Run it with the Python and the variables of the program that you meter. It starts no"
        " agent and records no spend.",
        epilog="The exit status is 1 if there is a problem, and 0 if there are warnings at most.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--test-webhook", action="store_true", help="post a test message to AGENT_SPEND_WEBHOOK"
    )
    args, findings = parser.parse_args(argv), []
    checks = ["sdks.check", "ledger.check", "export.check", "settings.check", "settings.hooks"]
    checks.append("settings.test_webhook" if args.test_webhook else "settings.webhook_url")
    # An SDK or a plug-in may print as it is imported.
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        for finding in (finding for name in checks for finding in _run(name)):
            findings.append(finding)
            if not args.json:  # at once, since the next check can take seconds
                write(_lines(finding))
    levels = [finding.level for finding in findings]
    problems, warnings = levels.count("problem"), levels.count("warning")
    if args.json:
        found = [finding._asdict() for finding in findings]
        write(json.dumps({"problems": problems, "warnings": warnings, "findings": found}) + "\n")
    else:
        more = f", {counted(warnings, 'warning')}" if warnings else ""
        write(f"\n{counted(problems, 'problem') if problems else 'No problems'}{more}.\n")
    return 1 if problems else 0


def _run(name: str) -> Iterator[Finding]:
    """Import and run one check, and add what it logs. If it fails, the others still run."""
    module, function = name.split(".")
    logging.root.addHandler(logged := BufferingHandler(sys.maxsize))
    try:
        yield from getattr(import_module(f"{__name__}.{module}"), function)()
    except Exception as error:
        # Only an `ImportError`'s message is sure to hold no secret.
        cause = error if isinstance(error, ImportError) else type(error).__name__
        remedy = "Run `pip check`, and install agent-spend again."
        yield problem(module, f"this check could not run: {cause}", remedy)
    finally:
        logging.root.removeHandler(logged)
    ours = (it for it in logged.buffer if it.name == "agent_spend" and it.levelno > logging.INFO)
    for text in dict.fromkeys(it.getMessage().removeprefix("agent-spend: ") for it in ours):
        yield warning("set-up", text, "Fix or remove what this names.")


def _lines(finding: Finding) -> str:
    """Wrap a finding at a terminal. In a pipe each part stays on one line, for grep."""
    wrap = partial(
        textwrap.wrap,
        width=screen_width() or sys.maxsize,
        subsequent_indent=" " * _MARGIN,
        break_long_words=False,
        break_on_hyphens=False,
    )
    head = f"{finding.level:9}{printable(finding.subject):9} "
    lines = wrap(printable(finding.text), initial_indent=head)
    lines += wrap(printable(finding.remedy or ""), initial_indent="-> ".rjust(_MARGIN))
    return "\n".join([*lines, ""])
