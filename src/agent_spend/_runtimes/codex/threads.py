"""Keeps the state of the app-server's threads, and of the sends that run on them."""

from dataclasses import dataclass

from opentelemetry.context import Context

from agent_spend._runtimes.codex.files import Follower
from agent_spend._runtimes.codex.messages import NOTHING, SUBAGENT, provider_name, tokens_of
from agent_spend._runtimes.codex.rollout import RecordedTurn
from agent_spend._runtimes.codex.usage import Baseline, ThreadTurn, report_free
from agent_spend.plugin import Ended, Exit, OpenSend, Outcome, Reason, SendInfo, Tokens, Unmetered
from agent_spend.plugin.tools import Json, text


@dataclass(slots=True, eq=False)
class StreamedTurn(ThreadTurn):
    """Holds a turn as far as the notifications show it."""

    opening_model: str | None = None
    """The model of the turn before, on which a compaction that opens this turn runs."""
    gap: Reason | None = None
    """Why it may lack a request that the rollout has."""
    compacting_from: int | None = None
    """During a compaction, the number of requests before it."""

    def grow(self, tokens: Tokens, at_ns: int) -> None:
        if tokens != NOTHING:
            self.add(tokens, self.opening_model if self.compacting_from == 0 else self.model, at_ns)
        elif self.compacting_from is None:
            self.without_usage += 1

    def full_copies(self, recorded: list[RecordedTurn]) -> list[RecordedTurn]:
        """Return its records, if they lack nothing. A review is also in its parent's file."""
        copies = [turn for turn in recorded if turn.id == self.id]
        return copies if any(it.requests and it.tokens.since(self.tokens) for it in copies) else []


@dataclass(slots=True)
class Thread:
    """Holds a thread's settings, its running token total and its current turn."""

    id: str
    model: str | None = None
    tier: str | None = None
    provider: str | None = None
    is_ephemeral: bool = False
    session_id: str | None = None
    """For a subagent, the user's thread."""
    caller: OpenSend | Context | None = None
    """The last one, whose labels go to a turn that Codex starts by itself."""
    has_goal: bool = False
    total: Tokens | None = NOTHING
    total_is_guess: bool = True
    total_may_lag: bool = False
    """An interrupt can drop the last request's notification. The next total then includes it."""
    turn: StreamedTurn | None = None
    last_turn_id: str | None = None
    last_model: str | None = None

    def configure(self, settings: Json) -> None:
        self.model = text(settings.get("model")) or self.model
        self.tier = text(settings.get("serviceTier")) or "default"
        self.provider = provider_name(settings.get("modelProvider")) or self.provider

    def take_usage(self, turn_id: object, usage: Json, at_ns: int) -> None:
        """Take the growth of `total`, because `last` is stale after a request that is cut off."""
        total, last = tokens_of(usage.get("total")), tokens_of(usage.get("last"))
        # A resume or a fork replays the inherited total under the id of an old turn.
        turn = self.turn if self.turn and self.turn.id == turn_id else None
        if total is None:
            if turn:
                turn.gap = "invalid"
            self.total_is_guess = True
            return
        before, was_guess, may_lag = self.total, self.total_is_guess, self.total_may_lag
        self.total, self.total_is_guess, self.total_may_lag = total, False, False
        if turn is None:
            return
        growth = before and total.since(before)
        if total == NOTHING and before != NOTHING:  # the refused request of an overflow
            turn.without_usage = max(0, turn.without_usage - 1)
        elif growth and growth in (last, NOTHING):
            turn.grow(growth, at_ns)
        elif growth is None or was_guess:
            turn.gap = turn.gap or "no_baseline"
        elif may_lag and last and growth.since(last):
            turn.grow(last, at_ns)
            turn.gap = turn.gap or "no_baseline"
        else:
            turn.grow(growth, at_ns)


class Job:
    """Meters a user's turn, with the turns of the subagents and reviewers that it leads to."""

    def __init__(
        self, thread: Thread, send: OpenSend, tier: str | None, follower: Follower
    ) -> None:
        """`tier` is a service tier for this turn alone."""
        self.root, self.thread, self.send = follower.selection.roots[0], thread, send
        self.sends = [send]
        """The first, which gets the cost, and those that joined its turn."""
        self.running = {thread.id}
        """The threads that may still spend for it."""
        self.interrupted: set[str] = set()
        self.reviews = 0
        self.has_subagents = self.has_retried = False
        self.outcome: Outcome | None = None
        self.error_type: str | None = None
        self._tier, self._follower = tier, follower
        self._has_files = bool(follower.selection.since_ms) and not thread.is_ephemeral
        self._turns: dict[str, StreamedTurn] = {}
        self._begun: set[str] = set()  # the threads that have begun a turn for it
        if self._has_files:
            follower.save_location()

    def begin_turn(self, thread: Thread, turn_id: str) -> None:
        is_own, selection = thread is self.thread, self._follower.selection
        thread.turn = self._turns[turn_id] = StreamedTurn(
            turn_id,
            self.root,
            thread.model,
            SUBAGENT if thread.session_id else None,
            (self._tier if is_own else None) or thread.tier,
            opening_model=thread.last_model or thread.model,
        )
        thread.last_model = thread.model
        self.running.add(thread.id)
        self._begun.add(thread.id)
        if not is_own:
            self.has_subagents = True
            return
        self.send.report(SendInfo(model=thread.model, provider=thread.provider))
        selection.tier = thread.tier
        if self._tier:
            selection.turn_tiers[turn_id] = self._tier
        if self.send.started.unprompted and self.root not in self._turns:
            selection.roots = list(self._turns)  # a subagent woke after its root's send had ended
        if self._has_files:
            self._follower.save_location()

    def add_subagent(self, parent: Thread, child: Thread, model: str | None) -> None:
        """Take a subagent, whose turn may have begun, or may begin after its parent's has ended."""
        child.model, child.tier = model or parent.model, parent.tier
        child.provider, child.is_ephemeral = parent.provider, parent.is_ephemeral
        child.session_id, child.caller = self.send.about.session_id, self.send
        if turn := child.turn:
            turn.model = turn.opening_model = child.model
            turn.tier, turn.agent = child.tier, SUBAGENT
            turn.usages = [
                usage.replace(model=child.model, service_tier=child.tier, subagent=SUBAGENT)
                for usage in turn.usages
            ]
        if child.id not in self._begun:
            self.running.add(child.id)

    def awaits(self, thread_id: str) -> bool:
        """Return whether a subagent's first turn has yet to begin."""
        return thread_id in self.running - self._begun and thread_id != self.thread.id

    async def poll(self) -> None:
        """Report the requests so far. A subagent's requests wait until its model is known."""
        recorded = await self._read(with_subagents=self.has_subagents or self.reviews > 0)
        for turn in self._turns.values():
            if turn.model and not turn.full_copies(recorded):
                self._follower.report_streamed(turn)

    async def finish(self, how: Exit) -> None:
        """End its sends. `how` is used if the turn has not reported its own end."""
        send, thread = self.send, self.thread
        ended = Ended(how.outcome, how.error_type, how.at_ns)
        if self.outcome:
            ended = Ended(self.outcome, self.error_type, how.at_ns)
        if self.running:
            send.report(Unmetered("cut_request" if self.outcome else "no_result"))
        with_subagents = bool(self.has_subagents or self.reviews or self.running)
        self._report_rest(await self._read(with_subagents=with_subagents))
        if thread.total and not (thread.total_is_guess or thread.session_id):
            is_stale = self.outcome is None
            send.report(Baseline(thread.total, is_stale, thread.last_model, thread.tier).saved())
        send.report(ended)
        for joined in self.sends[1:]:
            joined.report(SendInfo(model=send.about.model, provider=send.about.provider))
            report_free(joined, ended)

    async def _read(self, *, with_subagents: bool) -> list[RecordedTurn]:
        if not self._has_files:
            return []
        await self._follower.read(with_subagents=with_subagents)
        return self._follower.report_recorded()

    def _report_rest(self, recorded: list[RecordedTurn]) -> None:
        """Go by each turn's rollout, unless the notifications have shown more."""
        send, was_cut = self.send, self.has_retried or len(self.sends) > 1
        for turn in self._turns.values():
            if copies := turn.full_copies(recorded):
                send.report(*(flag for copy in copies for flag in copy.flags(was_cut=was_cut)))
                continue
            is_whole = self._follower.report_streamed(turn)
            if turn.without_usage:
                send.report(Unmetered("cut_request" if was_cut else "no_usage"))
            if turn.gap or not is_whole:
                send.report(Unmetered(turn.gap or "invalid"))
        hidden = [turn for turn in recorded if turn.id not in self._turns]
        send.report(*(flag for turn in hidden for flag in turn.flags()))
        if sum(turn.requests > 0 and not turn.is_spawned for turn in hidden) < self.reviews:
            send.report(Unmetered("no_usage"))
        has_gap = any(turn.without_usage or turn.gap for turn in self._turns.values())
        if self.outcome == "failed" and not has_gap:
            report_free(send)
