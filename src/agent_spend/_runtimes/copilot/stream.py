"""Meters one process of the CLI, which is one send. Its requests are only in its session files."""

import os
from collections.abc import Collection, Sequence

from agent_spend._runtimes.copilot.command import Command
from agent_spend._runtimes.copilot.cost import CALL_EVENTS, GITHUB, NO_CREDITS, Cost
from agent_spend._runtimes.copilot.files import Files
from agent_spend._runtimes.copilot.messages import (
    Checkpoint,
    Event,
    Request,
    RequestIds,
    request_in,
)
from agent_spend._runtimes.copilot.requests import Requests
from agent_spend.plugin import (
    Ended,
    Exit,
    FileDecoder,
    Host,
    Launch,
    OpenSend,
    Outcome,
    Report,
    SendInfo,
    Turn,
    Unmetered,
)
from agent_spend.plugin.tools import Json, count, descendants, obj, text, time_ns, warn_once

_CLOCK_TICK_NS = 10**6
_START_UP_NS = 2 * 10**9
_MAX_IDS = 256
_MAX_PRINTED_REQUESTS = 100_000


class _Decoder(FileDecoder):
    knows_groups = True

    def __init__(self, host: Host, launch: Launch, command: Command) -> None:
        self._command, self._files = command, Files(command.home / "session-state")
        self._own_key = bool(launch.env.get("COPILOT_PROVIDER_BASE_URL"))
        self._runs: set[str] = set()
        env, since_ns = {"COPILOT_HOME": str(command.home)}, launch.started_ns - _CLOCK_TICK_NS
        launch = launch._replace(env=env, started_ns=since_ns)
        super().__init__(host, launch, [self._files], settings=env, interactive=command.interactive)

    def is_own(self, turn: Turn) -> bool:
        """Take the turns of the command's run. If another process opens the session in mid-turn,
        the lines of both follow, so take that run's turns too."""
        run = turn.id.partition("/")[0]
        last = next(reversed(self.turns), None)
        if self._begins_run(turn) or (last and last.ended and last.ended.outcome == "died"):
            self._runs.add(run)
        if run in self._runs and not self.turns:
            resumed = SendInfo(resumed=False) not in turn.events
            self.send.report(SendInfo(turn.session_id, resumed=resumed))
        return run in self._runs

    def _begins_run(self, turn: Turn) -> bool:
        return turn.started_ns >= self.launch.started_ns and (self.interactive or not self._runs)


class PlainDecoder(_Decoder):
    """Meters the terminal UI, or a run that prints text. Neither names its session."""

    _has_exited = _is_ambiguous = False
    _held = frozenset[str]()
    """The sessions that its process has had open."""

    def find_groups(self, pid: int | None) -> Collection[str] | None:
        """Go by the locks that the process holds, or by the prompt once it has exited."""
        if not self._has_exited:
            family = {pid, *descendants(pid)} if pid else set()
            sessions = self._files.changed_since(self.launch.started_ns) if pid else ()
            self._held |= {it for it in sessions if family & self._files.holders(it)}
        if self._held or not self._has_exited:
            return self._held if self.interactive or not self.turns else None
        found = [it for it, turns in self.new_turns().items() if any(map(self._fits, turns))]
        found = [it for it in found if it == self._command.session_id] or found
        self._is_ambiguous = len(found) > 1
        return None if self._is_ambiguous else found

    async def close(self, how: Exit) -> None:
        self._has_exited = not how.is_ours
        await super().close(how)

    def take(self, reports: Sequence[Report]) -> None:
        if any(isinstance(it, Request) and it.cost_source == "in_total" for it in reports):
            self.send.warn_cannot_stop(NO_CREDITS)
        super().take([it for it in reports if it != GITHUB])

    def last_reports(self, how: Exit, *, found: bool) -> Sequence[Report]:
        if any(GITHUB in turn.events for turn in self.turns):
            self.send.report(GITHUB)
        if self.turns or self._held:
            return super().last_reports(how, found=found)
        why = f"it was not found in {self._command.home}; set COPILOT_HOME if it is elsewhere"
        if self._is_ambiguous:
            why = "it cannot be told from another with the same prompt; add --output-format json"
        elif not self._own_key:  # only on GitHub's models does the JSON output have a cost
            why += ", or add --output-format json"
        warn_once(("plain", "copilot", why), "this run of copilot is not metered: %s", why)
        return super().last_reports(how, found=False)

    def ending(self, how: Exit) -> Ended:
        """Trust exit code 0. A turn also seems to die when another process opens its session."""
        ended = super().ending(how)
        survived = ended.outcome == "died" and how.code == 0
        return ended._replace(outcome="passed") if survived else ended

    def _fits(self, turn: Turn) -> bool:
        """Say whether a turn has the command's prompt and folder, and its session is closed."""
        prompt, cwd = self._command.prompt, os.path.realpath(self._command.cwd)
        is_here = self._command.resumes or turn.cwd in (cwd, None)
        has_prompt = prompt is None or turn.text_hash == hash(prompt.strip())
        return is_here and has_prompt and not self._files.holders(turn.session_id)


class JsonDecoder(_Decoder):
    """Meters `--output-format json`, which shows how the run went and GitHub's session total."""

    def prompted(self, send: OpenSend, message: Json | None, at_ns: int) -> None:
        super().prompted(send, message, at_ns)
        send.report(SendInfo(resumed=self._command.resumes))
        self._cost = Cost(send.report)
        self._ids: set[str | None] = set()
        """Those that it printed up to its prompt. They include its run's or its turn's."""
        self._printed: list[Request] = []
        self._checkpoint: Checkpoint | None = None
        self._prompts = self._answered_at_checkpoint = self._first_printed_ns = 0
        self._result: Json | None = None
        self._error_type: str | None = None
        self._aborted = self._skipped = self._files_are_short = False

    def skipped(self) -> None:
        self._skipped = True

    def received(self, message: Json, at_ns: int) -> None:
        event = Event.of(message)
        self._first_printed_ns = self._first_printed_ns or event.at_ns
        if not self._prompts and len(self._ids) < _MAX_IDS:
            self._ids |= {event.message_id, text(message.get("parentId"))}
            if 0 < event.at_ns < self.launch.started_ns:  # its lines are fed to us late
                self.launch = self.launch._replace(started_ns=event.at_ns)
        if event.type in CALL_EVENTS:
            self._cost.calls.see(event)
        if event.type == "assistant.usage" and len(self._printed) < _MAX_PRINTED_REQUESTS:
            self._printed += filter(None, [request_in(event)])
        elif event.type == "result":
            self._result = message
            self.send.report(SendInfo(text(message.get("sessionId"))))
        elif event.agent is None:
            self._see_main_agent(event)

    def _see_main_agent(self, event: Event) -> None:
        if event.type == "user.message":
            self._prompts += 1
        elif event.type == "model.call_start" and not self.send.about.model:
            self.send.report(SendInfo(model=text(event.data.get("model"))))
        elif event.type == "session.usage_checkpoint" and (found := Checkpoint.of(event.data)):
            self._checkpoint, self._answered_at_checkpoint = found, self._cost.calls.answered
        elif event.type == "session.error":
            self._error_type = event.error_type
        elif event.type == "abort":
            self._aborted = True
            self._cost.calls.abort()

    def find_groups(self, pid: int | None) -> Collection[str] | None:
        """Go by the ids of events, because the session's id is printed only at the end."""
        sessions = self.new_turns() if self._ids and not self.turns else {}
        return [it for it, turns in sessions.items() if any(map(self._begins_run, turns))][:1]

    def _begins_run(self, turn: Turn) -> bool:
        return not self._ids.isdisjoint(turn.id.split("/"))

    def take(self, reports: Sequence[Report]) -> None:
        """Take only the requests. The output shows better which calls were cut off."""
        self._files_are_short |= Unmetered("no_usage") in reports
        self.send.report(*(it for it in reports if isinstance(it, SendInfo) and it.billing))
        for request in (it for it in reports if isinstance(it, Request)):
            self._cost.add(request.on_own_key() if self._own_key else request)
        if self._cost.awaits_credits:
            self.send.warn_cannot_stop(NO_CREDITS)

    async def close(self, how: Exit) -> None:
        """Also read the store, which may be the only record of a run that was killed at once."""
        await self.poll()
        if not (self.turns or self.send.ended) and (session_id := self.send.about.session_id):
            stored = Requests(self._command.home, session_id)
            stored.start_run(self.send.started.id, self.launch.started_ns, is_new=False)
            self.take(await self.host.in_thread(lambda: list(stored.in_store(how.at_ns))) or ())
        await super().close(how)

    def last_reports(self, how: Exit, *, found: bool) -> Sequence[Report]:
        ids = RequestIds(min(self._runs, default=self.send.started.id))
        self.take([ids.named(request) for request in self._printed])
        if not self._add_checkpoint(how.at_ns) and self._files_are_short:
            self.send.report(Unmetered("no_usage"))
        whole = self._result is not None or (self._aborted and how.code == 0)
        whole &= self.send.has_evidence or not self._skipped
        self._cost.end(self.ending(how), whole=whole)
        return ()

    def ending(self, how: Exit) -> Ended:
        outcome: Outcome = "failed" if 0 < (how.code or 0) < 128 else "died"
        if self._aborted:  # after SIGINT or SIGTERM the exit code is 0
            outcome = "cancelled"
        elif self._result is not None:
            outcome = "failed" if self._result.get("exitCode") or (how.code or 0) > 0 else "passed"
        error_type = {"failed": self._error_type, "died": how.error_type}.get(outcome)
        return Ended(outcome, error_type, how.at_ns)

    def _add_checkpoint(self, ended_ns: int) -> bool:
        """Report the session's total, and return whether its growth is the send's cost."""
        checkpoint, cost = self._checkpoint, self._cost
        is_outdated = cost.calls.answered > self._answered_at_checkpoint
        if checkpoint is None or (is_outdated and cost.requests):
            return False
        # A wrapper script can hide `--resume`.
        if (checkpoint.prompts or 0) > self._prompts or self._session_is_older(ended_ns):
            self.send.report(SendInfo(resumed=True))
        if checkpoint.is_subtotal:
            cost.assume_own_key()
        is_needed = not cost.is_itemised
        cost.add_total(self.host, self.send, checkpoint, baseline_is_current=False)
        if is_outdated:
            cost.add(Request())
        return is_needed

    def _session_is_older(self, ended_ns: int) -> bool:
        """Compare its age with the run's, by our clock and by the CLI's."""
        result = self._result or {}
        age_ns = (count(obj(result.get("usage")).get("sessionDurationMs")) or 0) * 10**6
        printing_ns = time_ns(result.get("timestamp")) - self._first_printed_ns
        return age_ns > max(ended_ns - self.send.started.started_ns, printing_ns + _START_UP_NS)
