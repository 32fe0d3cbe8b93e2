import os
from pathlib import Path

import pytest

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
