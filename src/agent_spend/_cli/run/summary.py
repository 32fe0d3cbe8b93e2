"""Prints the cost for `--summary`. It needs no collector and no ledger."""

import os
from collections import Counter
from math import inf
from pathlib import Path

from agent_spend._cli.run.child import say
from agent_spend._cli.tables import escaped
from agent_spend._cli.terminal import printable
from agent_spend._engine.scope import BlockBudget, BlockLimits
from agent_spend._model.budgets import money
from agent_spend._model.record import Record

_STEP_SUMMARY = "GITHUB_STEP_SUMMARY"


class Summary(BlockBudget):
    """Adds up this run's sends, without recovered ones. It is a budget with no limits."""

    def __init__(self) -> None:
        super().__init__(BlockLimits(inf, inf, inf, warn_only=True, assumed=0, stop=False))
        self._ended = self._estimated = self._flat_rate = 0
        self._unmetered: Counter[str] = Counter()
        self._by_model: Counter[str] = Counter()

    def add(self, record: Record) -> None:
        super().add(record)
        cost = record.cost or 0
        self._ended += not record.unprompted
        self._estimated += cost if record.estimated else 0
        self._flat_rate += cost if record.billing == "subscription" else 0
        self._by_model.update(record.cost_by_model)
        if record.reason is not None:
            self._unmetered[record.reason] += 1

    def publish(self, runtime: str, phase: str | None) -> None:
        name = runtime if phase is None else f"{phase} ({runtime})"
        say(f"{printable(name)} {self._sentences()}")
        if path := os.environ.get(_STEP_SUMMARY):
            try:
                with Path(path).open("a", encoding="utf-8") as file:
                    file.write(self._markdown(name))
            except OSError as error:
                say(f"cannot write to {_STEP_SUMMARY}: {error.strerror}")

    def _sentences(self) -> str:
        cost = money(self.cost)
        if "guessed_price" in self._unmetered:
            cost = f"about {cost}"
        elif self._unmetered:
            cost = f"at least {cost}" if self.cost else "an unknown amount"
        said = [f"cost {cost} in {self._ended} send{'' if self._ended == 1 else 's'}."]
        if self._unmetered:
            reasons = ", ".join(sorted(self._unmetered))
            said.append(f"Unmetered: {self._unmetered.total()} ({reasons}).")
        if self._estimated:
            said.append(f"Priced from tokens: {money(self._estimated)}.")
        if self._flat_rate:
            said.append(f"Covered by a subscription: {money(self._flat_rate)}.")
        return " ".join(said)

    def _markdown(self, name: str) -> str:
        """Begin with an empty line, because the file may hold what others wrote."""
        lines = ["", "", f"**agent-spend:** {escaped(name)} {escaped(self._sentences())}", ""]
        if rows := self._by_model.most_common():
            lines += ["| Model | Cost |", "|---|--:|"]
            lines += [f"| {escaped(model)} | {escaped(money(cost))} |" for model, cost in rows]
        return "\n".join([*lines, ""])
