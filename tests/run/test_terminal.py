"""An interactive UI keeps its terminal, and JSON that is printed to one is still metered."""

import json
import os
import pty
import select
import shlex
import sys
import termios
from contextlib import contextmanager

import pytest

from harness.sandbox import Sandbox
from tests.run.runner import COST, NO_EXPORT, metered

LOGIN = [sys.executable, "-c", "import os, sys; os.login_tty(0); os.execvp('sh', sys.argv[1:])"]
RESULT = {"type": "result", "subtype": "success", "session_id": "s", "total_cost_usd": 0.25}
STAND_IN = f"""#!/bin/sh
exec 3>&1
[ -t 1 ] && echo "stdout is $(tty <&3)" || echo '{json.dumps(RESULT)}'
"""


@contextmanager
def on_a_terminal(box, line, **env):
    """Runs a shell's command line. Gives a function that reads the screen up to a text."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (30, 100))
    box.popen([*LOGIN, "sh", "-c", f'{line}; echo "ended $?"'], stdin=theirs, **env)

    def read_to(*texts):
        shown = b""
        while not any(text.encode() in shown for text in texts):
            assert select.select([ours], [], [], 120)[0], shown
            shown += os.read(ours, 1 << 16)
        return shown.decode(errors="replace")

    try:
        yield read_to, os.ttyname(theirs)
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.fixture
def typed(run, sink):
    """Runs a line with stand-ins for every agent. Gives the screen and the terminal's name."""
    folder = run.box.cwd / "bin"
    folder.mkdir()
    for name in ("claude", "codex", "copilot", "opencode", "wrapper"):
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)

    def type_in(line, **env):
        env |= sink.env() | {"PATH": f"{folder}:{run.box.env['PATH']}"}
        with on_a_terminal(run.box, line, **env) as (read_to, name):
            return read_to("ended 0"), name

    return type_in


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "-- codex",
        "-- codex 'exec the plan'",
        "-- codex resume --last",
        "-- claude --resume",
        "-- claude --output-format json 'fix it'",
        "-- claude --output-format json </dev/null",
        "-- copilot -i 'fix it' --output-format json",
        "-- opencode --prompt run",
        "--runtime codex -- wrapper",
        "--runtime codex -- wrapper resume --last",
        "--runtime codex -- env A=1 codex 'fix it'",
        "--runtime codex -- sh -c 'cd . && exec codex'",
        "--runtime claude -- wrapper 'fix it'",
        "--runtime claude -- wrapper exec -it box claude --continue",
        "--runtime claude -- env claude --output-format json",
        "--runtime copilot -- wrapper",
        "--runtime opencode -- wrapper run -it image opencode",
    ],
)
def test_what_may_be_a_ui_keeps_the_terminal(typed, sink, command):
    screen, terminal = typed(f"agent-spend run {command}")
    assert f"stdout is {terminal}\r\n" in screen
    # The stand-in writes no session files, so its send is flagged, or is a UI with no prompt.
    [send] = sink.sends
    assert send.attributes["agent_spend.unmetered"] or send.attributes[COST] == 0


@pytest.mark.parametrize(
    "command",
    [
        "-- claude -p hi --output-format json",
        "--runtime claude -- wrapper --output-format=json",
        "--runtime claude -- sh -ec 'cd . && claude -p hi --output-format json'",
        "--runtime claude -- wrapper hi | cat",
    ],
)
def test_json_is_metered_at_a_terminal(typed, sink, command):
    screen, _ = typed(f"agent-spend run {command}")
    assert screen.strip() == f"{json.dumps(RESULT)}\r\nended 0"
    assert sink.sends[0].attributes[COST] == 0.25


@pytest.mark.parametrize(
    "line",
    [
        "agent-spend run -- codex exec --json hi",
        "agent-spend run --runtime codex -- wrapper run image exec --json hi",
        "agent-spend run --runtime codex -- sh -c 'codex exec --json hi'",
        "agent-spend run -- copilot -p hi --output-format json",
        "echo hi | agent-spend run -- copilot --output-format json",
        "agent-spend run -- opencode run --format json hi",
    ],
)
def test_every_headless_mode_is_read_at_a_terminal(typed, line):
    screen, _ = typed(line)
    assert (json.dumps(RESULT) in screen, "nothing to meter" in screen) == (True, False)


@pytest.mark.slow
def test_a_warning_waits_until_the_ui_has_left_the_screen(typed):
    # The price file is a named pipe, so the UI knows when it has been read.
    ui = "print('[', file=open('prices.toml', 'w')); time.sleep(0.5); print('last frame')"
    command = shlex.join(metered(ui, flags=[]))
    screen, _ = typed(f"mkfifo prices.toml; {command}", AGENT_SPEND_PRICES="prices.toml")
    assert screen.index("last frame") < screen.index("prices.toml")


@pytest.mark.live
@pytest.mark.parametrize(
    ("runtime", "command"),
    [
        ("codex", "codex"),
        ("codex", "env codex resume"),
        ("claude", "env claude"),
        ("copilot", "copilot --output-format json"),
        ("opencode", "env opencode"),
    ],
)
def test_the_real_ui_starts(runtime, command):
    bracketed_paste = "\x1b[?2004h"  # each UI turns it on as it takes the screen
    line = f"agent-spend run --runtime {runtime} -- {command}"
    env = NO_EXPORT | {"TERM": "xterm-256color"}
    with Sandbox(runtime) as box, on_a_terminal(box, line, **env) as (read_to, _):
        assert bracketed_paste in read_to(bracketed_paste, "ended ")
