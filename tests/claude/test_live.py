"""The real SDK and CLI, under `opentelemetry-instrument` or `agent-spend run`, over OTLP."""

import json
import signal
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from harness.providers.anthropic import wait_until_hung_and_written
from harness.sandbox import PIPE, Sandbox
from tests.claude.simulator import GENERATIONS
from tests.claude.support import exactly, input_of_last_hang, values
from tests.live import kill_the_cli

pytestmark = pytest.mark.live

APP = Path(__file__).with_name("app.py")
NEWEST = GENERATIONS[-1]


@pytest.fixture(params=GENERATIONS)
def box(request):
    with Sandbox("claude", request.param) as started:
        yield started


newest_only = pytest.mark.parametrize("box", [NEWEST], indirect=True)


def run_app(box, sink, steps, *, backend="asyncio", sessions=(), protocol="http/protobuf", **env):
    """Returns what the provider billed between the program's reports."""
    command = ["opentelemetry-instrument", sys.executable, APP, backend, json.dumps(steps)]
    env |= sink.env(protocol) | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    log = box.home / "stderr"  # not a pipe: a CLI that outlives the program would hold it open
    with log.open("w") as stderr:
        app = box.popen([*command, *sessions], stdin=PIPE, stderr=stderr, **env)
    totals, before = [box.provider.billed_usd()], len(sink.sends)
    for word in map(str.strip, app.stdout):
        if word == "stall":
            wait_until_hung_and_written(box.provider, box.home)
        else:
            if word == "ended":
                sink.wait_for(lambda: len(sink.sends) >= before + len(totals))
            totals.append(box.provider.billed_usd())
        print(file=app.stdin, flush=True)
    code, errors = app.wait(), log.read_text()
    assert code in (0, -signal.SIGTERM), errors
    assert "agent-spend" not in errors
    assert "Failed to detach" not in errors
    return [after - before for before, after in pairwise(totals)]


def test_a_mixed_session_is_exact_send_by_send(box, sink):
    bills = run_app(
        box,
        sink,
        [
            ["one", {"prompt": "script: tool search"}],
            ["one", {"prompt": "script: agent:tool+say say", "resume": 0}],
            ["one", {"prompt": "script: agent:say say", "resume": 0, "fork_session": True}],
            ["one", {"prompt": "script: tool 400", "resume": 0}],
            ["one", {"prompt": "script: background:tool+say say", "continue_conversation": True}],
            ["several", {"prompts": ["/compact", "script: say", "/clear", "Hi"], "resume": 1}],
        ],
        protocol="grpc",
    )
    prompted = [span for span in sink.sends if "agent_spend.unprompted" not in span.attributes]
    costs = [0] * len(prompted)
    for span in sink.sends:  # a background subagent's late spend follows the send that began it
        at = sum(send.start <= span.start for send in prompted) - 1
        costs[at] += span.attributes["agent_spend.cost.usd"]
    assert costs == exactly(bills)
    assert set(values(sink, "cost.source")) == {"reported"}
    assert not any(values(sink, "unmetered"))
    assert sink.total("agent_spend.cost") == exactly(box.provider.billed_usd())
    assert sink.total("agent_spend.session.cost") == exactly(box.provider.billed_usd())
    assert sink.total("agent_spend.sends") == len(bills)

    session = sink.sends[0].attributes["gen_ai.conversation.id"]
    steps = [["one", {"prompt": "script: agent:say say", "resume": 0}]]
    bills = run_app(box, sink, steps, sessions=[session], AGENT_SPEND_LEDGER="memory")
    assert values(sink, "cost.usd")[-1:] == exactly(bills)
    assert values(sink, "unmetered")[-1] is False


def test_a_killed_send_keeps_its_requests_and_the_next_pays_only_its_own(box, sink):
    stalls = {"prompt": "script: agent:tool+say tool hang", "resume": 0}
    goes_on = ["one", {"prompt": "script: agent:say say", "resume": 0}]
    steps = [["one", {"prompt": "script: say"}]]
    steps += [["killed", stalls | {"by": "SIGTERM"}], goes_on]
    steps += [["killed", stalls | {"by": "SIGKILL"}], goes_on]
    steps += [["cancelled", stalls], goes_on]
    bills = run_app(box, sink, steps, backend="trio" if box.version == "2.1.283" else "asyncio")
    bills[5] += input_of_last_hang(box)  # the oldest CLI writes it if it is slow to exit
    costs = values(sink, "cost.usd")
    if box.version != NEWEST:  # with no total, a subagent's first reply can lack its output tokens
        calls = [r["usd"] - r["start_usd"] for r in box.provider.bill() if r["step"] == "tool"]
        for at, output in zip((1, 3, 5), calls[::2], strict=True):
            bills[at] -= output if costs[at] == exactly(bills[at] - output) else 0
    assert costs == exactly(bills)
    assert values(sink, "unmetered") == [False, *[True, False] * 3]
    assert sink.total("agent_spend.cost") == exactly(sum(bills))


@newest_only
def test_leaving_early_and_being_terminated(box, sink):
    stalls = {"prompt": "script: tool hang"}
    bills = run_app(box, sink, [["left", stalls], ["exits", stalls]])
    assert values(sink, "cost.usd") == exactly(bills)
    assert values(sink, "unmetered.reason") == ["no_result"] * 2
    assert values(sink, "outcome") == ["cancelled", "died"]


def test_queued_prompts_each_keep_a_span(box, sink):
    waits = {"prompts": ["script: slow", "script: say", "script: say"], "results": 2}
    joins = {"prompts": ["script: sleep3 say", "script: say"], "results": 1}
    run_app(box, sink, [["queued", waits], ["queued", joins]])
    first, second, third, fourth = (request["usd"] for request in box.provider.bill())
    assert values(sink, "cost.usd") == exactly([first, second, 0, third + fourth, 0])
    assert not any(values(sink, "unmetered"))


@newest_only
def test_spend_after_the_last_result_is_found_in_the_saved_total(box, sink):
    bills = run_app(box, sink, [["titled", {}]])
    assert values(sink, "cost.usd") == exactly(bills)
    assert values(sink, "unprompted") == [None, True]


def command(script, output, *more):
    claude = ["claude", "-p", f"script: {script}", "--allowedTools=Bash", "--output-format", output]
    verbose = ["--verbose"] if output == "stream-json" else []
    return ["agent-spend", "run", "--", *claude, *verbose, *more]


@pytest.mark.parametrize(
    ("box", "output"),
    [(NEWEST, "json"), ("2.1.283", "stream-json"), ("2.1.222", "json")],
    indirect=["box"],
)
def test_run_is_exact_through_resumes_forks_errors_and_kills(box, sink, output):
    totals = [0]

    def send(script, *more, kill=None, **env):
        run = box.popen(command(script, output, *more), **sink.env(), **env)
        if kill:
            wait_until_hung_and_written(box.provider, box.home)
            kill_the_cli(run, "claude", kill)
        run.communicate()
        totals.append(box.provider.billed_usd())
        return run.returncode

    assert send("tool hang", kill=signal.SIGKILL) == -signal.SIGKILL
    resume = ["--resume", sink.sends[0].attributes["gen_ai.conversation.id"]]
    assert send("agent:tool+say say", *resume) == 0
    send("tool hang", *resume, kill=signal.SIGTERM)
    assert send("agent:say 400", "--continue") == 1
    assert send("agent:say say", *resume, "--fork-session", AGENT_SPEND_LEDGER="memory") == 0
    assert values(sink, "cost.usd") == exactly([b - a for a, b in pairwise(totals)])
    assert values(sink, "unmetered") == [True, False, True, False, False]


@newest_only
def test_run_meters_each_prompt_of_a_stream(box, sink):
    streams = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    argv = ["agent-spend", "run", "--", "claude", "-p", "--allowedTools=Bash", *streams]
    run, totals = box.popen(argv, stdin=PIPE, **sink.env()), [0]
    for script in ("say", "tool say", "agent:say say"):
        message = {"role": "user", "content": f"script: {script}"}
        print(json.dumps({"type": "user", "message": message}), file=run.stdin, flush=True)
        next(line for line in run.stdout if json.loads(line)["type"] == "result")
        totals.append(box.provider.billed_usd())
    run.communicate()
    assert values(sink, "cost.usd") == exactly([b - a for a, b in pairwise(totals)])
