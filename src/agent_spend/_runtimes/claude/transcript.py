"""Parses a session's transcript and its subagents' files, for watchers and live sends alike."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from agent_spend import plugin
from agent_spend._runtimes.claude import messages
from agent_spend._runtimes.claude.messages import ApiUsage, Known, Line, Replies, among
from agent_spend._runtimes.claude.reader import MAIN, SessionReader
from agent_spend._runtimes.claude.totals import saved_total
from agent_spend.plugin import Billing, Ended, InTurn, Prompt, SendInfo, Subagent, Tokens, Usage
from agent_spend.plugin.tools import convert, count, modified_ns, obj, request_key, text

_TASK = re.compile(r"<task-notification>\s*<task-id>(\w+)<")
_BILLING: dict[str | None, Billing] = {"key": "api", "cloud": "api", "login": "subscription"}
_GOES_ON = (None, "tool_use", "pause_turn", "max_tokens", "compaction")
_NO_TOKENS = Tokens()
_MERGED_NS = 10**9  # prompts that the CLI answers together are written within this time
_MOVING_NS = 5 * 10**9  # `/background` names the new session within this time of saving its total


@dataclass
class _Agent:
    """The main loop, or a subagent."""

    replies: Replies
    model: str | None = None
    prompt_id: str = ""
    answer: tuple[int, ApiUsage | None] | None = None
    """When its parent got its answer, and the usage that came with that."""


class Transcript(SessionReader):
    """Turns one session's files into events.

    Only the terminal UI marks the end of a turn, so a reply that calls no tool stands for it.
    A live send gives `since_ns`, and gets only what is newer, without what the saved totals add.
    """

    def __init__(
        self,
        session_id: str,
        since_ns: int = 0,
        model: str | None = None,
        main_replies: Known | None = None,
        agent_replies: Known | None = None,
    ) -> None:
        """`model` is the one that the session was asked to use. A live send shares the replies
        that it knows, so that each has one id in its stream and in the files."""
        super().__init__(session_id, since_ns)
        self.version: object = None
        self.info = SendInfo(provider="anthropic", covered_later=False)
        self.prompts_ns: list[int] = []
        """When the process was given each prompt."""
        self.is_headless = self.has_stopped = False
        self.flags: set[plugin.Reason] = set()
        self._main = _Agent(Replies(main_replies), model)
        self._agents = defaultdict(lambda: _Agent(Replies(agent_replies)), {MAIN: self._main})
        self._events: list[plugin.FileEvent] = []
        self._turn: Prompt | None = None
        self._turn_info: SendInfo | None = None  # set by the turn's first request
        self._turn_ids: dict[str | None, str] = {}  # by `promptId`, and by their own ids
        self._tokens: dict[str | None, Tokens | None] = {}  # by request
        self._compactions: list[Usage] = []  # they come before the line that shows their turn
        self._totals: list[Line] = []  # they wait for the subagents' lines that they include
        self._has_moved = False
        self._last_ns = 0

    @property
    def unfinished(self) -> set[str | None]:
        """The ids of the replies that may still be running."""
        return {it.request_id for a in self._agents.values() if (it := a.replies.unfinished)}

    def read(self, paths: Sequence[Path]) -> list[plugin.FileEvent]:
        for name, line in self._new_lines(paths):
            if name == MAIN:
                self._main_line(line)
            elif self._is_new(line):
                self._agent_line(line, self._agents[name])
        if self._totals and not self._may_be_moving():
            self._take_totals()
        events, self._events = self._events, []
        return events

    def read_requests(self, paths: Sequence[Path]) -> list[Usage]:
        reports = (event.event for event in self.read(paths) if isinstance(event, InTurn))
        return [report for report in reports if isinstance(report, Usage)]

    def save(self) -> str | None:
        return None if self._compactions else super().save()

    def _is_new(self, line: Line) -> bool:
        return line.at_ns > self._since_ns or not self._since_ns

    # The main loop

    def _main_line(self, line: Line) -> None:
        self._has_moved |= line.type == "continued-in"
        if self._totals and line.at_ns:
            self._take_totals()
        if line.type == "api-request-route":
            self._state.billing = _BILLING.get(text(line.credential))
        elif line.type == "cost-state":
            self._state.billing = None  # the next process may be of a version that does not say
            self._totals.append(line)
        elif not self._is_new(line):
            return
        elif line.type in messages.MESSAGES:
            self._message(line)
        elif line.operation == "enqueue":
            self._queued(line)
        elif line.type == "damaged":
            self._flag("invalid", self._main)

    def _message(self, line: Line) -> None:
        self.version = line.version or self.version
        self._last_ns = max(self._last_ns, line.at_ns)
        if line.type == "assistant":
            self._reply(line)
        elif line.type == "user":
            self._user(line)
        elif line.attachment.type == "max_turns_reached":
            self._stop(line, "failed", "error_max_turns")
        elif line.subtype == "turn_duration" or line.attachment.type == "structured_output":
            self._stop(line, "passed")
        elif line.subtype == "compact_boundary":
            self._compacted(line)

    def _reply(self, line: Line) -> None:
        if line.is_api_error_message:
            self._cut_short(is_in_reply=False)
            self._stop(line, "failed", "api_error")
            return
        if not (requests := self._main.replies.read(self.session_id, line, self._main.model)):
            return
        if requests[0].request_id not in self._tokens:
            if self._state.added and self._was_added(requests):
                return
            # A hook can make the main loop go on after it has stopped.
            if self._state.command or self._turn is None:
                follows = bool(self._state.latest.id) or self._has_copies
                own = _prompt(line)._replace(id=str(requests[0].request_id), unprompted=follows)
                self._begin(self._state.command or own)
            provider = messages.cloud_of(requests[0].model or "") or "anthropic"
            if (provider, self._state.billing) != (self.info.provider, self.info.billing):
                self.info = self.info._replace(provider=provider, billing=self._state.billing)
        self._add_requests(requests, self._main)
        if line.message.stop_reason not in _GOES_ON and not line.is_sidechain:
            self._stop(line, "passed")

    def _user(self, line: Line) -> None:
        if (said := line.text) is None and line.prompt_source is None:
            self._finish(self._main)
            if isinstance(result := line.tool_use_result, messages.Extra):
                self._tool_result(result, line.at_ns)
        elif said and line.is_interrupt:
            self._cut_short(is_in_reply=not said.endswith("tool use]"))
            self._stop(line, "cancelled")
        elif line.prompt_source or not (
            line.is_meta or line.is_compact_summary or line.is_sidechain
        ):
            self._prompted(line)

    # Turns

    def _prompted(self, line: Line) -> None:
        prompt, turn = _prompt(line), self._turn
        if prompt.id in self._turn_ids:
            return
        if prompt.typed and not prompt.unprompted:
            self.prompts_ns.append(prompt.at_ns)
        self.is_headless, self._state.added = not prompt.typed, {}
        self._main.replies.forget(prompt.at_ns)
        if not self._turn_ids and prompt.at_ns < self._state.latest.at_ns:
            prompt_of_turn = self._state.latest  # its reply was written first, and began the turn
        elif turn and not self._turn_info and prompt.at_ns - turn.at_ns < _MERGED_NS:
            prompt_of_turn = turn
        elif line.prompt_source is None:  # a slash command, or any prompt of an old version
            prompt_of_turn = self._state.command = prompt
        else:
            self._begin(prompt_of_turn := prompt)
        self._turn_ids[prompt.id] = self._turn_ids[line.prompt_id] = prompt_of_turn.id

    def _begin(self, prompt: Prompt) -> None:
        self._add_compactions()
        self._events.append(prompt)
        self._turn = self._state.latest = prompt
        self._state.command = self._turn_info = None
        self.has_stopped = self._has_moved = False

    def _stop(self, line: Line, outcome: plugin.Outcome, error_type: str | None = None) -> None:
        if self._turn is not None:
            if self._turn_info is None:
                self._events += self.info, Usage(cost_usd=0, at_ns=line.at_ns)
            self._events.append(Ended(outcome, error_type, line.at_ns))
        self._turn, self.has_stopped = None, True

    def _cut_short(self, *, is_in_reply: bool) -> None:
        if self._state.command is not None:
            self._begin(self._state.command)
        if self._main.replies.finish() or is_in_reply:
            self._flag("cut_request", self._main)

    def _compacted(self, line: Line) -> None:
        about, paid, self._compactions = line.compact_metadata, self._compactions, []
        if about.trigger == "manual":
            began_ns = line.at_ns - (count(about.duration_ms) or 0) * 10**6
            self._begin(_prompt(line)._replace(at_ns=began_ns))
        self._add_requests(paid, self._main)
        if not paid:  # older CLIs keep no record of the request
            self._flag("no_usage", self._main)
        if about.trigger == "manual":
            self._stop(line, "passed")

    # Subagents

    def _tool_result(self, result: messages.Extra, at_ns: int) -> None:
        if (agent_id := text(result.agent_id)) and result.status == "async_launched":
            self._state.launched.add(agent_id)
            self._events.append(Subagent(agent_id, is_running=True))
        elif agent_id and result.status == "completed":
            if agent_id not in self._state.offsets:  # its file is lost, or in an older layout
                self._flag("no_usage", self._main)
            self._answered(self._agents[agent_id], at_ns, convert(result.usage, ApiUsage))

    def _queued(self, line: Line) -> None:
        notice = str(line.content)
        if (task := _TASK.match(notice)) is None:
            self.prompts_ns.append(line.at_ns)
            return
        if "<status>completed<" in notice:
            self._answered(self._agents[task[1]], line.at_ns, None)
        # A subagent that outlived `/clear` is in this total, and in another session's files.
        if "<summary>Agent " in notice and task[1] not in self._state.launched:
            self._state.skips_total = True
        self._events.append(Subagent(task[1], is_running=False, at_ns=line.at_ns))

    def _answered(self, agent: _Agent, at_ns: int, usage: ApiUsage | None) -> None:
        """Finish a subagent's last reply, whose usage may be only in its parent's file."""
        agent.answer = at_ns, usage
        if (reply := agent.replies.unfinished) and reply.at_ns <= at_ns:
            if usage and (tokens := usage.tokens) and reply.input_tokens in (0, tokens.input):
                self._add_requests(agent.replies.finish(usage), agent)
            self._finish(agent)

    def _agent_line(self, line: Line, agent: _Agent) -> None:
        self._last_ns = max(self._last_ns, line.at_ns)
        if line.type == "assistant":
            self._add_requests(agent.replies.read(self.session_id, line), agent)
            if agent.answer:  # the parent's file was written first
                self._answered(agent, *agent.answer)
        elif line.type == "user" and line.is_interrupt:
            agent.replies.finish()
            self._flag("cut_request", agent)
        elif line.type == "user":
            self._finish(agent)
            if line.text is not None:  # a task, not a tool's result
                agent.prompt_id = line.prompt_id or agent.prompt_id
        elif (call := line.attachment).type == "model_call":
            # One line has the model, and a later one has the usage.
            agent.model = text(obj(call.sent).get("model")) or agent.model
            usage = convert(obj(call.came).get("usage"), ApiUsage) or ApiUsage()
            key = request_key("claude", self.session_id, "call", line.uuid)
            name = "compaction" if call.source == "compact" else text(call.source) or "subagent"
            found = [
                Usage.of(tokens, request_id=key + suffix, at_ns=line.at_ns, **fields)
                for suffix, tokens, fields in messages.iterations(usage, agent.model, name)
            ]
            if name == "compaction":
                self._compactions += found
            else:
                self._add_requests(found, agent)

    # Requests

    def _add_requests(self, requests: Iterable[Usage], agent: _Agent) -> None:
        for request in requests:
            if not request.input_tokens:  # a gateway gives no counts, or only as the reply ends
                if request.is_final:
                    self._flag("no_usage", agent)
                continue
            tokens = request.tokens or _NO_TOKENS
            known = self._tokens.get(request.request_id, _NO_TOKENS)
            if known is None or (sum(tokens) <= sum(known) and not request.is_final):
                continue
            if sum(tokens) > sum(known):
                self._tokens[request.request_id] = tokens
                counted, model = self._state.counted, request.model or ""
                counted[model] = counted.get(model, _NO_TOKENS).plus(tokens.minus(known))
            if agent is not self._main:
                self._add(request.replace(provider=self.info.provider), agent)
                continue
            if self._turn is not None and self._turn_info is not self.info:
                self._turn_info = self.info
                self._events.append(self.info)
            self._add(request, agent)

    def _add_compactions(self) -> None:
        waiting, self._compactions = self._compactions, []
        self._add_requests(waiting, self._main)

    def _finish(self, agent: _Agent) -> None:
        if agent.replies.unfinished and not agent.replies.finish()[0].input_tokens:
            self._flag("no_usage", agent)

    def _flag(self, reason: plugin.Reason, agent: _Agent) -> None:
        self.flags.add(reason)
        if agent is self._main and self._turn is not None:
            self._turn_info = self._turn_info or self.info._replace()
        self._add(plugin.Unmetered(reason), agent)

    def _add(self, report: plugin.Report, agent: _Agent) -> None:
        """Give a subagent's report to the turn that started it, and others to the current turn."""
        turn_id = self._turn_ids.get(agent.prompt_id) or (self._turn or self._state.latest).id
        self._events.append(InTurn(turn_id or "-", report))

    # Saved totals

    def _may_be_moving(self) -> bool:
        """Return whether a total that was just saved may be from `/background`."""
        if self._has_moved or not (self.path and self._turn and self._turn.typed):
            return False
        # The age is negative if the CLI writes its next line just after the clock was read.
        return abs(time.time_ns() - modified_ns(self.path)) < _MOVING_NS

    def _take_totals(self) -> None:
        while self._totals:
            self._exited(self._totals.pop(0))

    def _exited(self, line: Line) -> None:
        """End the open turns, and add the requests that only the total shows, such as titles."""
        state, turn = self._state, self._turn
        self._add_compactions()
        if [reply for agent in self._agents.values() for reply in agent.replies.finish()]:
            self._flag("cut_request", self._main)
        if self._since_ns:
            return
        if turn and self._has_moved:
            self._events.append(Ended("passed"))
        self._events.append(plugin.Exited())
        self._turn = state.command = None
        if (total := saved_total(line)) is None:
            return
        state.totals += 1
        added = total.count_rest(state.counted)
        if added and not state.skips_total:
            # The line has no time, and its duration leaves out the time between processes.
            saved_ms = line.start_time if type(line.start_time) is int else 0
            saved_ns = (saved_ms + (count(line.total_duration) or 0)) * 10**6
            at_ns = max(self._last_ns, saved_ns if saved_ns < 2**62 else 0) + 1
            key = request_key("claude", self.session_id, "total", state.totals)
            prompt = state.latest._replace(id=f"{key}/{next(iter(added))}", at_ns=at_ns)
            self._events += prompt._replace(unprompted=True), self.info
            for model, tokens in added.items():
                usage = Usage.of(tokens, model=model, at_ns=at_ns, is_sum=True)
                self._events.append(usage.replace(request_id=f"{key}/{model}"))
            self._events.append(Ended("passed", None, at_ns))
            state.added = added if turn else {}
        state.skips_total = False

    def _was_added(self, requests: list[Usage]) -> bool:
        """Return whether a total has counted a reply already. `/background` saves it early."""
        added, tokens = self._state.added, requests[0].tokens or Tokens()
        model = among(requests[0].model, added)
        if model is None or min(added[model].minus(tokens)[:4]) < 0:
            return False
        added[model] = added[model].minus(tokens)
        self._tokens |= {request.request_id: None for request in requests}
        return True


def _prompt(line: Line) -> Prompt:
    branch, origin = text(line.git_branch), getattr(line.origin, "kind", None)
    return Prompt(
        text(line.uuid) or str(line.at_ns),
        line.at_ns,
        unprompted=origin == "task-notification" or line.prompt_source == "system",
        typed=line.entrypoint == "cli",
        cwd=text(line.cwd),
        branch=None if branch == "HEAD" else branch,
    )
