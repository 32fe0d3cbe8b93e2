"""Writes `status` for a person to read."""

from datetime import datetime

from agent_spend._cli.status.picture import BudgetUse, OpenSend, Picture, Undelivered
from agent_spend._cli.terminal import columns, printable


def as_text(picture: Picture) -> str:
    lines = ["No send is under way."]
    if sends := picture.open_sends:
        head = ["runtime", "session", "age", "cost so far", "labels"]
        lines = _table([head, *map(_send, sends)], right={2, 3})
    if not all(send.process_alive for send in sends):
        lines += ["", "* Its process is dead. `agent-spend flush` closes and exports it."]
    if picture.budgets:
        head = ["budget", "for", "used", "left", "resets", "when used up"]
        lines += ["", *_table([head, *map(_budget, picture.budgets)], right={2, 3})]
    if picture.undelivered:
        head = ["not yet delivered to", "sends", "cost", "given up"]
        lines += ["", *_table([head, *map(_undelivered, picture.undelivered)], right={1, 2})]
    return "\n".join([*lines, ""])


def _send(send: OpenSend) -> list[str]:
    labels = {**({"phase": send.phase} if send.phase else {}), **send.labels}
    minutes, seconds = divmod(int(send.age_seconds), 60)
    return [
        send.runtime + ("" if send.process_alive else "*"),
        send.session or "-",
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
        "unknown" if send.cost_usd is None else _money(send.cost_usd),
        ",".join(map("=".join, labels.items())),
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


def _table(rows: list[list[str]], *, right: set[int]) -> list[str]:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(columns, cells)) for cells in zip(*rows, strict=True)]

    def pad(index: int, cell: str) -> str:
        room = " " * (widths[index] - columns(cell))
        return room + cell if index in right else cell + room

    return ["  ".join(pad(*cell) for cell in enumerate(row)).rstrip() for row in rows]
