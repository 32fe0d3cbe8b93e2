"""The google-genai client, with automatic function calling."""

import asyncio
import os

from google import genai

MODEL = "gemini-2.5-flash"
VERTEX = {
    "vertexai": True,
    "api_key": "dummy",
    "http_options": {"base_url": os.environ["GOOGLE_GEMINI_BASE_URL"], "api_version": "v1"},
}


def step() -> str:
    """Take one step."""
    return "done"


async def ask(prompt, mode):
    async with genai.Client().aio as client:
        chat = client.chats.create(model=MODEL, config={"tools": [step]})
        if mode == "async":
            return (await chat.send_message(prompt)).text
        return len([chunk async for chunk in await chat.send_message_stream(prompt)])


def run(prompt, mode):
    if mode.startswith("async"):
        return asyncio.run(ask(prompt, mode))
    with genai.Client(**VERTEX if mode == "vertex" else {}) as client:
        chat = client.chats.create(model=MODEL, config={"tools": [step]})
        return (
            chat.send_message(prompt).text
            if mode == "sync"
            else len(list(chat.send_message_stream(prompt)))
        )
