"""The public contract for runtimes: `Usage`, `Send`, `Launch`, and how files become turns."""

import random
from datetime import datetime
from pathlib import Path

import pytest

import agent_spend
from agent_spend import plugin
from agent_spend.plugin import (
    Decoder,
    Ended,
    Exited,
    InTurn,
    Launch,
    Location,
    Prompt,
    Send,
    SendInfo,
    SessionLog,
    Subagent,
    Unmetered,
    Usage,
    connect,
    tools,
)


def costs(exported):
    return [span.attributes.get("agent_spend.cost.usd") for span in exported.sends]


@pytest.mark.parametrize("module", [agent_spend, plugin, tools])
def test_every_exported_name_exists(module):
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_a_request_id_counts_once_within_a_send_and_across_sends(exported):
    for ids in ("a", "a", "b"), ("b", "c"):
        with agent_spend.send("acme") as send:
            for request_id in ids:
                send.report(Usage(request_id=request_id, cost_usd=1))
    assert costs(exported) == [2, 1]


def test_a_final_report_replaces_an_earlier_one(exported):
    with agent_spend.send("acme") as send:
        send.report(Usage(request_id="a", cost_usd=1, is_final=False))
        send.report(Usage(request_id="a", cost_usd=3))
    assert costs(exported) == [3]


def test_one_hour_writes_and_searches_are_priced(exported):
    counts = dict.fromkeys(("input_tokens", "cache_write_tokens", "cache_write_1h_tokens"), 100_000)
    with agent_spend.send("acme") as send:
        send.report(Usage(model="claude-haiku-4-5", provider="anthropic", web_searches=2, **counts))
    assert costs(exported) == [pytest.approx(0.2 + 0.02)]
    assert exported.sends[0].attributes["gen_ai.provider.name"] == "anthropic"


@pytest.mark.parametrize(
    ("moment", "error"),
    [(datetime.now(), TypeError), (1.7e9, TypeError), ("1", TypeError), (2**63, ValueError)],
    ids=["datetime", "float", "text", "huge"],
)
def test_a_wrong_time_raises_at_the_call(exported, moment, error):
    with pytest.raises(error, match="started_ns"):
        Send("acme", started_ns=moment)
    send = Send("acme")
    send.report(Usage(cost_usd=1))
    with pytest.raises(error, match="ended_ns"):
        send.end("passed", ended_ns=moment)
    send.end("passed")
    assert costs(exported) == [1]


def test_other_wrong_arguments_raise_at_the_call(exported):
    with pytest.raises(TypeError, match="session_id"):
        Send("acme", session_id=["s"])
    with pytest.raises(TypeError, match="agent_name"):
        Send("acme", agent_name=1)
    with pytest.raises(ValueError, match="not a reason"):
        Send("acme").mark_unmetered("because")


@pytest.mark.parametrize(
    "bad", [Ended("passed", None, datetime.now()), SendInfo(model=b"m"), Unmetered("why"), "text"]
)
def test_a_decoders_bad_report_spoils_no_other_send(exported, caplog, bad):
    channels = [connect(lambda _: Decoder()) for _ in range(3)]
    for number, channel in enumerate(channels):
        send = channel.begin("acme", None)
        channel.post(send.report, Usage(cost_usd=number + 1), *[bad] * (number == 1))
        channel.post(send.report, Ended("passed"))
    channels[-1].wait()
    assert costs(exported) == [1, 2, 3]
    assert [span.attributes["agent_spend.unmetered"] for span in exported.sends] == [0, 1, 0]
    caplog.clear()


def test_a_command_line_is_read_behind_its_wrapper():
    launch = Launch(["docker", "run", "-p", "80", "acme", "-vrID", "Hi", "--", "-x"], {}, "/", 0)
    own = launch.unwrapped("acme")
    assert own.flags("v", "r").args == ["acme", "-v", "-r=ID", "Hi"]
    assert own.flags("v", "r").value("-r") == "ID"
    assert list(own.operands()) == ["Hi", "-x"]
    assert launch.unwrapped("other") is None


class Listed(plugin.SessionFiles, plugin.Parser):
    """Its files are a list of events."""

    def __init__(self, *events):
        self.events = list(events)

    def paths_of(self, group, since_ns):
        return [Path(group)]

    def parser(self, group, since_ns):
        return self

    def read(self, paths):
        events, self.events = self.events, []
        return events


def paid(name, at_ns=5, **fields):
    return Usage(request_id=name, at_ns=at_ns, cost_usd=1, **fields)


def turns(*events):
    """Each turn's id, and its requests, reasons and outcome."""
    found = SessionLog(Listed(*events), "s").read()
    return {it.id: [getattr(e, "request_id", None) or e[0] for e in it.events] for it in found}


def test_the_next_prompt_or_an_exit_ends_an_unfinished_turn():
    assert turns(Prompt("1", 1), paid("a"), Prompt("2", 6), Exited()) == {
        "1": ["a", "no_result", "died"],
        "2": ["no_result", "died"],
    }


def test_a_turn_waits_for_its_subagents():
    first = Prompt("1", 1), Subagent("x", True), Ended("passed")
    second = Prompt("2", 2), InTurn("1", paid("a")), paid("b"), Subagent("x", False)
    assert turns(*first, *second) == {"1": ["a", "passed"], "2": ["b"]}


def test_a_request_of_no_open_turn_is_never_dropped():
    events = Prompt("1", 1), Ended("passed"), InTurn("1", paid("late")), paid("stray", 6)
    assert turns(*events) == {"1": ["passed"], "late": ["late", "passed"], "stray": ["stray"]}


def test_a_request_that_never_becomes_final_flags_its_turn():
    cut, whole = paid("a", is_final=False), paid("a")
    assert turns(Prompt("1", 1), cut, Ended("passed")) == {"1": ["a", "cut_request", "passed"]}
    assert turns(Prompt("1", 1), cut, whole, whole, Ended("passed")) == {"1": ["a", "a", "passed"]}


def test_recovery_leaves_out_earlier_and_later_sends():
    events = [it for n in (10, 20, 30) for it in (Prompt(str(n), n), paid(f"r{n}", n + 1))]
    found = Listed(*events).recover(Location({}, "s", since_ns=15, prompted_ns=25))
    assert [usage.request_id for usage in found] == ["r20"]


@pytest.mark.parametrize("seed", range(30))
def test_each_request_is_in_one_turn_however_the_reads_are_cut(seed):
    chance, events = random.Random(seed), []
    for at in range(1, 80):
        name = str(chance.randrange(at))
        choices = [Prompt(str(at), at), paid(f"r{name}", at), Ended("passed"), Exited()]
        choices += [Subagent(name[0], chance.random() < 0.5), InTurn(name, paid(f"r{at}", at))]
        events.append(chance.choice(choices))
    files, found = Listed(), {}
    log = SessionLog(files, "s")
    for event in events:
        files.events.append(event)
        found |= {turn.id: turn.events for turn in log.read()}
    assert found == {turn.id: turn.events for turn in SessionLog(Listed(*events), "s").read()}
    given = (getattr(it, "event", it) for it in events)
    counted = [it.request_id for turn in found.values() for it in turn if isinstance(it, Usage)]
    assert sorted(counted) == sorted({it.request_id for it in given if isinstance(it, Usage)})


def test_a_line_with_half_an_emoji_is_still_read():
    assert tools.parse(rb'{"text": "\ud83d", "cost": 1}')["cost"] == 1
