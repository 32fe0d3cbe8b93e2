"""Writes `status` for a person to read."""

from collections.abc import Sequence
from datetime import datetime

from agent_spend._cli import settings_file, tables
from agent_spend._cli.setup.hooks import Enforcement
from agent_spend._cli.status.picture import BudgetUse, OpenSend, Picture, Undelivered
from agent_spend._cli.tables import Table, from_rows


def as_text(picture: Picture, hooks: Sequence[Enforcement]) -> str:
    found = [sends_table(picture.open_sends)]
    if picture.budgets:
        found.append(budget_table(picture.budgets))
    if hooks:
        head = ["your own sessions in", "when a budget is used up"]
        shell = "These budgets come from a variable. An agent that lacks it uses the settings file."
        notes = [] if "AGENT_SPEND_BUDGETS" in settings_file.loaded else [shell]
        found.append(from_rows(2, head, *([it.runtime, it.effect] for it in hooks), notes=notes))
    if picture.undelivered:
        head = ["not yet delivered to", "sends", "cost", "given up"]
        found.append(from_rows(1, head, *map(_undelivered, picture.undelivered)))
    return tables.as_text(*found)


def sends_table(sends: Sequence[OpenSend]) -> Table:
    if not sends:
        return Table(notes=["No send is under way."])
    dead = "* Its process is dead. `agent-spend flush` closes and exports it."
    notes = [] if all(send.process_alive for send in sends) else [dead]
    head = ["runtime", "session", "labels", "age", "cost so far"]
    return from_rows(3, head, *map(_send, sends), notes=notes)


def budget_table(uses: Sequence[BudgetUse]) -> Table:
    head = ["budget", "for", "used", "left", "resets", "when used up"]
    return from_rows(2, head, *map(_budget, uses))


def _send(send: OpenSend) -> list[str]:
    labels = {**({"phase": send.phase} if send.phase else {}), **send.labels}
    minutes, seconds = divmod(int(send.age_seconds), 60)
    return [
        send.runtime + ("" if send.process_alive else "*"),
        send.session or "-",
        ",".join(map("=".join, labels.items())),
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
        "unknown" if send.cost_usd is None else _money(send.cost_usd),
    ]


def _budget(use: BudgetUse) -> list[str]:
    resets = use.resets and f"{datetime.fromisoformat(use.resets).astimezone():%Y-%m-%d %H:%M}"
    figures = ("-" if usd is None else _money(usd) for usd in (use.used_usd, use.left_usd))
    return [use.budget, use.subject or "-", *figures, resets or "never", use.action]


def _undelivered(it: Undelivered) -> list[str]:
    given_up = f"{it.given_up_sends:,} ({_money(it.given_up_usd)})" if it.given_up_sends else "-"
    return [it.endpoint, f"{it.sends:,}", _money(it.cost_usd), given_up]


def _money(usd: float) -> str:
    return f"${usd:,.4f}" if 0 < usd < 1 else f"${usd:,.2f}"
