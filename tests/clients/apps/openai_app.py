"""The plain OpenAI client."""

import asyncio
import contextlib
import os

import openai

MODEL = "gpt-5.4"


async def streamed(prompt):
    async with (
        openai.AsyncOpenAI() as client,
        client.responses.stream(model=MODEL, input=prompt) as stream,
    ):
        return (await stream.get_final_response()).output_text


async def over_websocket(prompt):
    async with openai.AsyncOpenAI() as client, client.responses.connect() as connection:
        await connection.send({"type": "response.create", "model": MODEL, "input": prompt})
        async for event in connection:
            if event.type == "response.completed":
                break


async def over_aiohttp(chat):
    async with openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient()) as client:
        return [
            chunk.choices[0]
            async for chunk in await client.chat.completions.create(**chat, stream=True)
        ]


async def retried_by_hand(chat):
    import aiohttp

    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        with contextlib.suppress(aiohttp.ClientResponseError):
            await session.post(url, json=chat)
        return await (await session.post(url, json=chat)).json()


def other_transport(client, prompt, chat, mode):
    if mode == "websocket":
        with client.responses.connect() as connection:
            connection.send({"type": "response.create", "model": MODEL, "input": prompt})
            return any(event.type == "response.completed" for event in connection)
    if mode == "realtime":
        url = os.environ["OPENAI_BASE_URL"].replace("http", "ws")
        with client.copy(websocket_base_url=url).realtime.connect(model=MODEL) as connection:
            for _ in range(2):
                connection.send({"type": "response.create", "model": MODEL, "input": prompt})
                while b"response.completed" not in connection.recv_bytes():
                    pass
            return None
    if mode == "azure":
        endpoint = os.environ["OPENAI_BASE_URL"]
        client = openai.AzureOpenAI(base_url=endpoint, api_key="dummy", api_version="2024-10-21")
        return client.chat.completions.create(**chat).id
    return asyncio.run(over_aiohttp(chat) if mode == "aiohttp" else over_websocket(prompt))


def run(prompt, mode):
    client = openai.OpenAI(timeout=3 if "late" in prompt else 30)
    chat = {"model": MODEL, "messages": [{"role": "user", "content": prompt}]}
    completions = client.chat.completions
    if mode in ("websocket", "websocket-async", "realtime", "azure", "aiohttp"):
        return other_transport(client, prompt, chat, mode)
    if mode == "aiohttp-raising":
        return asyncio.run(retried_by_hand(chat))["id"]
    if mode == "image":
        return client.images.generate(model="dall-e-3", prompt=prompt).created
    if mode == "chat-stream":
        options = {"include_usage": True}
        return list(completions.create(**chat, stream=True, stream_options=options))[
            -1
        ].usage.prompt_tokens
    if mode == "chat-stream-no-usage":
        return [chunk.choices[0] for chunk in completions.create(**chat, stream=True)]
    if mode == "responses":
        return client.responses.create(model=MODEL, input=prompt).output_text
    if mode == "responses-stream":
        return len(list(client.responses.create(model=MODEL, input=prompt, stream=True)))
    if mode == "raw":
        return completions.with_raw_response.create(**chat).parse().id
    if mode == "streaming-response":
        with completions.with_streaming_response.create(**chat) as response:
            return len(list(response.iter_lines()))
    if mode == "async-stream":
        return asyncio.run(streamed(prompt))
    if mode == "embeddings":
        return len(client.embeddings.create(model="text-embedding-3-small", input=prompt).data)
    return completions.create(**chat, **({"service_tier": "flex"} if mode == "flex" else {})).id
