"""Sorts a session's events into turns, for the watcher.

A turn ends once its main loop has stopped and its background subagents have finished. Only the
terminal UI marks an end, so the reply that calls no tool stands for it.
"""

from dataclasses import dataclass, field

from agent_spend._contract.files import Turn
from agent_spend._model.events import FREE, Charge, Ended, Event, SendInfo, Unmetered
from agent_spend._runtimes.claude import events, models
from agent_spend._runtimes.claude.events import Paid, Prompted
from agent_spend._runtimes.claude.hidden import Hidden
from agent_spend._runtimes.claude.requests import facts_of
from agent_spend._runtimes.claude.subagents import COMPACTION

_MERGED_NS = 10**9
"""Prompts that the CLI answers together are written within this time."""


@dataclass(eq=False)
class _Open:
    turn: Turn
    prompt_id: str | None
    about: SendInfo | None = None
    """Set by its first request."""
    stopped: Ended | None = None
    agents: set[str] = field(default_factory=set)
    last_ns: int = 0


class Turns:
    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._open: list[_Open] = []
        self._changed: dict[Turn, None] = {}
        self._prompts: set[str] = set()
        self._paid: dict[str | None, Charge] = {}
        self._hidden = Hidden(session_id)
        self._latest = Prompted(0, "")
        self._command: Prompted | None = None
        """It begins a turn only if a request follows."""
        self._compactions: list[Paid] = []
        """They are paid before the transcript says whose they are."""
        self._about = SendInfo(provider="anthropic", covered_later=False)
        self._last_ns = 0
        self._has_total = self._has_strangers = False

    def take_changed(self) -> list[Turn]:
        changed, self._changed = self._changed, {}
        return sorted(changed, key=lambda turn: turn.started_ns)

    def take(self, event: events.LogEvent, *, inherits: bool) -> None:
        """`inherits` if the session's first total includes another session's spend."""
        self._last_ns = max(self._last_ns, event.at_ns)
        match event:
            case Paid(request=request) if request.agent == COMPACTION:
                self._compactions.append(event)
            case Paid():
                self._pay(event)
            case Prompted():
                self._prompted(event)
            case events.Cut():
                if event.request is not None:
                    self._hidden.note(event.request)
                if (owner := self._owner(event.prompt_id)) is not None:
                    self._tell(owner, Unmetered("cut_request"))
            case events.Stopped() if (running := self._running) is not None:
                self._stop(running, event.how)
            case events.Launched() if (running := self._running) is not None:
                running.agents.add(event.agent_id)
            case events.Finished():
                self._finished(event)
            case events.Compacted():
                self._compacted(event)
            case events.Saved():
                self._saved(event, is_own=self._has_total or not inherits)

    # Beginning and ending

    @property
    def _running(self) -> _Open | None:
        return next((it for it in self._open if it.stopped is None), None)

    def _prompted(self, prompt: Prompted) -> None:
        if prompt.id in self._prompts:
            return
        self._prompts.add(prompt.id)
        self._latest, self._command = prompt, None if prompt.sure else prompt
        running = self._running
        if running and not running.about and prompt.at_ns - running.turn.started_ns < _MERGED_NS:
            running.prompt_id = prompt.prompt_id
        elif prompt.sure:
            self._begin(prompt)

    def _begin(self, prompt: Prompted) -> _Open:
        self._pay_compactions()
        if (running := self._running) is not None:
            self._die(running)
        self._command = None
        return self._new(prompt)

    def _new(self, prompt: Prompted) -> _Open:
        turn = Turn(prompt.id, self._session_id, prompt.at_ns, cwd=prompt.cwd, branch=prompt.branch)
        turn.unprompted, turn.typed = prompt.unprompted, prompt.typed
        self._open.append(begun := _Open(turn, prompt.prompt_id, last_ns=prompt.at_ns))
        self._changed[turn] = None
        return begun

    def _unprompted(self, request: Charge) -> Prompted:
        at_ns, name = request.at_ns, str(request.key)
        return self._latest._replace(at_ns=at_ns, id=name, prompt_id=None, unprompted=True)

    def _stop(self, it: _Open, how: Ended) -> None:
        it.stopped, it.last_ns = how, max(it.last_ns, how.at_ns)
        if not it.agents:
            if it.about is None and not it.turn.events:
                self._tell(it, self._about, FREE._replace(at_ns=it.last_ns))
            self._tell(it, how._replace(at_ns=it.last_ns))
            self._open.remove(it)

    def _die(self, it: _Open) -> None:
        self._tell(it, Unmetered("no_result"))
        it.agents.clear()
        self._stop(it, it.stopped or Ended("died"))

    def _finished(self, task: events.Finished) -> None:
        owner = next((it for it in self._open if task.agent_id in it.agents), None)
        if owner is None:
            # A subagent that outlived `/clear` is in this total, and in another session's files.
            self._has_strangers |= task.is_stranger
            return
        owner.agents.remove(task.agent_id)
        owner.last_ns = max(owner.last_ns, task.at_ns)
        if owner.stopped is not None:
            self._stop(owner, owner.stopped)

    def _tell(self, it: _Open, *facts: Event) -> None:
        it.turn.events += facts
        self._changed[it.turn] = None

    # Paying

    def _owner(self, prompt_id: str | None) -> _Open | None:
        if prompt_id is None:
            return self._running
        return next((it for it in self._open if it.prompt_id == prompt_id), self._running)

    def _pay(self, paid: Paid) -> None:
        request, known = paid.request, self._paid.get(paid.request.key)
        if known is not None and request.fullness <= known.fullness:
            return
        self._paid[request.key] = request
        self._hidden.note(request, known)
        if paid.prompt_id is None and known is None:
            provider = models.cloud_of(request.model or "") or "anthropic"
            self._about = self._about._replace(provider=provider, billing=paid.billing)
            # A hook can send the main loop on after it has stopped.
            if self._command is not None or self._running is None:
                unknown = self._unprompted(request)._replace(unprompted=bool(self._latest.id))
                self._begin(self._command or unknown)
        if (owner := self._owner(paid.prompt_id)) is not None:
            self._charge(owner, request)
        elif known is None:
            self._apart([request])

    def _charge(self, it: _Open, request: Charge) -> None:
        if it.about != self._about:
            it.about = self._about
            self._tell(it, self._about)
        self._tell(it, *facts_of(request))
        if not request.final:
            self._tell(it, Unmetered("no_usage" if request.agent else "cut_request"))
        it.last_ns = max(it.last_ns, request.at_ns)

    def _apart(self, requests: list[Charge]) -> None:
        """Spend that is of no open turn."""
        own = self._new(self._unprompted(requests[0]))
        for request in requests:
            self._charge(own, request)
        self._stop(own, Ended("passed"))

    def _compacted(self, compaction: events.Compacted) -> None:
        paid, self._compactions = self._compactions, []
        owner = self._running if compaction.command is None else self._begin(compaction.command)
        self._compactions = paid
        self._pay_compactions()
        if owner is not None and not paid:  # older CLIs keep no record of the request
            self._tell(owner, Unmetered("no_usage"))
        if owner is not None and compaction.command is not None:
            self._stop(owner, Ended("passed", None, compaction.at_ns))

    def _pay_compactions(self) -> None:
        waiting, self._compactions = self._compactions, []
        for paid in waiting:
            self._pay(paid)

    def _saved(self, saved: events.Saved, *, is_own: bool) -> None:
        self._pay_compactions()
        for it in list(self._open):
            self._die(it)
        self._command = None
        if saved.total is not None:
            revealed = self._hidden.reveal(saved.total, self._last_ns + 1)
            if revealed and is_own and not self._has_strangers:
                self._apart(revealed)
            self._has_total, self._has_strangers = True, False
