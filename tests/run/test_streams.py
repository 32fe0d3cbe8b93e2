"""The bytes, the descriptors and the environment are the child's own."""

import os
import pty
import random
import signal
import socket
import sys
from subprocess import DEVNULL, STDOUT

import pytest

from tests.command import RUN_COMMAND
from tests.internals import SHORTEN_WAIT_FOR_METER
from tests.run.runner import COST, SPEND, agent, metered, until

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
ECHO = "while data := os.read(0, 1 << 16): sys.stdout.buffer.write(data); sys.stdout.flush()"
FAR_BUDGET = {"AGENT_SPEND_BUDGETS": "session=1000"}


@pytest.mark.slow
@pytest.mark.parametrize(("runtime", "env"), [("acme", {}), ("toy", {}), ("toy", FAR_BUDGET)])
def test_any_bytes_pass_both_ways(run, runtime, env):
    data = random.Random(1).randbytes(2 << 20) + b'\r\n\0\n{"a": 1}\r\n\r[[[[\n{"cut": '
    assert run.finish(metered(ECHO, runtime=runtime), data, **env) == (0, data, "")


def test_part_of_a_line_is_not_held_back(run):
    process = run.start(metered(ECHO, runtime="toy", flags=["--hang=reader"]))
    for part in (b'{"pro', b"mpt", b"\xff"):
        os.write(process.stdin.fileno(), part)
        assert process.stdout.read(len(part)) == part


def test_stderr_passes_and_is_not_read(run, sink):
    code = f"""os.write(2, b'{{"cost": 9}}\\n\\xff'); {SPEND}"""
    assert run.finish(metered(code), **sink.env())[2] == '{"cost": 9}\n\ufffd'
    assert sink.sends[0].attributes[COST] == 0.25


@pytest.mark.slow
def test_stdout_and_stderr_in_one_pipe_keep_their_order_and_warnings_follow(run):
    code = "for n in range(2000): os.write(1 + n % 2, b'%d ' % n); time.sleep(0.0005)"
    process = run.start(metered(code), stderr=STDOUT, AGENT_SPEND_PRICES="missing.toml")
    output, _, warning = process.communicate()[0].partition(b"agent-spend: ")
    assert output == b"".join(b"%d " % n for n in range(2000))
    assert b"missing.toml" in warning


@pytest.mark.parametrize(
    ("output", "cost", "unmetered"),
    [
        (b'\xef\xbb\xbf{"cost": 1}\r\n\r\n{"cost": 2}\r\n', 3, False),
        (b'Pulling image\n[info] up\n\xff\0\n{"cost": 1, "text": "\xff"}', 1, False),
        (b'[{"cost": 1}, 7, {"cost": 2}]\n', 3, False),
        (b'{"cost": 1}\n{"cost": 2', 1, True),
    ],
)
def test_what_is_read_of_untidy_output(run, sink, output, cost, unmetered):
    assert run.finish(metered(ECHO), output, **sink.env()) == (0, output, "")
    [send] = sink.sends
    assert (send.attributes[COST], send.attributes["agent_spend.unmetered"]) == (cost, unmetered)


@pytest.mark.slow
@linux
@pytest.mark.parametrize(("runtime", "env"), [("acme", {}), ("toy", FAR_BUDGET)])
def test_a_100_mb_line_passes_within_the_memory_limit(run, sink, runtime, env):
    source = run.box.cwd / "input"
    with source.open("wb") as file:
        file.writelines([b'{"text": "', *[b"x" * 10**6] * 100, b'"}\n'])
        file.write(b'{"prompt": 1, "cost": 0.25}\n')
    command = metered(f"{ECHO}\nsignal.pause()", runtime=runtime)
    with source.open("rb") as file:
        process = run.start(command, stdin=file, OTEL_BSP_SCHEDULE_DELAY="50", **sink.env(), **env)
    with source.open("rb") as file:
        while expected := file.read(1 << 20):
            assert process.stdout.read(len(expected)) == expected
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        peak_kb = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    process.terminate()
    process.wait()
    assert peak_kb < 200_000
    assert sink.total("agent_spend.cost") == 0.25


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_closed_reader_kills_the_child_with_sigpipe(run, sink, kind):
    ours, theirs = os.pipe() if kind == "pipe" else (s.detach() for s in socket.socketpair())
    command = ["agent-spend", "run", "--runtime", "acme", "--", "yes", "--", "--json"]
    process = run.start(command, stdout=theirs, **sink.env())
    os.close(theirs)
    assert os.read(ours, 6) == b"--json"
    os.close(ours)
    assert (process.wait(60), process.stderr.read()) == (-signal.SIGPIPE, b"")
    assert sink.sends[0].attributes["agent_spend.outcome"] == "died"


def test_an_idle_child_sees_its_reader_go(run):
    code = f"import select; {SPEND}; p = select.poll(); p.register(1, 0); p.poll(); os._exit(5)"
    process = run.start(metered(code))
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(60) == 5


@pytest.mark.parametrize("flags", [["--json"], []])
def test_the_caller_sees_the_child_close_its_streams(run, flags):
    process = run.start(metered("os.close(0); os.close(1); signal.pause()", flags=flags))
    assert process.stdout.read() == b""
    with pytest.raises(BrokenPipeError):
        until(lambda: not os.write(process.stdin.fileno(), b"x"))
    assert process.poll() is None


def test_a_grandchild_with_the_pipe_neither_delays_the_exit_nor_loses_output(run, sink):
    code = f"{SPEND}\nif os.fork() == 0: print(input())"
    process = run.start(metered(code), **sink.env())
    assert process.wait(60) == 0
    assert sink.total("agent_spend.cost") == 0.25
    assert process.communicate(b"late\n")[0].endswith(b"0.25}\nlate\n")


def test_a_slow_reader_of_a_non_blocking_pipe_gets_everything(run):
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    code = "sys.stdout.write('x' * 100_000); sys.stdout.flush(); print('done', file=sys.stderr)"
    process = run.start(metered(code), stdout=theirs)
    os.close(theirs)
    assert process.stderr.readline() == b"done\n"
    with os.fdopen(ours, "rb") as pipe:
        assert pipe.read() == b"x" * 100_000
    assert process.wait() == 0


@pytest.mark.slow
def test_terminate_and_wait_ends_although_nobody_reads(run):
    code = "os.write(1, b'x' * 100_000); print('full', file=sys.stderr); signal.pause()"
    process = run.start(metered(code))
    process.stderr.readline()
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM


@linux
@pytest.mark.parametrize(
    ("setup", "then", "status", "cause"),
    [
        ("exec >/dev/full", "", 1, "No space left"),
        ("exec >/dev/full 2>&1", "", 1, ""),
        ("exec >/dev/full", "sys.exit(4)", 4, "No space left"),
        ("exec >/dev/full", "signal.signal(13, signal.SIG_DFL)\nwhile 1: print()", 1, "No space"),
        ("exec 1</dev/null", "", 1, "Bad file descriptor"),
    ],
)
def test_lost_output_is_a_failure_and_its_cost_is_kept(run, sink, setup, then, status, cause):
    launcher = ["sh", "-c", f'{setup}; exec "$@"', "sh"]
    code, _, stderr = run.finish([*launcher, *metered(f"{SPEND}\n{then}")], **sink.env())
    assert (code, cause in stderr) == (status, True)
    assert sink.total("agent_spend.cost") == 0.25


def test_a_terminal_stays_one_where_there_is_nothing_to_meter(run, sink):
    ours, theirs = pty.openpty()
    command = metered("print(os.isatty(0), os.isatty(1), file=sys.stderr)", flags=[])
    process = run.start(command, stdin=theirs, stdout=theirs, **sink.env())
    said, hint = process.communicate()[1].decode().splitlines()
    os.close(ours)
    os.close(theirs)
    assert said == "True True"
    assert hint.endswith("nothing to meter; add --json")
    assert sink.sends[0].attributes["agent_spend.unmetered.reason"] == "no_usage"


@linux
@pytest.mark.parametrize(
    "setup", ["", "exec 7</dev/null", "exec <&- >&-", "unset LANG", "export LC_CTYPE=C"]
)
def test_descriptors_and_environment_are_the_callers(run, setup):
    look = ["sh", "-c", "exec >&2; env | grep -v ^_=; ls /proc/$$/fd"]
    launcher = ["sh", "-c", f'{setup}\nexec "$@"', "sh"]
    wrapped = [*launcher, "agent-spend", "run", "--runtime", "toy", "--", *look]
    alone, through = (run.finish(command)[2].splitlines() for command in (launcher + look, wrapped))
    assert sorted(through) == sorted(alone)


def test_an_inherited_descriptor_closes_when_the_child_closes_it(run):
    launcher = ["sh", "-c", 'exec "$@" 7>&1 >/dev/null', "sh"]
    command = metered("os.write(7, b'hi'); os.close(7); signal.pause()")
    process = run.start([*launcher, *command], stdin=DEVNULL)
    assert process.stdout.read() == b"hi"
    assert process.poll() is None


@pytest.mark.parametrize(
    "fault",
    [f"--fault={place}" for place in ("plan", "reader", "sent", "received", "close")]
    + ["--quit=reader", "--quit=sent"],
)
def test_a_bug_of_ours_leaves_the_agent_alone(run, fault):
    data = b'{"prompt": 1}\n' * 3 + b"x" * (40 << 20)
    command = metered(f"{ECHO}\nsys.exit(4)", runtime="toy", flags=[fault])
    code, stdout, stderr = run.finish(command, data, **FAR_BUDGET)
    assert (code, stdout == data) == (4, True)
    assert stderr.count("internal error") == 1


@pytest.mark.slow
def test_a_meter_that_hangs_is_passed_by(run):
    impatient = f"{SHORTEN_WAIT_FOR_METER}; {RUN_COMMAND}"
    data = b'{"a": 1}\n' * (4 << 20)
    command = ["run", "--runtime", "toy", "--", *agent(ECHO, "--hang=reader")]
    code, stdout, stderr = run.finish([sys.executable, "-c", impatient, *command], data)
    assert (code, stdout == data) == (0, True)
    assert "metering did not finish" in stderr
