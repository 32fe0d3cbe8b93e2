import asyncio

import trio
from opentelemetry.context import get_current

import agent_spend
from agent_spend import Usage
from agent_spend._contract.decoder import Decoder
from agent_spend._export.telemetry import connect
from agent_spend._model.events import Ended


def spend(session_id=None, **usage):
    """One whole send, with one report."""
    with agent_spend.send("acme", session_id=session_id) as send:
        send.report(Usage(**usage))


def tell(runtime, *facts, session_id=None):
    """One whole send, as a built-in runtime's decoder makes it."""
    channel = connect(lambda _: Decoder())
    send = channel.begin(runtime, session_id)
    channel.post(send.report, *facts, Ended("passed"))
    channel.wait()


def meter(owner, *names, runtime="acme", **options):
    """Wrap functions whose results are their own cost, or a Usage."""
    for name in names:
        agent_spend.wrap(owner, name, runtime=runtime, usage=_as_usage, **options)


def _as_usage(value):
    return value if value is None or isinstance(value, Usage) else Usage(cost_usd=value)


def no_context():
    return not get_current()


async def pause(seconds=0):
    await (trio if trio.lowlevel.in_trio_task() else asyncio).sleep(seconds)


async def cancel_when_idle(function):
    """Run a coroutine function, and cancel it at its first wait."""
    if trio.lowlevel.in_trio_task():
        with trio.CancelScope() as scope:
            scope.cancel()
            await function()
        assert scope.cancelled_caught
    else:
        task = asyncio.create_task(function())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
