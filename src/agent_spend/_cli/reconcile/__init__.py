"""Runs `agent-spend reconcile`, which compares the ledger with providers' saved bills."""

import argparse
import re
import sys
from contextlib import closing
from fractions import Fraction
from pathlib import Path

from agent_spend._cli import ledger_reading, tables
from agent_spend._cli.options import Once
from agent_spend._cli.reconcile import csv_files, json_files, output
from agent_spend._cli.reconcile.bills import BadFile, Day, Page, join
from agent_spend._cli.reconcile.comparison import compare
from agent_spend._cli.report.dimensions import filters
from agent_spend._cli.terminal import printable, write
from agent_spend._ledger import open_store
from agent_spend._ledger.store import StoreError

_MAX_MEGABYTES = 50


def main(argv: list[str]) -> int:
    """Runs the command. Status 1 always means a difference, and 2 a failure to compare."""
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    try:
        tolerance, where = _tolerance(args.tolerance), filters(args.where)
        days = _read(args.files)
    except (ValueError, BadFile) as error:
        parser.exit(2, f"{parser.prog}: {printable(str(error))}\n")
    with closing(open_store()) as store:
        try:
            comparison = ledger_reading.checked(store, lambda: compare(store, days, where))
        except StoreError as error:
            parser.exit(2, f"{parser.prog}: {ledger_reading.complaint(store, error)}\n")
    beyond = frozenset(() if tolerance is None else comparison.beyond(tolerance))
    result = output.Result(comparison, args.tolerance, beyond)
    if args.json or args.csv:
        write((output.as_json if args.json else output.as_csv)(result), "utf-8")
        sys.stderr.writelines(f"{note}\n" for note in output.notes(result) if args.csv)
    elif args.markdown:
        write(tables.as_markdown(output.as_table(result)), "utf-8")
    else:
        write(tables.as_text(output.as_table(result)))
    return 1 if beyond else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agent-spend reconcile",
        description="Compare the ledger with a provider's bill, by UTC day and model."
        " It makes no call to the provider.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="a cost export (CSV) from Anthropic, OpenAI or GitHub; saved replies (JSON) of"
        " Anthropic's or OpenAI's cost API; or your own CSV of date, cost and optionally model",
    )
    add(
        "--tolerance",
        action=Once,
        metavar="PERCENT",
        help="exit with 1 if a row differs by more than this, such as 1%%",
    )
    add(
        "--where",
        action="append",
        default=[],
        metavar="WHAT=VALUE",
        help="compare only this part of the ledger, as in `report`; may be repeated",
    )
    formats = parser.add_mutually_exclusive_group()
    for name in "JSON", "CSV", "Markdown":
        formats.add_argument(f"--{name.lower()}", action="store_true", help=f"print {name}")
    return parser


def _tolerance(typed: str | None) -> Fraction | None:
    """Parses `--tolerance`. It needs a % sign, because a bare number could also be dollars."""
    if typed is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,6}(?:\.\d{1,9})?|\.\d{1,9}) ?%", typed.strip())):
        raise ValueError(f"write --tolerance as a percentage, like 1% or 0.5%, not {typed!r:.40}")
    return Fraction(found[1]) / 100


def _read(files: list[str]) -> list[Day]:
    pages: dict[str, list[Page]] = {}  # by content, so that a file that is given twice counts once
    for file in files:
        try:
            content = _content(Path(file))
            reader = json_files if content.lstrip().startswith(("{", "[")) else csv_files
            pages[content] = reader.read(file, content)
        except BadFile as error:
            raise BadFile(f"{file}: {error}") from None
    days = join([page for some in pages.values() for page in some])
    if not days:
        raise BadFile("the files cover no day")
    return days


def _content(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_MEGABYTES * 10**6 + 1)
        if len(raw) > _MAX_MEGABYTES * 10**6:
            raise BadFile(f"it is over {_MAX_MEGABYTES} MB; ask the provider for fewer groups")
        return raw.decode("utf-8-sig")
    except OSError as error:
        raise BadFile(error.strerror) from None
    except UnicodeDecodeError:
        raise BadFile("it is not UTF-8 text; save it as JSON or CSV in UTF-8") from None
