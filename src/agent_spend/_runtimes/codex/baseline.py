"""A thread's last token total, kept in the ledger for a run that cannot read the rollout."""

import json
from typing import NamedTuple

from agent_spend import _ledger
from agent_spend._accounting.record import Tokens
from agent_spend._runtimes.codex.usage import NAME
from agent_spend._runtimes.session_files import parse
from agent_spend._wire import count, items


class Baseline(NamedTuple):
    total: Tokens
    stale: bool = False
    """A turn has since ended without a report, so the next total includes what it spent."""

    @property
    def memo(self) -> str:
        return json.dumps({"total": self.total[:4], "stale": self.stale})


def recall(thread_id: str | None) -> Baseline | None:
    memo = _ledger.recall(NAME, thread_id) if thread_id else None
    saved = parse(memo or "") or {}
    counts = [number for number in map(count, items(saved.get("total"))) if number is not None]
    return Baseline(Tokens(*counts), saved.get("stale") is True) if len(counts) == 4 else None
