"""Turns `assistant` lines into charges. The stream and the transcripts give a request one key."""

from collections.abc import Iterator

from agent_spend._base.wire import Json, items, obj, text
from agent_spend._contract.decoder import Send
from agent_spend._model.events import Charge, Event, Unmetered, request_key
from agent_spend._runtimes.claude import models, wire

_OWN_ITERATIONS = ("message", "fallback_message")


def charges_of(request: Charge, usage: Json) -> list[Charge]:
    """Completes a request with its `usage`. One that ran several iterations is a charge for each:
    they are priced apart, and the outer counts leave out an advisor's and a compaction's."""
    if (tokens := wire.api_tokens(usage)) is None:
        return []
    tier = "fast" if usage.get("speed") == "fast" else text(usage.get("service_tier"))
    request = request._replace(
        tokens=tokens,
        tier=None if tier == "standard" else tier,
        regional=usage.get("inference_geo") == "us",
    )
    own, others = [], []
    for kind, charge in _iterations(request, usage):
        if kind in _OWN_ITERATIONS:
            own.append(charge)
        else:
            name = kind.removesuffix("_message")
            others.append(charge._replace(agent=name, tier=None))
    if len(own) < 2:
        return [request, *others]
    last = own.pop()
    tokens = (last.tokens or tokens)._replace(web_searches=tokens.web_searches)
    return [request._replace(tokens=tokens), *own, *others]


def _iterations(request: Charge, usage: Json) -> Iterator[tuple[str, Charge]]:
    for number, step in enumerate(map(obj, items(usage.get("iterations")))):
        kind, tokens = text(step.get("type")), wire.api_tokens(step)
        if kind and tokens and tokens.input and tokens.output:  # one that was declined is free
            model = models.to_price(text(step.get("model")) or request.model or "", request.model)
            yield kind, request._replace(key=f"{request.key}/{number}", model=model, tokens=tokens)


def facts_of(request: Charge) -> list[Event]:
    """A gateway may give no usage, which does not make a reply free."""
    return [request] if request.tokens and request.tokens.input else [Unmetered("no_usage")]


def _charges(session_id: str, line: Json, usage: Json, asked: str | None) -> list[Charge]:
    reply = obj(line.get("message"))
    model, tokens = text(reply.get("model")), wire.api_tokens(usage)
    if model is None or model == "<synthetic>" or tokens is None:  # the CLI's own notice
        return []
    agent = text(line.get("subagent_type") or line.get("attributionAgent"))
    in_subagent = line.get("parent_tool_use_id") or line.get("isSidechain")
    # A server's tool makes the input grow during a reply, so the count is only the second choice.
    apart = text(line.get("requestId") or line.get("request_id")) or tokens.input
    request = Charge(
        request_key("claude", session_id, text(reply.get("id")), apart),
        wire.time_ns(line.get("timestamp")),
        models.to_price(model, text(line.get("requestedModel")) or asked),
        agent=(agent or "subagent") if in_subagent else None,
        final=bool(reply.get("stop_reason")),
    )
    return charges_of(request, usage)


class Replies:
    """One agent's replies, from one source. A request counts once it is known to be complete.

    A reply has a line for each content block. Without a `stop_reason` its output count is a
    placeholder, and it may yet be cut off. That is so on every line of the stream, and up to
    2.1.283 on many lines of a subagent's transcript.
    """

    def __init__(self) -> None:
        self.under_way: Charge | None = None
        self._latest: tuple[str, Json] = "", {}

    def read(self, session_id: str, line: Json, asked: str | None = None) -> list[Charge]:
        """The requests that this line shows to be complete. `asked` is the session's model."""
        reply = obj(line.get("message"))
        if not (charges := _charges(session_id, line, obj(reply.get("usage")), asked)):
            return []
        done = self.complete() if self.under_way and self.under_way.key != charges[0].key else []
        if charges[0].final:
            self.under_way = None
            return [*done, *charges]
        self.under_way = charges[0]
        self._latest = session_id, line | {"message": reply | {"content": None}}
        return done

    def complete(self, final_usage: Json | None = None) -> list[Charge]:
        """The reply has ended, as a tool's result shows, or a `message_delta` with its usage."""
        charge, self.under_way = self.under_way, None
        if charge is None:
            return []
        session_id, line = self._latest
        given = {name: n for name, n in (final_usage or {}).items() if n is not None}
        usage = obj(line["message"]["usage"]) | given
        found = _charges(session_id, line, usage, charge.model) if given else []
        return [it._replace(final=True) for it in found] or [charge]


class Unreported:
    """The requests that no result has covered yet, and the sends that have been told of them."""

    def __init__(self) -> None:
        self.seen: dict[str | None, Charge] = {}
        self.untold: dict[str | None, Charge] = {}
        self._told: dict[str | None, tuple[Send, Charge]] = {}

    def add(self, charges: list[Charge]) -> None:
        for charge in charges:
            if not (charge.final or (charge.tokens and charge.tokens.input)):
                continue  # a gateway may give the counts only as the reply ends
            known = self.seen.get(charge.key)
            if known is None or charge.fullness > known.fullness:
                self.seen[charge.key] = self.untold[charge.key] = charge

    def take_after(self, at_ns: int) -> list[Charge]:
        """Takes out those that are later than a result, unless a send has them."""
        keys = [k for k, it in self.untold.items() if it.at_ns > at_ns and k not in self._told]
        for key in keys:
            del self.untold[key]
        return [self.seen.pop(key) for key in keys]

    def report(self, send: Send) -> None:
        """A fuller copy of a request goes to the send that has the first."""
        untold, self.untold = self.untold, {}
        for key, charge in untold.items():
            holder = self._told[key][0] if key in self._told else send
            if not holder.ended:
                self._told[key] = holder, charge
                holder.report(*facts_of(charge))

    def told(self, *, but: Send | None = None) -> list[tuple[Send, Charge]]:
        return [(send, charge) for send, charge in self._told.values() if send is not but]
