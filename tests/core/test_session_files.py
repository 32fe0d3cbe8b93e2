import json
import os
import random

import pytest

from agent_spend.plugin.tools import Tail, read_backwards
from tests.fuzz import damaged_file
from tests.internals import read_files_in_chunks_of

MARKER = b'"cost"'


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "session.jsonl"


def test_a_half_written_line_waits_for_its_end(path):
    tail = Tail(path)
    assert list(tail.read(MARKER)) == []
    append(path, b'{"cost":1}\r\n{"text":2}\n{"cost":')
    assert list(tail.read(MARKER)) == [{"cost": 1}]
    append(path, b"3}\n")
    assert list(tail.read(MARKER)) == [{"cost": 3}]


def test_a_reader_that_stops_early_goes_on_from_there(path):
    path.write_bytes(b'{"cost":1}\n{"cost":2}\n')
    tail = Tail(path)
    assert [next(tail.read(MARKER)), next(tail.read(MARKER))] == [{"cost": 1}, {"cost": 2}]


@pytest.mark.parametrize(
    "line", [b'{"cost":', b'["cost"]', b'"cost"\xff', b"[" * 10**5 + MARKER], ids=range(4)
)
def test_a_damaged_accounting_line_is_passed_over(path, line):
    path.write_bytes(line + b'\n{"cost":1}\n')
    assert list(Tail(path).read(MARKER)) == list(read_backwards(path, MARKER)) == [{"cost": 1}]


def test_a_very_long_line_is_read(path):
    lines = [{"cost": 1}, {"cost": 2, "image": "A" * (20 << 20)}, {"cost": 3}]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert [line["cost"] for line in Tail(path).read(MARKER)] == [1, 2, 3]
    assert [line["cost"] for line in read_backwards(path, MARKER)] == [3, 2, 1]


def test_a_file_that_shrinks_is_followed(path):
    path.write_bytes(b'{"cost":1}\n')
    tail = Tail(path, offset=1000)
    assert list(tail.read(MARKER)) == []
    append(path, b'{"cost":2}\n')
    assert list(tail.read(MARKER)) == [{"cost": 2}]


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: None])
def test_what_is_no_file_gives_nothing(path, make):
    make(path)
    for given in path, path / "a\0b":
        assert list(Tail(given).read(MARKER)) == list(read_backwards(given, MARKER)) == []


@pytest.mark.parametrize("seed", range(30))
def test_both_directions_find_the_same_lines_across_any_chunks(path, monkeypatch, seed):
    rng = random.Random(seed)
    read_files_in_chunks_of(monkeypatch, rng.choice([1, 7, 100, 4096]))
    lines = [{rng.choice(["cost", "text"]): "x" * rng.randrange(300)} for _ in range(100)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    end, wanted = path.stat().st_size, [line for line in lines if "cost" in line]
    assert list(Tail(path).read(MARKER)) == wanted

    append(path, damaged_file(lines, rng) + b"\n")
    assert list(read_backwards(path, MARKER, end=end)) == wanted[::-1]
    assert list(read_backwards(path, MARKER)) == list(Tail(path).read(MARKER))[::-1]
