"""Finds, in OpenCode's database, the steps of a send whose process died."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from agent_spend._model.events import Event, SendInfo
from agent_spend._runtimes.opencode.charges import about, charges
from agent_spend._runtimes.opencode.history import History, Reach
from agent_spend._runtimes.opencode.paths import SETTINGS
from agent_spend._runtimes.opencode.saved_state import Mark
from agent_spend._runtimes.opencode.storage import read_stored

_STORED_WITHIN = 10_000
"""Milliseconds. A prompt that is stored later than this after a send's start is another send's."""
_SECONDS = 5.0


def trail(
    env: Mapping[str, str], session_id: str, since: int, prompted: int | None, mark: Mark
) -> SendInfo:
    """Prompts stored up to `prompted` are known to be the send's. `mark` is what it would leave."""
    where = {name: env[name] for name in SETTINGS if name in env}
    times = {"since": since, "prompted": prompted, "booked": mark.booked, "owed": mark.owed}
    return SendInfo(trail={"env": where, "session": session_id, **times})


def recover(found: Mapping[str, Any]) -> Iterator[Event]:
    session_id, since = found["session"], found["since"]
    mark = Mark(found["booked"], found["owed"])
    history = read_stored(found["env"], session_id, Reach(since), _SECONDS) or History(session_id)
    prompts = history.prompt_times
    own = found["prompted"] or next((t for t in prompts if t <= since + _STORED_WITHIN), 0)
    until = next((time for time in prompts if time > own), math.inf)
    steps = [step for step in mark.due(history.since(since)) if step.created < until]
    yield from map(about, steps[:1])
    for step in [*steps, *(history.title(since) if steps else ())]:
        yield from charges(step)
    if until == math.inf:  # or a later send has left its own bookmark
        yield mark.after(steps, mark.owed).fact
