"""Meters one process of the CLI, which is one send. Its requests are only in its session files."""

import os
from collections.abc import Collection, Sequence

from agent_spend import plugin
from agent_spend._runtimes.copilot.command import Command
from agent_spend._runtimes.copilot.cost import GITHUB, NO_USAGE
from agent_spend._runtimes.copilot.files import Files, holders
from agent_spend._runtimes.copilot.messages import (
    CopilotEvent,
    CopilotUsage,
    RequestIds,
    request_in,
)
from agent_spend._runtimes.copilot.requests import Requests
from agent_spend._runtimes.copilot.stream import NO_CREDITS, LiveSend
from agent_spend.plugin import Ended, Exit, Host, Launch, OpenSend, Report, SendInfo, Turn
from agent_spend.plugin.tools import Json, count, descendants, obj, text, time_ns, warn_once

_CLOCK_TICK_NS = 10**6
_START_UP_NS = 2 * 10**9
_MAX_IDS = 256


class _Decoder(plugin.FileDecoder):
    knows_groups = True

    def __init__(self, host: Host, launch: Launch, command: Command) -> None:
        self._command, self._sessions = command, command.home / "session-state"
        self._own_key = bool(launch.env.get("COPILOT_PROVIDER_BASE_URL"))
        self._runs: set[str] = set()
        env, since_ns = {"COPILOT_HOME": str(command.home)}, launch.started_ns - _CLOCK_TICK_NS
        launch = launch._replace(env=env, started_ns=since_ns)
        files = [Files(self._sessions)]
        super().__init__(host, launch, files, settings=env, interactive=command.interactive)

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
            sessions = self.files[0].changed_since(self.launch.started_ns) if pid else ()
            self._held |= {it for it in sessions if family & holders(self._sessions / it)}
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
        if any(isinstance(it, CopilotUsage) and it.cost_source == "in_total" for it in reports):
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
        return is_here and has_prompt and not holders(self._sessions / turn.session_id)


class JsonDecoder(_Decoder):
    """Meters `--output-format json`, which shows how the run went and GitHub's session total."""

    def prompted(self, send: OpenSend, message: Json | None, at_ns: int) -> None:
        super().prompted(send, message, at_ns)
        send.report(SendInfo(resumed=self._command.resumes))
        self._live = LiveSend(send)
        self._ids: set[str | None] = set()
        """Those that it printed up to its prompt. They include its run's or its turn's."""
        self._printed: list[CopilotUsage] = []
        self._checkpoint: CopilotEvent | None = None
        self._prompts = self._answered_at_checkpoint = self._first_printed_ns = 0
        self._result: Json | None = None
        self._skipped = self._files_are_short = False

    def skipped(self) -> None:
        self._skipped = True

    def received(self, message: Json, at_ns: int) -> None:
        event = CopilotEvent.of(message)
        self._first_printed_ns = self._first_printed_ns or event.at_ns
        if not self._prompts and len(self._ids) < _MAX_IDS:
            self._ids |= {event.message_id, text(message.get("parentId"))}
            if 0 < event.at_ns < self.launch.started_ns:  # its lines are fed to us late
                self.launch = self.launch._replace(started_ns=event.at_ns)
        self._live.see(event)
        if event.type == "assistant.usage":
            self._printed += filter(None, [request_in(event)])
        elif event.type == "result":
            self._result = message
            self.send.report(SendInfo(text(message.get("sessionId"))))
        elif event.agent is None and event.type == "user.message":
            self._prompts += 1
        elif event.agent is None and event.is_checkpoint:
            self._checkpoint, self._answered_at_checkpoint = event, self._live.answered

    def find_groups(self, pid: int | None) -> Collection[str] | None:
        """Go by the ids of events, because the session's id is printed only at the end."""
        sessions = self.new_turns() if self._ids and not self.turns else {}
        return [it for it, turns in sessions.items() if any(map(self._begins_run, turns))][:1]

    def _begins_run(self, turn: Turn) -> bool:
        return not self._ids.isdisjoint(turn.id.split("/"))

    def take(self, reports: Sequence[Report]) -> None:
        """Take only the requests. The output shows better which calls were cut off."""
        self._files_are_short |= NO_USAGE in reports
        self.send.report(*(it for it in reports if isinstance(it, SendInfo) and it.billing))
        requests = (it for it in reports if isinstance(it, CopilotUsage))
        self._live.add_all(it.outside_total() if self._own_key else it for it in requests)

    async def close(self, how: Exit) -> None:
        """Also read the store, which may be the only record of a run that was killed at once."""
        await self.poll()
        if not (self.turns or self.send.ended) and (session_id := self.send.info.session_id):
            stored = Requests(self._command.home, session_id)
            stored.start_run(self.send.started.id, self.launch.started_ns, is_new=False)
            rows = await self.host.in_thread(lambda: list(stored.in_store(how.at_ns))) or ()
            self.take([request.with_name(None) for request in rows])
        await super().close(how)

    def last_reports(self, how: Exit, *, found: bool) -> Sequence[Report]:
        ids = RequestIds(min(self._runs, default=self.send.started.id))
        self.take([ids.assign(request.with_name(None)) for request in self._printed])
        if not self._add_checkpoint(how.at_ns) and self._files_are_short:
            self.send.report(NO_USAGE)
        ended = self.ending(how)
        whole = self._result is not None or (ended.outcome == "cancelled" and how.code == 0)
        self._live.end(ended, whole=whole and (self.send.has_cost_report or not self._skipped))
        return ()

    def ending(self, how: Exit) -> Ended:
        printed, code = self._live.ending, how.code or 0
        if printed.outcome == "cancelled":  # after SIGINT or SIGTERM the exit code is 0
            return Ended("cancelled", None, how.at_ns)
        if self._result is None and not 0 < code < 128:
            return Ended("died", how.error_type, how.at_ns)
        if code > 0 or obj(self._result).get("exitCode"):
            return Ended("failed", printed.error_type, how.at_ns)
        return Ended("passed", None, how.at_ns)

    def _add_checkpoint(self, ended_ns: int) -> bool:
        """Report the session's total, and return whether its growth is the send's cost."""
        checkpoint, live = self._checkpoint, self._live
        is_outdated = live.answered > self._answered_at_checkpoint
        if checkpoint is None or (is_outdated and live.requests):
            return False
        # A wrapper script can hide `--resume`.
        prompts = count(checkpoint.snapshot.get("totalUserRequests")) or 0
        if prompts > self._prompts or self._session_is_older(ended_ns):
            self.send.report(SendInfo(resumed=True))
        if checkpoint.is_subtotal:
            live.assume_own_key()
        is_needed = not live.is_itemised
        live.add_total(self.host, checkpoint, baseline_is_current=False)
        if is_outdated:
            live.add(CopilotUsage())  # it stands for the later calls, whose usage is unknown
        return is_needed

    def _session_is_older(self, ended_ns: int) -> bool:
        """Compare its age with the run's, by our clock and by the CLI's."""
        result = self._result or {}
        age_ns = (count(obj(result.get("usage")).get("sessionDurationMs")) or 0) * 10**6
        printing_ns = time_ns(result.get("timestamp")) - self._first_printed_ns
        return age_ns > max(ended_ns - self.send.started.started_ns, printing_ns + _START_UP_NS)
