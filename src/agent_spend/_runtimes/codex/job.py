"""A user's turn on the app-server, with the turns of subagents and reviewers that it led to."""

from pathlib import Path

from agent_spend._contract.decoder import Exit, Host, Send
from agent_spend._model.events import Ended, SendInfo, Unmetered
from agent_spend._model.record import Outcome
from agent_spend._runtimes.codex.baseline import Baseline
from agent_spend._runtimes.codex.charges import Charges, charge_nothing, end_free, gaps
from agent_spend._runtimes.codex.recorded_turn import RecordedTurn
from agent_spend._runtimes.codex.rollout_paths import created_ms
from agent_spend._runtimes.codex.rollouts import Found, Rollouts
from agent_spend._runtimes.codex.threads import StreamedTurn, Thread
from agent_spend._runtimes.codex.tiers import Tiers
from agent_spend._runtimes.codex.trail import Trail
from agent_spend._runtimes.codex.usage import covers


class Job:
    def __init__(
        self,
        root: str,
        thread: Thread,
        send: Send,
        tier: str | None,
        *,
        host: Host,
        home: Path,
        tiers: Tiers,
    ) -> None:
        """`tier` is one for this turn alone."""
        self.root, self.thread, self.send = root, thread, send
        self.sends = [send]
        """With those that joined its turn. The cost goes on the first."""
        self.running = {thread.id}
        """The threads that may still spend for it."""
        self.interrupted: set[str] = set()
        self.reviews = 0
        self.delegated = False
        self.retried = False
        self.outcome: Outcome | None = None
        self.error_type: str | None = None
        self._host, self._tiers, self._tier = host, tiers, tier
        self._turns: dict[str, StreamedTurn] = {}
        self._threads_heard: set[str] = set()
        self._charges = Charges(send, tiers)
        self._trail: Trail | None = None
        self._rollouts: Rollouts | None = None
        self._found = Found()
        send.report(SendInfo(provider=thread.provider))
        if not thread.ephemeral and (since_ms := created_ms(root)):
            self._trail = Trail(str(home.absolute()), thread.id, since_ms, thread.path, (root,))
            self._leave_trail()

    def begin_turn(self, thread: Thread, turn_id: str) -> None:
        own = thread is self.thread
        self._turns[turn_id] = thread.begin_turn(turn_id, self.root, self._tier if own else None)
        self.running.add(thread.id)
        self._threads_heard.add(thread.id)
        if not own:
            self.delegated = True
            return
        self.send.report(SendInfo(model=thread.model, provider=thread.provider))
        if trail := self._trail:
            self._rollouts = self._rollouts or trail.rollouts()
            trail = trail._replace(tier=thread.tier)
            if self._tier:
                trail = trail._replace(turn_tiers={**trail.turn_tiers, turn_id: self._tier})
            if self.send.started.unprompted and self.root not in self._turns:
                trail = trail._replace(only=(*trail.only, turn_id))
            self._trail = trail
            self._leave_trail()

    def adopt(self, parent: Thread, child: Thread, model: str | None) -> None:
        """A subagent was started. Its turn may have begun, or may begin after its parent's ends."""
        child.inherit(parent, model)
        child.session_id, child.caller = self.send.about.session_id, self.send
        if child.id not in self._threads_heard:
            self.running.add(child.id)

    def awaits(self, thread_id: str) -> bool:
        """Whether a subagent's first turn is still to begin."""
        unheard = thread_id in self.running and thread_id not in self._threads_heard
        return unheard and thread_id != self.thread.id

    async def follow(self) -> None:
        """Tell the requests so far. A subagent's wait for the news of which model it has."""
        recorded = await self._tell_recorded(others=self.delegated or self.reviews > 0)
        for turn in self._turns.values():
            if turn.model and not _copies_with_all_of(turn, recorded):
                self._charges.tell_streamed(turn)

    async def finish(self, how: Exit) -> None:
        """End its sends. `how` is for a turn that has not reported its end."""
        ended = Ended(how.outcome, how.error_type, how.at_ns)
        if self.outcome:
            ended = Ended(self.outcome, self.error_type, how.at_ns)
        if self.running:
            self.send.report(Unmetered("cut_request" if self.outcome else "no_result"))
        self._rollouts = self._rollouts or (self._trail.rollouts() if self._trail else None)
        others = bool(self.delegated or self.reviews or self.running)
        self._settle(await self._tell_recorded(others=others))
        self.send.report(self._bookmark(), ended)
        for joined in self.sends[1:]:
            joined.report(SendInfo(model=self.send.about.model, provider=self.send.about.provider))
            end_free(joined, ended)

    def _leave_trail(self) -> None:
        if self._trail:
            self.send.report(
                self._trail._replace(left_out=tuple(sorted(self._tiers.left_out))).about
            )

    async def _tell_recorded(self, *, others: bool) -> list[RecordedTurn]:
        if self._trail is None or self._rollouts is None:
            return []
        self._leave_trail()
        self._found = await self._host.in_thread(self._rollouts.read, others) or self._found
        turns = self._trail.turns_in(self._found)
        for turn in turns:
            self._charges.tell_recorded(turn, self._trail)
        return turns

    def _settle(self, recorded: list[RecordedTurn]) -> None:
        """Go by the rollout of each turn, unless the stream has shown more."""
        send, cut = self.send, self.retried or len(self.sends) > 1
        for turn in self._turns.values():
            if copies := _copies_with_all_of(turn, recorded):
                send.report(*gaps(copies, cut=cut))
                continue
            whole = self._charges.tell_streamed(turn)
            if turn.unreported:
                send.report(Unmetered("cut_request" if cut else "no_usage"))
            if turn.doubt or not whole:
                send.report(Unmetered(turn.doubt or "invalid"))
        unheard = [turn for turn in recorded if turn.id not in self._turns]
        send.report(*gaps(unheard))
        if sum(turn.requests > 0 and not turn.spawned for turn in unheard) < self.reviews:
            send.report(Unmetered("no_usage"))
        in_doubt = any(turn.unreported or turn.doubt for turn in self._turns.values())
        if self.outcome == "failed" and not in_doubt:
            charge_nothing(send)

    def _bookmark(self) -> SendInfo:
        thread = self.thread
        if thread.total is None or thread.total_is_guess or thread.session_id:
            return SendInfo()
        baseline = Baseline(thread.total, self.outcome is None, thread.last_model, thread.tier)
        return SendInfo(saved_state=baseline.saved_state)


def _copies_with_all_of(streamed: StreamedTurn, recorded: list[RecordedTurn]) -> list[RecordedTurn]:
    """A turn's records, if they lack nothing. A review is in its own file and in its parent's."""
    copies = [turn for turn in recorded if turn.id == streamed.id]
    whole = any(turn.requests and covers(turn.tokens, streamed.tokens) for turn in copies)
    return copies if whole else []
