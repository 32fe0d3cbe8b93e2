"""The cost of a `codex exec` run whose rollouts are out of reach: the growth of its total."""

from agent_spend._base.guard import warn_once
from agent_spend._contract.decoder import Host, Send
from agent_spend._model.events import Charge, Ended, SendInfo, Unmetered
from agent_spend._model.record import Tokens
from agent_spend._pricing import prices
from agent_spend._runtimes.codex import baseline
from agent_spend._runtimes.codex.baseline import Baseline
from agent_spend._runtimes.codex.command import CommandLine
from agent_spend._runtimes.codex.exec_output import Output
from agent_spend._runtimes.codex.settings import Settings
from agent_spend._runtimes.codex.usage import NAME, NOTHING, covers, provider_name

_MAY_HAVE_COMPACTED = 200_000
"""Input tokens of a turn. Codex compacts a context that is near 272,000, its least window."""


def tell_growth(
    host: Host,
    send: Send,
    line: CommandLine,
    output: Output,
    settings: Settings,
    at_ns: int,
    *,
    fresh: bool,
) -> None:
    """`fresh` says that the thread began with this run, and inherits nothing."""
    before = _baseline(host, line, output) or (Baseline(NOTHING) if fresh else None)
    total = output.total
    model, tier, provider = settings.model, settings.tier, provider_name(settings.provider)
    if before is not None and not (fresh or line.own.has("fork")):
        tier = before.tier
    after = _next_baseline(before, output, model, tier)
    send.report(
        SendInfo(model=model, provider=provider, saved_state=after.saved_state if after else None)
    )
    if output.searches:
        send.report(Charge(model=model, tokens=Tokens(web_searches=output.searches)))
    if total is None:
        send.report(Unmetered("no_usage"))
        return
    if before is None or not covers(total, before.total):
        send.report(Unmetered("no_baseline"))
        return
    tokens = total.minus(before.total)
    growth = output.tiers.as_sent(Charge(model=model, tokens=tokens, tier=tier, summed=True))
    if model and before.model not in (None, model):
        send.report(Unmetered("no_usage"))  # an unknown part is a compaction, on the earlier model
        models = model, before.model
        cheaper = min(
            models, key=lambda m: prices.quote(growth._replace(model=m), provider).cost or 0
        )
        growth = growth._replace(model=cheaper)
    if tokens == NOTHING:
        send.report(Unmetered("no_usage"))
    elif before.stale:
        # Spend of this send and of an earlier one, which cannot be told apart, goes on neither.
        send.report(Unmetered("no_baseline"))
        shared = host.unprompted(
            NAME, output.thread_id, after=send, started_ns=line.own.started_ns + 1, as_child=True
        )
        shared.report(SendInfo(provider=provider))
        _tell_sum(shared, growth)
        shared.report(Ended("passed", at_ns=at_ns))
    else:
        if output.reconnected:
            send.report(Unmetered("cut_request"))
        if _may_lack_requests(
            line, output, provider, tokens, after_overflow=before.total == NOTHING and not fresh
        ):
            send.report(Unmetered("no_usage"))
        _tell_sum(send, growth)


def _baseline(host: Host, line: CommandLine, output: Output) -> Baseline | None:
    if line.own.has("fork"):
        # What the parent has not reported yet is for its own next total to cover.
        inherited = baseline.stored_session(host, line.thread_after("fork"))
        return None if inherited is None or inherited.stale else inherited
    return baseline.stored_session(host, output.thread_id)


def _next_baseline(
    before: Baseline | None, output: Output, model: str | None, tier: str | None
) -> Baseline | None:
    if output.overflowed:  # Codex counts from zero again
        return Baseline(NOTHING, model=model, tier=tier)
    if output.total is not None:
        return Baseline(output.total, output.outcome != "passed", model, tier)
    return before._replace(stale=True, tier=tier) if before else None


def _may_lack_requests(
    line: CommandLine, output: Output, provider: str | None, growth: Tokens, *, after_overflow: bool
) -> bool:
    """The total leaves out a reviewer, a compaction by the server, and subagents."""
    reviewed = line.own.has("--approve-for-me") and bool(output.tools)
    by_server = provider in (None, "openai", "azure.ai.openai")
    compacted = by_server and (after_overflow or growth.input >= _MAY_HAVE_COMPACTED)
    return reviewed or compacted or "collab_tool_call" in output.tools


def _tell_sum(send: Send, summed: Charge) -> None:
    if summed.model is None:
        warn_once(
            "codex model",
            "Codex's output names no model and its session files are out of reach; "
            "pass --model, or set CODEX_HOME to the folder that Codex writes to",
        )
    send.report(summed)
