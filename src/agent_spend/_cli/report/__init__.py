"""Runs `agent-spend report`, which shows the ledger's spend as a table, a chart or data."""

import argparse
import gc
import os
import sys
from contextlib import closing
from datetime import datetime
from pathlib import Path

from agent_spend._cli import ledger_reading, tables
from agent_spend._cli.options import Once
from agent_spend._cli.report import data, dates, focus, table
from agent_spend._cli.report.dimensions import CHOICES, filters, grouping
from agent_spend._cli.report.totals import Query, Report, add_up
from agent_spend._cli.terminal import printable, write
from agent_spend._ledger import open_store
from agent_spend._ledger.store import Store, StoreError
from agent_spend._sources.watch.files import has_unread

_HOW_TO_START = """\
These commands record spend:

  agent-spend                              from your coding agents' session files
  agent-spend run -- COMMAND               from an agent's CLI
  opentelemetry-instrument python app.py   from a Python program

If you have used them, check AGENT_SPEND_LEDGER, or try `agent-spend doctor`."""

_UNREAD = "Some session files are newer than the ledger. Run `agent-spend` to read them."


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        query = _query(args)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    gc.disable()  # a report makes many objects and no cycles, so collecting only takes time
    with closing(open_store()) as store:
        try:
            if args.session is None:
                text = ledger_reading.checked(store, lambda: _report(store, query, args))
            else:
                text = ledger_reading.checked(store, lambda: _tree(store, args, parser))
            _deliver(text, args)
            if not (args.json or store.in_memory) and ledger_reading.patiently(
                lambda: has_unread(store, os.environ)
            ):
                print(_UNREAD, file=sys.stderr)
        except StoreError as error:
            print(f"{parser.prog}: {ledger_reading.complaint(store, error)}", file=sys.stderr)
            return 1
        finally:
            gc.enable()
    return 0


def why_empty(store: Store, report: Report) -> str:
    """Says why a report has no rows, and what to do about it."""
    query, has_others = report.query, store.quarters()
    if store.in_memory:
        return "AGENT_SPEND_LEDGER is `memory`, so nothing is kept. Unset it, or name a file."
    if query.where and has_others:
        by = " ".join(f"--by {it.field.name}" for it in query.where)
        return printable(f"No sends match: {table.describe(query)}. {by} shows the values in use.")
    if until := report.pruned_until:
        pruned = f"The ledger has pruned sends up to {until:%Y-%m-%d %H:%M}."
        return f"No sends {table.describe(query)} are left. {pruned}"
    if (query.since or query.until) and has_others:
        others = "The ledger has others: leave out --since and --until to see them."
        return f"No sends {table.describe(query)}. {others}"
    return f"No sends yet in {printable(str(store.path or 'the ledger'))}.\n{_HOW_TO_START}"


def _report(store: Store, query: Query, args: argparse.Namespace) -> str:
    if args.html:
        from agent_spend._cli.report import html

        return html.page(store, query, args.top, why_empty)
    report = add_up(store, query)
    report = report.top(args.top) if args.top else report
    notes = table.caveats(report) * (not args.json) if report.groups else [why_empty(store, report)]
    if args.json or args.csv or args.focus:
        sys.stderr.writelines(f"{note}\n" for note in notes)
        as_data = data.as_json if args.json else data.as_csv
        return focus.as_csv(report) if args.focus else as_data(report, tokens=args.tokens)
    if not report.groups:
        return f"{notes[0]}\n"
    on_screen = sys.stdout.isatty() and not args.markdown
    found = table.of(report, tokens=args.tokens, on_screen=on_screen)
    return tables.as_markdown(found) if args.markdown else tables.as_text(found)


def _tree(store: Store, args: argparse.Namespace, parser: argparse.ArgumentParser) -> str:
    from agent_spend._cli.report import session  # it loads the prices

    try:
        tree = session.read(store, args.session.strip())
    except session.NotOneSession as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    if args.json or args.csv:
        return (session.as_json if args.json else session.as_csv)(tree)
    found = session.as_table(tree, tokens=args.tokens, markdown=args.markdown)
    return tables.as_markdown(found) if args.markdown else tables.as_text(found)


def _deliver(text: str, args: argparse.Namespace) -> None:
    if not args.html:
        write(text, "utf-8" if args.json or args.csv or args.markdown or args.focus else None)
        return
    try:
        (path := Path(args.html).expanduser()).write_text(text, "utf-8")
    except OSError as error:
        sys.exit(f"agent-spend report: cannot write {printable(args.html)}: {error.strerror}")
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
    add("--since", action=Once, nargs="+", metavar="WHEN", help="the first day, or a time")
    add("--until", action=Once, nargs="+", metavar="WHEN", help="the last day (included) or a time")
    add("--top", action=Once, type=int, metavar="N", help="show only the N most expensive rows")
    add("--session", action=Once, metavar="ID", help="show a session as a tree; a prefix is enough")
    add("--tokens", action="store_true", help="always show the counts of tokens")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--html", action=Once, metavar="FILE", help="write a web page with a chart")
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
        raise ValueError(f"--since must come before --until, but this is {table.describe(query)}")
    return focus.query_for(query) if args.focus else query
