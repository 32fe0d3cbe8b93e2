"""`agent-spend status`: shows the open sends, the budgets, and what the hooks enforce."""

import argparse
import json
import os
import sys
from contextlib import closing

from agent_spend._cli import ledger_reading
from agent_spend._cli.setup.hooks import enforcement
from agent_spend._cli.status.picture import take_picture
from agent_spend._cli.status.text import as_text, budget_table
from agent_spend._cli.tables import Table
from agent_spend._cli.terminal import printable, write
from agent_spend._engine.preflight import SETTING
from agent_spend._ledger import open_store
from agent_spend._ledger.store import Store, StoreError
from agent_spend._model.budget_setting import read_budgets


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="agent-spend status",
        description="Show what is running, what is left of each budget in AGENT_SPEND_BUDGETS, what"
        " your agents' hooks enforce, and what has not reached the collector yet.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)
    rules, mistakes = read_budgets(os.environ.get(SETTING, ""))
    for mistake in mistakes:
        print(f"{parser.prog}: {SETTING}: {printable(mistake)}", file=sys.stderr)
    with closing(open_store()) as store:
        try:
            picture = ledger_reading.checked(store, lambda: take_picture(store, rules))
        except StoreError as error:
            print(f"{parser.prog}: {ledger_reading.complaint(store, error)}", file=sys.stderr)
            return 1
    hooks = list(enforcement(rules))
    if args.json:
        parts = vars(picture) | {"hooks": hooks}
        document = {part: [row._asdict() for row in rows] for part, rows in parts.items()}
        write(json.dumps(document) + "\n", "utf-8")
    else:
        write(as_text(picture, hooks))
    return 0


def budget_tables(store: Store, most: int) -> list[Table]:
    """Returns the table of the budgets that are nearest to their limits, if there are budgets."""
    rules, _ = read_budgets(os.environ.get(SETTING, ""))
    uses = take_picture(store, rules).budgets if rules else []
    uses.sort(key=lambda use: -(use.used_usd or 0) / use.limit_usd if use.limit_usd else -1)
    notes = [f"`agent-spend status` shows {len(uses) - most:,} more."] * (len(uses) > most)
    return [budget_table(uses[:most])._replace(notes=notes)] if uses else []
