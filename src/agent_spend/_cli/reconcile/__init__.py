"""`agent-spend reconcile`: compares the ledger with providers' saved bills."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from fractions import Fraction

from agent_spend._base.values import Json, dollars
from agent_spend._cli import CommandError, ledger_reading, tables
from agent_spend._cli.options import StoreOnce
from agent_spend._cli.printing import counted, display_name, money, printable, write
from agent_spend._cli.reconcile import bills
from agent_spend._cli.reconcile.comparison import ComparedRow, Comparison, compare
from agent_spend._cli.report import formats, layout
from agent_spend._cli.report.dimensions import filters
from agent_spend._cli.tables import Table


def main(argv: list[str]) -> int:
    """Run the command. Exit with 1 only for a difference, and with 2 for any failure."""
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    try:
        tolerance, where = _tolerance(args.tolerance), filters(args.where)
        days = bills.read(args.files)
        found = ledger_reading.read(lambda store: compare(store, days, where, tolerance))
    except (ValueError, bills.BillError) as error:
        parser.exit(2, f"{parser.prog}: {printable(str(error))}\n")
    except CommandError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    rows, notes = [_row(found, it) for it in found.rows], list(_notes(found, args.tolerance))
    if args.json:
        left_out = {why: dollars(cost) for why, cost in found.left_out.items()}
        document = {"rows": rows, "total": _figures(found.total), "left_out_usd": left_out}
        write(json.dumps(document) + "\n", "utf-8")
    elif args.csv:
        write(formats.to_csv(_row(found, found.total), rows), "utf-8")
        sys.stderr.writelines(f"{note}\n" for note in notes)
    elif args.markdown:
        write(tables.as_markdown(_table(found, notes)), "utf-8")
    else:
        write(tables.as_text(_table(found, notes)))
    return 1 if found.over_tolerance else 0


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
        action=StoreOnce,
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
    group = parser.add_mutually_exclusive_group()
    for name in "JSON", "CSV", "Markdown":
        group.add_argument(f"--{name.lower()}", action="store_true", help=f"print {name}")
    return parser


def _tolerance(typed: str | None) -> Fraction | None:
    """Parse `--tolerance`. It needs a % sign, because a bare number could also be dollars."""
    if typed is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,6}(?:\.\d{1,9})?|\.\d{1,9}) ?%", typed.strip())):
        raise ValueError(f"write --tolerance as a percentage, like 1% or 0.5%, not {typed!r:.40}")
    return Fraction(found[1]) / 100


def _row(found: Comparison, it: ComparedRow) -> Json:
    key = {"day": it.day, "provider": it.provider, "model": it.model}
    return key | _figures(it) | {"beyond_tolerance": it in found.over_tolerance}


def _figures(row: ComparedRow) -> Json:
    return {
        "billed_usd": dollars(row.billed),
        "ledger_usd": dollars(row.ledger.cost),
        "difference_usd": dollars(row.difference),
        "unmetered_sends": row.ledger.unmetered,
        "lower_bound": row.ledger.lower_bound,
    }


def _table(found: Comparison, notes: list[str]) -> Table:
    rows = [["day", "bill", "model", "billed", "ledger ", "difference", "% ", "unmetered"]]
    for it in *found.rows, found.total:
        names = it.day, " " if it.day == "total" else it.provider or "CSV", display_name(it.model)
        cents = round(it.difference, -7)  # since a bill is rounded
        costs = (
            money(it.billed),
            money(it.ledger.cost) + it.ledger.sign,
            f"+{money(cents)}" if cents > 0 else money(cents),
        )
        percent = f"{it.difference / abs(it.billed):+z.1%}" if it.billed else "-"
        flag = "!" if it in found.over_tolerance else " "
        rows.append([*names, *costs, percent + flag, f"{it.ledger.unmetered:,}"])
    providers = sorted({it.provider or "CSV" for it in found.rows}) or ["provider's"]
    query = found.ledger.query
    # `compare` added the last filter, so the title leaves it out.
    period = layout.describe(query._replace(where=query.where[:-1]))
    title = f"The ledger compared with the {' and '.join(providers)} bill, {period} (UTC)"
    table = tables.from_rows(3, *rows, notes=notes)
    columns = [it for it in table.names if it[0] != "bill" or len(providers) > 1]
    return table._replace(title=title, names=columns, has_total=True)


def _notes(found: Comparison, tolerance: str | None) -> Iterator[str]:
    rows, ledger, left_out, over_tolerance = found
    yield "The difference is the ledger's figure minus the bill's."
    if ledger.total.unmetered > ledger.total.guessed:
        sends = counted(ledger.total.unmetered - ledger.total.guessed, "unmetered send")
        yield f"+ means at least: {sends} may explain where the ledger has less."
    yield from layout.caveats(ledger)
    yield from layout.price_note(ledger.total, name="ledger's total")
    if left_out:
        parts = ", ".join(f"{money(cost)} {printable(why)}" for why, cost in left_out.items())
        yield f"Left out of the ledger's figures: {parts}."
    if rows and rows[-1].day >= datetime.now(UTC).date().isoformat():
        yield "Today is not over in UTC, and a provider's figures can be late."
    if any(row.provider is None and row.ledger.cost and not row.billed for row in rows):
        yield "A CSV names no provider, so all charged spend is compared. See --where."
    if over_tolerance:
        count = counted(len(over_tolerance), "row")
        yield f"! means a difference over the tolerance of {tolerance}: {count}."
    elif tolerance:
        yield f"No difference is over the tolerance of {tolerance}."
