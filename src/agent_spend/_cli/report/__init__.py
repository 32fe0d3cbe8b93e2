"""`agent-spend report`: spend from the ledger, as a table, Markdown, JSON or CSV."""

import argparse
import gc
import sys
from contextlib import closing
from datetime import datetime

from agent_spend._cli import ledger_reading
from agent_spend._cli.options import Once
from agent_spend._cli.report import data, dates, table, tree
from agent_spend._cli.report.dimensions import CHOICES, filters, grouping
from agent_spend._cli.report.session import NotOneSession, read_session
from agent_spend._cli.report.totals import Query, Report, add_up
from agent_spend._cli.terminal import printable, screen_width, write
from agent_spend._ledger import open_store
from agent_spend._ledger.store import Store, StoreError

_HOW_TO_START = """\
To read in the sessions that your coding agents have left on this machine:

  agent-spend watch --once

To record new ones, run an agent's CLI or a Python program that uses an agent's SDK:

  agent-spend run -- claude -p "Say hello" --output-format json
  opentelemetry-instrument python app.py

If you have, give this command the same AGENT_SPEND_LEDGER, or try `agent-spend doctor`."""

_IN_MEMORY = (
    "AGENT_SPEND_LEDGER is `memory`, so no send outlasts its process. Unset it, or name a file."
)


def main(argv: list[str]) -> int:
    # A report makes many objects and no cycles: looking for garbage among them is time lost.
    gc.disable()
    try:
        return _run(argv)
    finally:
        gc.enable()


def _run(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        query = _query(args)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    with closing(open_store()) as store:
        try:
            if args.session is None:
                text = ledger_reading.checked(store, lambda: _report(store, query, args))
            else:
                text = ledger_reading.checked(store, lambda: _tree(store, args))
        except NotOneSession as error:
            parser.exit(2, f"{parser.prog}: {error}\n")
        except StoreError as error:
            print(f"{parser.prog}: {ledger_reading.complaint(store, error)}", file=sys.stderr)
            return 1
    write(text, "utf-8" if args.json or args.csv or args.markdown else None)
    return 0


def _report(store: Store, query: Query, args: argparse.Namespace) -> str:
    report = add_up(store, query)
    report = report.top(args.top) if args.top else report
    if not report.groups:
        nothing = _why_empty(store, report)
        if not (args.json or args.csv):
            return f"{nothing}\n"
        print(nothing, file=sys.stderr)
    elif args.csv:  # it has no place for them
        sys.stderr.writelines(f"{note}\n" for note in table.caveats(report))
    if args.json or args.csv:
        return (data.as_json if args.json else data.as_csv)(report, tokens=args.tokens)
    if args.markdown:
        return table.as_markdown(report, tokens=args.tokens)
    return table.as_table(report, screen_width(), tokens=args.tokens)


def _tree(store: Store, args: argparse.Namespace) -> str:
    session = read_session(store, args.session.strip())
    if args.json or args.csv:
        return (tree.as_json if args.json else tree.as_csv)(session)
    if args.markdown:
        return tree.as_markdown(session, tokens=args.tokens)
    return tree.as_table(session, screen_width(), tokens=args.tokens)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agent-spend report",
        usage="%(prog)s [--by WHAT]... [--where WHAT=VALUE]... [--since WHEN] [--until WHEN]"
        " [--top N]\n       %(prog)s --session ID",
        description="Show spend from the ledger that AGENT_SPEND_LEDGER names.",
        epilog=f"WHAT is {CHOICES}. Write WHEN like {dates.EXAMPLES}."
        " Days and times are local; TZ changes the zone.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--by", action="append", metavar="WHAT", help="day by default; may be repeated")
    add("--where", action="append", metavar="WHAT=VALUE", help="only this; may be repeated")
    # Several words, so that `--since 3 days ago` needs no quotes.
    add("--since", action=Once, nargs="+", metavar="WHEN", help="the first day, or a time")
    add("--until", action=Once, nargs="+", metavar="WHEN", help="the last day (included) or a time")
    add("--top", action=Once, type=int, metavar="N", help="only the N most expensive rows")
    add("--session", action=Once, metavar="ID", help="one session as a tree; a prefix is enough")
    add("--tokens", action="store_true", help="add tokens to JSON, CSV or a narrow table")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--csv", action="store_true", help="print CSV")
    formats.add_argument("--markdown", action="store_true", help="print Markdown")
    return parser


def _query(args: argparse.Namespace) -> Query:
    if args.top is not None and args.top < 1:
        raise ValueError(f"--top must be 1 or more, not {args.top}")
    if args.session is not None and not args.session.strip():
        raise ValueError("--session needs an id, or the start of one")
    if args.session and (args.by or args.where or args.since or args.until or args.top):
        raise ValueError("--session shows a whole session; to add one up, use --where session=ID")
    by, where = grouping(args.by or ["day"]), filters(args.where or [])
    return Query(by, where, *_range(args.since, args.until))


def _range(
    first: list[str] | None, last: list[str] | None
) -> tuple[datetime | None, datetime | None]:
    now = datetime.now().astimezone()
    since = dates.parse(" ".join(first), now).start if first else None
    until = dates.parse(" ".join(last), now).end if last else None
    if since and until and since >= until:
        raise ValueError(
            f"--since must come before --until, but this is {table.describe_range(since, until)}"
        )
    return since, until


def _why_empty(store: Store, report: Report) -> str:
    if store.in_memory:
        return _IN_MEMORY
    query = report.query
    has_others = store.quarters()
    if query.where and has_others:
        by = " ".join(f"--by {it.field.name}" for it in query.where)
        return printable(f"No sends match: {table.describe(query)}. {by} shows the values in use.")
    period = table.describe_range(query.since, query.until)
    if report.pruned_until:
        return f"No sends {period} are left. {table.describe_pruning(report.pruned_until)}"
    if (query.since or query.until) and has_others:
        return (
            f"No sends {period}. The ledger has others: leave out --since and --until to see them."
            " `agent-spend watch --once` adds the sessions that are on this machine."
        )
    path = store.path
    return f"No sends yet in {printable(str(path or 'the ledger'))}.\n{_HOW_TO_START}"
