"""Who may read a new ledger, what is taken for a file's name, and how the file is pruned."""

import os
import stat
from contextlib import closing

import pytest

from agent_spend._ledger import open_store, retention
from agent_spend._ledger.entries import Exported
from agent_spend._ledger.ledger import Ledger
from agent_spend._ledger.sqlite import LOG_BYTES
from tests.ledger.support import charged, costs, entry, fill, opened, rows


def modes(folder):
    """Of all that a ledger in use has made there."""
    before = os.umask(0o022)
    try:
        with closing(Ledger(open_store(str(folder / "l")))) as ledger:
            ledger.post([opened("a")])
            return {it.name: stat.S_IMODE(it.stat().st_mode) & 0o777 for it in folder.iterdir()}
    finally:
        os.umask(before)


def test_a_new_ledger_and_its_folder_are_private(tmp_path):
    folder = tmp_path / "state/agent-spend"
    assert modes(folder) == {"l": 0o600, "l-wal": 0o600, "l-shm": 0o600, "l-owners": 0o700}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("folder", "file", "wanted"),
    [(0o2770, None, 0o660), (0o1777, None, 0o600), (0o775, None, 0o600), (0o777, 0o666, 0o666)],
    ids=["a group's folder", "like /tmp", "umask 002", "made beforehand"],
)
def test_a_ledger_is_shared_only_on_purpose(tmp_path, folder, file, wanted):
    tmp_path.chmod(folder)
    if file:
        (tmp_path / "l").touch()
        (tmp_path / "l").chmod(file)
    found = modes(tmp_path)
    assert (found.pop("l-owners") & 0o666, set(found.values())) == (wanted, {wanted})


@pytest.mark.parametrize(
    "setting",
    [
        ":hunter@localhost:1",
        ":hun/ter@localhost",
        "default:hunter@localhost:1/0",
        "default:hun/ter@localhost",
        "hunter@localhost:1",
        "hunter@localhost",
        "hunter@ledger.invalid/0",
        "redis//:hunter@localhost:1",
        "localhost:1?password=hunter",
        "localhost:1,password=hunter,ssl=True",
        '":hunter@localhost:1"',
        "127.0.0.1:1",
    ],
)
def test_an_address_without_its_scheme_is_no_file(tmp_path, monkeypatch, warnings, setting):
    monkeypatch.chdir(tmp_path)
    with closing(Ledger(open_store(setting))) as ledger:
        assert costs(ledger, entry(own=1)) == [1]
    assert "without its scheme" in warnings()[0]
    assert "hunter" not in "".join(warnings()).replace("/", "")
    assert list(tmp_path.iterdir()) == []


def test_nor_is_one_that_kept_its_slashes():
    """Nothing is written here: if it were taken for a path, that would be in the root folder."""
    assert open_store("//:hunter@localhost:1").path is None


@pytest.mark.parametrize(
    "name", ["me@work.db", "./a:b@c:1", "{here}/me@corp.com/12:30", "backup-12:30.db", "redis.db"]
)
def test_a_path_with_such_marks_is_still_a_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    fill([entry(own=1)], name := name.format(here=tmp_path))
    assert (tmp_path / name).is_file()


@pytest.mark.slow
def test_the_newest_are_kept_and_the_file_stops_growing(path, monkeypatch):
    monkeypatch.setattr(retention, "MAX_SENDS", 500)
    sizes = []
    for start in (0, 1201):
        with closing(Ledger(open_store())) as ledger:
            for n in range(start, start + 1201):
                end = entry(None, own=n)
                request = charged(end.send_id, f"{end.send_id}/0")
                ledger.post([request, end, Exported(end.send_id)])
                ledger.upkeep()
            assert path.with_name(f"{path.name}-wal").stat().st_size <= LOG_BYTES
        sizes.append(path.stat().st_size)
    assert [found.cost for found in rows()] == [*range(1902, 2402)]
    assert sizes[1] < sizes[0] * 1.1
