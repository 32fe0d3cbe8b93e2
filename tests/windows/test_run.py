"""`agent-spend run` on Python for Windows, under Wine."""

import json
from subprocess import PIPE

import pytest

from harness.wine import windows_path
from tests.run.runner import COST, NO_EXPORT, SPEND

pytestmark = [pytest.mark.stack, pytest.mark.xdist_group("wine")]

RUN = ["python", "-m", "agent_spend", "run"]
TEXT = [
    "",
    "a b",
    'say "hi" & exit',
    "!PATH!",
    "a^b|c>d",
    "C:\\a b\\",
    'x\\"y',
    "é日本",
]
ECHO = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(3)"
# The end of what npm's cmd-shim writes.
NPM_LAUNCHER = r"""@ECHO off
SETLOCAL
SET dp0=%~dp0
SET "_prog=node"
endLocal & goto #_undefined_# 2>NUL || title %COMSPEC% & "%_prog%"  "%dp0%\lib\cli.js" %*
"""


def metered(code, *options, runtime="acme"):
    script = f"import os, signal, subprocess, sys, time\n{code}"
    return [*RUN, "--runtime", runtime, *options, "--", "python", "-c", script, "--json"]


def test_bytes_and_cost_pass(windows, sink):
    data = bytes(range(256)) * 1000 + b'\r\n\x1a\n{"prompt": 1, "cost": 0.25}\r\n'
    echo = "while data := os.read(0, 1 << 16): sys.stdout.buffer.write(data)\nos.write(2, b'log')"
    process = windows.popen(metered(echo, runtime="toy"), stdin=PIPE, text=False, **sink.env())
    assert (*process.communicate(data, 120), process.returncode) == (data, b"log", 0)
    assert [send.attributes[COST] for send in sink.sends] == [0.25]


def test_an_exit_code_keeps_all_its_bits(windows):
    command = metered("import ctypes; ctypes.windll.kernel32.ExitProcess(0xC000013A)")
    caller = f"import subprocess; print(hex(subprocess.call({command!r})))"
    assert windows.run(["python", "-c", caller], **NO_EXPORT).stdout == "0xc000013a\n"


def test_a_batch_file_gets_its_arguments_as_text(windows):
    (windows.bin / "echo.py").write_text(ECHO)
    (windows.bin / "acme.cmd").write_text('@python "%~dp0echo.py" %*\r\n')
    (windows.bin / "acme").write_text("#!/bin/sh\n")  # npm puts one beside it
    (windows.cwd / "acme.cmd").write_text("@echo from the current folder\r\n")
    done = windows.run([*RUN, "--", "acme", "--json", *TEXT], **NO_EXPORT)
    assert (done.returncode, json.loads(done.stdout)) == (3, ["--json", *TEXT]), done.stderr

    for prompt in "two\nlines", "%PATH%":
        done = windows.run([*RUN, "--", "acme", "--json", prompt], **NO_EXPORT)
        assert (done.returncode, done.stdout) == (126, "")
        assert "give the prompt on stdin" in done.stderr


def test_an_npm_launcher_takes_a_prompt_of_many_lines(windows):
    """Python stands in for Node."""
    home = windows.run(["python", "-c", "import sys; print(sys.prefix, end='')"]).stdout
    copy = "import shutil, sys; shutil.copy(sys.executable, sys.argv[1])"
    windows.run(["python", "-c", copy, windows_path(windows.bin / "node.exe")])
    (windows.bin / "lib").mkdir()
    (windows.bin / "lib/cli.js").write_text(ECHO)
    (windows.bin / "acme.cmd").write_text(NPM_LAUNCHER, newline="\r\n")
    args = ["--json", *TEXT, "two\nlines", "%PATH%"]
    done = windows.run([*RUN, "--", "acme", *args], PYTHONHOME=home, **NO_EXPORT)
    assert (done.returncode, json.loads(done.stdout)) == (3, args), done.stderr


def test_a_missing_command_is_named(windows):
    done = windows.run([*RUN, "--", "acme"], **NO_EXPORT)
    assert (done.returncode, done.stderr) == (127, "agent-spend: 'acme': command not found\n")


def test_a_limit_stops_the_agent_behind_a_batch_file(windows, sink):
    (windows.bin / "agent.py").write_text(f"import time\n{SPEND}\ntime.sleep(600)")
    (windows.bin / "acme.cmd").write_text('@python "%~dp0agent.py"\r\n')
    # The agent has our stderr too, so this returns only once it has gone.
    done = windows.run([*RUN, "--max-cost", "0.2", "--", "acme", "--json"], **sink.env())
    assert (done.returncode, "the agent was stopped" in done.stderr) == (77, True)
    [send] = (span.attributes for span in sink.sends)
    assert (send[COST], send["agent_spend.outcome"]) == (0.25, "cancelled")


def test_the_agent_answers_ctrl_c_and_is_metered(windows, sink):
    """Wine 8 cannot send Ctrl-Break."""
    agent = f"""
signal.signal(signal.SIGINT, lambda *_: ({SPEND}, os._exit(5)))
time.sleep(1)
os.kill(0, signal.CTRL_C_EVENT)
while True: time.sleep(0.05)
"""
    own_console = "creationflags=subprocess.CREATE_NO_WINDOW, capture_output=True"
    caller = (
        f"import subprocess; print(subprocess.run({metered(agent)!r}, {own_console}).returncode)"
    )
    assert windows.run(["python", "-c", caller], timeout=60, **sink.env()).stdout == "5\n"
    assert sink.total("agent_spend.cost") == 0.25


def test_ending_run_ends_the_agent(windows):
    caller = f"""
import subprocess
run = subprocess.Popen({metered("print(flush=True); time.sleep(600)")!r}, stdout=subprocess.PIPE)
run.stdout.readline()
run.kill()
"""
    # The agent has our stderr too, so this returns only once it has gone.
    assert windows.run(["python", "-c", caller], timeout=60, **NO_EXPORT).returncode == 0


def test_a_process_that_keeps_the_output_open_does_not_hold_run_up(windows, sink):
    lingering = "subprocess.Popen([sys.executable, '-c', 'input()'], close_fds=False)"
    process = windows.popen(metered(f"{SPEND}\n{lingering}"), stdin=PIPE, **sink.env())
    assert process.wait(60) == 0
    assert sink.total("agent_spend.cost") == 0.25
    process.communicate("\n")
