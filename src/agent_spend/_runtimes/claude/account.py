"""What one process has spent, and which send pays for it.

Until a result comes, each request is a charge on the send that is running. The result's total then
replaces them. Requests that another send already has are taken off it, so the sum stays right.
"""

from collections import defaultdict
from functools import reduce

from agent_spend._base.wire import Json, obj, text, usd
from agent_spend._contract.decoder import Host, Send
from agent_spend._model.events import Charge, SendInfo, SendTotal, SessionTotal, Unmetered
from agent_spend._model.record import Billing, Reason, Tokens
from agent_spend._runtimes.claude import charges, follower, models, wire
from agent_spend._runtimes.claude.requests import Replies, Unreported
from agent_spend._runtimes.claude.session import Session
from agent_spend._runtimes.claude.start import Start
from agent_spend._runtimes.claude.totals import Growth, Totals
from agent_spend._runtimes.claude.wire import Spend


class Account:
    def __init__(self, host: Host, start: Start) -> None:
        self.start = start
        self.session = Session(host, start)
        self.totals = Totals(host, start)
        self.requests = Unreported()
        self._model: str | None = None
        self._provider = "anthropic"
        self._billing: Billing | None = None
        self._streams: defaultdict[str | None, Replies] = defaultdict(Replies)
        """By `parent_tool_use_id`, which is None in the main loop."""
        self._kept: defaultdict[Send, list[Charge]] = defaultdict(list)
        """An open send's requests that were taken off another's total."""
        self._later: list[Charge] = []
        """Those that were read with a result, but made after it."""
        self._covered_ns = start.started_ns
        """Requests up to here belong to earlier results, or to earlier processes."""
        self._printed_ns = 0

    def turn_started(self, init: Json, at_ns: int) -> None:
        self._named(init)
        self._billing = self._billing or wire.billing(init)
        self._model = text(init.get("model")) or self._model
        self.session.prompted_ns = at_ns
        if "claude_code_version" in init:
            self.totals.are_saved = not wire.restarts_totals(init["claude_code_version"])

    def _named(self, line: Json) -> None:
        if not self.session.named(text(line.get("session_id"))):
            self.requests = Unreported()

    @property
    def _setup(self) -> charges.Setup:
        vertex = self.start.env.get("CLAUDE_CODE_USE_VERTEX", "").lower() in ("1", "true")
        provider = models.VERTEX if vertex else self._provider
        return charges.Setup(self._model, provider, self.start.env)

    def describe(self, send: Send) -> None:
        # No total is left for the ledger to subtract, so none will cover these charges later.
        about = SendInfo(self.session.id, self._model, self._provider, self.start.resumed)
        billing = self._billing if self._provider == "anthropic" else "api"
        send.report(about._replace(covered_later=False, billing=billing))

    def leave_trail(self, send: Send) -> None:
        self.describe(send)
        if self.session.id and self.session.prompted_ns:
            moments = self._covered_ns, self.session.prompted_ns
            send.report(
                SendInfo(trail=follower.trail(self.start.configs, self.session.id, *moments))
            )

    # Requests

    def replied(self, line: Json) -> None:
        self._add(self._stream(line).read(self.session.id or "", line, self._model))

    def reply_ended(self, line: Json, final_usage: object = None) -> None:
        """A tool can finish before the reply that called it, so a transcript is the surer sign."""
        stream = self._stream(line)
        if final_usage or self.session.files is None:
            self._add(stream.complete(obj(final_usage)))

    def _add(self, requests: list[Charge]) -> None:
        if requests:
            self.requests.add(list(map(self._setup.placed, requests)))

    def _stream(self, line: Json) -> Replies:
        self._printed_ns = max(self._printed_ns, wire.time_ns(line.get("timestamp")))
        return self._streams[text(line.get("parent_tool_use_id"))]

    async def read_transcripts(self) -> bool:
        """False if they are out of reach."""
        self._add(await self.session.read(self._covered_ns, self._model))
        if (files := self.session.files) is not None:
            self._billing = files.billing or self._billing
            if files.version is not None:
                self.totals.are_saved = not wire.restarts_totals(files.version)
        return files is not None

    # Totals

    async def read_requests(self, result: Json) -> bool:
        """False if the transcript is within reach, and has yet to be given the last reply."""
        self._named(result)
        self._provider = wire.provider(result) or self._provider
        found = await self.read_transcripts()
        return not found or self._unseen(result).input <= 0

    def close_turn(self, result: Json, idle_since_ns: int, *, cut: bool) -> None:
        """Settle which requests a result covers.

        A line can be read long after it was printed. So the moment of reading counts only if the
        process had nothing more to do, and otherwise the time on the last line does.
        """
        for agent, stream in self._streams.items():
            if not cut and (agent is None or idle_since_ns):
                self._add(stream.complete())
        self._covered_ns = max(self._covered_ns, self._printed_ns, idle_since_ns)
        self._later = self.requests.take_after(self._covered_ns)
        # The last reply is written after the result, whose sum gives the rest of its counts.
        begun = [it for it in self.requests.seen.values() if it.agent is None and not it.final]
        rest = self._unseen(result)
        if len(begun) == 1 and begun[0].tokens and rest.consistent and not rest.input:
            self._add([begun[0]._replace(tokens=begun[0].tokens.plus(rest), final=True)])

    def _unseen(self, result: Json) -> Tokens:
        own = (it.tokens for it in self.requests.seen.values() if it.tokens and it.agent is None)
        return reduce(Tokens.minus, own, wire.api_tokens(result.get("usage")) or Tokens())

    def is_free(self, growth: Growth) -> bool:
        """It adds nothing to what sends have been told."""
        return growth.spend is not None and self._net(growth.spend, None).is_free

    def charge(self, send: Send, growth: Growth, result: Json) -> None:
        total, spend, certain = growth
        self.describe(send)
        self.requests.report(send)
        if wire.lacks_usage(result, total):
            send.report(Unmetered("no_usage"))
        named = spend if spend and spend.models else total
        main = self._model or (named.main_model if named and named.models else None)
        setup = self._setup._replace(main=main)
        elsewhere = {request.key for _, request in self.requests.told(but=send)}
        seen = [request for key, request in self.requests.seen.items() if key not in elsewhere]
        if spend is not None and not _hides_a_guess(spend, total):
            parts = charges.of_spend(self._net(spend, send), result, setup, seen)
        else:
            send.report(
                Unmetered("invalid" if total is None else "unpriced" if spend else "no_baseline")
            )
            parts = charges.of_tokens(result, setup, seen)
        if not certain:
            parts.append(Charge(cost=0, basis="estimated"))
        send.report(SendInfo(model=main), SendTotal((*parts, *self._kept.pop(send, ()))))
        self.anchor(send, result)
        # An older CLI saves no total, so the next resume will not start from this one.
        if total is not None and total.cost and self.totals.are_saved:
            send.report(SendInfo(saved_state=wire.to_bookmark(total)))

    def anchor(self, send: Send, result: Json) -> None:
        if (amount := usd(result.get("total_cost_usd"))) is not None:
            send.report(SessionTotal(amount, baseline_only=True))

    def turn_over(self) -> None:
        """A total has covered the requests so far."""
        for send, request in self.requests.told():
            if not send.ended:
                self._kept[send].append(request)
        self.requests = Unreported()
        self.requests.add(self._later)
        self._later = []
        self._streams.clear()

    async def read_saved_total(self, exit_code: int | None) -> Growth:
        """Call once the process has ended, and its transcripts have been read."""
        growth = await self.totals.at_exit(self.session.id or "", exit_code)
        names = growth.spend.models if growth.spend else ()
        self._provider = next(filter(None, map(models.cloud_of, names)), self._provider)
        lags = growth.spend is not None and not growth.spend.cost and self.requests.seen
        return Growth(None, None) if lags else growth

    def charge_rest(self, send: Send, growth: Growth, exit_code: int | None) -> None:
        """What was spent after the last result: by the saved total, else request by request."""
        self.describe(send)
        total, spend, _ = growth
        if total is not None and spend is not None:
            if spend.cost or self.session.came_to_rest(exit_code):
                self.charge(send, growth, {})
            send.report(SessionTotal(total.cost, baseline_only=True))
        else:
            self.requests.report(send)
            booked = charges.priced((r for _, r in self.requests.told()), self._provider)
            total = self.totals.restorable(self.session.id or "", exit_code, booked)
        if total is not None:
            send.report(SendInfo(saved_state=wire.to_bookmark(total)))

    def doubt(self, growth: Growth) -> Reason | None:
        """Why the files alone do not give the cost of a process that came to rest."""
        if (files := self.session.files) is None or files.cut:
            return "cut_request"
        if growth.spend is not None:
            return None
        placeholders = not all(request.final for request in self.requests.seen.values())
        lacking = self.totals.are_saved or placeholders or files.lacks_requests
        return "no_usage" if lacking else None

    def _net(self, spend: Spend, payer: Send | None) -> Spend:
        others = (request for _, request in self.requests.told(but=payer))
        for request in charges.priced(others, self._provider):
            spend = spend.minus(*request)
        return spend


def _hides_a_guess(spend: Spend, total: Spend | None) -> bool:
    """Without a breakdown, a made-up price cannot be told from the rest."""
    if spend.models or not spend.cost or total is None:
        return False
    return any(share.guessed for share in total.models.values())
