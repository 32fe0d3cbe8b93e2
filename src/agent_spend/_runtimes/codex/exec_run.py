"""Decodes one run of `codex exec --json`.

Its output names no turn and no request, and has a token total only at the end. So the cost comes
from the rollouts, in which this run's turns must be told from those of other processes.
"""

import signal

from agent_spend._base.wire import Json
from agent_spend._contract.decoder import Exit, Host, LineDecoder, Send
from agent_spend._model.events import Ended, SendInfo, Unmetered
from agent_spend._model.record import Outcome
from agent_spend._runtimes.codex.baseline import Baseline
from agent_spend._runtimes.codex.charges import Charges, charge_nothing, gaps
from agent_spend._runtimes.codex.command import CommandLine
from agent_spend._runtimes.codex.exec_output import Output
from agent_spend._runtimes.codex.exec_total import tell_growth
from agent_spend._runtimes.codex.home import codex_home
from agent_spend._runtimes.codex.recorded_turn import RecordedTurn
from agent_spend._runtimes.codex.rollout_paths import created_ms
from agent_spend._runtimes.codex.rollouts import Found, Rollouts
from agent_spend._runtimes.codex.settings import flagged_settings, settings_of
from agent_spend._runtimes.codex.trail import Trail

_NO_ROLLOUT = "its session files are out of reach; set CODEX_HOME, and leave out --ephemeral"
_POLLS_FOR_A_ROLLOUT = 20
_CLOCK_SLACK_MS = 1000


class ExecRun(LineDecoder):
    def __init__(self, host: Host, line: CommandLine) -> None:
        self._host, self._line = host, line
        self._output = Output()
        self._trail: Trail | None = None
        self._rollouts: Rollouts | None = None
        self._found = Found()
        self._polls = 0

    @property
    def ignores_sigint(self) -> bool:
        return self._line.own.has("review")

    def prompted(self, send: Send, message: Json | None, at_ns: int) -> None:
        self._send, self._charges = send, Charges(send, self._output.tiers)
        if self._line.hint:
            send.warn_cannot_stop(self._line.hint)

    async def received(self, message: Json, at_ns: int) -> None:
        """A line that is skipped needs no care: those that matter are short."""
        self._output.take(message)
        if self._trail is None and (thread_id := self._output.thread_id):
            self._send.report(SendInfo(session_id=thread_id))
            self._trail = await self._trail_of(thread_id)
            self._rollouts = self._trail.rollouts()
        if self._trail:
            if message.get("type") == "turn.started" and self._output.turns == 1:
                self._trail = self._trail._replace(begun_by_ms=at_ns // 10**6 + _CLOCK_SLACK_MS)
            self._leave_trail(self._trail)

    async def poll(self) -> None:
        if self._output.turns and not self._send.ended:
            await self._read()
            self._tell(self._proven() or self._running())
            self._polls += 1
            if self._polls == _POLLS_FOR_A_ROLLOUT and not (self._trail and self._trail.roots):
                self._send.warn_cannot_stop(_NO_ROLLOUT)

    async def close(self, how: Exit) -> None:
        send, output = self._send, self._output
        if send.ended:
            return
        only_forked = self._line.own.has("fork") and not (output.turns or output.outcome)
        if only_forked and output.thread_id and how.code == 0:
            charge_nothing(send)
        elif output.thread_id:
            await self._settle(how.at_ns)
        if output.outcome:
            send.report(Ended(output.outcome, at_ns=how.at_ns))
        elif not how.is_ours:
            send.report(Ended(self._outcome_of(how.code), at_ns=how.at_ns))

    def _outcome_of(self, exit_code: int | None) -> Outcome:
        """The outcome of a run that printed none. Codex answers SIGINT by exiting with 1."""
        aborted = any(turn.aborted for turn in self._claimed()[-1:])
        if exit_code == -signal.SIGINT or (exit_code == 1 and aborted):
            return "cancelled"
        if exit_code is None or exit_code < 0 or self._output.turns:
            return "died"
        return "failed" if exit_code else "passed"

    async def _trail_of(self, thread_id: str) -> Trail:
        launch = self._line.own
        since_ms = launch.started_ns // 10**6
        if self._is_new(thread_id) and (self._line.is_fresh or launch.has("fork")):
            since_ms = created_ms(thread_id) or since_ms
        settings = await self._host.in_thread(settings_of, self._line, True)
        tier = (settings or flagged_settings(self._line)).tier
        return Trail(str(codex_home(launch.env, launch.cwd)), thread_id, since_ms, tier=tier)

    def _is_new(self, thread_id: str) -> bool:
        """A thread that is older than the launch was resumed, whatever the arguments show."""
        born_ms = created_ms(thread_id)
        return born_ms is None or born_ms >= self._line.own.started_ns // 10**6 - _CLOCK_SLACK_MS

    def _leave_trail(self, trail: Trail) -> None:
        self._trail = trail._replace(left_out=tuple(sorted(self._output.tiers.left_out)))
        self._send.report(self._trail.about)

    async def _read(self) -> None:
        if self._rollouts:
            self._found = await self._host.in_thread(self._rollouts.read, True) or self._found

    def _tell(self, own: list[RecordedTurn]) -> list[RecordedTurn]:
        """Take these turns as this run's, for good. Gives all its turns, its subagents' too."""
        if (trail := self._trail) is None:
            return []
        roots = tuple(dict.fromkeys([*trail.roots, *(turn.root for turn in own)]))
        if not roots:
            return []
        self._leave_trail(trail := trail._replace(roots=roots))
        for last in self._claimed()[-1:]:
            self._send.report(SendInfo(model=last.model, provider=last.provider))
        turns = trail.turns_in(self._found)
        for turn in turns:
            self._charges.tell_recorded(turn, trail)
        return turns

    async def _settle(self, at_ns: int) -> None:
        send, output = self._send, self._output
        if output.outcome is None:
            send.report(Unmetered("no_result"))
        await self._read()
        trail = self._trail
        if trail and self._line.is_fresh and self._printed_total and not self._recent():
            # Codex's clock may be behind ours. The total will tell which turn is this run's.
            self._trail = trail._replace(since_ms=created_ms(trail.thread) or trail.since_ms)
            self._rollouts = self._trail.rollouts()
            await self._read()
        proven = self._proven()
        turns = self._tell(proven if self._printed_total else self._first())
        own = self._claimed()
        # Turns that passed with no request at all may have records of another form.
        if not own or (output.outcome == "passed" and not self._charges.any):
            send.warn_cannot_stop(_NO_ROLLOUT)
            settings = await self._host.in_thread(settings_of, self._line, self._line.direct)
            settings = settings or flagged_settings(self._line)
            fresh = self._line.is_fresh and self._is_new(output.thread_id or "")
            tell_growth(self._host, send, self._line, output, settings, at_ns, fresh=fresh)
            return
        if not all(turn.completed for turn in turns[len(own) :]):
            send.report(Unmetered("cut_request"))
        send.report(*gaps(turns, cut=output.reconnected))
        if output.outcome == "passed" and not any(turn.requests for turn in turns):
            send.report(Unmetered("no_usage"))
        last = own[-1]
        total = last.total
        if self._printed_total and not proven:  # the rollout stops short of what was printed
            send.report(Unmetered("no_usage"))
            total = output.total
        if total is not None:
            send.report(
                SendInfo(saved_state=Baseline(total, model=last.model, tier=last.tier).saved_state)
            )
        if output.outcome and not any(turn.unreported or turn.damaged for turn in own):
            charge_nothing(send)

    # Which of the thread's turns are this run's

    @property
    def _printed_total(self) -> bool:
        """A review's total is not that of its thread."""
        passed = self._output.outcome == "passed" and self._output.total is not None
        return passed and not self._line.own.has("review")

    def _recent(self) -> list[RecordedTurn]:
        since_ms = self._trail.since_ms if self._trail else 0
        return [turn for turn in self._found.own if (created_ms(turn.root) or 0) >= since_ms]

    def _claimed(self) -> list[RecordedTurn]:
        roots = self._trail.roots if self._trail else ()
        return [turn for turn in self._found.own if turn.root in roots]

    def _proven(self) -> list[RecordedTurn]:
        """The turns that led to the total in the output."""
        turns = self._recent() if self._printed_total else []
        for end, turn in enumerate(turns, 1):
            if turn.total == self._output.total:
                return turns[max(0, end - max(1, self._output.turns)) : end]
        return []

    def _running(self) -> list[RecordedTurn]:
        """Codex lets one process at a time write to a thread, so the turn under way is ours."""
        turns, roots = self._recent(), self._trail.roots if self._trail else ()
        wanted = self._output.outcome is None and len(roots) < self._output.turns
        unended = {turn.root for turn in turns if turn.ending is None}
        return turns[-1:] if wanted and turns and unended == {turns[-1].root} else []

    def _first(self) -> list[RecordedTurn]:
        """For a run that printed no total: as many as it began, from the first that may be its."""
        turns, claimed = self._recent(), self._claimed()
        start = next((at for at, turn in enumerate(turns) if claimed and turn is claimed[0]), 0)
        return turns[start : start + max(1, self._output.turns)]
