"""What kind of dollars a send spent, and budgets on those that are really charged."""

import json
import os
from contextlib import nullcontext

import pytest

import agent_spend
from agent_spend.plugin import Decoder, Ended, SendInfo, Usage, connect
from tests.budgets.support import admitted
from tests.command import main
from tests.core.support import spend, tell
from tests.exported import catch_up, restart
from tests.ledger.support import USD, hear, rows, start_owner

BILLING = "agent_spend.billing"


def on(billing, usd, session_id="s"):
    tell("acme", SendInfo(billing=billing), Usage(cost_usd=usd), session_id=session_id)


def by_billing(exported):
    kinds = "api", "subscription", "unknown"
    return [exported.total("agent_spend.cost", {BILLING: kind}) for kind in kinds]


@pytest.mark.usefixtures("shared_ledger")
def test_the_runtime_beats_the_setting_and_no_cost_changes(exported, monkeypatch, warnings):
    on(None, 1)
    monkeypatch.setenv("AGENT_SPEND_BILLING", ' "Subscription" ')
    on(None, 2)
    on("api", 4)
    monkeypatch.setenv("AGENT_SPEND_BILLING", "max")
    on(None, 8)
    assert exported.values(BILLING) == ["unknown", "subscription", "api", "unknown"]
    assert [row.billing for row in rows()] == [None, "subscription", "api", None]
    assert (exported.costs, by_billing(exported)) == ([1, 2, 4, 8], [4, 2, 9])
    assert "must be api or subscription, not 'max'" in warnings()[0]


@pytest.mark.slow
def test_an_adopted_send_keeps_the_setting_of_its_process(service, sink):
    source = """
        import agent_spend
        with agent_spend.send("acme") as send:
            send.report(agent_spend.Usage(cost_usd=1))
            while not open_store().open_sends() or not open_store().open_sends()[0].row.cost:
                time.sleep(0.01)
            say("paid")
            os.kill(os.getpid(), signal.SIGKILL)
    """
    killed = start_owner(service, source, AGENT_SPEND_BILLING="subscription")
    assert hear(killed) == "paid"
    killed.communicate()
    env = sink.env() | {"AGENT_SPEND_LEDGER": os.environ["AGENT_SPEND_LEDGER"]}
    service.box.run(["agent-spend", "flush"], AGENT_SPEND_BILLING="api", **env)
    assert [(row.outcome, row.billing, row.cost) for row in rows()] == [
        ("died", "subscription", USD)
    ]


@pytest.mark.usefixtures("any_ledger")
@pytest.mark.parametrize("kind", ["total=5/day", "team=5/day", "session=5", "key", "block"])
def test_a_budget_on_charges_counts_unknown_and_passes_over_a_subscription(
    exported, monkeypatch, kind
):
    limit = nullcontext()
    if "=" in kind:
        monkeypatch.setenv("AGENT_SPEND_BUDGETS", f"{kind} charged-only unmetered=9")
        restart()
    else:
        key = "k" if kind == "key" else None
        limit = agent_spend.budget(max_cost_usd=5, key=key, charged_only=True, unmetered_cost_usd=9)
    with agent_spend.labels(team="a"), limit:
        on("subscription", 100)
        tell("acme", SendInfo(billing="subscription"), session_id="s")
        on("api", 2)
        assert admitted("s", cost_usd=1) == 3
        with pytest.raises(agent_spend.BudgetExceeded, match=r"\$5.00 spent"):
            spend("s", cost_usd=1)
        monkeypatch.setenv("AGENT_SPEND_BILLING", "subscription")
        assert admitted("s", tries=2, cost_usd=1) == 2


@pytest.mark.usefixtures("shared_ledger")
def test_billing_that_is_learnt_late_moves_a_budget_and_no_dollar_counts_twice(
    exported, monkeypatch, capsys
):
    def used():
        exported.points("agent_spend.cost")
        main(["status", "--json"])
        return {
            it["budget"]: it["used_usd"] for it in json.loads(capsys.readouterr().out)["budgets"]
        }

    on("subscription", 10)
    on("api", 20)
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "total=50/month charged-only, total=90/month")
    restart()
    charged, everything = "total=$50.00/month charged-only", "total=$90.00/month"
    assert used() == {charged: 20, everything: 30}
    channel = connect(lambda _: Decoder())
    send = channel.begin("acme", "s")
    channel.post(send.report, Usage(cost_usd=1))
    assert used() == {charged: 21, everything: 31}
    channel.post(send.report, SendInfo(billing="subscription"), Usage(cost_usd=2))
    assert used() == {charged: 20, everything: 33}
    channel.post(send.report, Ended("passed"))
    catch_up()
    assert used() == {charged: 20, everything: 33}
    assert (rows()[-1].billing, by_billing(exported)) == ("subscription", [20, 12, 1])


@pytest.mark.parametrize("rule", ["send=2", "total=2/day stop"])
def test_it_stops_only_a_send_that_may_be_charged(exported, monkeypatch, rule):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", f"{rule} charged-only")
    restart()

    def runaway():
        with agent_spend.send("acme") as send:
            for _ in range(5):
                send.report(agent_spend.Usage(cost_usd=1))

    with pytest.raises(agent_spend.BudgetExceeded, match="in charges"):
        runaway()
    monkeypatch.setenv("AGENT_SPEND_BILLING", "subscription")
    runaway()
    assert exported.costs == [2, 5]
