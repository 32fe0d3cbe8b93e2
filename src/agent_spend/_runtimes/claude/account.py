"""Keeps what one CLI process has spent, and which send pays for it.

Until a result comes, each request goes to the send that is running. The result's total then
replaces them. Requests that another send already has are taken off that total.
"""

from collections import defaultdict
from contextlib import suppress

from agent_spend._runtimes.claude import sessions
from agent_spend._runtimes.claude.files import Transcript, requests_in
from agent_spend._runtimes.claude.messages import VERTEX, ApiUsage, Line, Replies, cloud_of, convert
from agent_spend._runtimes.claude.pricing import Pricer, add_up
from agent_spend._runtimes.claude.start import CONFIG, Start
from agent_spend._runtimes.claude.totals import Growth, Result, Spend, Totals
from agent_spend.plugin import (
    Billing,
    Host,
    Location,
    OpenSend,
    Reason,
    SendInfo,
    SessionTotal,
    Tokens,
    Unmetered,
    Usage,
)  # fmt: skip
from agent_spend.plugin.tools import Json, size, text, time_ns, usd

_KEYS = ("ANTHROPIC_API_KEY", "apiKeyHelper", "/login managed key")


class Session:
    """Finds the session that one process is in, and follows its files."""

    def __init__(self, host: Host, start: Start) -> None:
        self._host, self._start = host, start
        self.id = start.session_id
        self.files: Transcript | None = None
        """Set while the transcript is within reach."""
        self.main_replies: dict[object, Usage] = {}
        self.agent_replies: dict[object, Usage] = {}
        self.prompted_ns = 0
        """A time by which the process had been given its prompts so far."""
        self.unfinished: dict[str | None, Usage] = {}
        """The replies in the files that may still be running."""
        self._is_guessed = False
        self._listed: str | None = None
        """What the process last listed. A process that resumes begins under an id that it then
        drops, so this counts only once it has a transcript."""

    def named(self, session_id: str | None) -> bool:
        """Take the id that the process printed. Return False if it shows a guess to be wrong."""
        was_right = not self._is_guessed or session_id in (None, self.id)
        if session_id is not None:
            self.id, self._is_guessed = session_id, False
        return was_right

    def may_be(self, session_id: object) -> bool:
        return (self.id or self._listed) in (None, session_id)

    async def guess(self, pid: int | None) -> None:
        def search() -> tuple[str | None, str | None]:
            listed, others = sessions.listed_session(self._start, pid, is_ui=False)
            is_known = listed or self._listed
            return listed, None if is_known else sessions.prompted_session(self._start, but=others)

        if self.id is None and self._start.args:
            listed, self.id = await self._host.in_thread(search) or (None, None)
            self._listed, self._is_guessed = listed or self._listed, self.id is not None
            await self._take_listed()

    async def _take_listed(self) -> None:
        if self._listed is not None:
            path = await self._host.in_thread(sessions.find, self._start.configs, self._listed)
            self.id = self._listed if path else None

    async def confirm(self, exit_code: int | None) -> bool:
        """Search again at the end. Return False if another command also fits the guess."""
        if self.id is None and self._start.resumed:
            await self._take_listed()
        elif self.id is None:
            self.id = self._listed  # even if it saved nothing: a transcript that fits is another's
        if not self._start.args or (self.id and not self._is_guessed):
            return True

        def search() -> tuple[str | None]:  # in a tuple, as None means that there was no time
            return (sessions.prompted_session(self._start, passed=exit_code == 0),)

        (found,) = await self._host.in_thread(search) or (self.id,)
        self.id = self.id or found
        return self.id == found

    async def read(self, after_ns: int, model: str | None) -> list[Usage]:
        """Return the requests after a time that have ended since the last call."""
        if self.id is None:
            return []
        if (files := self.files) is None or files.session_id != self.id:
            main = Replies(self.main_replies)
            files = Transcript(self.id, after_ns, model, main, self.agent_replies)
            self.unfinished = {}
        found = await self._host.in_thread(self._read, files)
        self.files = None if found is None else files  # a read that timed out may still be using it
        if found is None:
            return []
        own = [at_ns for at_ns in files.prompts_ns if at_ns > self._start.started_ns]
        self.prompted_ns, files.prompts_ns = max([self.prompted_ns, *own]), []
        found, running = [*self.unfinished.values(), *found], files.unfinished
        found = [request for request in found if request.at_ns > after_ns]
        self.unfinished = {it.request_id: it for it in found if it.request_id in running}
        return [request for request in found if request.request_id not in running]

    def _read(self, files: Transcript) -> list[Usage] | None:
        path = files.path
        if path is None or not size(path):
            path = sessions.find(self._start.configs, files.session_id)
        with suppress(OSError):
            return requests_in(files.read([path])) if path else None
        return None

    def ended_by_itself(self, exit_code: int | None) -> bool:
        if self.files is None or not self.files.is_headless:
            return False
        return exit_code == 0 or (exit_code == 1 and self.files.has_stopped)


class Account:
    """Collects a process's requests and totals, and reports each to the send that pays."""

    def __init__(self, host: Host, start: Start) -> None:
        self.start = start
        self.session, self.totals = Session(host, start), Totals(host, start)
        self.seen: dict[str | None, Usage] = {}
        """The requests that no result has covered yet."""
        self.unreported: dict[str | None, Usage] = {}
        self._reported: dict[str | None, tuple[OpenSend, Usage]] = {}
        self._kept: defaultdict[OpenSend, list[Usage]] = defaultdict(list)
        """An open send's requests that were taken off another send's total."""
        self._later: list[Usage] = []
        """The requests that were read with a result, but made after it."""
        self._streams: dict[str | None, Replies] = {}
        """By `parent_tool_use_id`, which is None in the main loop."""
        self._model: str | None = None
        self._provider = "anthropic"
        self._billing: Billing | None = None
        self._on_vertex = start.env.get("CLAUDE_CODE_USE_VERTEX", "").lower() in ("1", "true")
        self._covered_ns = start.started_ns
        """The requests up to here belong to earlier results, or to earlier processes."""
        self._printed_ns = 0

    def turn_started(self, init: Json, at_ns: int) -> None:
        self._named(init)
        # Without a key there may be a login, a bearer token or a cloud.
        self._billing = self._billing or ("api" if init.get("apiKeySource") in _KEYS else None)
        self._model = text(init.get("model")) or self._model
        self.session.prompted_ns = at_ns
        self.totals.set_version(init.get("claude_code_version"))

    def _named(self, line: Json) -> None:
        if not self.session.named(text(line.get("session_id"))):
            self.seen, self.unreported, self._reported = {}, {}, {}

    def _pricer(self, main: str | None = None) -> Pricer:
        return Pricer(main, VERTEX if self._on_vertex else self._provider, self.start.env)

    def describe(self, send: OpenSend, *, for_recovery: bool = False) -> None:
        session, location = self.session, None
        if for_recovery and session.id and session.prompted_ns:
            path = session.files.path if session.files else None
            env = {CONFIG: str(path.parents[2] if path else self.start.configs[-1])}
            location = Location(env, session.id, self._covered_ns, session.prompted_ns)
        send.report(
            SendInfo(
                session.id,
                self._model,
                self._provider,
                self.start.resumed,
                covered_later=False,  # no total is left for the ledger to subtract
                billing=self._billing if self._provider == "anthropic" else "api",
                location=location,
                project=None if for_recovery else self.start.cwd,
            )
        )

    # Requests

    def replied(self, message: Json) -> None:
        """Take an `assistant` line. A reply counts once it is known to have ended."""
        if (line := convert(message, Line)) is None:
            return
        self._printed_ns = max(self._printed_ns, line.at_ns)
        if (stream := self._streams.get(agent := text(line.parent_tool_use_id))) is None:
            known = self.session.agent_replies if agent else self.session.main_replies
            stream = self._streams[agent] = Replies(known)
        before = stream.unfinished
        if found := stream.read(self.session.id or "", line, self._model):
            if before is not None and before.request_id != found[0].request_id:
                self._add([before])
            if found[0].is_final:
                self._add(found)

    def reply_ended(self, message: Json, final_usage: object = None) -> None:
        """Take a sign that a reply has ended. A transcript is surer, as a tool can end first."""
        self._printed_ns = max(self._printed_ns, time_ns(message.get("timestamp")))
        stream = self._streams.get(text(message.get("parent_tool_use_id")))
        if stream is not None and (final_usage or self.session.files is None):
            self._add(stream.finish(convert(final_usage, ApiUsage) if final_usage else None))

    def _add(self, requests: list[Usage]) -> None:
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

    async def read_transcripts(self) -> bool:
        """Add the new requests in the transcripts. Return False if those are out of reach."""
        self._add(await self.session.read(self._covered_ns, self._model))
        if (files := self.session.files) is not None:
            self._billing = files.info.billing or self._billing
            self.totals.set_version(files.version)
        return files is not None

    # Totals

    async def read_requests(self, result: Result) -> None:
        self._named(result.line)
        self._provider = result.provider or self._provider
        await self.read_transcripts()

    def lacks_last_reply(self, result: Result) -> bool:
        return self.session.files is not None and self._unseen(result).input > 0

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
        if len(begun) == 1 and (rest := self._unseen(result)).consistent and not rest.input:
            self._add([begun[0].replace(tokens=rest.plus(add_up(begun)), is_final=True)])

    def _unseen(self, result: Result) -> Tokens:
        own = (request for request in self.seen.values() if request.subagent is None)
        return (result.tokens or Tokens()).minus(add_up(own))

    def is_free(self, growth: Growth) -> bool:
        """Return whether a total adds nothing to what the sends already have."""
        rest = growth.spend and self._net(growth.spend, None)
        return rest is not None and not rest.cost and not any(rest.tokens)

    def _net(self, spend: Spend, payer: OpenSend | None) -> Spend:
        for request in self._pricer().at_list_price(self._held_by_others(payer)):
            spend = spend.minus(*request)
        return spend

    def charge(self, send: OpenSend, growth: Growth, result: Result) -> None:
        total, spend, is_certain = growth
        self.describe(send)
        self.report_requests(send)
        if result.lacks_usage:
            send.report(Unmetered("no_usage"))
        named = spend if spend and spend.models else total
        main = self._model or (named.main_model if named and named.models else None)
        elsewhere = {request.request_id for request in self._held_by_others(send)}
        seen = [request for key, request in self.seen.items() if key not in elsewhere]
        # Without a breakdown, a made-up price cannot be separated from the rest.
        shares = total.models.values() if total and spend and spend.cost else ()
        if spend is not None and (spend.models or not any(share.guessed for share in shares)):
            parts = self._pricer(main).from_spend(self._net(spend, send), result, seen)
        else:
            reason: Reason = "invalid" if total is None else "unpriced" if spend else "no_baseline"
            send.report(Unmetered(reason))
            parts = self._pricer(main).from_tokens(result, seen)
        if not is_certain:
            parts.append(Usage(cost_usd=0, cost_source="estimated"))
        # An older CLI saves no total, so the next resume will not start from this one.
        state = total.to_state() if total and total.cost and self.totals.are_saved else None
        send.report(SendInfo(model=main, saved_state=state))
        send.report_total([*parts, *self._kept.pop(send, ())])
        report_baseline(send, result)

    def next_turn(self) -> None:
        """Start afresh, as a total has covered the requests so far."""
        for send, request in self._reported.values():
            if not send.ended:
                self._kept[send].append(request)
        self.seen, self.unreported, self._reported, self._streams = {}, {}, {}, {}
        self.session.main_replies.clear()
        later, self._later = self._later, []
        self._add(later)

    # After the process has ended

    async def read_saved_total(self, exit_code: int | None) -> Growth:
        await self.read_transcripts()
        growth = await self.totals.at_exit(self.session.id or "", exit_code)
        names = growth.spend.models if growth.spend else ()
        self._provider = next(filter(None, map(cloud_of, names)), self._provider)
        if growth.spend is not None and (growth.spend.cost or not self.seen):  # it may lag
            return growth
        self._add(list(self.session.unfinished.values()))  # their input is known
        return Growth()

    def charge_rest(self, send: OpenSend, growth: Growth, exit_code: int | None) -> None:
        """Report the spend after the last result: by the saved total, or request by request."""
        self.describe(send)
        total, spend, _ = growth
        if total is not None and spend is not None:
            if spend.cost or self.session.ended_by_itself(exit_code):
                self.charge(send, growth, Result({}))
            send.report(SessionTotal(total.cost, baseline_only=True))
        else:
            self.report_requests(send)
            paid = self._pricer().at_list_price(self._held_by_others(None))
            total = self.totals.estimate_saved(self.session.id or "", exit_code, paid)
        if total is not None:
            send.report(SendInfo(saved_state=total.to_state()))

    def doubt(self, growth: Growth) -> Reason | None:
        """Say why the files alone do not give the cost of a process that ended by itself."""
        if (files := self.session.files) is None or "cut_request" in files.flags:
            return "cut_request"
        placeholders = not all(request.is_final for request in self.seen.values())
        lacking = self.totals.are_saved or placeholders or files.flags
        return "no_usage" if lacking and growth.spend is None else None


def report_baseline(send: OpenSend, result: Result) -> None:
    if (amount := usd(result.line.get("total_cost_usd"))) is not None:
        send.report(SessionTotal(amount, baseline_only=True))
