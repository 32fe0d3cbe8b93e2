"""`agent-spend report`: shows the ledger's spend as a table, a chart or data."""

import argparse
import gc
import os
import sys
from datetime import datetime
from pathlib import Path

from agent_spend._cli import ledger_reading, tables
from agent_spend._cli.options import StoreOnce
from agent_spend._cli.printing import printable, write
from agent_spend._cli.report import dates, formats, layout, session
from agent_spend._cli.report.dimensions import CHOICES, filters, grouping
from agent_spend._cli.report.totals import Query, add_up
from agent_spend._ledger.store import Store
from agent_spend._sources.watch.files import has_unread

_UNREAD = "Some session files are newer than the ledger. Run `agent-spend` to read them."


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        query = _query(args)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    gc.disable()  # a report makes many objects and no cycles, so garbage collection only takes time
    try:
        text = ledger_reading.read(lambda store: _text(store, query, args))
    except session.SessionIdError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    finally:
        gc.enable()
    if args.html:
        _save(text, args.html)
    else:
        write(text, "utf-8" if args.json or args.csv or args.markdown or args.focus else None)
    if not args.json and ledger_reading.read(_has_unread_files):
        print(_UNREAD, file=sys.stderr)
    return 0


def _text(store: Store, query: Query, args: argparse.Namespace) -> str:
    """Return the report in the format that the options ask for."""
    lay_out = tables.as_markdown if args.markdown else tables.as_text
    if args.html:
        from agent_spend._cli.report import html  # the chart library is slow to load

        return html.page(store, query, args.top)
    if args.session:
        tree = session.read(store, args.session.strip())
        if args.json or args.csv:
            return (session.as_json if args.json else session.as_csv)(tree)
        return lay_out(session.as_table(tree, tokens=args.tokens, markdown=args.markdown))
    report = add_up(store, query)
    report = report.top(args.top) if args.top else report
    if args.json or args.csv or args.focus:
        if not report.groups:
            print(layout.why_empty(store, report), file=sys.stderr)
        elif not args.json:
            sys.stderr.writelines(f"{note}\n" for note in layout.caveats(report))
        as_data = formats.as_json if args.json else formats.as_csv
        return formats.as_focus(report) if args.focus else as_data(report, tokens=args.tokens)
    if not report.groups:
        return f"{layout.why_empty(store, report)}\n"
    on_screen = sys.stdout.isatty() and not args.markdown
    return lay_out(layout.to_table(report, tokens=args.tokens, on_screen=on_screen))


def _has_unread_files(store: Store) -> bool:
    return not store.in_memory and has_unread(store, os.environ)


def _save(page: str, file: str) -> None:
    try:
        (path := Path(file).expanduser()).write_text(page, "utf-8")
    except OSError as error:
        sys.exit(f"agent-spend report: cannot write {printable(file)}: {error.strerror}")
    write(f"Wrote {path.absolute().as_uri()}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agent-spend report",
        usage="%(prog)s [--by WHAT]... [--where WHAT=VALUE]... [--since WHEN] [--until WHEN]"
        " [--top N]\n       %(prog)s --session ID",
        description="Show the spend that is in the ledger.",
        epilog=f"WHAT is {CHOICES}. Write WHEN like {dates.EXAMPLES}."
        " Days and times are local; TZ changes the zone.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--by", action="append", metavar="WHAT", help="group by this (default: day); repeatable")
    add("--where", action="append", metavar="WHAT=VALUE", help="count only this; repeatable")
    # Several words, so that `--since 3 days ago` needs no quotes.
    add("--since", action=StoreOnce, nargs="+", metavar="WHEN", help="the first day, or a time")
    add(
        "--until",
        action=StoreOnce,
        nargs="+",
        metavar="WHEN",
        help="the last day (included) or a time",
    )
    add(
        "--top", action=StoreOnce, type=int, metavar="N", help="show only the N most expensive rows"
    )
    add(
        "--session",
        action=StoreOnce,
        metavar="ID",
        help="show a session as a tree; a prefix is enough",
    )
    add("--tokens", action="store_true", help="always show the counts of tokens")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--html", action=StoreOnce, metavar="FILE", help="write a web page with a chart")
    for name in "JSON", "CSV", "Markdown":
        add(f"--{name.lower()}", action="store_true", help=f"print {name}")
    add("--focus", action="store_true", help="print CSV in the FinOps FOCUS format, for cost tools")
    return parser


def _query(args: argparse.Namespace) -> Query:
    narrowed = args.by or args.where or args.since or args.until or args.top
    if args.top is not None and args.top < 1:
        raise ValueError(f"--top must be 1 or more, not {args.top}")
    if args.session is not None and not args.session.strip():
        raise ValueError("--session needs an id, or the start of one")
    if args.session and (narrowed or args.html or args.focus):
        raise ValueError("--session shows a whole session; to add one up, use --where session=ID")
    if args.focus and args.top:
        raise ValueError("--focus must have every row, so it cannot be used with --top")
    if args.html == "":
        raise ValueError("--html needs the name of a file")
    now = datetime.now().astimezone()
    since = dates.parse(" ".join(args.since), now).start if args.since else None
    until = dates.parse(" ".join(args.until), now).end if args.until else None
    by = grouping(args.by or ["model" if args.html else "day"])
    query = Query(by, filters(args.where or []), since, until)
    if since and until and since >= until:
        raise ValueError(f"--since must come before --until, but this is {layout.describe(query)}")
    return formats.focus_query(query) if args.focus else query
