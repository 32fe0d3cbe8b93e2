"""A thread's last token total, kept in the ledger for a run that cannot read the rollout."""

import json
from typing import NamedTuple

from agent_spend._base.json_lines import parse
from agent_spend._base.wire import count, items, text
from agent_spend._contract.decoder import Host
from agent_spend._model.record import Tokens
from agent_spend._runtimes.codex.usage import NAME


class Baseline(NamedTuple):
    total: Tokens
    stale: bool = False
    """A turn has since ended without a report, so the next total includes what it spent."""
    model: str | None = None
    """That of the last turn. A compaction that opens the next turn still runs on it."""
    tier: str | None = None
    """The service tier. A resumed thread keeps it, whatever the command line says."""

    @property
    def saved_state(self) -> str:
        """Part of the ledger's format."""
        return json.dumps(self._asdict() | {"total": self.total[:4]})


def stored_session(host: Host, thread_id: str | None) -> Baseline | None:
    session = host.stored_session(NAME, thread_id)
    saved = parse((session and session.saved_state) or "") or {}
    counts = [number for number in map(count, items(saved.get("total"))) if number is not None]
    if len(counts) != 4:
        return None
    stale = saved.get("stale") is True
    return Baseline(Tokens(*counts), stale, text(saved.get("model")), text(saved.get("tier")))
