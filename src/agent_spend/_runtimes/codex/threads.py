"""Follows the app-server's threads, and the work that one prompt leads to.

Notifications give each thread's running token total. They are used for what the rollouts lack,
which is everything if the thread is ephemeral or its files are out of reach.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opentelemetry.context import Context

from agent_spend import plugin
from agent_spend._runtimes.codex import usage
from agent_spend._runtimes.codex.files import LiveLog
from agent_spend._runtimes.codex.usage import NOTHING, SUBAGENT, Baseline, ThreadTurn, tokens_of
from agent_spend.plugin import Ended, Exit, Host, OpenSend, Reason, SendInfo, Tokens, Unmetered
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
    is_interrupted: bool = False
    full_copies: Sequence[ThreadTurn] = ()
    """Its records in the rollouts, if they lack nothing. A review is in its parent's file too."""

    def grow(self, tokens: Tokens, at_ns: int) -> None:
        if tokens != NOTHING:
            self.add(tokens, self.opening_model if self.compacting_from == 0 else self.model, at_ns)
        elif self.compacting_from is None:
            self.without_usage += 1

    def compare(self, recorded: Iterable[ThreadTurn]) -> None:
        """Find its records. If they have other requests, adding its own could count one twice."""
        copies = [turn for turn in recorded if turn.id == self.id]
        streamed = Tokens.sum(self.counts.elements())
        sums = (Tokens.sum(copy.counts.elements()) for copy in copies if copy.requests)
        self.full_copies = copies if any(tokens.since(streamed) for tokens in sums) else ()
        self.is_damaged = any(copy.counts - self.counts for copy in copies)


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
        self.provider = usage.provider_name(settings.get("modelProvider")) or self.provider

    def take_usage(self, turn_id: object, counts: Json, at_ns: int) -> None:
        """Take the growth of `total`, because `last` is stale after a request that is cut off."""
        total, last = tokens_of(counts.get("total")), tokens_of(counts.get("last"))
        before, was_guess, may_lag = self.total, self.total_is_guess, self.total_may_lag
        self.total, self.total_is_guess = total or before, total is None
        self.total_may_lag &= total is None
        if (turn := self.turn) is None or turn.id != turn_id:
            return  # a resume or a fork replays the inherited total under the id of an old turn
        growth = total and before and total.since(before)
        if total is None:
            turn.gap = "invalid"
        elif total == NOTHING and before != NOTHING:  # the refused request of an overflow
            turn.without_usage = max(0, turn.without_usage - 1)
        elif growth is None or (was_guess and growth not in (last, NOTHING)):
            turn.gap = turn.gap or "no_baseline"
        elif may_lag and last and growth not in (last, NOTHING) and growth.since(last):
            turn.grow(last, at_ns)
            turn.gap = turn.gap or "no_baseline"
        else:
            turn.grow(growth, at_ns)


class TurnGroup:
    """Meters a user's turn, with the turns of the subagents and reviewers that it leads to."""

    def __init__(self, host: Host, thread: Thread, send: OpenSend, log: LiveLog) -> None:
        self.root, self.thread, self.send = log.live.roots[0], thread, send
        self.sends = [send]
        """The first, which gets the cost, and those that joined its turn."""
        self.running = {thread.id: thread}
        """The threads that may still spend for it."""
        self.reviews = 0
        self.has_subagents = self.has_retried = False
        self.ended: Ended | None = None
        self._host, self._log = host, log
        self._has_files = bool(log.live.since_ms) and not thread.is_ephemeral
        self._turns: dict[str, StreamedTurn] = {}
        self._request_ids: set[str | None] = set()
        self._save_location()

    def begin_turn(self, thread: Thread, turn_id: str) -> None:
        agent = SUBAGENT if thread.session_id else None
        turn = StreamedTurn(turn_id, self.root, thread.id, thread.model, agent, thread.tier)
        turn.opening_model, thread.last_model = thread.last_model or thread.model, thread.model
        thread.turn = self._turns[turn_id] = turn
        self.running[thread.id] = thread
        if thread is not self.thread:
            self.has_subagents = True
            return
        self.send.report(SendInfo(model=thread.model, provider=thread.provider))
        live = self._log.live
        live.tier = thread.tier
        if self.send.started.unprompted and self.root not in self._turns:
            live.roots = list(self._turns)  # a subagent woke after its root's send had ended
        self._save_location()

    def add_subagent(self, parent: Thread, child: Thread, model: str | None) -> None:
        """Take a subagent, whose turn may have begun, or may begin after its parent's has ended."""
        child.model, child.tier = model or parent.model, parent.tier
        child.provider, child.is_ephemeral = parent.provider, parent.is_ephemeral
        child.session_id, child.caller = self.send.info.session_id, self.send
        if turn := child.turn:
            turn.model = turn.opening_model = child.model
            turn.tier, turn.agent = child.tier, SUBAGENT
            turn.unreported = [
                request.replace(model=child.model, service_tier=child.tier, subagent=SUBAGENT)
                for request in turn.unreported
            ]
        if all(turn.thread != child.id for turn in self._turns.values()):
            self.running[child.id] = child

    def awaits(self, thread_id: str) -> bool:
        """Return whether a subagent's first turn has yet to begin."""
        begun = self.thread.id, *(turn.thread for turn in self._turns.values())
        return thread_id in self.running and thread_id not in begun

    async def poll(self, *, is_last: bool = False) -> None:
        """Report the requests in the rollouts, and then those that only notifications show."""
        if self._has_files:
            may_have_others = self.has_subagents or self.reviews or (is_last and self.running)
            await self._host.in_thread(self._log.update, bool(may_have_others))
            self._report(self._log.new_reports())
        recorded = self._log.own_turns()
        for turn in self._turns.values():
            turn.compare(recorded)
            # A subagent's requests wait until its model is known.
            if (turn.model or is_last) and not (turn.full_copies or turn.is_damaged):
                self._report(self._log.live.as_sent(turn.id, it) for it in turn.take_new())

    async def finish(self, how: Exit) -> None:
        """End its sends. `how` is used if the turn has not reported its own end."""
        send, thread = self.send, self.thread
        if self.running:
            send.report(Unmetered("cut_request" if self.ended else "no_result"))
        await self.poll(is_last=True)
        self._report_gaps()
        if thread.total and not (thread.total_is_guess or thread.session_id):
            is_stale = self.ended is None
            send.report(Baseline(thread.total, is_stale, thread.last_model, thread.tier).saved())
        ended = (self.ended or Ended(how.outcome, how.error_type))._replace(at_ns=how.at_ns)
        send.report(ended)
        for joined in self.sends[1:]:
            usage.report_free(joined)
            joined.report(SendInfo(model=send.info.model, provider=send.info.provider), ended)

    def _report(self, reports: Iterable[plugin.Report]) -> None:
        """Keep a request's first copy. The send would keep the one with the higher price."""
        for report in reports:
            if isinstance(report, plugin.Usage):
                if report.request_id in self._request_ids:
                    continue
                self._request_ids.add(report.request_id)
            self.send.report(report)

    def _report_gaps(self) -> None:
        """Go by each turn's rollout, unless the notifications have shown more."""
        send, was_cut = self.send, self.has_retried or len(self.sends) > 1
        for turn in self._turns.values():
            for source in turn.full_copies or [turn]:
                send.report(*source.flags(was_cut=was_cut))
            if turn.gap and not turn.full_copies:
                send.report(Unmetered(turn.gap))
        reviews = [turn for turn in self._log.own_turns() if turn.id not in self._turns]
        send.report(*(flag for turn in reviews for flag in turn.flags()))
        if sum(turn.requests > 0 for turn in reviews) < self.reviews:
            send.report(Unmetered("no_usage"))
        has_gap = any(turn.without_usage or turn.gap for turn in self._turns.values())
        if self.ended and self.ended.outcome == "failed" and not has_gap:
            usage.report_free(send)

    def _save_location(self) -> None:
        if self._has_files:
            self.send.report(self._log.location())
