import os
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness.sandbox import Sandbox
from tests.doctor.conftest import Said
from tests.ledger.conftest import server  # noqa: F401
from tests.ledger.support import DISK_FULL, in_use
from tests.report.books import book, entry


@pytest.fixture
def ledger():
    return Path(os.environ["AGENT_SPEND_LEDGER"])


def test_a_ledger_that_is_not_there_yet_is_not_made(doctor, tmp_path):
    said = doctor(AGENT_SPEND_LEDGER=tmp_path / "new/folder/ledger")
    assert "can be made" in said.of("ok", "ledger")
    assert "nothing to chart" in said.of("warning", "sends")
    assert not (tmp_path / "new").exists()


def test_a_ledger_in_use_is_left_as_it_was(doctor, ledger):
    book(entry(1), entry(1), entry(1, unprompted=True), entry(1, "2020-01-01"))
    before = ledger.read_bytes()
    said = doctor()
    assert said.of("ok", "ledger") == f"{ledger} is writable\n"
    assert said.of("ok", "sends").startswith("2 in the last 7 days")
    assert not said.of("warning", "sends")
    assert ledger.read_bytes() == before


def test_a_damaged_ledger(doctor, ledger):
    ledger.write_text("not a database\n" * 99)
    said = doctor()
    assert "file is not a database" in said.of("problem", "ledger")
    assert not said.of("ok", "ledger")


def test_a_ledger_that_cannot_be_made(doctor, tmp_path):
    (tmp_path / "file").touch()
    assert "is not a folder" in doctor(AGENT_SPEND_LEDGER=tmp_path / "file/a/b").of(
        "problem", "ledger"
    )
    assert doctor(AGENT_SPEND_LEDGER=tmp_path).of("problem", "ledger")


@pytest.mark.parametrize("closed", ["file", "folder"])
def test_a_read_only_ledger(doctor, ledger, monkeypatch, closed):
    """Permissions do not bind root, so the system's answer is stood in for."""
    book(entry(1))
    access, denied = os.access, ledger if closed == "file" else ledger.parent
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode: access(path, mode) and not (path == denied and mode & os.W_OK),
    )
    assert str(denied) in doctor().of("problem", "ledger")


def test_a_ledger_in_memory(doctor):
    assert "in memory" in doctor(AGENT_SPEND_LEDGER="memory").of("warning", "ledger")


def test_sends_without_a_cost(doctor):
    book(
        entry(None, reason="no_usage"),
        entry(None, reason="unpriced", weights={"house": 1}),
        entry(1, reason="unpriced", weights={"opus": 1, "private": 0}),
    )
    found = doctor().of("warning", "sends")
    assert "most often for no_usage" in found
    assert "2 models had no price: house, private" in found


@pytest.mark.slow
@pytest.mark.parametrize("state", ["new", "at rest", "in use"])
def test_a_full_disk(ledger, sink, state):
    """One that is in use has its side files, so it can still be read."""
    if state != "new":
        book(entry(1))
    with Sandbox() as box, in_use() if state == "in use" else nullcontext():
        command = [*DISK_FULL, "python", "-m", "agent_spend", "doctor"]
        box.env["AGENT_SPEND_DISABLE"] = "clients"  # importing them takes seconds
        process = box.popen(command, AGENT_SPEND_LEDGER=str(ledger), **sink.env())
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 1
    assert "the disk has room" in Said(1, output).of("problem", "ledger")


@pytest.mark.parametrize(("fault", "says"), [("full", "used memory"), ("replica", "read only")])
def test_a_server_that_only_reads(doctor, server, fault, says):  # noqa: F811
    assert "takes writes" in doctor().of("ok", "ledger")
    with getattr(server, fault)():
        assert says in doctor().of("problem", "ledger")


def test_a_server_that_may_lose_the_ledger(doctor, server):  # noqa: F811
    server.client.config_set("maxmemory", 2**30, "maxmemory-policy", "allkeys-lru")
    said = doctor()
    assert "a full Redis deletes budgets" in said.of("problem", "ledger")
    assert "neither an append-only file nor snapshots" in said.of("warning", "ledger")
    server.client.config_set("maxmemory-policy", "volatile-lru", "save", "3600 1")
    said = doctor()
    assert (said.of("problem", "ledger"), said.of("warning", "ledger")) == ("", "")


def test_a_ledger_on_a_network_file_system(doctor, tmp_path, monkeypatch):
    kinds = {"/": "ext4", f"{tmp_path}/my share": "nfs4", f"{tmp_path}/my share/disk": "xfs"}
    mounts = [SimpleNamespace(mountpoint=folder, fstype=kind) for folder, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: mounts)
    (tmp_path / "my share").mkdir()
    (tmp_path / "link").symlink_to("my share")
    warned = {
        place: "(nfs4)" in doctor(AGENT_SPEND_LEDGER=tmp_path / place).of("warning", "ledger")
        for place in ("my share/a/l", "link/l", "my share/disk/l", "my share 2/l")
    }
    assert list(warned.values()) == [True, True, False, False]


def test_an_address_without_its_scheme_is_not_printed(doctor):
    said = doctor(AGENT_SPEND_LEDGER=":hunter2@127.0.0.1:1")
    assert "without its scheme" in said.of("problem", "ledger")
    assert "hunter2" not in said.text
