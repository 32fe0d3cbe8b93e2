"""Reads the requests of a send whose process was killed."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from agent_spend._model.events import Event, SendInfo
from agent_spend._runtimes.copilot.charges import GAP, GITHUB, charges_of
from agent_spend._runtimes.copilot.files import RunFiles, Trail
from agent_spend._runtimes.copilot.journal import Journal
from agent_spend._runtimes.copilot.wire import Usage


def recover(kept: Mapping[str, Any]) -> Iterator[Event]:
    yield SendInfo(saved_state=GAP)
    trail = Trail(**{name: kept[name] for name in Trail._fields if name in kept})
    if (files := RunFiles.find(trail, over=True)) is None:
        return
    found = files.read(last=True)
    if trail.prompted_ns is None and trail.message_id is None:
        yield SendInfo(session_id=files.run.session_id, resumed=not files.run.is_new)
    else:
        found = _of_one_send(found, files.journal, trail)
    for usage in found:
        yield from charges_of(usage.on_own_key() if trail.own_key else usage)
    yield SendInfo(billing="api" if any(usage.billing for usage in found) else None)
    if any(usage.cost is not None for usage in found):
        yield GITHUB


def _of_one_send(found: list[Usage], journal: Journal, trail: Trail) -> list[Usage]:
    """From its prompt to the next. A subagent's requests go by when the subagent was started."""
    taken_up = (prompt.at_ns for prompt in journal.prompts if prompt.message_id == trail.message_id)
    start = next(taken_up, math.inf) if trail.prompted_ns is None else trail.prompted_ns
    end = next((prompt.at_ns for prompt in journal.prompts if prompt.at_ns > start), math.inf)
    return [
        usage
        for usage in found
        if start <= journal.subagents.get(usage.agent or "", usage.at_ns) < end
    ]
