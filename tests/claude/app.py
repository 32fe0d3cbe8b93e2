"""A program that uses the real SDK and knows nothing of agent-spend. It runs inside a sandbox.

Its argument is a JSON list of steps, each `[function, arguments]`. After every send it prints a
line and waits for an answer, so that the test can read the provider's bill in between.
"""

import gc
import json
import os
import signal
import sys
from contextlib import suppress

import anyio
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, ResultMessage, query

sessions = []


def options(resume=None, **more):
    resume = None if resume is None else sessions[resume]
    return ClaudeAgentOptions(allowed_tools=["Bash"], resume=resume, **more)


async def tell(word):
    print(word, flush=True)
    await anyio.to_thread.run_sync(sys.stdin.readline)


async def read(messages):
    async for message in messages:
        session = getattr(message, "data", {}).get("session_id")
        if session and session not in sessions:
            sessions.append(session)


async def one(prompt, **more):
    with suppress(Exception):  # an error result
        await read(query(prompt=prompt, options=options(**more)))
    await tell("sent")


async def several(prompts, **more):
    async with ClaudeSDKClient(options(**more)) as client:
        for prompt in prompts:
            await client.query(prompt)
            await read(client.receive_response())
            await tell("sent")


async def queued(prompts, results):
    """The later prompts are sent while the first is being answered."""
    async with ClaudeSDKClient(options()) as client:
        await client.query(prompts[0])
        async for message in client.receive_messages():
            if type(message).__name__ == "AssistantMessage":
                while prompts[1:]:
                    await client.query(prompts.pop(1))
            results -= isinstance(message, ResultMessage)
            if not results:
                break
    await tell("sent")


async def titled():
    async with ClaudeSDKClient(options()) as client:
        await client.query("script: say")
        await read(client.receive_response())
        await tell("sent")
        request = {"subtype": "generate_session_title", "description": "Fix the login page"}
        await client._query._send_control_request(request)
    await tell("sent")


async def killed(prompt, by, **more):
    async with ClaudeSDKClient(options(**more)) as client:
        await client.query(prompt)
        await tell("stall")
        os.kill(client._transport._process.pid, signal.Signals[by])
        with suppress(Exception):
            await read(client.receive_messages())
    await tell("sent")


async def cancelled(prompt, **more):
    async with anyio.create_task_group() as group:
        group.start_soon(read, query(prompt=prompt, options=options(**more)))
        await tell("stall")
        group.cancel_scope.cancel()
    await tell("sent")


async def left(prompt, **more):
    async for _ in query(prompt=prompt, options=options(**more)):
        await tell("stall")
        break
    gc.collect()
    await tell("ended")


async def exits(prompt, **more):
    client = ClaudeSDKClient(options(**more))
    await client.connect(prompt)
    await tell("stall")
    await tell("sent")
    os.kill(os.getpid(), signal.SIGTERM)
    await anyio.sleep_forever()


async def main():
    sessions.extend(sys.argv[3:])
    for name, arguments in json.loads(sys.argv[2]):
        await globals()[name](**arguments)


anyio.run(main, backend=sys.argv[1])
