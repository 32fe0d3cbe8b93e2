"""The plain Anthropic client."""

import asyncio
import os

import anthropic


@anthropic.beta_tool
def step() -> str:
    """Take one step."""
    return "done"


async def streamed(request):
    async with anthropic.AsyncAnthropic() as client, client.messages.stream(**request) as stream:
        return await stream.get_final_text()


def run(prompt, mode):
    client = anthropic.Anthropic()
    request = {
        "model": "claude-sonnet-4-5",
        "max_tokens": 500,
        "messages": [{"role": "user", "content": prompt}],
    }
    if mode.startswith("vertex"):
        url = os.environ["ANTHROPIC_BASE_URL"]
        client = anthropic.AnthropicVertex(
            base_url=url, region="global", project_id="p", access_token="dummy"
        )
        request["model"] += "@20250929"
    if mode.startswith("bedrock"):
        client = anthropic.AnthropicBedrock(base_url=os.environ["AWS_ENDPOINT_URL"])
        request["model"] = "global.anthropic.claude-sonnet-4-5-20250929-v1:0"
    if mode == "left":
        with client.messages.create(**request, stream=True) as stream:
            return next(stream).type
    if mode.endswith("stream") and mode != "async-stream":
        return len(list(client.messages.create(**request, stream=True)))
    if mode == "raw":
        return client.messages.with_raw_response.create(**request).parse().id
    if mode == "async-stream":
        return asyncio.run(streamed(request))
    if mode == "tool-runner":
        return client.beta.messages.tool_runner(**request, tools=[step]).until_done().id
    return client.messages.create(**request).id
