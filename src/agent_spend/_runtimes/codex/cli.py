"""Meters one run of Codex's CLI.

`codex exec --json` names its thread, but no turn and no request, and it prints a token total only
at the end. So the cost comes from the rollouts, where the run's turns must be told from those of
other processes. Any other run names nothing, and its thread is found by the lock that it holds.
"""

import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from agent_spend._runtimes.codex.command import NAME, CommandLine, ModelSettings, read_settings
from agent_spend._runtimes.codex.files import CodexFiles, Follower, TurnSelection
from agent_spend._runtimes.codex.messages import (
    NOTHING,
    created_ms,
    is_search,
    provider_name,
    tokens_of,
)
from agent_spend._runtimes.codex.rollout import RecordedTurn
from agent_spend._runtimes.codex.usage import Baseline, Tiers, report_free
from agent_spend.plugin import (
    Ended,
    Exit,
    FileDecoder,
    Host,
    Outcome,
    Report,
    SendInfo,
    Tokens,
    Turn,
    Unmetered,
    Usage,
)
from agent_spend.plugin.tools import Json, obj, quote, text, warn_once

_NO_ROLLOUT = "its session files are out of reach; set CODEX_HOME, and leave out --ephemeral"
_NO_THREAD = "its session was not found; add --json after `codex exec`, or set CODEX_HOME"
_TOOLS = ("collab_tool_call", "command_execution", "file_change", "mcp_tool_call")
_POLLS_FOR_A_ROLLOUT = 20
_CLOCK_SLACK_MS = 1000
_MAY_HAVE_COMPACTED = 200_000
"""Input tokens of a turn. Codex compacts a context that is near 272,000, its smallest window."""


class _PlainDecoder(FileDecoder):
    """Meters the UI, or a run that prints no JSON, from the rollouts alone."""

    def __init__(self, host: Host, line: CommandLine) -> None:
        self.line, self.home = line, CodexFiles(line.home, line)
        launch = line.launch._replace(cwd=str(line.folder), env={"CODEX_HOME": str(line.home)})
        is_ui = line.mode == "ui" or (line.mode == "unknown" and launch.at_terminal)
        super().__init__(host, launch, [self.home], settings=launch.env, interactive=is_ui)
        self._exit: Exit | None = None

    def find_groups(self, pid: int | None) -> Collection[str] | None:
        """Go by the process's locks. Without them, go by the folder and the time."""
        line, known = self.line, {turn.session_id for turn in self.turns}
        if held := self.home.groups_held_by(pid) if pid else None:
            return sorted(held - known)[:1]
        if line.launch.has("--ephemeral", "--remote"):
            return None
        if self._exit is None or self._exit.is_ours:  # only the shared server's turns have no lock
            is_alone = line.avoids_daemon or (line.is_direct and self.send.can_be_stopped)
            return super().find_groups(pid) if self.interactive and not is_alone else None
        # A script may have run Codex again, which makes the known cost a lower bound.
        return None if known and (line.is_direct or self.interactive) else super().find_groups(None)

    def may_be_own(self, turn: Turn) -> bool:
        if self.interactive or self._exit is None:
            return turn.typed
        has_passed = turn.ended is not None and turn.ended.outcome == "passed"
        return (
            not turn.typed
            and turn.started_ns <= self._exit.at_ns
            and (has_passed or self._exit.code != 0)
            and self.line.thread_after("resume") in (None, turn.session_id)
            and not self.home.is_running(turn)
        )

    def take(self, reports: Sequence[Report]) -> None:
        """Name the real session, since the one that `resume --last` opens was only predicted."""
        self.send.report(SendInfo(next(iter(self.turns)).session_id), *reports)

    def ending(self, how: Exit) -> Ended:
        is_local = self.line.is_direct and not self.launch.has("--remote")
        if not (self.turns or (self.interactive and is_local)):
            self.send.report(Unmetered("no_usage"))
            if not how.code:  # a run that fails prints no total in JSON either
                warn_once(_NO_THREAD, "this command prints nothing to meter; %s", _NO_THREAD)
        ended = super().ending(how)
        return ended._replace(outcome="cancelled") if how.code == -signal.SIGINT else ended

    async def close(self, how: Exit) -> None:
        self._exit = how
        await super().close(how)


@dataclass(slots=True)
class _Output:
    """Holds what `codex exec --json` has printed so far."""

    thread_id: str | None = None
    turns: int = 0
    searches: int = 0
    outcome: Outcome | None = None
    total: Tokens | None = None
    """The thread's running total. Only a turn that succeeds prints it."""
    tools: set[str] = field(default_factory=set)
    tiers: Tiers = field(default_factory=Tiers)
    has_reconnected: bool = False
    has_overflowed: bool = False

    def take(self, message: Json) -> None:
        item = obj(message.get("item"))
        match message.get("type"), item.get("type"):
            case "thread.started", _:
                self.thread_id = self.thread_id or text(message.get("thread_id"))
            case "turn.started", _:
                self.turns, self.outcome = self.turns + 1, None
            case "turn.completed", _:
                self.outcome, self.total = "passed", tokens_of(message.get("usage"))
            case "turn.failed", _:
                self.outcome = "failed"
                self.has_overflowed = "context window" in str(message.get("error"))
            case "error", _:
                self.has_reconnected |= str(message.get("message")).startswith("Reconnecting")
            case "item.completed", "web_search":
                self.searches += is_search(item.get("action"))
            case _, "error":
                self.tiers.take_warning(item.get("message"))
            case _, kind if kind in _TOOLS:
                self.tools.add(kind)


class ExecDecoder(_PlainDecoder):
    """Uses the JSON if there is any. A wrapper may ask for it without our seeing that."""

    def __init__(self, host: Host, line: CommandLine) -> None:
        super().__init__(host, line)
        self._output, self._settings = _Output(), ModelSettings()
        self._follower: Follower | None = None
        self._polls = 0

    @property
    def ignores_sigint(self) -> bool:
        return self.line.has("review") and self.line.mode != "ui"

    @property
    def _is_plain(self) -> bool:
        return self._follower is None and self.line.mode not in ("json", "other")

    async def received(self, message: Json, at_ns: int) -> None:  # type: ignore[override]
        output, line = self._output, self.line
        output.take(message)
        if self._follower is None and (thread_id := output.thread_id):
            self.send.report(SendInfo(session_id=thread_id))
            found = await self.host.in_thread(read_settings, line.home, line)
            self._settings = found or read_settings(None, line)
            is_new = self._is_new(thread_id) and (line.is_fresh or line.has("fork"))
            since_ms = (is_new and created_ms(thread_id)) or self.launch.started_ns // 10**6
            self._follow(TurnSelection(thread_id, since_ms, output.tiers, tier=self._settings.tier))
        if self._follower:
            if message.get("type") == "turn.started" and output.turns == 1:
                self._follower.selection.begun_by_ms = at_ns // 10**6 + _CLOCK_SLACK_MS
            self._follower.save_location()

    async def poll(self) -> None:
        if self._is_plain:
            await super().poll()
        elif (follower := self._follower) and self._output.turns and not self.send.ended:
            await follower.read()
            self._claim(follower, self._proven(follower) or self._running(follower))
            self._polls += 1
            if self._polls == _POLLS_FOR_A_ROLLOUT and not follower.selection.roots:
                self.send.warn_cannot_stop(_NO_ROLLOUT)

    async def close(self, how: Exit) -> None:
        send, output = self.send, self._output
        if self._is_plain or send.ended:
            await super().close(how)
            return
        if (
            self._follower
            and self.line.has("fork")
            and how.code == 0
            and not (output.turns or output.outcome)
        ):
            report_free(send)
        elif self._follower:
            await self._finish(self._follower, how.at_ns)
        if output.outcome or not how.is_ours:
            send.report(Ended(output.outcome or self._outcome_of(how.code), at_ns=how.at_ns))

    def _outcome_of(self, exit_code: int | None) -> Outcome:
        """Return the outcome of a run that printed none. Codex exits with 1 after SIGINT."""
        last = _claimed(self._follower)[-1:] if self._follower else []
        is_aborted = any(turn.outcome == "cancelled" for turn in last)
        if exit_code == -signal.SIGINT or (exit_code == 1 and is_aborted):
            return "cancelled"
        if exit_code is None or exit_code < 0 or self._output.turns:
            return "died"
        return "failed" if exit_code else "passed"

    def _is_new(self, thread_id: str) -> bool:
        """Return False for a thread that is older than the launch, whatever the arguments show."""
        return not 0 < created_ms(thread_id) < self.launch.started_ns // 10**6 - _CLOCK_SLACK_MS

    def _follow(self, selection: TurnSelection) -> Follower:
        self._follower = Follower(self.host, self.send, self.home, selection)
        return self._follower

    async def _finish(self, follower: Follower, at_ns: int) -> None:
        send, output, selection = self.send, self._output, follower.selection
        if output.outcome is None:
            send.report(Unmetered("no_result"))
        await follower.read()
        if self.line.is_fresh and self._has_total and not _recent(follower):
            # Codex's clock may be behind ours. The total will show which turn is this run's.
            selection.since_ms = created_ms(selection.thread) or selection.since_ms
            await (follower := self._follow(selection)).read()
        proven = self._proven(follower)
        turns = self._claim(follower, proven if self._has_total else self._first(follower))
        own = _claimed(follower)
        # Turns that passed with no request at all may have records of another form.
        if not own or (output.outcome == "passed" and not follower.request_ids):
            send.warn_cannot_stop(_NO_ROLLOUT)
            self._report_growth(at_ns)
            return
        if not all(turn.is_complete for turn in turns if turn not in own):
            send.report(Unmetered("cut_request"))
        for turn in turns:
            send.report(*turn.flags(was_cut=output.has_reconnected))
        if output.outcome == "passed" and not any(turn.requests for turn in turns):
            send.report(Unmetered("no_usage"))
        if self._has_total and not proven:  # the rollout stops short of what was printed
            send.report(Unmetered("no_usage"))
            own[-1].total = output.total
        send.report(own[-1].baseline())
        if output.outcome and not any(turn.without_usage or turn.is_damaged for turn in own):
            report_free(send)

    # Which of the thread's turns are this run's

    @property
    def _has_total(self) -> bool:
        """Whether the thread's total was printed. A review prints that of another thread."""
        has_passed = self._output.outcome == "passed" and self._output.total is not None
        return has_passed and not self.line.has("review")

    def _claim(self, follower: Follower, own: list[RecordedTurn]) -> list[RecordedTurn]:
        """Take these turns as this run's, and report them. Return its subagents' turns too."""
        roots = follower.selection.roots
        roots += {turn.root for turn in own}.difference(roots)
        for last in _claimed(follower)[-1:]:
            self.send.report(SendInfo(model=last.model, provider=last.provider))
        return follower.report_recorded() if roots else []

    def _proven(self, follower: Follower) -> list[RecordedTurn]:
        """Return the turns that led to the printed total."""
        turns = _recent(follower) if self._has_total else []
        for end, turn in enumerate(turns, 1):
            if turn.total == self._output.total:
                return turns[max(0, end - max(1, self._output.turns)) : end]
        return []

    def _running(self, follower: Follower) -> list[RecordedTurn]:
        """Return the one unfinished turn. Codex lets only one process write to a thread."""
        turns, output = _recent(follower), self._output
        is_wanted = output.outcome is None and len(follower.selection.roots) < output.turns
        unfinished = {turn.root for turn in turns if turn.outcome in (None, "died")}
        return turns[-1:] if is_wanted and turns and unfinished == {turns[-1].root} else []

    def _first(self, follower: Follower) -> list[RecordedTurn]:
        """Return as many turns as the run began, from the first that may be its own."""
        turns, claimed = _recent(follower), _claimed(follower)[:1]
        start = next((at for at, turn in enumerate(turns) if turn in claimed), 0)
        return turns[start : start + max(1, self._output.turns)]

    # Without rollouts

    def _report_growth(self, at_ns: int) -> None:
        """Report the growth of the thread's total over the one in the ledger."""
        send, line, output, total = self.send, self.line, self._output, self._output.total
        is_fresh = line.is_fresh and self._is_new(output.thread_id or "")
        before = self._baseline() or (Baseline(NOTHING) if is_fresh else None)
        model, tier, provider = self._settings if line.is_direct else read_settings(None, line)
        provider = provider_name(provider)
        if before is not None and not (is_fresh or line.has("fork")):
            tier = before.tier
        send.report(SendInfo(model=model, provider=provider))
        self._save_baseline(before, model, tier)
        if output.searches:
            send.report(Usage(model=model, web_searches=output.searches, at_ns=at_ns))
        if total is None or before is None or (tokens := total.since(before.total)) is None:
            send.report(Unmetered("no_usage" if total is None else "no_baseline"))
            return
        growth = output.tiers.as_sent(Usage.of(tokens, model=model, at_ns=at_ns, is_sum=True), tier)
        if model and before.model not in (None, model):
            send.report(Unmetered("no_usage"))  # an unknown part is a compaction, on the old model
            choices = growth, growth.replace(model=before.model)
            growth = min(choices, key=lambda usage: quote(usage, provider).cost or 0)
        if tokens == NOTHING:
            send.report(Unmetered("no_usage"))
            return
        if model is None:
            warn_once(
                "codex model",
                "Codex's output names no model and its session files are out of reach; "
                "pass --model, or set CODEX_HOME to the folder that Codex writes to",
            )
        if before.stale:  # it includes an earlier send's spend, so it goes on neither send
            send.report(Unmetered("no_baseline"))
            started_ns = self.launch.started_ns + 1
            shared = self.host.unprompted(
                NAME, output.thread_id, after=send, started_ns=started_ns, as_child=True
            )
            shared.report(SendInfo(provider=provider), growth, Ended("passed", at_ns=at_ns))
            return
        if output.has_reconnected:
            send.report(Unmetered("cut_request"))
        # The total leaves out a reviewer, a compaction by the server, and subagents.
        is_full = tokens.input >= _MAY_HAVE_COMPACTED or (before.total == NOTHING and not is_fresh)
        is_compacted = is_full and provider in (None, "openai", "azure.ai.openai")
        is_reviewed = line.launch.has("--approve-for-me") and output.tools
        if is_compacted or is_reviewed or "collab_tool_call" in output.tools:
            send.report(Unmetered("no_usage"))
        send.report(growth)

    def _save_baseline(self, before: Baseline | None, model: str | None, tier: str | None) -> None:
        output = self._output
        if output.has_overflowed:  # Codex counts from zero again
            self.send.report(Baseline(NOTHING, False, model, tier).saved())
        elif output.total is not None:
            self.send.report(
                Baseline(output.total, output.outcome != "passed", model, tier).saved()
            )
        elif before is not None:
            self.send.report(before._replace(stale=True, tier=tier).saved())

    def _baseline(self) -> Baseline | None:
        if not self.line.has("fork"):
            return Baseline.load(self.host, self._output.thread_id)
        # What the parent has not reported yet is for its own next total to cover.
        inherited = Baseline.load(self.host, self.line.thread_after("fork"))
        return None if inherited is None or inherited.stale else inherited


def _recent(follower: Follower) -> list[RecordedTurn]:
    it = follower.selection
    own = (turn for turn in follower.turns if turn.thread == it.thread)
    return [turn for turn in own if created_ms(turn.root) >= it.since_ms]


def _claimed(follower: Follower) -> list[RecordedTurn]:
    it = follower.selection
    return [turn for turn in follower.turns if turn.thread == it.thread and turn.root in it.roots]
