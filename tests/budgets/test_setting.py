"""AGENT_SPEND_BUDGETS: limits with no code."""

import json
import random
from contextlib import suppress

import pytest
from claude_agent_sdk import ClaudeSDKClient, query

import agent_spend
from agent_spend import BudgetExceeded, LineReader, Usage, labels
from agent_spend.testing import isolated
from harness.otlp import OtlpSink
from harness.sandbox import Sandbox
from tests.budgets.support import admitted, die, set_calendar
from tests.claude.simulator import Machine
from tests.command import main
from tests.core.support import spend
from tests.exported import restart


@pytest.fixture
def limit(monkeypatch):
    set_calendar(monkeypatch, "2027-03-01T12:00Z")

    def set_to(setting):
        monkeypatch.setenv("AGENT_SPEND_BUDGETS", setting)
        restart()

    return set_to


@pytest.fixture
def status(limit, capsys):
    """Gives the budgets that `agent-spend status` shows for a setting, and its complaints."""

    def run(setting):
        limit(setting)
        assert main(["status", "--json"]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out)["budgets"], printed.err.splitlines()

    return run


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.usefixtures("any_ledger")
def test_a_limit_for_each_session(limit):
    limit("session=2")
    assert [admitted(name, cost_usd=1) for name in ("a", "b", "a", None)] == [2, 2, 0, 20]
    with pytest.raises(BudgetExceeded, match="the session 'acme/a'"):
        spend("a")


def test_a_session_counts_from_its_start_even_if_it_was_named_late_or_had_no_limit(limit):
    spend("before", cost_usd=2)
    limit("session=3")
    with agent_spend.send("acme") as send:
        send.report(Usage(session_id="late", cost_usd=2))
    assert [admitted(name, cost_usd=1) for name in ("before", "late")] == [1, 1]


@pytest.mark.usefixtures("shared_ledger")
def test_an_assumed_cost_adds_to_what_a_session_spent_before_its_limit(limit):
    spend("s", cost_usd=2)
    limit("session=3 unmetered=1")
    die("s")
    assert admitted("s") == 0


@pytest.mark.usefixtures("any_ledger")
def test_limits_for_each_value_of_a_label_for_one_value_and_for_all(limit):
    limit("team=2/day, team:search=4/day, total=11/month")
    counts = []
    for team in ("ads", "search", "maps", "ads"):
        with labels(team=team):
            counts.append(admitted(cost_usd=1))
    assert [*counts, admitted(cost_usd=1)] == [2, 4, 2, 0, 3]


def test_labels_from_the_environment_count(limit, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_LABELS", "team=search")
    limit("team=1/hour")
    spend(cost_usd=1)
    with pytest.raises(BudgetExceeded, match=r"\$1.00 per hour for team='search'"):
        spend()


def test_a_warning_can_come_before_the_limit(limit, warnings):
    limit("total=2/day warn-only, total=5/day")
    assert (admitted(cost_usd=1), len(warnings())) == (5, 1)


def test_an_entry_that_cannot_be_read_warns_once_and_the_others_hold(limit, warnings):
    limit("session=1, team=5/week")
    assert admitted("s", cost_usd=1) == 1
    [warning] = warnings()
    assert all(word in warning for word in ("AGENT_SPEND_BUDGETS", "'team=5/week'", "hour, day"))


def test_a_line_reader_is_refused_before_its_process_starts(limit):
    limit("session=1")
    session = "11111111-1111-4111-8111-111111111111"
    with agent_spend.send("claude", session_id=session) as send:
        send.report(Usage(cost_usd=1))
    with pytest.raises(BudgetExceeded, match=session):
        LineReader(["claude", "-p", "Hi", "--output-format", "json", "--resume", session])


@pytest.mark.anyio
async def test_the_sdk_hooks_hold_a_session_to_its_limit(exported, limit, tmp_path):
    limit("session=0.002")
    machine = Machine(tmp_path)
    started = machine.start()
    async with ClaudeSDKClient(**started) as client:
        with suppress(BudgetExceeded):
            for _ in range(5):
                await client.query("say")
                [_ async for _ in client.receive_response()]
    with pytest.raises(BudgetExceeded):
        await anext(query(prompt="say", **machine.start(resume=started["transport"].session)))
    assert len(machine.bill) == len(exported.sends) == 2


@pytest.mark.live
def test_an_unchanged_program_with_the_real_cli_is_refused():
    program = """if True:
        import asyncio
        from claude_agent_sdk import query

        async def main():
            async for _ in query(prompt="script: say"):
                pass

        asyncio.run(main())
    """
    with OtlpSink() as sink, Sandbox("claude") as box:
        env = sink.env() | {"AGENT_SPEND_BUDGETS": "total=0.0001/month"}
        command = ["opentelemetry-instrument", "python", "-c", program]
        first = box.run(command, **env)
        assert first.returncode == 0, first.stderr
        billed = box.provider.billed_usd()
        second = box.run(command, **env)
        assert "BudgetExceeded: the budget of $0.0001 per month for all sends" in second.stderr
        assert box.provider.billed_usd() == billed == pytest.approx(sink.total("agent_spend.cost"))
        assert len(sink.sends) == 1


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        (" Session = $5.00 ", "session=5"),
        ("team=$1,000/Day;total=2,500.50 USD per month", "team=1000/day,total=2500.5/month"),
        ("session=5,\r\nteam : R&D = .5 / h,", "session=5,team:R&D=0.5/hour"),
        ("session=5 WARN_ONLY unmetered = $1", "session=5 unmetered=1 warn-only"),
        ("\n", ""),
        ('"session=5, team=1/day"', "session=5,team=1/day"),
        ("'session=5','team=1/day'", "session=5,team=1/day"),
        ('"team":\u201cR and D\u201d="1/day"', "team:R and D=1/day"),
        ("session=5,2fa=1/day", "session=5, 2fa=1/day"),
    ],
)
def test_it_is_read_as_people_type_it(status, typed, plain):
    budgets, mistakes = status(plain)
    assert status(typed) == (budgets, [])
    assert (len(budgets), mistakes) == (len([part for part in plain.split(",") if part]), [])


def test_so_is_an_assumed_cost(limit):
    limit("session=5 unmetered = $1")
    assert admitted("s") == 5


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("5", "like session=5"),
        ("session=", "a shell drops a $"),
        ("session=-1", "must be dollars"),
        ("session=nan", "must be dollars"),
        ("session=5k", "must be dollars"),
        ("session=0,50", "with a point"),
        ("session=0,500", "with a point"),
        ("team=1.000,50/day", "with a point"),
        ("session=5 unmetered=0,500", "with a point"),
        ("session=5, warn-only", "with no comma"),
        ('"team=5/day', "stray quote"),
        ('team:"search=5/day', "not closed"),
        ("session=5 stop warn-only", "cannot go with warn-only"),
        ("session=5 warn-only stop", "cannot go with warn-only"),
        ("send=2 warn-only", "always stops"),
        ("send:a=2", "add a period"),
        ("session=5/day", "takes no period"),
        ("session:abc=5", "takes no value"),
        ("team=5", "add a period"),
        ("team=5/", "hour, day or month"),
        ("team=search=5/day", "team:search=250/day"),
        ("session=5 team=5/day", "put a comma"),
        ("agent_spend.runtime=5/day", "reserved"),
        ("session=5 unmetered=99999999999", "at most"),
    ],
)
def test_a_mistake_is_named(typed, says):
    with pytest.raises(ValueError, match="in '") as mistake, isolated(budgets=typed):
        pass
    assert says in str(mistake.value)


@pytest.mark.parametrize("typed", ["session=0,50", "session=1,5 stop", "session=12,3456"])
def test_no_part_of_a_number_with_a_decimal_comma_becomes_a_limit(status, typed):
    budgets, [mistake] = status(f"{typed},total=9/day")
    assert (budgets, typed in mistake) == (status("total=9/day")[0], True)


def test_stop_and_a_limit_on_each_send(status):
    budgets, _ = status("session=5 STOP, Send=2, send=2 stop, send=2/day, total=1/day")
    assert [(it["budget"], it["action"]) for it in budgets] == [
        ("session=$5.00", "stop"),
        ("send=$2.00", "stop"),
        ("send=$2.00", "stop"),
        ("send=$2.00/day", "refuse"),
        ("total=$1.00/day", "refuse"),
    ]


def test_with_a_period_send_is_the_name_of_a_label(limit):
    limit("send=2, send=3/day")
    with labels(send="a"):
        assert admitted(cost_usd=1) == 3
        with pytest.raises(BudgetExceeded, match=r"the budget of \$3.00 per day for send='a'"):
            spend()


@pytest.mark.parametrize(
    ("setting", "team", "says"),
    [
        ("team:search=1/day", "Search", "'team' is 'Search'"),
        ("team:serach=1/day", "search", "'team' is 'search'"),
        ("team:search=1/day", '"search"', "must match exactly"),
        ("team:search=1/day", "search,env=prod", "must match exactly"),
        ("team:web-ui=1/day", "web_ui", "must match exactly"),
        ("totl=1/day", "search", "did you mean 'total'?"),
        ("send=1/day", "search", "takes no period"),
        ("model:opus=1/day", "search", "model is not a label"),
        ("squad=1/day", "search", "sends without the label 'squad'"),
        ("team:search=1/day", "ads", None),
        ("team:team-a=1/day", "team-b", None),
        ("team:search=1/day, team:research=9/day", "research", None),
    ],
)
def test_a_budget_that_misses_labels_from_code_warns_once(limit, warnings, setting, team, says):
    limit(setting)
    with labels(team=team):
        assert admitted(cost_usd=1, tries=3) == 3
    assert [says in warning for warning in warnings()] == ([True] if says else [])


@pytest.mark.slow
def test_any_text_gives_rules_or_a_mistake(status):
    chance, read = random.Random(3), []
    pieces = [*"=:/,;$. \n-é\udc80", "5", "000", "9" * 400, "team", "session", "day", "unmetered="]
    for _ in range(5000):
        typed = ["team", "=", "5", "/", "day", " ", "unmetered=", "1"]
        for _ in range(chance.randrange(1, 4)):
            typed.insert(chance.randrange(len(typed) + 1), chance.choice(pieces))
        with suppress(ValueError), isolated(budgets="".join(typed)):
            read.append("".join(typed))
    assert len(read) > 100
    for number, setting in enumerate(dict.fromkeys(read)):
        budgets, mistakes = status(setting)
        assert (all(0 <= it["limit_usd"] < 10**13 for it in budgets), mistakes) == (True, [])
        # One unmetered send shows what each budget assumes for it.
        targets = (it["budget"].partition("=")[0].partition(":") for it in budgets)
        with labels(**{name: value or str(number) for name, _, value in targets}):
            admitted(tries=1)
        assert all(0 <= (it["used_usd"] or 0) <= 10**6 for it in status(setting)[0])
