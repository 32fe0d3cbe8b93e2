"""`agent-spend watch` beside the real CLI, typed into and headless."""

import base64
import json
import os
import signal
import sys

import pytest

from harness.sandbox import PIPE
from harness.terminal import ESC, Terminal
from tests.claude.simulator import GENERATIONS
from tests.claude.support import CLAUDE, JSON, READY, exactly, input_of_last_hang, onboard, values
from tests.run.runner import until
from tests.watch.support import assert_recorded, once, report, watching

pytestmark = pytest.mark.live

SESSION = "gen_ai.conversation.id"
PROGRAM = """
import anyio, sys, agent_spend
from claude_agent_sdk import ClaudeAgentOptions, query

async def main():
    options = ClaudeAgentOptions(allowed_tools=["Bash"], continue_conversation=True)
    with agent_spend.labels(team="sdk"):
        async for _ in query(prompt="script: agent:say say", options=options):
            pass

agent_spend.configure()
agent_spend.instrument()
anyio.run(main)
"""


def paid(box, *, titles=False):
    done = (request for request in box.provider.bill() if request["completed"])
    return sum(request["usd"] for request in done if (request["step"] == "side-call") == titles)


def test_a_typed_session_is_recorded_turn_by_turn(box, sink):
    onboard(box)
    bills = []

    def turn(line, *, spans=1, interrupt=False):
        before, wanted = paid(box), len(sink.sends) + spans
        screen.enter(line)
        if interrupt:
            box.provider.wait_for_stall()
            screen.press(ESC)
        sink.wait_for(lambda: len(sink.sends) >= wanted)
        sink.wait_for(
            lambda: all(r["completed"] or r["step"] == "hang" for r in box.provider.bill())
        )
        bills.append(paid(box) - before)

    def command(line, shown):
        screen.enter(line)
        screen.wait_for(shown)

    with watching(box, sink, "--label", "team={project}"), Terminal(box, CLAUDE) as screen:
        screen.wait_for(*READY)
        turn("script: tool say")
        turn("script: background:slow+say say", spans=2)
        box.provider.wait_for_stall()
        turn("/compact")
        command("/cd below", "Moved to")
        turn("script: say")
        spans = len(sink.sends)
        command("/branch", "Branched")
        sink.wait_for(lambda: len(sink.sends) > spans)  # the titles, by the saved total
        turn("script: 400")
        turn("script: tool hang", interrupt=True)
        screen.enter("/exit")
        screen.process.wait(120)

    prompted = [span for span in sink.sends if "agent_spend.unprompted" not in span.attributes]
    costs = [span.attributes["agent_spend.cost.usd"] for span in prompted]
    costs[1] += values(sink, "cost.usd")[2]  # the reply to the subagent's notice
    cut = input_of_last_hang(box)  # the reply that Esc cut off
    bills[-1] += cut
    assert costs == exactly(bills)
    outcomes = [span.attributes["agent_spend.outcome"] for span in prompted]
    assert outcomes == ["passed"] * 4 + ["failed", "cancelled"]
    assert list(filter(None, values(sink, "unmetered.reason"))) == ["cut_request"]
    assert {
        (span.attributes["team"], span.attributes["agent_spend.billing"]) for span in sink.sends[:3]
    } == {("project", "api")}
    assert paid(box, titles=True) > 0
    assert sum(values(sink, "cost.usd")) == exactly(box.provider.billed_usd() + cut)
    assert_recorded(box, sink, *values(sink, "cost.usd"))


@pytest.mark.parametrize("box", [GENERATIONS[0], GENERATIONS[-1]], indirect=True)
def test_a_session_that_alternates_has_each_dollar_once(box, sink):
    run = ["agent-spend", "run", "--label", "team=run", "--"]
    bills = []

    def send(*command):
        before = box.provider.billed_usd()
        assert box.run(command, **sink.env()).returncode == 0
        bills.append(box.provider.billed_usd() - before)
        sink.wait_for(lambda: len(sink.sends) >= len(bills))

    with watching(box, sink, "--label", "team=watch"):
        send(*CLAUDE, "-p", "script: tool say")
        send(*run, *CLAUDE, "-pc", "script: agent:say say", *JSON)
        send(*CLAUDE, "-pc", "script: agent:say say")
        send(sys.executable, "-c", PROGRAM)
        send(*CLAUDE, "-pc", "script: say", "--fork-session")
    assert [span.attributes["team"] for span in sink.sends] == [
        "watch",
        "run",
        "watch",
        "sdk",
        "watch",
    ]
    assert not any(values(sink, "unmetered"))
    assert_recorded(box, sink, *bills)


def with_large_pdf(text):
    data = base64.b64encode(b"%PDF-1.4\n" + b"x" * (7 << 20)).decode()
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    return [{"type": "document", "source": source}, {"type": "text", "text": text}]


@pytest.mark.parametrize(
    "prompts",
    [
        ["script: advise say", "/clear", "script: us say"],
        [with_large_pdf("script: say"), with_large_pdf("script: tool say")],
    ],
    ids=["a cleared session", "large attachments"],
)
def test_history_goes_into_the_ledger_alone(box, sink, prompts):
    streams = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    process = box.popen([*CLAUDE, "-p", *streams], stdin=PIPE)
    for prompt in prompts:
        message = {"role": "user", "content": prompt}
        print(json.dumps({"type": "user", "message": message}), file=process.stdin, flush=True)
        next(line for line in process.stdout if json.loads(line)["type"] == "result")
    process.communicate()
    once(box, sink)
    total = report(box)["total"]
    assert (total["cost_usd"], total["sends"]) == (exactly(box.provider.billed_usd()), 2)
    assert not sink.sends


@pytest.mark.parametrize("box", GENERATIONS, indirect=True)
def test_a_turn_that_is_sent_to_the_background_is_counted_once(box, sink):
    onboard(box)
    with watching(box, sink), Terminal(box, CLAUDE) as screen:
        screen.wait_for("Billing")
        screen.enter("script: tool say")
        sink.wait_for(lambda: sink.sends)
        screen.enter("script: tool tool hold tool say")
        until(lambda: any(it["step"] == "hold" for it in box.provider.bill()), 120)
        screen.enter("/background")
        until(lambda: len(list(box.home.glob(".claude/projects/*/*.jsonl"))) > 1, 120)
        (box.cwd / "released").touch()
        sink.wait_for(lambda: len({it.attributes[SESSION] for it in sink.sends}) > 1)
    total = report(box)["total"]
    is_cut = box.version == GENERATIONS[0]  # it saves no total, and drops the running reply
    held = max(it["usd"] for it in box.provider.bill() if it["step"] == "hold")
    least = paid(box) - (held if is_cut else 0)
    assert least - 1e-6 <= total["cost_usd"] <= box.provider.billed_usd() + 1e-6
    assert (total["sends"], total["unmetered_sends"], total["lower_bound"]) == (2, is_cut, is_cut)


def test_a_linked_project_folder_is_read(box, sink):
    box.run([*CLAUDE, "-p", "script: say"])
    (project,) = (box.home / ".claude/projects").iterdir()
    project.symlink_to(project.rename(box.home / "disk"))
    box.run([*CLAUDE, "-p", "script: tool say"])
    once(box, sink)
    assert report(box)["total"]["cost_usd"] == exactly(box.provider.billed_usd())


def test_a_gateway_that_repeats_its_ids_is_paid_for_each_request(box, sink):
    box.provider.gateway = "same_id"
    loop = [*CLAUDE, "-p", "script: tool tool tool", "--max-turns=3"]
    with watching(box, sink):
        box.run(loop)
        box.run([*CLAUDE, "-p", "script: say"])
        box.run(["agent-spend", "run", "--", *loop, *JSON], **sink.env())
    assert not any(values(sink, "unmetered"))
    assert report(box)["total"]["cost_usd"] == exactly(box.provider.billed_usd())


def test_no_prompt_is_left_outside_the_clis_own_folder(box, sink):
    secret = "purple walrus"
    with watching(box, sink):
        box.run([*CLAUDE, "-p", f"{secret} script: say"])
        # Without a collector, what was to be exported stays on disk.
        down = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{box.reserve_port()}"}
        box.run(["agent-spend", "run", "--", *CLAUDE, "-p", f"{secret} script: say"], **down)
        hanging = ["agent-spend", "run", "--", *CLAUDE, "-p", f"{secret} script: tool hang", *JSON]
        process = box.popen(hanging, **sink.env())
        box.provider.wait_for_stall()
        os.killpg(process.pid, signal.SIGKILL)
    files = (
        path for path in box.home.parent.rglob("*") if not path.is_symlink() and path.is_file()
    )
    holders = {path for path in files if secret.encode() in path.read_bytes()}
    assert holders
    assert all(path.is_relative_to(box.home / ".claude") for path in holders), holders
