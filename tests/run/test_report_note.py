"""`report` does not take the session files that `run` has recorded for unread ones."""

import os
import time

import pytest

from harness.sandbox import Sandbox
from tests.run.runner import metered
from tests.setup.test_live import AGENTS

TURN = """
sys.path.insert(0, os.environ["PYTHONPATH"])
from notes_runtime import Notes
Notes(os.environ["NOTES"]).turn(2)
"""


def is_behind(box):
    done = box.run(["agent-spend", "report"])
    assert "$" in done.stdout
    return "newer than the ledger" in done.stderr


@pytest.mark.slow
def test_only_other_sessions_and_later_changes_are_unread(run, notes):
    assert run.finish(metered(TURN, runtime="notes"))[0] == 0
    assert not is_behind(run.box)
    (other := notes("other")).turn(1)
    assert is_behind(run.box)
    other.path.unlink()
    os.utime(notes().path, (time.time() + 60,) * 2)
    assert is_behind(run.box)


@pytest.mark.live
@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
def test_a_real_agents_files_are_not_unread(agent):
    cli, (prompt, _) = AGENTS[agent]
    with Sandbox(agent) as box:
        done = box.run(["agent-spend", "run", "--", *cli, prompt])
        assert done.returncode == 0, done.stderr
        assert not is_behind(box)
