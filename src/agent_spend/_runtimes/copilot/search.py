"""Finds the run of a plain `copilot -p`, which prints nothing that names it.

Its run began after the launch, with the command's prompt. Others may have too, so while it runs it
must also be held by our own child. Once it has ended, it must be the only one that fits.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agent_spend._base.json_lines import read_backwards
from agent_spend._base.processes import PROCESSES, lineage
from agent_spend._base.wire import obj
from agent_spend._contract.runtime import Launch
from agent_spend._runtimes.copilot import wire
from agent_spend._runtimes.copilot.flags import Flags
from agent_spend._runtimes.copilot.home import holders
from agent_spend._runtimes.copilot.journal import Run, journals, opened

_MARKERS = [f'"{kind}"'.encode() for kind in (*wire.OPENINGS, "user.message")]
_CLOCK_TICK_NS = 10**6


def while_running(home: Path, launch: Launch, flags: Flags) -> list[Run]:
    """Nothing if one that fits has ended already, since that may have been ours."""
    held = {run: holders(run.path) or [] for run, _ in _fitting(home, launch, flags)}
    if not all(held.values()):
        return []
    prompt = os.fsencode(flags.prompt or "")
    return [run for run, pids in held.items() if any(_is_ours(pid, prompt) for pid in pids)]


def once_ended(home: Path, launch: Launch, flags: Flags, ended_ns: int) -> list[Run]:
    """A new session that is still open, or that began in another folder, is somebody else's."""
    folder = os.path.realpath(Path(launch.cwd, flags.folder))
    runs = [
        run
        for run, cwd in _fitting(home, launch, flags)
        if run.began_ns <= ended_ns
        and not (run.is_new and (holders(run.path) or cwd not in (folder, None)))
    ]
    return [run for run in runs if run.session_id == flags.session_id] or runs


def _fitting(home: Path, launch: Launch, flags: Flags) -> Iterator[tuple[Run, object]]:
    """Each with its working folder."""
    since_ns, prompt = launch.started_ns - _CLOCK_TICK_NS, (flags.prompt or "").strip()
    for path in journals(home, flags.session_id, since_ns):
        fits = False
        for event in read_backwards(path, *_MARKERS):
            kind, data = event.get("type"), obj(event.get("data"))
            if wire.timestamp(event.get("timestamp")) < since_ns:
                break
            if kind in wire.OPENINGS:
                if fits and (run := opened(path, event)) is not None:
                    yield run, obj(data.get("context")).get("cwd")
                fits = False
            elif kind == "user.message" and "agentId" not in event and wire.begins_a_send(data):
                fits = str(data.get("content")).strip() == prompt


def _is_ours(pid: int, prompt: bytes) -> bool:
    """It descends from a child of ours, and no other child may be running the same prompt."""
    line = lineage(pid)
    if os.getpid() not in line[1:]:
        return False
    ours = line[line.index(os.getpid()) - 1]
    with suppress(OSError):
        listings = (PROCESSES / "self/task").glob("*/children")
        children = [child for listing in listings for child in listing.read_text().split()]
        others = {_command(child) for child in children if child != str(ours)} - {_command("self")}
        return not any(prompt in other or other == _command(ours) for other in others)
    return False


def _command(pid: int | str) -> bytes:
    return (PROCESSES / f"{pid}/cmdline").read_bytes()
