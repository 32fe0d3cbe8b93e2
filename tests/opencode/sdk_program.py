"""Usage: sdk_program.py URL sync|async. Makes the call on each line of stdin."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import opencode_ai

MODEL = {"model_id": "gpt-5.5", "provider_id": "openai"}


def call(client, session, script, model="gpt-5.5", **settings):
    sessions = client.with_options(**settings).session
    if script == "summarize":
        return sessions.summarize(session, **MODEL)
    if script == "init":
        return sessions.init(session, message_id="msg_0", **MODEL)
    chosen = {"model": {"providerID": "openai", "modelID": model}}
    parts = [{"type": "text", "text": script}]
    return sessions.chat(session, parts=parts, extra_body=chosen, **MODEL)


def say(result):
    if isinstance(result, Exception):
        result = type(result).__name__
    sys.stdout.write(json.dumps(getattr(result, "info", result)) + "\n")
    sys.stdout.flush()


def on_threads(url):
    with opencode_ai.Opencode(base_url=url, timeout=200) as client, ThreadPoolExecutor() as pool:
        for order, options in map(json.loads, sys.stdin):
            future = pool.submit(call, client, *order, **options)
            future.add_done_callback(lambda done: say(done.exception() or done.result()))


async def on_a_loop(url):
    async with opencode_ai.AsyncOpencode(base_url=url, timeout=200) as client:
        while line := await asyncio.to_thread(sys.stdin.readline):
            order, options = json.loads(line)
            task = asyncio.create_task(call(client, *order, **options))
            task.add_done_callback(lambda done: say(done.exception() or done.result()))


if __name__ == "__main__":
    url, way = sys.argv[1:]
    on_threads(url) if way == "sync" else asyncio.run(on_a_loop(url))
