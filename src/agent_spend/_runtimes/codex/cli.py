"""Meters one run of Codex's CLI.

`codex exec --json` names its thread, but no turn and no request, and it prints a token total only
at the end. So the cost comes from the rollouts, where the run's turns must be told from those of
other processes. Any other run names nothing, and its thread is found by the lock that it holds.
"""

import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from agent_spend import plugin
from agent_spend._runtimes.codex import usage
from agent_spend._runtimes.codex.command import NAME, CommandLine, ModelSettings, read_settings
from agent_spend._runtimes.codex.files import CodexFiles, LiveLog, SendSoFar, closing_reports
from agent_spend._runtimes.codex.rollout import RecordedTurn
from agent_spend._runtimes.codex.usage import NOTHING, Baseline, Tiers, created_ms
from agent_spend.plugin import Ended, Exit, Host, Outcome, SendInfo, Tokens, Unmetered, Usage
from agent_spend.plugin.tools import Json, obj, quote, text, warn_once

_NO_ROLLOUT = "its session files are out of reach; set CODEX_HOME, and leave out --ephemeral"
_NO_THREAD = "its session was not found; add --json after `codex exec`, or set CODEX_HOME"
_NO_MODEL = (
    "Codex's output names no model and its session files are out of reach; "
    "pass --model, or set CODEX_HOME to the folder that Codex writes to"
)
_TOOLS = ("collab_tool_call", "command_execution", "file_change", "mcp_tool_call")
_POLLS_FOR_A_ROLLOUT = 20
_CLOCK_SLACK_MS = 1000
_MAY_HAVE_COMPACTED = 200_000
"""Input tokens of a turn. Codex compacts a context that is near 272,000, its smallest window."""


class _PlainDecoder(plugin.FileDecoder):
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

    def may_be_own(self, turn: plugin.Turn) -> bool:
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

    def take(self, reports: Sequence[plugin.Report]) -> None:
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
                self.outcome, self.total = "passed", usage.tokens_of(message.get("usage"))
            case "turn.failed", _:
                self.outcome = "failed"
                self.has_overflowed = "context window" in str(message.get("error"))
            case "error", _:
                self.has_reconnected |= str(message.get("message")).startswith("Reconnecting")
            case "item.completed", "web_search":
                self.searches += usage.is_search(item.get("action"))
            case _, "error":
                self.tiers.take_warning(item.get("message"))
            case _, kind if kind in _TOOLS:
                self.tools.add(kind)


class ExecDecoder(_PlainDecoder):
    """Uses the JSON if there is any. A wrapper may ask for it without our seeing that."""

    def __init__(self, host: Host, line: CommandLine) -> None:
        super().__init__(host, line)
        self._output, self._settings = _Output(), ModelSettings()
        self._log: LiveLog | None = None
        self._is_fresh = False
        self._polls = 0

    @property
    def ignores_sigint(self) -> bool:
        return self.line.has("review") and self.line.mode != "ui"

    @property
    def _is_plain(self) -> bool:
        return self._log is None and self.line.mode not in ("json", "other")

    @property
    def _printed_total(self) -> Tokens | None:
        """The thread's total after this run. A review prints that of another thread."""
        is_own = self._output.outcome == "passed" and not self.line.has("review")
        return self._output.total if is_own else None

    async def received(self, message: Json, at_ns: int) -> None:  # type: ignore[override]
        output, line = self._output, self.line
        output.take(message)
        if self._log is None and (thread_id := output.thread_id):
            self.send.report(SendInfo(session_id=thread_id))
            found = await self.host.in_thread(read_settings, line.home, line)
            self._settings = found or read_settings(None, line)
            born_ms, launch_ms = created_ms(thread_id), self.launch.started_ns // 10**6
            # A script has resumed a thread that is older than the launch, whatever we see.
            is_new = not 0 < born_ms < launch_ms - _CLOCK_SLACK_MS
            self._is_fresh = is_new and line.is_fresh
            since_ms = born_ms if is_new and (line.is_fresh or line.has("fork")) else 0
            live = SendSoFar(thread_id, since_ms or launch_ms, output.tiers)
            live.tier, self._log = self._settings.tier, LiveLog(self.home, live)
        if self._log:
            if message.get("type") == "turn.started" and output.turns == 1:
                self._log.live.begun_by_ms = at_ns // 10**6 + _CLOCK_SLACK_MS
            self.send.report(self._log.location())

    async def poll(self) -> None:
        if self._is_plain:
            await super().poll()
        elif (log := self._log) and self._output.turns and not self.send.ended:
            await self.host.in_thread(log.update)
            self._report_own_turns(log, has_exited=False)
            self._polls += 1
            if self._polls == _POLLS_FOR_A_ROLLOUT and not log.live.roots:
                self.send.warn_cannot_stop(_NO_ROLLOUT)

    async def close(self, how: Exit) -> None:
        send, output, was_aborted = self.send, self._output, False
        if self._is_plain or send.ended:
            await super().close(how)
            return
        is_idle = how.code == 0 and not (output.turns or output.outcome)
        if self._log and is_idle and self.line.has("fork"):
            usage.report_free(send)
        elif self._log:
            was_aborted = await self._finish(self._log, how.at_ns) == "cancelled"
        outcome: Outcome = "failed" if how.code else "passed"
        if how.code == -signal.SIGINT or (how.code == 1 and was_aborted):  # its code after SIGINT
            outcome = "cancelled"
        elif how.code is None or how.code < 0 or output.turns:
            outcome = "died"
        if output.outcome or not how.is_ours:
            send.report(Ended(output.outcome or outcome, at_ns=how.at_ns))

    async def _finish(self, log: LiveLog, at_ns: int) -> Outcome | None:
        """Report the rest of the cost. Return the last turn's outcome, if a rollout has it."""
        send, output, live = self.send, self._output, log.live
        if output.outcome is None:
            send.report(Unmetered("no_result"))
        await self.host.in_thread(log.update)
        if self.line.is_fresh and self._printed_total and not _recent_turns(log):
            # Codex's clock may be behind ours. The total will show which turn is this run's.
            live.since_ms = created_ms(live.thread) or live.since_ms
            await self.host.in_thread((log := LiveLog(self.home, live)).update)
        self._report_own_turns(log, has_exited=True)
        turns = log.own_turns() if live.roots else []
        last = next((turn for turn in reversed(turns) if turn.thread == live.thread), None)
        # Turns that passed with no request at all may have records of another form.
        if last is None or (output.outcome == "passed" and not any(it.counts for it in turns)):
            send.warn_cannot_stop(_NO_ROLLOUT)
            self._report_growth(at_ns)
            return None
        is_short = self._printed_total not in (None, last.total)
        last.outcome, last.total = output.outcome or last.outcome, self._printed_total or last.total
        send.report(*closing_reports(turns, last, was_cut=output.has_reconnected))
        if is_short:  # the rollout stops short of what was printed
            send.report(Unmetered("no_usage"))
        return last.outcome

    def _report_own_turns(self, log: LiveLog, *, has_exited: bool) -> None:
        """Tell this run's turns from those of other processes, and report what is new in them."""
        turns, roots, begun = _recent_turns(log), log.live.roots, max(1, self._output.turns)
        own: list[RecordedTurn] = []
        if total := self._printed_total:  # the turns that led to it
            end = next((at for at, turn in enumerate(turns, 1) if turn.total == total), 0)
            own = turns[:end][-begun:]
        elif has_exited:  # as many as the run began, from the first that may be its own
            start = next((at for at, turn in enumerate(turns) if turn.root in roots), 0)
            own = turns[start:][:begun]
        elif turns and self._output.outcome is None and len(roots) < begun:
            # The one unfinished turn, since Codex lets only one process write to a thread.
            unfinished = {turn.root for turn in turns if turn.outcome in (None, "died")}
            own = turns[-1:] if unfinished == {turns[-1].root} else []
        roots += {turn.root for turn in own}.difference(roots)
        if roots:
            self.send.report(*log.new_reports())

    # Without rollouts

    def _report_growth(self, at_ns: int) -> None:
        """Report the growth of the thread's total over the one in the ledger."""
        send, line, output, before = self.send, self.line, self._output, self._baseline()
        model, tier, provider = self._settings if line.is_direct else read_settings(None, line)
        provider = usage.provider_name(provider)
        if before and not (self._is_fresh or line.has("fork")):
            tier = before.tier
        send.report(SendInfo(model=model, provider=provider))
        self._save_baseline(before, model, tier)
        if output.searches:
            send.report(Usage(model=model, web_searches=output.searches, at_ns=at_ns))
        tokens = output.total and before and output.total.since(before.total)
        if before is None or tokens in (None, NOTHING):
            send.report(Unmetered("no_baseline" if output.total and not tokens else "no_usage"))
            return
        growth = output.tiers.as_sent(Usage.of(tokens, model=model, at_ns=at_ns, is_sum=True), tier)
        if model is None:
            warn_once("codex model", _NO_MODEL)
        elif before.model not in (None, model):
            send.report(Unmetered("no_usage"))  # an unknown part is a compaction, on the old model
            choices = growth, growth.replace(model=before.model)
            growth = min(choices, key=lambda choice: quote(choice, provider).cost or 0)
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
        has_overflowed = before.total == NOTHING and not self._is_fresh
        is_full = has_overflowed or (growth.input_tokens or 0) >= _MAY_HAVE_COMPACTED
        is_compacted = is_full and provider in (None, "openai", "azure.ai.openai")
        is_reviewed = line.launch.has("--approve-for-me") and output.tools
        if is_compacted or is_reviewed or "collab_tool_call" in output.tools:
            send.report(Unmetered("no_usage"))
        send.report(growth)

    def _baseline(self) -> Baseline | None:
        if not self.line.has("fork"):
            stored = Baseline.load(self.host, self._output.thread_id)
            return stored or (Baseline(NOTHING) if self._is_fresh else None)
        # What the parent has not reported yet is for its own next total to cover.
        inherited = Baseline.load(self.host, self.line.thread_after("fork"))
        return None if inherited is None or inherited.stale else inherited

    def _save_baseline(self, before: Baseline | None, model: str | None, tier: str | None) -> None:
        send, output = self.send, self._output
        if output.has_overflowed:  # Codex counts from zero again
            send.report(Baseline(NOTHING, False, model, tier).saved())
        elif output.total:
            send.report(Baseline(output.total, output.outcome != "passed", model, tier).saved())
        elif before:
            send.report(before._replace(stale=True, tier=tier).saved())


def _recent_turns(log: LiveLog) -> list[RecordedTurn]:
    """Return the thread's turns that are new enough to be the run's."""
    own = (turn for turn in log.parser.turns if turn.thread == log.live.thread)
    return [turn for turn in own if created_ms(turn.root) >= log.live.since_ms]
