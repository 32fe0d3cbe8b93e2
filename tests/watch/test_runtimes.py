"""The watcher finds each built-in runtime's old sessions, also behind a symbolic link."""

import json
from pathlib import Path

import pytest

from harness.sandbox import Sandbox
from tests.codex.replay import rollout_path
from tests.copilot import events
from tests.copilot.replay import Machine
from tests.gemini import test_files as gemini
from tests.opencode import databases
from tests.watch.support import once, report

SECONDS_AGO = 200 * 86_400


@pytest.fixture
def box():
    with Sandbox() as made:
        yield made


def write_codex(home):
    saved = Path(__file__).parents[1] / "codex/sessions/count_for_rate_limits.jsonl"
    old = saved.read_text().replace("2026-12-29T", "2026-06-15T")
    path = rollout_path(home / ".codex", json.loads(old.partition("\n")[0])["payload"]["id"])
    path.parent.mkdir(parents=True)
    path.write_text(old)
    return path.parent, 0.4


def write_copilot(home):
    journal = [events.start(), events.prompt(), *events.step(0.25)]
    Machine(home).append(events.timed(journal, ago=SECONDS_AGO))
    return home / ".copilot/session-state" / events.SESSION, 0.25


def write_gemini(home):
    lines = gemini.timed([gemini.prompt(), *gemini.reply()], seconds=-SECONDS_AGO)
    path = home / ".gemini/tmp/project/chats" / f"session-old-{gemini.SESSION[:8]}.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text(
        "".join(f"{json.dumps(it)}\n" for it in [{"sessionId": gemini.SESSION}, *lines])
    )
    return path.parents[1], gemini.PRICE


def write_opencode(home):
    tables = databases.shifted(databases.recorded("run-auto-compaction"), -SECONDS_AGO * 1000)
    return databases.write(home, tables).parent, 9.180036


@pytest.mark.slow
def test_old_sessions_in_linked_folders_come_to_their_bills(box, sink):
    bills = []
    for write in write_codex, write_copilot, write_gemini, write_opencode:
        folder, usd = write(box.home)
        folder.symlink_to(folder.rename(box.home.parent / write.__name__))
        bills.append(usd)
    for _ in range(2):
        once(box, sink)
        assert report(box, "--since", "2026-01-01")["total"]["cost_usd"] == pytest.approx(
            sum(bills)
        )
