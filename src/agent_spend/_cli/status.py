"""`agent-spend status`: shows the open sends, the budgets, and what the hooks enforce."""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from agent_spend._base.values import Json, dollars
from agent_spend._cli import ledger_reading, settings_file, tables
from agent_spend._cli.agent_hooks import enforcement
from agent_spend._cli.printing import printable, write
from agent_spend._cli.tables import Table, from_rows
from agent_spend._engine.shared_budgets import use_in, wanted_for
from agent_spend._ledger.entries import Open, is_watched
from agent_spend._ledger.store import OPEN, Store
from agent_spend._ledger.totals import label_scope
from agent_spend._model.budgets import Budget, Rule, budgets_for, is_exempt
from agent_spend._model.settings import BUDGETS_SETTING, read_budgets


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="agent-spend status",
        description="Show what is running, what is left of each budget in AGENT_SPEND_BUDGETS, what"
        " your agents' hooks enforce, and what has not reached the collector yet.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)
    rules, mistakes = read_budgets(os.environ.get(BUDGETS_SETTING, ""))
    for mistake in mistakes:
        print(f"{parser.prog}: {BUDGETS_SETTING}: {printable(mistake)}", file=sys.stderr)
    sends, budgets, undelivered = ledger_reading.read(
        lambda store: [list(_sends(store)), list(_budgets(store, rules)), list(_undelivered(store))]
    )
    hooks = list(enforcement(rules))
    if args.json:
        document = {"open_sends": sends, "budgets": budgets, "undelivered": undelivered}
        write(json.dumps(document | {"hooks": [it._asdict() for it in hooks]}) + "\n", "utf-8")
        return 0
    found = [_sends_table(sends), *([_budget_table(budgets)] if budgets else [])]
    if hooks:
        head = ["your own sessions in", "when a budget is used up"]
        shell = "These budgets come from a variable. An agent that lacks it uses the settings file."
        notes = [] if BUDGETS_SETTING in settings_file.loaded else [shell]
        found.append(from_rows(2, head, *([it.runtime, it.effect] for it in hooks), notes=notes))
    if undelivered:
        found.append(_undelivered_table(undelivered))
    write(tables.as_text(*found))
    return 0


def sends_table(store: Store) -> Table:
    return _sends_table(list(_sends(store)))


def budget_tables(store: Store, most: int) -> list[Table]:
    """Return the table of the budgets that are nearest to their limits, if there are budgets."""
    uses = list(_budgets(store, read_budgets(os.environ.get(BUDGETS_SETTING, ""))[0]))
    uses.sort(key=lambda it: -(it["used_usd"] or 0) / it["limit_usd"] if it["limit_usd"] else -1)
    notes = [f"`agent-spend status` shows {len(uses) - most:,} more."] if len(uses) > most else []
    return [_budget_table(uses[:most])._replace(notes=notes)] if uses else []


def _sends(store: Store) -> Iterator[Json]:
    # A turn from `watch` is not dead when its watcher is: the next watcher continues it.
    dead = {send_id for send_id in store.orphans([OPEN]) if not is_watched(send_id)}
    for send in store.open_sends():
        row, started = send.row, send.started_ns / 1e9
        yield {
            "runtime": row.runtime,
            "session": row.session_id,
            "phase": row.phase,
            "labels": dict(row.labels),
            "started": _iso_time(started),
            "age_seconds": round(max(0, time.time() - started), 1),
            "cost_usd": None if row.cost is None else dollars(row.cost),
            "process_alive": send.send_id not in dead,
        }


def _sends_table(sends: Sequence[Json]) -> Table:
    if not sends:
        return Table(notes=["No send is under way."])
    rows = [["runtime", "session", "labels", "age", "cost so far"]]
    for it in sends:
        runtime = it["runtime"] + ("" if it["process_alive"] else "*")
        labels = ({"phase": it["phase"]} if it["phase"] else {}) | it["labels"]
        spelled = ",".join(map("=".join, labels.items()))
        minutes, seconds = divmod(int(it["age_seconds"]), 60)
        age = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        rows.append(
            [runtime, it["session"] or "-", spelled, age, _money(it["cost_usd"], "unknown")]
        )
    dead = "* Its process is dead. `agent-spend flush` closes and exports it."
    return from_rows(3, *rows, notes=[] if all(it["process_alive"] for it in sends) else [dead])


def _budgets(store: Store, rules: Sequence[Rule]) -> Iterator[Json]:
    """Yield the use of each budget. It is None while no send falls under the budget."""
    sends = store.open_sends()
    for rule in rules:
        uses: Sequence[tuple[Budget, int | None]] = [(Budget(rule), None)]
        if rule.kind == "send":  # show the open send that is nearest to the limit
            rows = (it.row for it in sends if not is_exempt(it.row.billing, rule.charged_only))
            uses = [(Budget(rule), max((row.cost or 0 for row in rows), default=None))]
        elif found := _budgets_in_use(store, rule, rules, sends):
            snapshot = store.read(wanted_for(found))
            uses = [(budget, use_in(snapshot, budget, certain=True).spent) for budget in found]
        for budget, spent in sorted(uses, key=lambda use: -(use[1] or 0)):
            yield {
                "budget": rule.as_setting(),
                "subject": budget.subject or None,
                "limit_usd": dollars(rule.limit),
                "used_usd": None if spent is None else dollars(spent),
                "left_usd": None if spent is None else dollars(max(0, rule.limit - spent)),
                "resets": _iso_time(budget.period()[1]) if rule.per else None,
                "action": "warn" if rule.warn_only else "stop" if rule.stop else "refuse",
            }


def _budgets_in_use(
    store: Store, rule: Rule, rules: Sequence[Rule], sends: list[Open]
) -> list[Budget]:
    """Return a rule's budget for each open session, or each label value used in its period."""
    if rule.kind == "session":
        sessions = {(send.row.runtime, send.row.session_id): None for send in sends}
        return [budget for session in sessions for budget in budgets_for([rule], *session, ())]
    if rule.kind != "label" or rule.value is not None:
        return [Budget(rule, rule.value or "")]
    cells = label_scope(rule.key, "").cells(rule.per, Budget(rule).period()[0], None)
    buckets = store.buckets([bucket for bucket, _ in cells])
    closed = store.series({series for rows in buckets for series, _ in rows}).values()
    in_use = {series.labels for series in closed} | {send.row.labels for send in sends}
    values = {value for labels in in_use for name, value in labels if name == rule.key}
    own_limit = {r.value for r in rules if (r.key, r.per) == (rule.key, rule.per)}
    return [Budget(rule, value) for value in sorted(values) if value not in own_limit]


def _budget_table(uses: Sequence[Json]) -> Table:
    rows = [["budget", "for", "used", "left", "resets", "when used up"]]
    for it in uses:
        end = it["resets"] and f"{datetime.fromisoformat(it['resets']).astimezone():%Y-%m-%d %H:%M}"
        used, left = _money(it["used_usd"]), _money(it["left_usd"])
        rows.append([it["budget"], it["subject"] or "-", used, left, end or "never", it["action"]])
    return from_rows(2, *rows)


def _undelivered(store: Store) -> Iterator[Json]:
    for it in store.outbox():
        if it.sends or it.given_up_sends:
            yield {
                "endpoint": it.name,
                "sends": it.sends,
                "cost_usd": dollars(it.cost),
                "given_up_sends": it.given_up_sends,
                "given_up_usd": dollars(it.given_up_cost),
            }


def _undelivered_table(endpoints: Sequence[Json]) -> Table:
    rows = [["not yet delivered to", "sends", "cost", "given up"]]
    for it in endpoints:
        given_up = (
            it["given_up_sends"] and f"{it['given_up_sends']:,} ({_money(it['given_up_usd'])})"
        )
        rows.append([it["endpoint"], f"{it['sends']:,}", _money(it["cost_usd"]), given_up or "-"])
    return from_rows(1, *rows)


def _iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _money(usd: float | None, missing: str = "-") -> str:
    if usd is None:
        return missing
    return f"${usd:,.4f}" if 0 < usd < 1 else f"${usd:,.2f}"
