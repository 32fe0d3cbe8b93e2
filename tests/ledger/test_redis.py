"""Redis: retries, eviction, outages, clusters, TLS and passwords."""

import logging
import sys
import time
from contextlib import ExitStack, closing
from urllib.parse import quote

import pytest

import agent_spend
from agent_spend._engine import lifecycle
from agent_spend._engine.worker import JobQueue
from agent_spend._ledger import open_store
from agent_spend._ledger.ledger import Ledger
from tests.core.support import spend
from tests.exported import restart
from tests.ledger.servers import HOST, PATIENT, Redis, certify, cluster, with_tls
from tests.ledger.support import USD, charged, costs, recorded, spent, total
from tests.run.runner import until

PASSWORD = "hunter/2@#?'x y"


def caught_up():
    """The ledger answers again, and nothing waits for it."""
    engine, found = lifecycle.running(), []
    ledger = engine.writer.ledger
    engine.worker.post(queue := JobQueue(), lambda: found.append(spent(ledger, prove=True)[1]))
    engine.worker.post(queue, lambda: engine.recorder.take_late(ledger.upkeep()))
    engine.worker.wait_fully(queue)
    return found[0]


def prompted(exported, attribute):
    spans = [span for span in exported.sends if "agent_spend.unprompted" not in span.attributes]
    return [span.attributes.get(attribute) for span in spans]


def test_a_batch_is_two_round_trips(server):
    with closing(Ledger(open_store())) as ledger:
        costs(ledger, total(1))  # connects, and loads the script
        before = server.client.info("commandstats")["cmdstat_evalsha"]["calls"]
        ledger.post([charged("a", "x"), *map(total, range(2, 12))])
        assert server.client.info("commandstats")["cmdstat_evalsha"]["calls"] - before == 2


@pytest.mark.parametrize("fault", ["stopped", "paused"])
def test_sends_go_on_through_an_outage_and_catch_up(exported, server, monkeypatch, warnings, fault):
    """A paused server carries out the call that timed out, which the retry must not repeat."""
    monkeypatch.setenv("AGENT_SPEND_LEDGER", server.url.replace(PATIENT, "socket_timeout=2"))
    with agent_spend.labels(team="search"), agent_spend.budget(max_cost_usd=100, key="k"):
        spend("s", session_cost_usd=1)
        with ExitStack() as outage:
            with agent_spend.send("acme", session_id="s") as send:
                outage.enter_context(getattr(server, fault)())
                send.report(agent_spend.Usage(session_cost_usd=3))
            spend("s", session_cost_usd=7)
            spend("own", cost_usd=0.5)
        until(caught_up)
        spend("s", session_cost_usd=15)
    doubt = "ledger_unavailable"
    assert prompted(exported, "agent_spend.unmetered.reason") == [None, doubt, doubt, None, None]
    assert prompted(exported, "agent_spend.cost.usd") == [1, None, None, 0.5, 8]
    assert prompted(exported, "agent_spend.session.cost.usd") == [1, None, None, None, 15]
    assert recorded(server.url) == [1, 2, 4, 0.5, 8]
    assert sum(filter(None, exported.costs)) == 15.5
    assert exported.total("agent_spend.cost", {"team": "search"}) == 15.5
    assert exported.total("agent_spend.sends") == 5
    assert exported.total("agent_spend.budget.utilization") == 0.155
    assert len([said for said in warnings() if "cannot be written" in said]) == 1


def test_only_the_first_send_of_an_outage_waits_for_the_server(exported, server, monkeypatch):
    """With the default timeout. Were each to wait for it, this would take over six minutes."""
    monkeypatch.setenv("AGENT_SPEND_LEDGER", server.url.partition("?")[0])
    with server.paused():
        for _ in range(1500):
            spend("s", cost_usd=1)
    until(caught_up)
    assert exported.total("agent_spend.cost") == sum(recorded(server.url)) == 1500


def test_a_session_that_moved_on_during_an_outage_is_not_counted_twice(exported, server):
    spend("s", session_cost_usd=1)
    server.client.acl_setuser("other", enabled=True, nopass=True, keys=["*"], commands=["+@all"])
    server.client.execute_command("ACL", "SETUSER", "default", "-evalsha")
    spend("s", session_cost_usd=3)
    with closing(Ledger(open_store(server.url.replace("//", "//other:any@")))) as elsewhere:
        assert costs(elsewhere, total(7 * USD)) == [6 * USD]
    server.client.execute_command("ACL", "SETUSER", "default", "+evalsha")
    until(caught_up)
    spend("s", session_cost_usd=8)
    assert exported.costs == [1, None, 1]
    assert recorded() == [1, None, 6, 1]


def test_a_restart_between_sends_goes_unnoticed(exported, server, warnings, monkeypatch):
    monkeypatch.setattr("agent_spend._ledger.store.LEASE_SECONDS", 3600)
    spend("s", session_cost_usd=1)
    assert caught_up()  # so that no pruning or renewal of the lease falls within the restart
    with server.stopped():
        pass
    spend("s", session_cost_usd=3)
    assert (exported.costs, warnings()) == ([1, 2], [])


def test_a_server_that_is_out_of_memory(exported, server, warnings):
    server.client.config_set("maxmemory", 1)
    spend("s", cost_usd=1)
    assert (exported.costs, recorded()) == ([1], [])
    server.client.config_set("maxmemory", 0)
    until(caught_up)
    assert recorded() == [1]
    assert "used memory" in warnings()[0]


def test_any_node_of_a_cluster_leads_to_the_ledger(exported, tmp_path, monkeypatch, warnings):
    with cluster(tmp_path) as nodes:
        for node, amount in zip(nodes, (1, 3), strict=True):
            monkeypatch.setenv("AGENT_SPEND_LEDGER", node.url)
            with agent_spend.budget(max_cost_usd=3, key="k"):
                spend("s", session_cost_usd=amount)
            restart()
        with agent_spend.budget(max_cost_usd=3, key="k"), pytest.raises(agent_spend.BudgetExceeded):
            spend("s", session_cost_usd=4)
        assert exported.costs == recorded(nodes[0].url) == recorded(nodes[1].url) == [1, 2]
        assert sorted(bool(node.client.dbsize()) for node in nodes) == [False, True]
        assert warnings() == []


def test_tls_checks_the_certificate(exported, tmp_path, monkeypatch, warnings):
    server, port, certificate = with_tls(tmp_path)
    url = f"rediss://{HOST}:{port}?{PATIENT}"
    with server:
        for setting, cost in ((f"{url}&ssl_ca_certs={certificate}", 1), (url, 2)):
            monkeypatch.setenv("AGENT_SPEND_LEDGER", setting)
            spend("s", cost_usd=cost)
            restart()
        assert (exported.costs, recorded(server.url)) == ([1, 2], [1])
    assert "certificate verify failed" in warnings()[0]


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("redis://:{encoded}@{address}", None),
        ("REDIS://default:{encoded}@{address}/0", None),
        ("redis://{address}?password={encoded}", None),
        ("redis://:{encoded}2@{address}", "invalid username-password"),
        ("redis://{address}?password={encoded}2", "invalid username-password"),
        ("redis://{address}", "Authentication required"),
        ("redis://:{bare}@{address}", "percent-encoded"),
        ("redis://:[hunter]@{address}", "percent-encoded"),
        ("redis://:hunter", "percent-encoded"),
        ("redis:/:hunter@{address}", "percent-encoded"),
        ("redis://:{encoded}@{address}?hunter=1", "not a usable Redis URL"),
        ("postgres://me:hunter@{address}", "unknown kind"),
    ],
)
def test_a_password_reaches_no_log_and_no_span(exported, tmp_path, monkeypatch, caplog, url, says):
    with Redis(tmp_path, password=PASSWORD) as server:
        address = f"{HOST}:{server.port}"
        url = url.format(encoded=quote(PASSWORD, safe=""), bare=PASSWORD, address=address)
        monkeypatch.setenv("AGENT_SPEND_LEDGER", f"{url}{'&' if '?' in url else '?'}{PATIENT}")
        caplog.set_level(logging.DEBUG)
        spend("s", cost_usd=1)
        restart()
        assert bool(server.client.dbsize()) == (says is None)
    assert exported.costs == [1]
    assert says in caplog.text if says else "agent-spend" not in caplog.text
    assert "hunter" not in caplog.text + "".join(span.to_json() for span in exported.spans)


def test_a_server_that_quotes_the_password_back(exported, tmp_path, monkeypatch, caplog):
    with Redis(tmp_path, "--rename-command", "AUTH", "") as server:
        monkeypatch.setenv("AGENT_SPEND_LEDGER", server.url.replace("//", "//:hunter@"))
        spend("s", cost_usd=1)
        restart()
    assert "unknown command" in caplog.text
    assert "hunter" not in caplog.text


def test_without_the_redis_package_the_warning_names_the_extra(
    exported, server, monkeypatch, warnings
):
    monkeypatch.setitem(sys.modules, "redis", None)
    spend("s", cost_usd=1)
    assert exported.costs == [1]
    assert "pip install redis" in warnings()[0]


def test_a_tls_cluster_is_reached_by_its_name(exported, tmp_path, monkeypatch, warnings):
    """Its nodes redirect to an IP address, which their certificate does not have."""
    certificate, options = certify(tmp_path, "DNS:localhost")
    with cluster(tmp_path, options) as nodes:
        for node in nodes:
            url = f"rediss://localhost:{node.tls_port}?{PATIENT}&ssl_ca_certs={certificate}"
            monkeypatch.setenv("AGENT_SPEND_LEDGER", url)
            spend("s", cost_usd=1)
            restart()
        assert (recorded(), warnings()) == ([1, 1], [])


def test_a_cache_that_fills_the_server_evicts_no_budget(exported, server, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "total=1/month")
    spend("s", cost_usd=1)
    restart()
    server.client.config_set("maxmemory-policy", "volatile-lru")
    server.client.config_set("maxmemory", server.client.info()["used_memory"] + 2 * 2**20)
    for number in range(200):
        server.client.set(f"cache:{number}", "x" * 100_000, ex=3600)
    assert server.client.info()["evicted_keys"] > 100
    with pytest.raises(agent_spend.BudgetExceeded, match=r"\$1.00 spent"):
        spend("s", cost_usd=1)
    assert {server.client.ttl(key) for key in server.client.keys("{agent-spend}:*")} == {-1}


def test_idle_sends_cause_no_traffic_of_their_own(exported, server, monkeypatch):
    def calls(command):
        return server.client.info("commandstats")[f"cmdstat_{command}"]["calls"]

    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "session=5 stop")
    with ExitStack() as sends, closing(open_store()) as store:
        for number in range(400):
            send = sends.enter_context(agent_spend.send("acme", session_id=f"s{number}"))
            send.report(agent_spend.Usage(cost_usd=0.01))
        until(lambda: sum(bool(it.row.cost) for it in store.open_sends()) == 400)
        before, began = calls("evalsha"), time.monotonic()
        time.sleep(1)
        assert calls("evalsha") - before < 50 * (time.monotonic() - began)
