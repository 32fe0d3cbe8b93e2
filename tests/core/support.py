import asyncio

import trio
from opentelemetry.context import get_current

import agent_spend
from agent_spend import Usage
from agent_spend.plugin import Decoder, Ended, connect


def spend(session_id=None, **usage):
    """One whole send, with one report."""
    with agent_spend.send("acme", session_id=session_id) as send:
        send.report(Usage(**usage))


class Total:
    """Among a send's reports, stands for a call of `report_total`."""

    def __init__(self, *parts):
        self.parts = parts


def post(channel, send, *reports):
    """Give a send its reports in one job of the worker, and wait for it."""

    def report():
        for it in reports:
            if isinstance(it, Total):
                send.report_total(it.parts)
            else:
                send.report(it)

    channel.post(report)
    channel.wait()


def tell(runtime, *reports, session_id=None):
    """One whole send, as a built-in runtime's decoder makes it."""
    channel = connect(lambda _: Decoder())
    post(channel, channel.begin(runtime, session_id), *reports, Ended("passed"))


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
