"""Turns steps into facts."""

from collections.abc import Iterator, Sequence

from agent_spend._contract.decoder import Send
from agent_spend._model.events import FREE, Charge, Event, SendInfo, Unmetered, request_key
from agent_spend._pricing import prices
from agent_spend._runtimes.opencode.steps import Request, Step

# OpenCode's ids, where the GenAI conventions have another name.
_PROVIDERS = {
    "amazon-bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gemini",
    "google-vertex": "gcp.vertex_ai",
    "google-vertex-anthropic": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_THEIR_LONG_INPUT, _LONG_INPUT = 200_000, 272_000
_FAST_TIERS = {"openai": "priority", "anthropic": "fast"}
_STANDARD = ("auto", "default", "standard")


def charge(send: Send, steps: Sequence[Step], *, last_word: bool = False) -> None:
    """Gaps are told only with the `last_word`: a running step looks like a cut one."""
    for step in steps:
        known, named = send.about, about(step)
        send.report(
            SendInfo(model=known.model or named.model, provider=known.provider or named.provider)
        )
        send.report(*charges(step), *(gaps(step) if last_word else ()))


def about(step: Step) -> SendInfo:
    return SendInfo(model=step.model, provider=_PROVIDERS.get(step.provider or "", step.provider))


def charges(step: Step) -> Iterator[Charge]:
    """OpenCode makes a message's id itself, so no gateway can repeat it."""
    for number, request in enumerate(step.requests):
        if _was_paid(request):
            key = request_key("opencode", step.session_id, step.id, number)
            found = Charge(key, step.paid_at * 10**6, step.model, request.tokens, request.cost)
            found = found._replace(agent=step.agent, final=step.stored, summed=step.summed)
            yield _priced(found, step)


def _was_paid(request: Request) -> bool:
    return bool(request.cost) or any(request.tokens or ())


def _priced(theirs: Charge, step: Step) -> Charge:
    """At OpenCode's price, unless it has none or goes by less than the provider does."""
    model, asked = _model_and_tier(step)
    tier = asked if step.tier is None else None if step.tier in _STANDARD else step.tier
    ours = theirs._replace(model=model, cost=None, basis="estimated", tier=tier)
    if not theirs.cost:  # OpenCode has no price for the model
        return ours
    if step.provider == "github-copilot":  # OpenCode passes on what Copilot billed
        return theirs
    if theirs.tokens and (tier != asked or _is_disputed(ours, step)):
        quote = prices.quote(ours, about(step).provider or "openai")
        if quote.unpriced and tier == asked:
            return theirs._replace(basis="estimated")
        if quote.unpriced or quote.cost != theirs.cost:
            return ours
    return theirs._replace(basis="listed")


def _model_and_tier(step: Step) -> tuple[str | None, str | None]:
    """OpenCode lists a model's fast tier as a model of its own."""
    tier = _FAST_TIERS.get(step.provider or "")
    if tier and step.model and step.model.endswith("-fast"):
        return step.model.removesuffix("-fast"), tier
    return step.model, None


def _is_disputed(found: Charge, step: Step) -> bool:
    """OpenCode 1 starts OpenAI's long-context rate too early, and has none for a fast tier. It
    also sends a Bedrock id without a region to the regional profile, at the global price."""
    if step.provider == "amazon-bedrock":
        return (step.model or "").startswith("anthropic.")
    if found.tokens is None or found.summed or step.provider not in ("openai", None):
        return False
    length = found.tokens.input
    return length > _THEIR_LONG_INPUT and (length <= _LONG_INPUT or found.tier is not None)


def gaps(step: Step) -> Iterator[Event]:
    for request in step.requests:
        if not _was_paid(request):
            yield Unmetered("invalid" if request.tokens is None else "no_usage")
    if step.cut:
        yield Unmetered("cut_request")
    elif not step.requests:  # refused by the provider, or only a holder for a subagent
        yield FREE
