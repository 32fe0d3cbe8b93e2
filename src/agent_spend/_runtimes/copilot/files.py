"""Reads a session's journal, `session-state/ID/events.jsonl`, for every way of metering Copilot.

No line marks a turn's end. An agent has finished after a step that asked for no tool, and a turn
when all its agents have. What wakes one later, such as a background task, is unprompted.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from agent_spend import plugin
from agent_spend._runtimes.copilot.command import home_of
from agent_spend._runtimes.copilot.cost import AFTER_GAP, GITHUB, NO_USAGE, SendMeter
from agent_spend._runtimes.copilot.messages import (
    OPENINGS,
    SUBAGENT_ENDS,
    CopilotEvent,
    CopilotUsage,
)
from agent_spend._runtimes.copilot.requests import EarlierTotals, Requests
from agent_spend.plugin import Ended, FileEvent, InTurn, Outcome, Prompt, Report, SendInfo
from agent_spend.plugin.tools import Json, Tail, decode, has_changed, is_alive, obj, text

_JOURNAL = "events.jsonl"
_LOCK = re.compile(r"inuse\.(\d{1,9})\.lock")
# Few and wide, since each is one more pass over every line.
_MARKERS = b'"session. "assistant. "subagent. "user.message" "abort" _call_success"'.split()
_STEP = "assistant.turn_start"
_STARTS = (_STEP, "subagent.started")
# The journal has only steps, each of one call. A retry within a step leaves no trace.
_AS_CALL = {
    _STEP: "model.call_start",
    "session.usage_record": "assistant.usage",
    "assistant.message": "assistant.message",
    "session.error": "model.call_failure",
}


class _Turn(SendMeter):
    """Follows the steps of one turn's agents. None stands for the main agent."""

    def __init__(self, prompt: Prompt, found: list[FileEvent]) -> None:
        super().__init__(lambda report: found.append(InTurn(prompt.id, report)))
        self.started_ns = self.last_ns = prompt.at_ns
        self.working: set[str | None] = set()
        self.with_steps: set[str | None] = set()
        """The agents whose steps the journal announces. CLI 1.0.80 leaves out a subagent's."""
        self._in_last_step: set[str | None] = set()
        self.in_step = self.on_autopilot = False
        self.model: str | None = None

    def see(self, event: CopilotEvent) -> None:
        kind, agent = event.type, event.agent
        if kind in _AS_CALL:
            self.count_call(event._replace(type=_AS_CALL[kind]))
        if kind in _STARTS:
            self.working.add(agent)
            self._in_last_step.discard(agent)
            if kind == _STEP:
                self.with_steps.add(agent)
        elif kind == "assistant.message":
            self.answered += agent is not None and agent not in self.with_steps
            self.model = self.model or text(event.data.get("model"))
            goes_on = event.data.get("toolRequests") or (agent is None and self.on_autopilot)
            (self._in_last_step.discard if goes_on else self._in_last_step.add)(agent)
        elif kind == "assistant.turn_end":
            self.working -= self._in_last_step & {agent}
        elif kind in SUBAGENT_ENDS and agent is not None:
            self.working.discard(agent)
        if agent is None:
            self._see_main_agent(event)
        if not self.working or kind.startswith("assistant."):
            self.last_ns = max(self.last_ns, event.at_ns)

    def _see_main_agent(self, event: CopilotEvent) -> None:
        self.note_outcome(event)
        if event.type in (_STEP, "assistant.turn_end"):
            self.in_step = event.type == _STEP
        elif event.type == "session.task_complete":
            self.on_autopilot = False
            self._in_last_step.add(None)
            self.working -= set() if self.in_step else {None}
        elif event.type == "session.error":
            self.working.discard(None)
        elif event.type == "abort":
            self.working.clear()


class Parser(plugin.Parser):
    """Follows one journal. A turn's id is its run's id, a slash, and the id of its message."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._tail = folder, Tail(folder / _JOURNAL, strict=True)
        self._requests = Requests(folder.parents[1], folder.name)
        self._found: list[FileEvent] = []
        self._open: list[_Turn] = []
        self._turn_of: dict[str | None, _Turn] = {}
        self._names: dict[str | None, str | None] = {}
        self._aborted: set[str | None] = set()
        """Subagents on their way out. They can still announce a step, but never make it."""
        self._context: Json = {}
        self._is_new = self._is_typed = self._is_shared = self._has_gap = False
        self._copied_until_ns = self._now_ns = 0
        self._at_last_exit: str | None = None

    def read(self, paths: Sequence[Path]) -> list[FileEvent]:
        has_exited = not holders(self._folder)
        for event in map(CopilotEvent.of, self._tail.read(*_MARKERS)):
            at_ns = event.at_ns or self._now_ns
            if at_ns < self._copied_until_ns:  # a fork's first line is newer than what it copied
                self._requests.totals.forget()
                self._is_new = False
            elif at_ns:
                self._copied_until_ns, self._now_ns = 0, at_ns
                self._see(event._replace(at_ns=at_ns))
        if has_exited and self._open:
            self._add_stored(2**63)
        elif any(turn.missing_steps for turn in self._open):  # a row can follow its line
            self._add_stored(self._now_ns)
        for turn in self._finished():
            if has_exited or not (turn.missing_steps or turn.awaits_credits):
                self._end(turn)
        found, self._found[:] = self._found[:], []
        return found

    def save(self) -> str | None:
        """Give the state at the last exit. Within a run, a request's id depends on all before."""
        return self._at_last_exit

    def restore(self, state: str) -> None:
        if saved := decode(state, tuple[int, str, EarlierTotals]):
            offset, exit_id, totals = saved
            line = next(Tail(self._tail.path, offset, strict=True).read(*_MARKERS), {})
            if line.get("type") == "session.resume" and line.get("parentId") == exit_id:
                self._tail.offset, self._requests.totals, self._at_last_exit = offset, totals, state

    def _see(self, event: CopilotEvent) -> None:
        if event.agent is None:
            self._see_session(event)
        elif event.agent in self._aborted and event.type in (_STEP, *SUBAGENT_ENDS):
            self._aborted.remove(event.agent)
            return
        elif event.type == "subagent.started":
            self._names[event.agent] = text(event.data.get("agentName"))
        request = self._requests.in_journal(event)
        turn = self._owner(event.agent, text(event.data.get("parentId")))
        if request or event.type in _STARTS:
            if turn and not turn.working and not (request and request.request_id in turn.requests):
                self._end(turn)
                turn = None
            turn = self._turn_of[event.agent] = turn or self._begin(event, unprompted=True)
            turn.see(event)
            if request:
                self._add(turn, request)
        elif turn and turn.working:
            turn.see(event)
        if any(turn.missing_steps for turn in self._open):
            self._add_stored(event.at_ns)
        # A turn whose cost is open stays for the checkpoint that follows its last step.
        for turn in self._finished():
            if not (turn.missing_steps or turn.uncredited):
                self._end(turn)

    def _see_session(self, event: CopilotEvent) -> None:
        kind, data = event.type, event.data
        if kind in OPENINGS and event.id != self._requests.run_id:
            self._start_run(event)
        elif kind == "session.shutdown":
            self._end_run(event)
        elif event.is_checkpoint:
            self._add_credits(event)
            self._end_finished()
            self._has_gap = False
        elif kind == "abort" and None in self._turn_of:
            self._aborted = self._turn_of[None].working - {None}
        elif kind == "session.info" and data.get("infoType") == "rewind":
            self._requests.totals.forget()  # they may include what was erased after we recorded it
        elif kind == "session.context_changed":
            self._context = data
        elif kind == "session.model_change":
            self._is_typed |= data.get("source") == "startup"  # only the terminal UI writes it
        elif kind == "user.message":
            # Steering, autopilot and Copilot's own notices go on with the turn that is running.
            joins = data.get("delivery") == "steering" or data.get("isAutopilotContinuation")
            if not (joins or data.get("source")):
                self._start_turn(event)

    def _start_run(self, event: CopilotEvent) -> None:
        is_new = event.type == "session.start"
        if self._open:  # its process was killed, perhaps with lines in its buffer
            self._add_stored(event.at_ns - 1)
        if event.data.get("sessionWasActive") is not True:
            self._is_shared = bool(self._open) and event.data.get("alreadyInUse") is True
            for turn in list(self._open):
                self._end(turn, "died" if turn.working else None)
            self._is_new, self._is_typed = is_new, False
            self._context = obj(event.data.get("context")) or self._context
        if self._has_gap:
            self._requests.totals.forget()
        self._requests.start_run(event.id or str(event.at_ns), event.at_ns, is_new=is_new)
        self._copied_until_ns, self._has_gap = event.at_ns if is_new else 0, False

    def _start_turn(self, event: CopilotEvent) -> None:
        if before := self._turn_of.get(None):
            if before.working and not (None in before.with_steps or before.requests):
                return  # several messages were sent as one
            if None in before.working and before.in_step:
                self._end(before, "died")
            before.working.discard(None)  # its last tool was refused, or it was on autopilot
        self._end_finished()
        turn = self._begin(event, unprompted=False)
        turn.working.add(None)
        turn.on_autopilot = event.data.get("agentMode") == "autopilot"

    def _end_run(self, event: CopilotEvent) -> None:
        has_records = self._requests.has_records
        if not has_records:
            self._add_stored(event.at_ns)
        sums = self._requests.in_sums(event)
        for request in () if has_records else sums:
            self._add(self._owner_of_total(event), request)
        is_flagged = self._has_gap
        if not self._add_credits(event) and sums and has_records and not is_flagged:
            self._owner_of_total(event).report(NO_USAGE)
        crashed = event.data.get("shutdownType") == "error"
        for turn in list(self._open):
            is_cut = turn.working and (turn.in_step or turn.working != {None} or crashed)
            self._end(turn, "cancelled" if is_cut else None)
        self._has_gap = False
        state = self._tail.offset, event.id, self._requests.totals
        self._at_last_exit = json.dumps(msgspec.to_builtins(state))

    def _add_credits(self, event: CopilotEvent) -> bool:
        """Add what only the session's total shows, and return whether there was any."""
        last = self._open[-1] if self._open else None
        for turn in self._open if event.is_subtotal else ():
            turn.assume_own_key()
        steps = last.missing_steps if last and not self._has_gap else 0
        owners = {key: turn for turn in self._open for key in turn.uncredited}
        found = self._requests.in_total(event, owners, steps, last.model if last else None)
        for request in found:
            turn = owners.get(request.request_id) or self._owner_of_total(event)
            self._add(turn, request.replace(is_subtotal=event.is_subtotal and bool(steps)))
        return bool(found)

    def _owner_of_total(self, event: CopilotEvent) -> _Turn:
        """Choose a total's turn. After a gap, nothing shows which ended turns it belongs to."""
        if self._has_gap or not self._open:
            self._has_gap = False
            return self._begin(event, unprompted=True)
        return self._open[-1]

    def _add_stored(self, until_ns: int) -> None:
        """Add the store's rows, except those that a rewind erased, which predate their turn."""
        for request in self._requests.in_store(until_ns):
            if (turn := self._owner(request.agent)) and turn.started_ns <= request.at_ns:
                self._add(turn, request)

    def _add(self, turn: _Turn, request: CopilotUsage) -> None:
        turn.add(request.with_name(self._names.get(request.agent)))
        turn.last_ns = max(turn.last_ns, request.at_ns)

    def _owner(self, agent: str | None, parent: str | None = None) -> _Turn | None:
        return self._turn_of.get(agent) or self._turn_of.get(parent) or self._turn_of.get(None)

    def _finished(self) -> list[_Turn]:
        return [turn for turn in self._open if not turn.working]

    def _begin(self, event: CopilotEvent, *, unprompted: bool) -> _Turn:
        prompt = Prompt(
            f"{self._requests.run_id}/{event.message_id or event.at_ns}",
            event.at_ns,
            unprompted=unprompted,
            typed=self._is_typed,
            cwd=text(self._context.get("cwd")),
            branch=text(self._context.get("branch")),
            text_hash=hash(str(event.data.get("content")).strip()),
            overlaps=True,  # a background subagent can outlast the next prompt
        )
        self._found.append(prompt)
        self._open.append(turn := _Turn(prompt, self._found))
        self._turn_of[event.agent] = turn
        turn.report(SendInfo(resumed=not self._is_new))
        if self._is_shared:  # the lines of two processes cannot be told apart
            turn.report(NO_USAGE)
        self._is_new = False
        return turn

    def _end_finished(self) -> None:
        for turn in self._finished():
            self._end(turn)

    def _end(self, turn: _Turn, cut_as: Outcome | None = None) -> None:
        if turn.uncredited:  # they are estimated, so the next total must not add them again
            self._requests.totals.credits = None
        self._has_gap |= bool(turn.missing_steps)
        ending = Ended(cut_as) if cut_as else turn.ending
        turn.end(ending._replace(at_ns=turn.last_ns), whole=cut_as is None)
        self._open.remove(turn)
        self._turn_of = {agent: it for agent, it in self._turn_of.items() if it is not turn}


class Files(plugin.SessionFiles):
    """Describes one `session-state` folder. A group is a session."""

    def is_session_file(self, path: str) -> bool:
        """Accept only the journal. A session's folder also holds the agent's files, of any name."""
        inside = path.removeprefix(f"{self.roots[0]}{os.sep}")
        return inside.partition(os.sep)[2] == _JOURNAL

    def group_of(self, path: Path) -> str | None:
        return text(path.parent.name)

    def parser(self, group: str, since_ns: int) -> Parser:
        return Parser(self.roots[0] / group)

    def paths_of(self, group: str, since_ns: int) -> list[Path]:
        journal = self.roots[0] / group / _JOURNAL
        return [journal] if os.path.isfile(journal) else []  # noqa: PTH113 - it never raises

    def changed_since(self, since_ns: int) -> dict[str, list[Path]]:
        """Also return a session that a process has opened, but has no journal yet."""
        found = {}
        with suppress(OSError, ValueError):
            for folder in filter(lambda it: text(it.name), self.roots[0].iterdir()):
                if has_changed(folder, since_ns) or has_changed(folder / _JOURNAL, since_ns):
                    found[folder.name] = self.paths_of(folder.name, since_ns)
        return found

    def is_running(self, turn: plugin.Turn) -> bool:
        return bool(holders(self.roots[0] / turn.session_id))

    def recover(self, location: plugin.Location) -> Iterable[Report]:
        return sorted([*super().recover(location), AFTER_GAP], key=lambda it: it == GITHUB)


def holders(session_folder: Path) -> set[int]:
    """Return the live processes that have a session open. A killed one leaves its lock."""
    with suppress(OSError):
        locks = (_LOCK.fullmatch(it.name) for it in session_folder.iterdir())
        return set(filter(is_alive, (int(lock[1]) for lock in locks if lock)))
    return set()


def session_files(env: Mapping[str, str]) -> list[Files]:
    """Return the folder that `COPILOT_HOME` names, and the usual one."""
    homes = home_of(env), plugin.home_folder(env) / ".copilot"
    return [Files(home / "session-state") for home in dict.fromkeys(map(Path.resolve, homes))]
