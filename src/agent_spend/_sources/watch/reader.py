"""Parses session files in a child process, while the watcher records the turns found so far.

Parsing takes about as long as recording, so a long history keeps two cores busy. The two
processes exchange pickles over pipes: one `ReadRequest`, and then batches until each job has its
`GroupEnd`. The child only reads, and it exits as soon as its input closes.
"""

import dataclasses
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from agent_spend._base.guard import log_fault, warn_once
from agent_spend._contract.files import SessionFiles, SessionLog, Turn
from agent_spend._model.events import Ended

TURNS_AT_ONCE = 200
"""Well below the 2,048 spans that a batch span processor holds."""
_HOUR_NS = 3600 * 10**9
_SILENCE_NS = {False: -_HOUR_NS, None: _HOUR_NS, True: 12 * _HOUR_NS}
"""How long an unfinished turn may be silent, by whether a process has its session open."""


class GroupJob(NamedTuple):
    """Asks for the turns that are new, or have grown, in one group of files."""

    group: str
    paths: list[str]
    goes_on: bool
    """The parser of the last job may be used again. A new one starts from the next two fields."""
    since_ns: int
    state: str | None


class ReadRequest(NamedTuple):
    source: SessionFiles
    jobs: list[GroupJob]
    kept: set[str]
    """The groups whose parsers are kept for later requests."""


class SessionTurns(NamedTuple):
    group: str
    turns: list[Turn]


class GroupEnd(NamedTuple):
    group: str
    outcome: Literal["read", "unreadable", "failed"]
    unfinished: Sequence[tuple[str, str]] = ()
    """The session and the id of each turn that is still running."""
    state: str | None = None
    """What the parser saves, if no turn is running."""


Batch = list[SessionTurns | GroupEnd]


class ParserProcess:
    """Starts the child when it is first needed, and sends it requests."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._unanswered = 0

    def start(self) -> "subprocess.Popen[bytes]":
        """Start the child, unless it is running and ready for a request."""
        # If the last answers were not all taken, its parsers are ahead of the watcher.
        if self._child is None or self._unanswered or self._child.poll() is not None:
            self.close()
            # `multiprocessing` would start a third process, and import from the working folder.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                # Ctrl-C must reach only the watcher, on every system.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        return self._child

    def read(self, request: ReadRequest) -> Iterator[Batch]:
        """Yield the answers in the order of the jobs, or raise `ChildProcessError`."""
        if not request.jobs:
            return
        child = self.start()
        assert child.stdin and child.stdout  # noqa: PT018
        self._unanswered = len(request.jobs)
        try:
            pickle.dump(request, child.stdin)
            child.stdin.flush()
            while self._unanswered:
                batch: Batch = pickle.load(child.stdout)
                self._unanswered -= sum(isinstance(it, GroupEnd) for it in batch)
                yield batch
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ChildProcessError("the process that reads the session files has died") from error

    def close(self) -> None:
        if self._child is not None:
            with suppress(OSError), self._child:  # this closes the pipes, and waits
                self._child = None


def given_up(source: SessionFiles, turn: Turn) -> Turn:
    """Return a copy of a turn that its files will never end, with the reports that end it."""
    at_ns = min(turn.last_ns, time.time_ns())
    last = source.last_reports(turn)
    dated = (it._replace(at_ns=at_ns) if isinstance(it, Ended) else it for it in last)
    return dataclasses.replace(turn, events=[*turn.events, *dated])


def warn_unreadable(error: OSError) -> None:
    """Warn of a file that cannot be read. A missing one is normal, as runtimes delete theirs."""
    if not isinstance(error, FileNotFoundError):
        message = "cannot read %r (%s); its spend, and that of any like it, is left out for now"
        warn_once("unreadable", message, error.filename, error.strerror)


# The rest runs in the child.


def serve() -> None:
    """Answer each request on another thread, so that this one sees when the watcher has gone."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr  # a plug-in may print
    folders = defaultdict[tuple[Path, ...], dict[str, _OpenGroup]](dict)
    with suppress(EOFError, pickle.UnpicklingError):  # the watcher can die while it writes
        while request := pickle.load(sys.stdin.buffer):
            args = request, folders[request.source.roots], answers
            threading.Thread(target=_answer, args=args, daemon=True).start()
    os._exit(0)


class _OpenGroup:
    """Keeps a group's parser, and its turns that have not ended."""

    def __init__(self, source: SessionFiles, job: GroupJob) -> None:
        self._source, self._log = source, SessionLog(source, job.group, job.since_ns)
        self._unfinished: set[Turn] = set()
        if job.state is not None:
            self._log.parser.restore(job.state)

    def read(self, paths: list[Path]) -> Iterator[Turn]:
        yield from self._changed(paths)
        # A process writes a turn's end before it exits, so look again before giving a turn up.
        if abandoned := set(filter(self._seems_abandoned, self._unfinished)):
            yield from (changed := list(self._changed(paths)))
            for turn in abandoned.difference(changed):
                self._unfinished.remove(turn)
                yield given_up(self._source, turn)

    def end(self) -> GroupEnd:
        keys = [(turn.session_id, turn.id) for turn in self._unfinished]
        return GroupEnd(self._log.group, "read", keys, None if keys else self._log.parser.save())

    def _changed(self, paths: list[Path]) -> Iterator[Turn]:
        for turn in self._log.read(paths):
            (self._unfinished.discard if turn.ended else self._unfinished.add)(turn)
            yield turn

    def _seems_abandoned(self, turn: Turn) -> bool:
        return time.time_ns() - turn.last_ns > _SILENCE_NS[self._source.is_running(turn)]


def _answer(request: ReadRequest, groups: dict[str, _OpenGroup], answers: BinaryIO) -> None:
    """Send the batches. The next one is parsed while the watcher records the last."""
    try:
        for batch in _batches(request, groups):
            pickle.dump(batch, answers)
            answers.flush()
    except BaseException as error:
        if not isinstance(error, OSError):  # or else the watcher has closed the pipe
            log_fault(_answer, error)
        os._exit(1)


def _batches(request: ReadRequest, groups: dict[str, _OpenGroup]) -> Iterator[Batch]:
    for name in groups.keys() - request.kept:
        del groups[name]
    batch: Batch = []
    size = 0
    for job in request.jobs:
        for answer in _run(request, job, groups):
            if size >= TURNS_AT_ONCE:
                yield batch
                batch, size = [], 0
            batch.append(answer)
            size += len(answer.turns) if isinstance(answer, SessionTurns) else 1
    yield batch


def _run(
    request: ReadRequest, job: GroupJob, groups: dict[str, _OpenGroup]
) -> Iterator[SessionTurns | GroupEnd]:
    """Yield a session at a time, so that a long history is not held whole."""
    group = groups.pop(job.group, None)  # one whose read is cut short is not used again
    try:
        if group is None or not job.goes_on:
            group = _OpenGroup(request.source, job)
        turns = group.read(sorted(map(Path, job.paths)))
        for _, of_session in groupby(turns, attrgetter("session_id")):
            yield SessionTurns(job.group, list(of_session))
        yield group.end()
        if job.group in request.kept:
            groups[job.group] = group
    except OSError as error:
        warn_unreadable(error)
        yield GroupEnd(job.group, "unreadable")
    except Exception as fault:  # one strange file must not stop the others
        log_fault(type(request.source), fault)
        yield GroupEnd(job.group, "failed")
