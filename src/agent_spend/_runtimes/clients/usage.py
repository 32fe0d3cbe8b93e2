"""Turns a reply's usage into reports. This runs on the worker, as genai-prices is slow to load."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from agent_spend._runtimes.clients import routes
from agent_spend._runtimes.clients.replies import Reply
from agent_spend._runtimes.clients.routes import Route
from agent_spend.plugin import Report, SendInfo, Unmetered, Usage

if TYPE_CHECKING:
    from genai_prices.types import Provider

# OpenTelemetry's names for the providers, where genai-prices has another.
_PROVIDER_NAMES = {"azure": "azure.ai.openai", "mistral": "mistral_ai", "x-ai": "x_ai"}
_API_PROVIDERS = {
    routes.OPENAI: "openai",
    routes.ANTHROPIC: "anthropic",
    routes.GEMINI: "gcp.gen_ai",
    routes.BEDROCK: "aws.bedrock",
}
# These tokens cost more than text, so the price of text is only a lower bound.
_MEDIA_TOKENS = ("input_audio_tokens", "output_audio_tokens", "output_image_tokens")
_VERTEX_TIERS = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}
_VERTEX_REGION = re.compile(r"/locations/(?!global/)[^/]+/publishers/anthropic/")


def describe(route: Route) -> SendInfo:
    """Return what is known of a request without its reply."""
    return SendInfo(model=route.model, provider=_provider_name(route))


def read_usage(route: Route, reply: Reply, header_cost: float | None) -> Iterator[Report]:
    """Yield the request's usage, and why it is unmetered if it is."""
    raw, counts = reply.usage, _counts(route, reply)
    cost = header_cost if header_cost is not None else _gateway_cost(raw)
    # Bedrock's and Vertex's own ids decide the price. Elsewhere a request may use an alias.
    by_url = route.runtime == routes.BEDROCK or "/publishers/anthropic/" in route.url
    model = route.model if by_url else reply.model or route.model
    if counts is None and cost is None:
        yield describe(route)
        yield Unmetered("no_usage" if reply.is_complete else "cut_request")
        return
    counts = counts or {}
    yield Usage(
        model=model,
        provider=_provider_name(route),
        cost_usd=cost,
        input_tokens=counts.get("input_tokens"),
        output_tokens=counts.get("output_tokens"),
        cache_read_tokens=counts.get("cache_read_tokens"),
        cache_write_tokens=counts.get("cache_write_tokens"),
        cache_write_1h_tokens=counts.get("cache_write_1h_tokens"),
        web_searches=counts.get("web_searches") or reply.web_searches or None,
        service_tier=_tier(reply),
        regional=raw.get("inference_geo") == "us" or bool(_VERTEX_REGION.search(route.url)),
    )
    if not reply.is_complete:
        yield Unmetered("cut_request")
    elif cost is None and _has_unpriced_part(reply, counts, model):
        yield Unmetered("unpriced")


def _counts(route: Route, reply: Reply) -> Mapping[str, Any] | None:
    """Return the counts under genai-prices' names, or None if the reply has none."""
    if (found := _format(route, reply.usage)) is None:
        return _bedrock_counts(reply.bedrock_counts)
    maker, flavor = found
    # A seller can count in its own way: xAI leaves reasoning out of the output.
    seller = _seller(route.url) if flavor != "default" else None
    if seller is None or all(it.api_flavor != flavor for it in seller.extractors or ()):
        seller = next(provider for provider in _providers() if provider.id == maker)
    try:
        data = {"usage": reply.usage, "usageMetadata": reply.usage}
        return vars(seller.extract_usage(data, api_flavor=flavor)[1])
    except (TypeError, ValueError):
        return _bedrock_counts(reply.bedrock_counts)


def _format(route: Route, usage: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the provider and the flavor by which genai-prices knows this kind of usage."""
    if "prompt_tokens" in usage:
        return "openai", "chat" if "completion_tokens" in usage else "embeddings"
    if "input_tokens" in usage:
        is_openai = route.runtime == routes.OPENAI
        return ("openai", "responses") if is_openai else ("anthropic", "default")
    if "promptTokenCount" in usage:
        return "google", "default"
    return ("aws", "default") if "inputTokens" in usage else None


def _bedrock_counts(counts: Mapping[str, Any]) -> dict[str, Any] | None:
    """Read the counts that InvokeModel adds to the reply of any model."""
    if "inputTokenCount" not in counts:
        return None
    read, write = (counts.get(f"cache{kind}InputTokenCount", 0) for kind in ("Read", "Write"))
    return {
        "input_tokens": counts["inputTokenCount"] + read + write,
        "output_tokens": counts.get("outputTokenCount"),
        "cache_read_tokens": read,
        "cache_write_tokens": write,
    }


def _gateway_cost(usage: Mapping[str, Any]) -> Any:
    """Return the dollars that OpenRouter, LiteLLM or Perplexity reports, if any."""
    cost = usage.get("cost")
    if isinstance(cost, dict):
        return cost.get("total_cost")
    if usage.get("is_byok"):  # OpenRouter's `cost` is then only its fee
        upstream = usage.get("cost_details", {}).get("upstream_inference_cost")
        return None if upstream is None else upstream + (cost or 0)
    return cost


def _tier(reply: Reply) -> str | None:
    usage = reply.usage
    if usage.get("speed") == "fast":
        return "fast"
    tier = reply.tier or usage.get("service_tier") or usage.get("serviceTier")
    if tier == "on_demand":  # Groq's name for the standard tier
        return None
    return tier or _VERTEX_TIERS.get(usage.get("trafficType", ""))


def _has_unpriced_part(reply: Reply, counts: Mapping[str, Any], model: str | None) -> bool:
    # Anthropic leaves a compaction's or an advisor's tokens out of the reply's own counts.
    steps = (step.get("type") for step in reply.usage.get("iterations", ()))
    return (
        reply.used_unpriced_tool
        or any(map(counts.get, _MEDIA_TOKENS))
        or any(step != "message" for step in steps)
        or "-search-" in (model or "")  # OpenAI's chat models that charge for each search
    )


def _provider_name(route: Route) -> str:
    """Return the host's provider. An unknown host gets the name of the API that it serves."""
    if route.runtime == routes.BEDROCK or (seller := _seller(route.url)) is None:
        return _API_PROVIDERS[route.runtime]
    if seller.id == "google":
        return "gcp.vertex_ai" if "aiplatform" in route.url else "gcp.gemini"
    return _PROVIDER_NAMES.get(seller.id, seller.id)


@lru_cache(maxsize=256)
def _seller(url: str) -> "Provider | None":
    return next((it for it in _providers() if re.match(it.api_pattern, url)), None)


def _providers() -> list["Provider"]:
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot().providers
