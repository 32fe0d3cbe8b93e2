"""Usage: sdk_program.py AGENT_HOME. Talks to `opencode acp` as each line of stdin says."""

import asyncio
import json
import os
import sys

import acp
from acp.schema import TextContentBlock


class Client:
    async def session_update(self, session_id, update, **extra):
        pass


async def call(agent, verb, session=None, text=None):
    place = {"cwd": os.getcwd(), "mcp_servers": []}  # noqa: PTH109
    match verb:
        case "new":
            return (await agent.new_session(**place)).session_id
        case "fork":
            return (await agent.fork_session(session_id=session, **place)).session_id
        case "prompt":
            return (await agent.prompt(session, [TextContentBlock(text=text)])).stop_reason
        case "model":
            await agent.set_config_option("model", session, text)
        case "cancel":
            await agent.cancel(session)
        case _:
            await getattr(agent, f"{verb}_session")(session_id=session, **place)
    return None


def say(task):
    error = task.exception()
    print(json.dumps(type(error).__name__ if error else task.result()), flush=True)


async def main(home):
    settings = {"env": {**os.environ, "HOME": home}, "transport_kwargs": {"stderr": None}}
    async with acp.spawn_agent_process(
        Client(), "opencode", "acp", use_unstable_protocol=True, **settings
    ) as (agent, _):
        await agent.initialize(acp.PROTOCOL_VERSION)
        while line := await asyncio.to_thread(sys.stdin.readline):
            asyncio.create_task(call(agent, *json.loads(line)[0])).add_done_callback(say)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
