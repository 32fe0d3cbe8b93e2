"""Shows a person at a terminal how far the watcher has caught up. Cron gets no output."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agent_spend._cli.doctor.finding import counted
from agent_spend._cli.terminal import printable
from agent_spend._model.budgets import money
from agent_spend._model.record import Origin
from agent_spend._sources.watch.watcher import Watcher
from agent_spend._sources.watch.writer import TurnWriter

_CLEAR_LINE = "\r\x1b[K"
_BOOKED: dict[Origin, str] = {
    "history": "from before the first watch, for the ledger alone",
    "watch": "since the last watch",
}


@contextmanager
def shown(watcher: Watcher, writer: TurnWriter) -> Iterator[Callable[[float], object]]:
    if not sys.stderr.isatty():
        yield bool
        return
    last = None

    def show(share: float) -> None:
        nonlocal last
        if last != (last := f"{_CLEAR_LINE}Reading session files: {share:.0%}"):
            print(last, end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        print(_CLEAR_LINE, end="", file=sys.stderr)
    print(*_summary(watcher, writer), sep="\n", file=sys.stderr)


def _summary(watcher: Watcher, writer: TurnWriter) -> list[str]:
    if not any(watched.files.known for watched in watcher.folders):
        places = (f"  {it.runtime}: {printable(str(it.source.roots[0]))}" for it in watcher.folders)
        return ["No session files yet in:", *places]
    lines = [
        f"Booked {counted(writer.sends[origin], 'send')} of {money(writer.cost[origin])} {whence}."
        for origin, whence in _BOOKED.items()
        if origin in writer.sends
    ]
    return lines or ["Nothing new."]
