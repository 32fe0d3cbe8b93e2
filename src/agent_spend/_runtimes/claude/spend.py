"""Keeps what one CLI process has spent, and which send pays for it.

Until a result comes, each request goes to the send that is running. The result's total then
replaces them. Requests that another send already has are taken off that total.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from agent_spend import plugin
from agent_spend._runtimes.claude import messages, sessions
from agent_spend._runtimes.claude.messages import VERTEX, ApiUsage, Known, Line, Replies
from agent_spend._runtimes.claude.pricing import Pricer, add_up
from agent_spend._runtimes.claude.start import CONFIG, StartOptions
from agent_spend._runtimes.claude.totals import Result, RunningTotal, Spend
from agent_spend._runtimes.claude.transcript import Transcript
from agent_spend.plugin import Host, OpenSend, SendInfo, SessionTotal, Tokens, Unmetered, Usage
from agent_spend.plugin.tools import Json, convert, obj, size, text, time_ns, usd

_KEYS = ("ANTHROPIC_API_KEY", "apiKeyHelper", "/login managed key")


class ProcessSpend:
    """Collects a process's requests and totals, and reports each to the send that pays."""

    def __init__(self, host: Host, start: StartOptions) -> None:
        self._host, self.start = host, start
        self.session, self.totals = sessions.SessionFinder(host, start), RunningTotal(host, start)
        self.transcript: Transcript | None = None
        """Set while it is within reach."""
        self.printed: list[Json] = []
        """The stream's replies, and its signs that one has ended, until `read_requests`."""
        self.seen: dict[str | None, Usage] = {}
        """The requests that no result has covered yet."""
        self.unreported: dict[str | None, Usage] = {}
        self._reported: dict[str | None, tuple[OpenSend, Usage]] = {}
        self._kept: defaultdict[OpenSend, list[Usage]] = defaultdict(list)
        """An open send's requests that were taken off another send's total."""
        self._later: list[Usage] = []
        """The requests that were read with a result, but made after it."""
        self._unfinished: list[Usage] = []
        """The replies in the files that may still be running."""
        self._streams: dict[str | None, Replies] = {}
        """By `parent_tool_use_id`, which is None in the main loop."""
        self._main_replies: Known = {}
        self._agent_replies: Known = {}
        self._model: str | None = None
        self._provider = "anthropic"
        self._billing: plugin.Billing | None = None
        self._on_vertex = start.env.get("CLAUDE_CODE_USE_VERTEX", "").lower() in ("1", "true")
        self._covered_ns = start.started_ns
        """The requests up to here belong to earlier results, or to earlier processes."""
        self._printed_ns = self._prompted_ns = 0

    def turn_started(self, init: Json, at_ns: int) -> None:
        self._take_session_id(init)
        # Without a key there may be a login, a bearer token or a cloud.
        self._billing = self._billing or ("api" if init.get("apiKeySource") in _KEYS else None)
        self._model = text(init.get("model")) or self._model
        self._prompted_ns = at_ns
        self.totals.version = text(init.get("claude_code_version")) or self.totals.version

    def result_came(self, result: Result) -> None:
        self._take_session_id(result.line)
        self._provider = result.provider or self._provider

    def _take_session_id(self, line: Json) -> None:
        if (named := text(line.get("session_id"))) is not None:
            if self.session.is_guessed and named != self.session.id:
                self.seen, self.unreported, self._reported = {}, {}, {}
            self.session.id, self.session.is_guessed = named, False

    def describe(self, send: OpenSend, **more: Any) -> None:
        more["billing"] = self._billing if self._provider == "anthropic" else "api"
        more["covered_later"] = False  # no total is left for the ledger to subtract
        known = self.session.id, self._model, self._provider, self.start.resumed
        send.report(SendInfo(*known, **more))

    @property
    def location(self) -> plugin.Location | None:
        """Where another process finds the running send's requests, should this one die."""
        if not (self.session.id and self._prompted_ns):
            return None
        path = self.transcript.path if self.transcript else None
        env = {CONFIG: str(path.parents[2] if path else self.start.configs[-1])}
        return plugin.Location(env, self.session.id, self._covered_ns, self._prompted_ns)

    def _pricer(self, main: str | None = None) -> Pricer:
        return Pricer(main, VERTEX if self._on_vertex else self._provider, self.start.env)

    # Requests

    async def read_requests(self) -> None:
        """Add the requests that have ended. The stream only fills in what the files lack."""
        had_files = self.transcript is not None
        if self.session.id is not None:
            await self._read_files(self.session.id)
        printed, self.printed = self.printed, []
        for message in printed:
            self._printed_ns = max(self._printed_ns, time_ns(message.get("timestamp")))
            agent = text(message.get("parent_tool_use_id"))
            if message["type"] == "assistant":
                self._replied(agent, message)
            elif stream := self._streams.get(agent):
                if final := obj(message.get("event")).get("usage"):
                    self._add(stream.finish(convert(final, ApiUsage)))
                elif not had_files:  # those are surer, as a tool can end before its reply
                    self._add(stream.finish())

    def _replied(self, agent: str | None, message: Json) -> None:
        known = self._agent_replies if agent else self._main_replies
        ids = text(obj(message.get("message")).get("id")), text(message.get("request_id"))
        if self.transcript and ids in known and known[ids].is_final:
            self._streams.pop(agent, None)  # the files have this reply, and all before it
        elif line := convert(message, Line):
            stream = self._streams.setdefault(agent, Replies(known))
            before = stream.unfinished
            found = stream.read(self.session.id or "", line, self._model)
            if before and found and before.request_id != found[0].request_id:
                self._add([before])
            self._add(request for request in found if request.is_final)

    async def _read_files(self, session_id: str) -> None:
        if (files := self.transcript) is None or files.session_id != session_id:
            known = self._main_replies, self._agent_replies
            files = Transcript(session_id, self._covered_ns, self._model, *known)
            self._unfinished = []
        found = await self._host.in_thread(self._read, files)
        self.transcript = None if found is None else files  # a late read may still be using it
        if found is not None:
            found = [it for it in (*self._unfinished, *found) if it.at_ns > self._covered_ns]
            running = files.unfinished
            self._unfinished = [it for it in found if it.request_id in running]
            self._add(it for it in found if it.request_id not in running)
            self._prompted_ns = max([self._prompted_ns, *files.prompts_ns[-1:]])
            self._billing = files.info.billing or self._billing
            self.totals.version = text(files.version) or self.totals.version

    def _read(self, files: Transcript) -> list[Usage] | None:
        if (path := files.path) is None or not size(path):
            path = sessions.find(self.start, files.session_id)
        with suppress(OSError):
            return files.read_requests([path]) if path else None
        return None

    def _add(self, requests: Iterable[Usage]) -> None:
        for request in requests:
            if not (request.is_final or request.input_tokens):
                continue  # a gateway may give the counts only as the reply ends
            key = request.request_id
            if (known := self.seen.get(key)) is None or request.fullness > known.fullness:
                if self._on_vertex or self._provider == VERTEX:
                    request = self._pricer().with_region(request)
                self.seen[key] = self.unreported[key] = request

    def report_requests(self, send: OpenSend) -> None:
        """Report the new requests. A fuller copy of one goes to the send that has the first."""
        unreported, self.unreported = self.unreported, {}
        for key, request in unreported.items():
            holder = self._reported[key][0] if key in self._reported else send
            if not holder.ended:
                self._reported[key] = holder, request
                holder.report(request if request.input_tokens else Unmetered("no_usage"))

    def _held_by_others(self, send: OpenSend | None) -> list[Usage]:
        return [request for holder, request in self._reported.values() if holder is not send]

    # Totals

    def unseen(self, result: Result) -> Tokens:
        """Return the main loop's tokens that are in a result, but in no known request."""
        own = (request for request in self.seen.values() if request.subagent is None)
        return (result.tokens or Tokens()).minus(add_up(own))

    def close_turn(self, result: Result, idle_since_ns: int, *, cut: bool) -> None:
        """Decide which requests a result covers.

        A line can be read long after it was printed. So the time of reading counts only if the
        process had nothing more to do, and otherwise the time on the last line does.
        """
        for agent, stream in self._streams.items():
            if not cut and (agent is None or idle_since_ns):
                self._add(stream.finish())
        self._covered_ns = max(self._covered_ns, self._printed_ns, idle_since_ns)
        for key, request in list(self.unreported.items()):
            if request.at_ns > self._covered_ns and key not in self._reported:
                self._later.append(self.unreported.pop(key))
                del self.seen[key]
        # The last reply is written after the result, whose sum gives the rest of its counts.
        begun = [it for it in self.seen.values() if it.subagent is None and not it.is_final]
        if len(begun) == 1 and (rest := self.unseen(result)).consistent and not rest.input:
            self._add([begun[0].replace(tokens=rest.plus(add_up(begun)), is_final=True)])

    def is_free(self, result: Result) -> bool:
        """Return whether a total adds nothing to what the sends already have."""
        rest = result.spend and self._net(result.spend, None)
        return rest is not None and not rest.cost and not any(rest.tokens)

    def _net(self, spend: Spend, payer: OpenSend | None) -> Spend:
        for request in self._pricer().at_list_price(self._held_by_others(payer)):
            spend = spend.minus(*request)
        return spend

    def charge(self, send: OpenSend, result: Result) -> None:
        total, spend = result.total, result.spend
        self.describe(send)
        self.report_requests(send)
        if result.lacks_usage:
            send.report(Unmetered("no_usage"))
        named = spend if spend and spend.models else total
        pricer = self._pricer(self._model or (named.main_model if named and named.models else None))
        elsewhere = {request.request_id for request in self._held_by_others(send)}
        seen = [request for key, request in self.seen.items() if key not in elsewhere]
        # Without a breakdown, a made-up price cannot be separated from the rest.
        shares = total.models.values() if total and spend and spend.cost else ()
        if spend is not None and (spend.models or not any(share.guessed for share in shares)):
            parts = pricer.from_spend(self._net(spend, send), result, seen)
        else:
            send.report(Unmetered("unpriced" if spend else "no_baseline" if total else "invalid"))
            parts = pricer.from_tokens(result, seen)
        if not result.is_certain:
            parts.append(Usage(cost_usd=0, cost_source="estimated"))
        # An older CLI saves no total, so the next resume will not start from this one.
        state = total.to_state() if total and total.cost and self.totals.are_saved else None
        send.report(SendInfo(model=pricer.main, saved_state=state))
        send.report_total([*parts, *self._kept.pop(send, ())])
        report_baseline(send, result)

    def next_turn(self) -> None:
        """Start afresh, as a total has covered the requests so far."""
        for send, request in self._reported.values():
            if not send.ended:
                self._kept[send].append(request)
        self.seen, self.unreported, self._reported, self._streams = {}, {}, {}, {}
        self._main_replies.clear()
        later, self._later = self._later, []
        self._add(later)

    # After the process has ended

    async def read_saved_total(self, exit_code: int | None) -> Result:
        await self.read_requests()
        result = await self.totals.at_exit(self.session.id or "", exit_code)
        names = result.spend.models if result.spend else ()
        self._provider = next(filter(None, map(messages.cloud_of, names)), self._provider)
        if result.spend is not None and (result.spend.cost or not self.seen):  # it may lag
            return result
        self._add(self._unfinished)  # their input is known
        return Result({})

    def charge_rest(self, send: OpenSend, result: Result, exit_code: int | None) -> None:
        """Report the spend after the last result: by the saved total, or request by request."""
        self.describe(send)
        if (total := result.total) and result.spend:
            if result.spend.cost or self.ended_by_itself(exit_code):
                self.charge(send, result)
            send.report(SessionTotal(total.cost, baseline_only=True))
        else:
            self.report_requests(send)
            paid = self._pricer().at_list_price(self._held_by_others(None))
            total = self.totals.estimate_saved(self.session.id or "", exit_code, paid)
        if total is not None:
            send.report(SendInfo(saved_state=total.to_state()))

    def ended_by_itself(self, exit_code: int | None) -> bool:
        if (files := self.transcript) is None or not files.is_headless:
            return False
        return exit_code == 0 or (exit_code == 1 and files.has_stopped)

    def why_unmetered(self, result: Result) -> plugin.Reason | None:
        """Say why the files alone do not give the cost of a process that ended by itself."""
        if (files := self.transcript) is None or "cut_request" in files.flags:
            return "cut_request"
        placeholders = not all(request.is_final for request in self.seen.values())
        lacking = self.totals.are_saved or placeholders or files.flags
        return "no_usage" if lacking and result.spend is None else None


def report_baseline(send: OpenSend, result: Result) -> None:
    if (amount := usd(result.line.get("total_cost_usd"))) is not None:
        send.report(SessionTotal(amount, baseline_only=True))
