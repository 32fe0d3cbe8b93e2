"""LiteLLM as a library."""

import asyncio
import os
from functools import cache

import litellm

MODELS = {
    "openai": "openai/gpt-5.4",
    "anthropic": "anthropic/claude-sonnet-4-5",
    "gemini": "gemini/gemini-2.5-flash",
    "bedrock": "bedrock/converse/global.anthropic.claude-sonnet-4-5-20250929-v1:0",
}
BASES = {
    "gemini": os.environ.get("GOOGLE_GEMINI_BASE_URL"),
    "bedrock": os.environ.get("AWS_ENDPOINT_URL"),
}
litellm.suppress_debug_info = True


async def streamed(request):
    return len([chunk async for chunk in await litellm.acompletion(**request, stream=True)])


@cache
def router():
    deployments = [
        {"model_name": name, "litellm_params": {"model": MODELS[name], "api_key": key}}
        for name in ("openai", "anthropic")
        for key in ("dummy-1", "dummy-2")
    ]
    return litellm.Router(deployments, fallbacks=[{"openai": ["anthropic"]}])


def run(prompt, mode):
    name, _, how = mode.partition("-")
    request = {
        "model": MODELS[name],
        "messages": [{"role": "user", "content": prompt}],
        "api_base": BASES.get(name),
    }
    if how == "router":
        return router().completion(model=name, messages=request["messages"]).id
    if how == "async":
        return asyncio.run(streamed(request))
    return (
        len(list(litellm.completion(**request, stream=True)))
        if how
        else litellm.completion(**request).id
    )
