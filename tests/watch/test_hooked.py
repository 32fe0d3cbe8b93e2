"""A session that a hook meters too has each dollar once, whichever sees it first."""

import subprocess
from pathlib import Path

import pytest

from tests.internals import WRITE_NOW
from tests.watch.support import assert_recorded, once, values

pytestmark = pytest.mark.usefixtures("_shared_ledger")

ADAPTER = """
import agent_spend
agent_spend.configure()
with agent_spend.labels(team="hooked"), agent_spend.send("toy", session_id="s") as send:
    print(flush=True)
    send.report(agent_spend.Usage(cost_usd=float(input())))
"""
# A hook that learns its session only at the end, and whose total replaces its requests.
LATE = f"""
import json, sys, agent_spend
from agent_spend.plugin import Decoder, Ended, SendInfo, Usage, connect
from toy import usage

agent_spend.configure()
channel = connect(lambda host: Decoder())
with agent_spend.labels(team="hooked"):
    send = channel.begin("toy", None)
channel.wait()
{WRITE_NOW}
print(flush=True)
usd, *lines = json.loads(input())
channel.post(send.report, SendInfo("s"), *(usage("s", it) for it in lines))
channel.post(send.report_total, [Usage(cost_usd=usd)])
channel.post(send.report, Ended("passed"))
channel.wait()
"""


def hook(box, sink, program, **env):
    process = box.popen(["python", "-c", program], stdin=subprocess.PIPE, **sink.env() | env)
    process.stdout.readline()
    return process


def late_hook(box, sink):
    return hook(box, sink, LATE, PYTHONPATH=str(Path(__file__).parent))


def finish(process, line):
    assert process.communicate(str(line).replace("'", '"')) == ("", "")


def teams(sink):
    return [span.attributes["team"] for span in sink.sends]


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["toy", "a-protocol"])
def test_sends_without_keys_are_known_by_their_times(box, sink, session, runtime):
    one = session()
    one.turn(1, typed=False)
    adapter = hook(box, sink, ADAPTER.replace("toy", runtime))
    one.turn(2, 4, typed=False)
    finish(adapter, 14)
    one.turn(8, typed=False, unprompted=True)  # a total that the process saved as it ended
    one.turn(16, typed=False)
    one.turn(32)
    one.turn(64, unprompted=True)
    once(box, sink)
    assert_recorded(box, sink, 14, history=113)


@pytest.mark.slow
def test_a_turn_waits_for_the_hook_that_has_yet_to_name_its_session(box, sink, session):
    once(box, sink)
    late, one = late_hook(box, sink), session()
    one.begin(typed=False)
    request = one.pay(1)
    session("person").turn(4)
    once(box, sink, "--label", "team=watched")
    assert values(sink, "cost.usd") == [4]
    one.pay(2)
    one.end()
    finish(late, [3, request])
    one.turn(8)
    once(box, sink, "--label", "team=watched")
    assert_recorded(box, sink, 3, 4, 8)
    assert teams(sink) == ["hooked", "watched", "watched"]


@pytest.mark.slow
def test_a_hooks_total_leaves_out_what_a_watcher_saw_first(box, sink, session):
    once(box, sink)
    late, one = late_hook(box, sink), session()
    one.begin()
    requests = [one.pay(1)]
    once(box, sink)
    requests.append(one.pay(2))
    one.end()
    finish(late, [7, *requests])
    once(box, sink)
    assert_recorded(box, sink, 6, 1)


@pytest.mark.slow
def test_a_send_without_keys_is_known_late_in_a_long_history(box, sink, session):
    for number in range(150):
        session(f"earlier-{number}").turn(1, ago=60, typed=False)
    adapter = hook(box, sink, ADAPTER)
    session().turn(2, typed=False)
    finish(adapter, 2)
    once(box, sink)
    assert_recorded(box, sink, 2, history=150)
