"""A budget stops a send that loops, leaves nothing spending, and keeps its thread usable."""

import signal

import pytest

from harness.terminal import Terminal
from tests.codex import bills
from tests.codex.live import EXEC, PLAIN, RUN, SESSION, Program, trust_the_folder
from tests.live import wait_until

pytestmark = pytest.mark.live

LOOP = "play" + " tool" * 40
LIMIT = 0.03
STOP = f"with budget(max_cost_usd={LIMIT}, stop=True):"
IMPORT = "from agent_spend import budget"
MAX_COST = ["agent-spend", "run", "--max-cost", str(LIMIT), "--", *EXEC]
EITHER_OUTPUT = pytest.mark.parametrize(
    "command", [MAX_COST, [arg for arg in MAX_COST if arg != "--json"]], ids=["json", "plain"]
)


@pytest.fixture(autouse=True)
def _slow_replies(box, monkeypatch):
    box.provider.reply_seconds = 1
    monkeypatch.setattr("harness.providers.openai.SUBAGENT_SCRIPT", LOOP)


def stopped(box, sink, threads=1):
    """The one send so far was stopped in time, with all that Codex had been told of its cost."""
    [send] = [span.attributes for span in sink.wait_for(lambda: sink.sends)]
    assert send["agent_spend.outcome"] == "cancelled"
    assert send["agent_spend.stopped_by"]
    # The provider bills a reply that it has written, even if Codex had just hung up.
    cost, recorded = send["agent_spend.cost.usd"], recorded_numbers(box)
    paid = [request for request in box.provider.bill() if request["n"] in recorded]
    assert cost == pytest.approx(bills.usd(paid))
    assert cost >= LIMIT
    needed = next(n for n in range(len(paid) + 1) if bills.usd(paid[:n]) >= LIMIT)
    assert len(paid) - needed <= threads
    assert len(box.provider.bill()) - len(paid) <= threads
    return send


def rollouts(box):
    return box.home.glob(".codex/sessions/*/*/*/*.jsonl")


def recorded_numbers(box):
    stored = "".join(file.read_text() for file in rollouts(box))
    return {r["n"] for r in box.provider.bill() if f'"response_id":"resp_{r["n"]}"' in stored}


def recorded_usd(box):
    numbers = recorded_numbers(box)
    return bills.usd(request for request in box.provider.bill() if request["n"] in numbers)


def check_the_next_send(box, sink, send):
    """It has one request, and no other is made while its reply takes its second."""
    before = len(box.provider.bill())
    send()
    [request] = box.provider.bill()[before:]
    sink.wait_for(lambda: len(sink.sends) >= 2)
    first, second = (span.attributes for span in sink.sends)
    assert second[SESSION] == first[SESSION]
    assert (second["agent_spend.outcome"], second["agent_spend.unmetered"]) == ("passed", False)
    assert second["agent_spend.cost.usd"] == pytest.approx(request["usd"])


@pytest.mark.parametrize(
    ("start", "wait"),
    [
        ("codex = Codex(); thread = codex.thread_start()", ""),
        ("codex = AsyncCodex(); thread = await codex.thread_start()", "await "),
    ],
    ids=["sync", "async"],
)
def test_the_sdk_raises_and_its_thread_goes_on(start, wait, box, sink):
    do = Program(box, f"{IMPORT}; {start}")
    do(f'{STOP} {wait}thread.run("{LOOP}")', "BudgetExceeded")
    stopped(box, sink)
    check_the_next_send(box, sink, lambda: do(f'{wait}thread.run("play answer")'))
    do.finish()


@pytest.mark.parametrize("model", ["gpt-6.1-terra", "gpt-5.4-mini"])
def test_a_subagent_is_stopped_with_its_parent(model, box, sink):
    do = Program(box, f'{IMPORT}; codex = Codex(); thread = codex.thread_start(model="{model}")')
    do(f'{STOP} thread.run("play delegate wait")', "BudgetExceeded")
    do("from opentelemetry import trace; trace.get_tracer_provider().force_flush()")
    assert sink.sends  # it had ended when the call raised
    stopped(box, sink, threads=2)
    assert len({request["session"] for request in box.provider.bill()}) == 2
    check_the_next_send(box, sink, lambda: do('thread.run("play answer")'))
    do.finish()


def test_a_subagent_is_stopped_after_its_parent_has_answered(box, sink):
    do = Program(box, f"{IMPORT}; codex = Codex()")
    do('thread = codex.thread_start(model="gpt-6.1-terra")')
    do(f'{STOP} thread.run("play delegate answer")')
    stopped(box, sink, threads=2)
    check_the_next_send(box, sink, lambda: do('thread.run("play answer")'))
    do.finish()


@pytest.mark.parametrize(
    "call",
    [
        f'client.start_goal_operation(thread.id, "{LOOP}")',
        'client._request_raw("review/start", dict(threadId=thread.id, '
        f'target=dict(type="custom", instructions="{LOOP}")))',
    ],
    ids=["goal", "review"],
)
def test_turns_of_the_low_level_client(call, box, sink):
    do = Program(box)
    do(f"{IMPORT}; client = codex._client")
    do(f"{STOP} {call}")
    stopped(box, sink)
    check_the_next_send(box, sink, lambda: do('thread.run("play answer")'))
    do.finish()


def test_an_app_server_that_does_not_answer_is_killed(box, sink):
    box.provider.reply_seconds = 0
    do = Program(box)
    do(IMPORT)
    do('with budget(max_seconds=2, stop=True): turn = thread.turn("play hang")')
    do(f"codex._client._proc.send_signal({signal.SIGSTOP:d}); turn.run()", "BudgetExceeded")
    do(f"assert codex._client._proc.wait(60) == {-signal.SIGKILL:d}")
    do.finish()
    [send] = [span.attributes for span in sink.sends]
    assert (send["agent_spend.outcome"], send["agent_spend.unmetered"]) == ("cancelled", True)


@pytest.mark.parametrize(
    ("args", "threads"),
    [([LOOP], 1), (["-m", "gpt-6.1-terra", "play delegate wait"], 2)],
    ids=["loop", "subagent"],
)
@EITHER_OUTPUT
def test_run_exits_with_77_and_the_thread_resumes(command, args, threads, box, sink):
    done = box.run([*command, *args])
    assert done.returncode == 77, done.stderr
    assert "cannot stop" not in done.stderr
    thread = stopped(box, sink, threads)[SESSION]
    resume = [*RUN, "resume", thread, *args[:-1], "play answer"]
    check_the_next_send(box, sink, lambda: box.run(resume))


@EITHER_OUTPUT
def test_a_review_by_the_cli(command, box, sink):
    assert box.run([*command, "review", LOOP]).returncode == 77
    stopped(box, sink)


def test_a_run_that_could_not_be_stopped_is_not_started(box):
    done = box.run([*MAX_COST, "--ephemeral", "play answer"])
    assert (done.returncode, box.provider.bill()) == (77, [])
    assert "with --ephemeral Codex writes no session file" in done.stderr


def test_resuming_the_last_thread_is_checked_against_its_budget(box, sink):
    box.provider.reply_seconds = 0
    budget = {"AGENT_SPEND_BUDGETS": "session=0.001"}
    assert box.run([*RUN, "play answer"], **budget).returncode == 0
    for command in RUN, PLAIN:
        assert box.run([*command, "resume", "--last", "play answer"], **budget).returncode == 77
    assert len(box.provider.bill()) == 1


def test_the_ui_is_stopped_in_its_second_session_though_a_shared_server_is_running(box, sink):
    trust_the_folder(box)
    box.provider.reply_seconds = 0
    with Terminal(box, ["agent-spend", "run", "--", "codex"]) as screen:  # it starts the server
        screen.wait_for("GPT-6.1 Terra")
        screen.enter("play answer")
        # The UI may draw its status between two pieces of the answer, so go by the rollout.
        wait_until(lambda: any(b"task_complete" in it.read_bytes() for it in rollouts(box)))
        screen.enter("/quit")
        assert screen.process.wait(120) == 0
    [first] = sink.sends
    earlier = recorded_usd(box)
    assert first.attributes["agent_spend.cost.usd"] == pytest.approx(earlier)
    with Terminal(box, [*MAX_COST[:5], "codex"]) as screen:
        screen.wait_for("GPT-6.1 Terra")
        screen.enter("play answer")
        wait_until(lambda: recorded_usd(box) > earlier)
        for line, shown in [("/new", "GPT-6.1 Terra"), ("/rename named", "named")]:
            screen.enter(line)  # without a name, the prompt is played again for a title
            screen.wait_for(shown)
        box.provider.reply_seconds = 1
        screen.enter(LOOP)
        assert screen.process.wait(120) == 77
    send = sink.wait_for(lambda: sink.sends[1:])[0].attributes
    assert (send["agent_spend.outcome"], bool(send["agent_spend.stopped_by"])) == (
        "cancelled",
        True,
    )
    assert LIMIT <= send["agent_spend.cost.usd"] == pytest.approx(recorded_usd(box) - earlier)
    # A turn that went on in the server would keep its thread, which could not be resumed.
    assert box.run([*RUN, "resume", "--last", "play answer"]).returncode == 0
    assert sum(request["move"] == "tool" for request in box.provider.bill()) < 10
