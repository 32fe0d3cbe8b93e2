"""Turns the rollouts of one session, its subagents' too, into turns for `agent-spend watch`."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from agent_spend._contract.files import Turn
from agent_spend._model.events import Ended
from agent_spend._runtimes.codex import rollout_paths
from agent_spend._runtimes.codex.home import is_open
from agent_spend._runtimes.codex.recorded_turn import RecordedTurn
from agent_spend._runtimes.codex.rollout import Rollout
from agent_spend._runtimes.codex.rollouts import read_together
from agent_spend._runtimes.codex.settings import configured_tier
from agent_spend._runtimes.codex.unheard import Unheard


def session_in(path: Path) -> str | None:
    return rollout_paths.session_of(rollout_paths.header(path, whole=True))


class SessionReader:
    def __init__(self, home: Path, session_id: str, since_ns: int) -> None:
        self._home, self._session_id, self._since_ns = home, session_id, since_ns
        self._tier = configured_tier(home)
        self._files: dict[str, Rollout] = {}  # by name: a file can be seen in two places
        self._placed: set[tuple[str, str]] = set()
        self._open: dict[str, tuple[Turn, Unheard]] = {}  # by the turn's id

    def read(self, paths: Sequence[Path]) -> Iterator[Turn]:
        for path in paths:
            if path.name not in self._files:
                meta = rollout_paths.header(path, whole=True)
                self._files[path.name] = Rollout(self._home, path, meta, None)
        files = self._files.values()
        own, others = read_together(
            (file for file in files if not file.agent), (file for file in files if file.agent)
        )
        for part in (*own, *sorted(others, key=attrgetter("started_ns"))):
            if (part.thread, part.id) not in self._placed and not self._may_yet_have_root(part):
                self._placed.add((part.thread, part.id))
                self._place(part)
        turns = sorted(self._open.values(), key=lambda it: it[0].started_ns)
        # An unprompted turn is metered with the one before it, so that one is not left out.
        prompted = (turn.started_ns for turn, _ in turns if not turn.unprompted)
        needed_ns = max((at for at in prompted if at < self._since_ns), default=0)
        for turn, unheard in turns:
            is_wanted = turn.started_ns >= needed_ns or _last_ns(unheard) >= self._since_ns
            if self._update(turn, unheard, own[-1:]) and (is_wanted or not turn.ended):
                yield turn

    def is_at_work(self, turn: Turn) -> bool | None:
        parts = self._open[turn.id][1].parts if turn.id in self._open else ()
        answers = {is_open(self._home, part.thread) for part in parts if not _is_over(part)}
        return True if True in answers else None if None in answers else False

    def _may_yet_have_root(self, part: RecordedTurn) -> bool:
        """A review begins in its own file a moment before it does in the user's."""
        return bool(part.agent) and not (part.root in self._open or part.charges or _is_over(part))

    def _place(self, part: RecordedTurn) -> None:
        """A subagent that wakes when all else for its root has ended has a turn of its own."""
        if part.root in self._open:
            unheard = self._open[part.root][1]
            if not all(map(_is_over, unheard.parts)) or part.started_ns <= _last_ns(unheard):
                unheard.parts.append(part)
                return
        turn = Turn(part.id if part.agent else part.root, self._session_id, part.started_ns)
        turn.unprompted = bool(part.agent) or part.trigger == "goal"
        turn.typed, turn.branch = part.trigger == "user", part.branch
        self._open[turn.id] = turn, Unheard([part], self._tier)

    def _update(self, turn: Turn, unheard: Unheard, newest: Sequence[RecordedTurn]) -> bool:
        """Whether it has grown. A shell command of the user's own is a turn without a model."""
        parts, known = unheard.parts, len(turn.events)
        is_send = any(part.model or part.charges or part.unreported for part in parts)
        if is_send:
            turn.cwd = parts[0].cwd
            turn.events += unheard.news()
        if parts[0].overtaken or all(map(_is_over, parts)):
            del self._open[turn.id]
            if is_send:
                turn.events += unheard.closing()
                turn.events += [unheard.saved_state() for part in newest if part is parts[0]]
                turn.events.append(Ended(unheard.outcome, parts[0].error_type, _last_ns(unheard)))
        return len(turn.events) > known


def _is_over(part: RecordedTurn) -> bool:
    return part.ending is not None or part.overtaken


def _last_ns(unheard: Unheard) -> int:
    return max(part.last_ns for part in unheard.parts)
