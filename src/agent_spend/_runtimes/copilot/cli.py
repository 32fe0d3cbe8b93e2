"""Decodes one run of `copilot -p --output-format json`, which is one send.

Its output tells how the run went and, on GitHub's models, the session's total. The requests are
only in Copilot's own files.
"""

from pathlib import Path

from agent_spend._base.wire import Json, count, obj, text
from agent_spend._contract.decoder import Exit, Host, LineDecoder, Send
from agent_spend._contract.runtime import Launch
from agent_spend._model.events import Ended, SendInfo, Unmetered
from agent_spend._model.record import Outcome
from agent_spend._runtimes.copilot import calls, sums, wire
from agent_spend._runtimes.copilot.charges import Charges
from agent_spend._runtimes.copilot.files import RunFiles, Trail
from agent_spend._runtimes.copilot.flags import Flags
from agent_spend._runtimes.copilot.home import home_of
from agent_spend._runtimes.copilot.keys import Keys
from agent_spend._runtimes.copilot.store import Store, in_place

_MAX_IDS = 256
_MAX_PRINTED_USAGE = 100_000
_PATIENT_POLLS = 10
_START_UP_NS = 2 * 10**9


class CliDecoder(LineDecoder):
    _send: Send
    _charges: Charges

    def __init__(self, host: Host, launch: Launch, flags: Flags) -> None:
        self._host, self._launch, self._flags = host, launch, flags
        self._home = home_of(launch.env, Path(launch.cwd, flags.folder), flags.config_dir)
        self._own_key = bool(launch.env.get("COPILOT_PROVIDER_BASE_URL"))
        self._files: RunFiles | None = None
        self._open = False
        self._calls = calls.Calls()
        self._printed: list[wire.Usage] = []
        self._checkpoint: wire.Checkpoint | None = None
        self._answered_at_checkpoint = self._prompts = self._prompted_ns = self._blind_polls = 0
        self._first_printed_ns = 0
        self._ids: set[str] = set()
        self._result: Json | None = None
        self._error_type: str | None = None
        self._aborted = self._skipped = False

    def prompted(self, send: Send, message: Json | None, at_ns: int) -> None:
        self._send, self._open = send, True
        self._charges = Charges(send, self._calls)
        send.report(SendInfo(resumed=self._flags.resumes))
        self._leave_trail()

    def skipped(self) -> None:
        self._skipped = True

    def received(self, message: Json, at_ns: int) -> None:
        kind, data = text(message.get("type")), obj(message.get("data"))
        agent, known_ids = text(message.get("agentId")), len(self._ids)
        self._first_printed_ns = self._first_printed_ns or wire.timestamp(message.get("timestamp"))
        if (not self._prompts or kind == "user.message") and known_ids < _MAX_IDS:
            self._ids.update(filter(None, (text(message.get(key)) for key in ("id", "parentId"))))
        if kind in calls.EVENTS:
            self._calls.see(kind, data, agent)
        if kind == "assistant.usage":
            if len(self._printed) < _MAX_PRINTED_USAGE and (usage := wire.usage_in(message)):
                self._printed.append(usage)
        elif agent is None:
            self._main_agent_event(kind, data, message)
        if self._files is None and self._ids and (kind == "user.message" or not known_ids):
            self._leave_trail()

    async def poll(self) -> None:
        if self._open:
            await self._read(last=False)
            self._blind_polls += bool(self._calls.answered and not self._charges.listed)
            if self._blind_polls == _PATIENT_POLLS:
                self._send.warn_cannot_stop(
                    f"its requests are not in {self._home}; set COPILOT_HOME"
                )

    async def close(self, how: Exit) -> None:
        if not self._open:
            return
        self._open = False
        await self._read(last=True)
        await self._add_unlisted()
        self._add_checkpoint(how.at_ns)
        outcome = self._outcome(how.code)
        whole = self._result is not None or (self._aborted and how.code == 0)
        if self._skipped and not self._send.has_evidence:
            whole = False
        error_type = {"failed": self._error_type, "died": how.error_type}.get(outcome)
        self._charges.end(Ended(outcome, error_type, how.at_ns), whole=whole)

    def _main_agent_event(self, kind: str | None, data: Json, message: Json) -> None:
        if kind == "user.message":
            self._prompts += 1
            self._prompted_ns = self._prompted_ns or wire.timestamp(message.get("timestamp"))
        elif kind == "model.call_start":
            self._send.report(SendInfo(model=self._send.about.model or text(data.get("model"))))
        elif kind == "session.usage_checkpoint" and (checkpoint := wire.checkpoint(data)):
            self._checkpoint, self._answered_at_checkpoint = checkpoint, self._calls.answered
        elif kind == "session.error":
            self._error_type = wire.error_type(data)
        elif kind == "abort":
            self._aborted = True
            self._calls.abort()
        elif kind == "result":
            self._result = message
            self._send.report(SendInfo(session_id=text(message.get("sessionId"))))

    def _outcome(self, exit_code: int | None) -> Outcome:
        if self._aborted:  # after SIGINT or SIGTERM the exit code is 0
            return "cancelled"
        if self._result is not None:
            return "failed" if self._result.get("exitCode") or (exit_code or 0) > 0 else "passed"
        return "failed" if exit_code is not None and 0 < exit_code < 128 else "died"

    def _trail(self) -> Trail:
        # The prompt's time is by the CLI's own clock, and holds if the lines are fed to us late.
        since_ns = min(self._prompted_ns or self._launch.started_ns, self._launch.started_ns)
        session_id = self._send.about.session_id
        return Trail(str(self._home), session_id, sorted(self._ids), since_ns, self._own_key)

    def _leave_trail(self) -> None:
        self._send.report(SendInfo(trail=self._trail()._asdict()))

    async def _read(self, *, last: bool) -> None:
        if self._files is None and self._ids:
            self._files = await self._host.in_thread(RunFiles.find, self._trail())
            if self._files is not None:
                run = self._files.run
                self._send.report(SendInfo(session_id=run.session_id, resumed=not run.is_new))
                self._leave_trail()
        if (files := self._files) is not None:
            self._add(await self._host.in_thread(lambda: files.read(last=last)) or [])

    async def _add_unlisted(self) -> None:
        """Requests whose keys depend on whether the journal has the run, which is now known."""
        files, session_id = self._files, self._send.about.session_id
        run_id = files.run.id if files else self._send.started.id
        self._add(list(map(Keys(run_id).named, self._printed)))
        if files is None and session_id is not None:
            since_ns = self._prompted_ns or self._launch.started_ns
            store = Store(in_place(self._home), session_id, since_ns)
            self._add(list(map(Keys(run_id).named, await self._host.in_thread(store.read) or ())))
        elif files is not None and not (journal := files.journal).overlapping:
            listed = list(self._charges.listed.values())
            unlisted = sums.unlisted(run_id, journal.before, journal.shutdown, listed)
            if not journal.lists_requests:
                self._add(unlisted)
            elif unlisted and self._checkpoint is None:  # the sums and the records disagree
                self._send.report(Unmetered("no_usage"))

    def _add(self, found: list[wire.Usage]) -> None:
        for usage in found:
            self._charges.add(usage.on_own_key() if self._own_key else usage)

    def _add_checkpoint(self, ended_ns: int) -> None:
        checkpoint, charges = self._checkpoint, self._charges
        overtaken = self._calls.answered > self._answered_at_checkpoint
        if checkpoint is None or (overtaken and charges.listed):
            return
        start = wire.money(self._files.journal.before.get("totalNanoAiu")) if self._files else None
        if start is None or start > checkpoint.total:
            start = None
            # A wrapper script can hide `--resume`.
            if (checkpoint.prompts or 0) > self._prompts or self._session_is_older(ended_ns):
                self._send.report(SendInfo(resumed=True))
        if checkpoint.partial:
            charges.disown_uncredited()
        charges.checkpoint(
            self._host, checkpoint, baseline_is_current=start is not None, start=start
        )
        if overtaken:
            charges.add(wire.Usage(model=None, tokens=None, cost=None))

    def _session_is_older(self, ended_ns: int) -> bool:
        """Than the run: by our clock, and by the CLI's, since its lines may be fed to us late."""
        result = self._result or {}
        age_ns = (count(obj(result.get("usage")).get("sessionDurationMs")) or 0) * 10**6
        printing_ns = wire.timestamp(result.get("timestamp")) - self._first_printed_ns
        return age_ns > max(ended_ns - self._launch.started_ns, printing_ns + _START_UP_NS)
