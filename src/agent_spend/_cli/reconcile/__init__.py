"""Runs `agent-spend reconcile`, which compares the ledger with providers' saved bills."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from fractions import Fraction

from agent_spend._base.values import Json, dollars
from agent_spend._cli import CommandError, ledger_reading, tables
from agent_spend._cli.options import Once
from agent_spend._cli.reconcile import bills
from agent_spend._cli.reconcile.comparison import Comparison, Pair, compare
from agent_spend._cli.report import data, table
from agent_spend._cli.report.dimensions import filters
from agent_spend._cli.tables import Table, counted, money, shown
from agent_spend._cli.terminal import printable, write


def main(argv: list[str]) -> int:
    """Run the command. Status 1 always means a difference, and 2 a failure to compare."""
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    try:
        tolerance, where = _tolerance(args.tolerance), filters(args.where)
        days = bills.read(args.files)
        found = ledger_reading.read(lambda store: compare(store, days, where, tolerance))
    except (ValueError, bills.BadFile) as error:
        parser.exit(2, f"{parser.prog}: {printable(str(error))}\n")
    except CommandError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    rows, notes = [_row(found, it) for it in found.pairs], list(_notes(found, args.tolerance))
    if args.json:
        left_out = {why: dollars(cost) for why, cost in found.left_out.items()}
        document = {"rows": rows, "total": _figures(found.total), "left_out_usd": left_out}
        write(json.dumps(document) + "\n", "utf-8")
    elif args.csv:
        write(data.csv_of(_row(found, found.total), rows), "utf-8")
        sys.stderr.writelines(f"{note}\n" for note in notes)
    elif args.markdown:
        write(tables.as_markdown(_table(found, notes)), "utf-8")
    else:
        write(tables.as_text(_table(found, notes)))
    return 1 if found.beyond else 0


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
    """Parse `--tolerance`. It needs a % sign, because a bare number could also be dollars."""
    if typed is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,6}(?:\.\d{1,9})?|\.\d{1,9}) ?%", typed.strip())):
        raise ValueError(f"write --tolerance as a percentage, like 1% or 0.5%, not {typed!r:.40}")
    return Fraction(found[1]) / 100


def _row(found: Comparison, it: Pair) -> Json:
    key = {"day": it.day, "provider": it.provider, "model": it.model}
    return key | _figures(it) | {"beyond_tolerance": it in found.beyond}


def _figures(pair: Pair) -> Json:
    return {
        "billed_usd": dollars(pair.billed),
        "ledger_usd": dollars(pair.ours.cost),
        "difference_usd": dollars(pair.difference),
        "unmetered_sends": pair.ours.unmetered,
        "lower_bound": pair.ours.lower_bound,
    }


def _table(found: Comparison, notes: list[str]) -> Table:
    rows = [["day", "bill", "model", "billed", "ledger ", "difference", "% ", "unmetered"]]
    for it in *found.pairs, found.total:
        names = it.day, " " if it.day == "total" else it.provider or "CSV", shown(it.model)
        cents = round(it.difference, -7)  # since a bill is rounded
        costs = (
            money(it.billed),
            money(it.ours.cost) + it.ours.sign,
            "+" * (cents > 0) + money(cents),
        )
        percent = f"{it.difference / abs(it.billed):+z.1%}" if it.billed else "-"
        flag = "!" if it in found.beyond else " "
        rows.append([*names, *costs, percent + flag, f"{it.ours.unmetered:,}"])
    whose = sorted({it.provider or "CSV" for it in found.pairs}) or ["provider's"]
    query = found.ours.query
    period = table.describe(query._replace(where=query.where[:-1]))  # the last is not the user's
    title = f"The ledger compared with the {' and '.join(whose)} bill, {period} (UTC)"
    whole = tables.from_rows(3, *rows, notes=notes)
    columns = [it for it in whole.names if it[0] != "bill" or len(whose) > 1]
    return whole._replace(title=title, names=columns, has_total=True)


def _notes(found: Comparison, tolerance: str | None) -> Iterator[str]:
    pairs, ours, left_out, beyond = found
    yield "The difference is the ledger's figure minus the bill's."
    if ours.total.unmetered > ours.total.guessed:
        sends = counted(ours.total.unmetered - ours.total.guessed, "unmetered send")
        yield f"+ means at least: {sends} may explain where the ledger has less."
    yield from table.caveats(ours)
    yield from (it.replace("he total", "he ledger's total") for it in table.price_note(ours.total))
    if left_out:
        parts = ", ".join(f"{money(cost)} {printable(why)}" for why, cost in left_out.items())
        yield f"Left out of the ledger's figures: {parts}."
    if pairs and pairs[-1].day >= datetime.now(UTC).date().isoformat():
        yield "Today is not over in UTC, and a provider's figures can be late."
    if any(pair.provider is None and pair.ours.cost and not pair.billed for pair in pairs):
        yield "A CSV names no provider, so all charged spend is compared. See --where."
    if beyond:
        rows = counted(len(beyond), "row")
        yield f"! means a difference over the tolerance of {tolerance}: {rows}."
    elif tolerance:
        yield f"No difference is over the tolerance of {tolerance}."
