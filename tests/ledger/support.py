"""Writes and reads the ledger directly, for the tests of the stores and for other tests.

No public name can record a send of the past quickly, or show who owns an open one.
"""

import os
import sqlite3
import time
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from subprocess import PIPE
from textwrap import dedent

from agent_spend._cli.ledger_reading import checked
from agent_spend._ledger import open_store, retention
from agent_spend._ledger.entries import Account, Closing, Exported, Open, Row
from agent_spend._ledger.ledger import Ledger
from agent_spend._ledger.posting import Selection
from agent_spend._ledger.totals import BILLINGS, account_scope
from agent_spend._model.events import Charge, Numbered
from agent_spend._model.totals import UnsettledCost

USD = 10**9
WORKERS = 6


def row(session_id="s", **fields):
    plain = Row(0, "acme", session_id, None, (), {"m": 1}, "passed", False, None, False)
    return plain._replace(**{"ended_ns": time.time_ns()} | fields)


def new_id():
    return os.urandom(12).hex()


def entry(session_id="s", *, accounts=(), reason=None, send_id=None, sent=None, **unsettled):
    """A `Closing`, of a new send unless one is named."""
    sent = sent or row(session_id, reason=reason)
    return Closing(
        send_id or new_id(), sent, UnsettledCost(**unsettled), time.time_ns() // 1000, "", accounts
    )


def closed(sent, cost):
    """A `Closing` of a new send, with this row and a cost of its own."""
    return Closing(new_id(), sent, UnsettledCost(own=cost))


def opened(send_id, cost=None, *accounts, notes="", **fields):
    return Open(send_id, time.time_ns(), row(cost=cost, **fields), notes, accounts)


def charged(send_id, *keys, place=0, **fields):
    """An `Open` with a request for each key."""
    charges = (Charge(key, **{"at_ns": time.time_ns(), "cost": 1} | fields) for key in keys)
    numbered = tuple(Numbered(place + at, it) for at, it in enumerate(charges))
    return opened(send_id, session_id=None)._replace(charges=numbered)


def costs(ledger, *closings):
    """Each send is closed and exported in a batch of its own."""
    return [ledger.post([one, Exported(one.send_id)])[0].settlement.cost for one in closings]


def fill(closings, setting=None):
    """Records many sends, as the engine would in batches."""
    closings = iter(closings)
    with closing(Ledger(open_store(setting))) as ledger:
        while batch := list(islice(closings, 250)):
            ledger.post([*batch, *(Exported(one.send_id) for one in batch)])
            ledger.upkeep()


@contextmanager
def another_process_has(*sends):
    """Keeps these `opened` sends in the ledger, with a live owner."""
    with closing(Ledger(open_store())) as ledger:
        ledger.post(list(sends))
        yield


def spend_under_key(key, cost):
    """Records a send of another process, under a budget with this key and no period."""
    fill([entry(own=cost, accounts=(Account(f"key:None:{key}"),))])


def prune():
    with closing(open_store()) as store:
        retention.prune(store)


def keep_at_most(monkeypatch, sends):
    monkeypatch.setattr(retention, "MAX_SENDS", sends)


@contextmanager
def in_use():
    """Keeps the ledger open, so that SQLite's side files exist."""
    with closing(open_store()) as store:
        store.touch()
        yield


def open_costs():
    """The cost so far of each open send."""
    with closing(open_store()) as store:
        return [send.row.cost for send in store.open_sends()]


def orphans():
    """The ids of the sends that another process may adopt."""
    with closing(open_store()) as store:
        return store.orphans()


def stored(session_id, runtime="acme"):
    """A session as another process would find it."""
    with closing(open_store()) as store:
        return store.read(Selection(sessions=((runtime, session_id),))).sessions.get(
            (runtime, session_id)
        )


def rows_of(name):
    """The rows of the totals that an account with no period has."""
    return tuple(cell for it in BILLINGS for cell in account_scope(name).cells(None, 0, it))


def held(*names):
    """What another process would find in these accounts."""
    with closing(open_store()) as store:
        pages = [store.read(Selection(totals=rows_of(name))) for name in names]
    return [sum(it.cost + it.open + it.extra for it in page.totals.values()) for page in pages]


def spent(ledger, name="team", *, prove=False):
    """What a process knows of an account, and whether that is certain."""
    page, certain = ledger.read(Selection(totals=rows_of(name)), prove=prove)
    return sum(it.cost for it in page.totals.values()), certain


def total(amount, session_id="s", **unsettled):
    """A send that reports only its session's running total."""
    return entry(session_id, first=amount, last=amount, **unsettled)


def rows(setting=None):
    """What another process would find in the ledger."""
    with closing(open_store(setting and str(setting))) as store:
        return checked(store, lambda: list(store.history()))


def recorded(setting=None):
    return [found.cost and found.cost / USD for found in rows(setting)]


@contextmanager
def locked(path=None):
    path = path or os.environ["AGENT_SPEND_LEDGER"]
    with closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def start_workers(service, source, ledger, count=WORKERS, **env):
    """Processes that export to the service's sink. Each has said that it is ready."""
    service.write(source)
    env |= service.sink.env() | {"AGENT_SPEND_LEDGER": ledger}
    workers = [service.box.popen(["python", "app.py"], stdin=PIPE, **env) for _ in range(count)]
    for worker in workers:
        assert worker.stdout.readline() == "ready\n", worker.stderr.read()
    return workers


def tell(worker, line):
    print(line, file=worker.stdin, flush=True)


def finish(workers):
    for worker in workers:
        _, errors = worker.communicate(timeout=120)
        assert (worker.returncode, errors) == (0, "")


AT_THE_LEDGER = """
import os, signal, sys, time
from agent_spend._ledger import open_store, store
from agent_spend._ledger.entries import *
from agent_spend._ledger.ledger import Ledger
from agent_spend._model.totals import UnsettledCost

def row(cost=None):
    return Row(time.time_ns(), "acme", "s", None, (), {"m": 1}, "passed", False, None, False, cost)

def opened(name):
    return Open(name, time.time_ns(), row(1), "")

def closed(name, *accounts):
    return Closing(name, row(), UnsettledCost(own=1), time.time_ns() // 1000, "", accounts)

def say(*words):
    print(*words, flush=True)

ledger = Ledger(open_store())
"""


def start_owner(service, source, *, launcher=(), **env):
    """A process that uses the test's ledger directly, without the engine."""
    env = {"AGENT_SPEND_LEDGER": os.environ["AGENT_SPEND_LEDGER"]} | env
    command = [*launcher, "python", "-c", AT_THE_LEDGER + dedent(source)]
    return service.box.popen(command, stdin=PIPE, **env)


def hear(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line.strip()


# Permissions bind root too, once it gives up these powers.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
# A limit on the size of files fails a write as a full disk does. It would cut off cached modules.
DISK_FULL = ["env", "PYTHONDONTWRITEBYTECODE=1", "prlimit", "--fsize=512"]


OLD = Path(__file__).with_name("old")
FORMAT_1 = (OLD / "format-1.sql").read_text("utf-8")


def make(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
