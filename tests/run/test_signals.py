"""Signals, job control and the exit status are the child's own."""

import os
import pty
import select
import shlex
import signal
import sys

import pytest

from tests.run.runner import COST, SPEND, metered, state, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Real-time signals queue, so a second delivery cannot hide in the first. The highest comes last.
COUNTED, LAST = 40, 41
LISTENER = f"""
wanted = {{signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH, {COUNTED}, {LAST}}}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("pid", os.getpid(), flush=True)
while (got := signal.sigwaitinfo(wanted).si_signo) != {LAST}:
    print("got", got, flush=True)
"""


def listen(run, code=LISTENER, launcher=()):
    process = run.start([*launcher, *metered(code)])
    return process, int(process.stdout.readline().split()[1])


@pytest.mark.parametrize("status", [0, 1, 77, 255])
def test_the_exit_status_passes(run, status):
    assert run.finish(metered(f"sys.exit({status})")) == (status, b"", "")


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGSEGV, signal.SIGKILL])
def test_death_by_a_signal_passes(run, signum):
    code = f"signal.signal(signal.SIGINT, signal.SIG_DFL); os.kill(os.getpid(), {signum})"
    assert run.finish(metered(code)) == (-signum, b"", "")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(run, send):
    process, _ = listen(run)
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGWINCH, COUNTED):
        send(process.pid, signum)
        assert process.stdout.readline() == b"got %d\n" % signum
    os.kill(process.pid, LAST)
    assert process.communicate() == (b"", b"")
    assert process.returncode == 0


def test_a_child_that_left_the_group_still_gets_its_signals(run):
    process, _ = listen(run, f"os.setpgid(0, 0)\n{LISTENER}")
    os.killpg(process.pid, signal.SIGTERM)
    assert process.stdout.readline() == b"got 15\n"


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_ends_the_child_and_its_spend_is_exported(run, sink, send):
    process = run.start(metered(f"{SPEND}; signal.pause()", "--phase", "fix"), **sink.env())
    process.stdout.readline()
    send(process.pid, signal.SIGTERM)
    assert process.wait(60) == -signal.SIGTERM
    phase, sent = sorted(sink.spans, key=lambda span: span.name, reverse=True)
    assert (sent.attributes[COST], sent.attributes["agent_spend.unmetered"]) == (0.25, True)
    assert phase.attributes["agent_spend.phase.outcome"] == "died"


@pytest.mark.slow
def test_a_child_may_outlive_sigterm_and_go_on_spending(run, sink):
    code = f"{SPEND}\n{LISTENER}\n{SPEND}"
    process = run.start(metered(code), **sink.env(), OTEL_METRIC_EXPORT_INTERVAL="100")
    process.stdout.readline(), process.stdout.readline()
    sink.wait_for(lambda: sink.total("agent_spend.cost") == 0.25)
    process.terminate()
    assert process.stdout.readline() == b"got 15\n"
    os.kill(process.pid, LAST)
    assert process.wait(60) == 0
    assert [(s.attributes[COST], s.status) for s in sink.sends] == [(0.5, "UNSET")]


def test_sigkill_takes_the_child_along(run):
    process, child = listen(run)
    os.kill(process.pid, COUNTED)
    process.stdout.readline()
    process.kill()
    assert until(lambda: state(child) == "Z")


def test_ignored_and_blocked_signals_stay_so(run):
    launcher = """
import os, signal, sys
for name in "SIGHUP SIGINT SIGCHLD".split(): signal.signal(getattr(signal, name), signal.SIG_IGN)
for name in "SIGPIPE SIGXFSZ".split(): signal.signal(getattr(signal, name), signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.execvp(sys.argv[1], sys.argv[1:])
"""
    look = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
    start = [sys.executable, "-c", launcher]
    wrapped = [*start, "agent-spend", "run", "--runtime", "toy", "--", *look]
    assert run.finish(wrapped) == run.finish(start + look)


def test_a_child_that_is_stopped_alone_can_be_continued_alone(run):
    process, child = listen(run)
    os.kill(child, signal.SIGSTOP)
    until(lambda: state(child) == "T")
    os.kill(process.pid, COUNTED)
    until(lambda: pending(child) >> (COUNTED - 1))
    os.kill(child, signal.SIGCONT)
    assert process.stdout.readline() == b"got %d\n" % COUNTED


def pending(pid):
    with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1], 16) for line in status if line.startswith("ShdPnd"))


class Terminal:
    """An interactive shell on a terminal of its own."""

    def __init__(self, run):
        self._fd, theirs = pty.openpty()
        take = "import os; os.login_tty(0); os.execvp('bash', ['bash', '--norc', '--noediting'])"
        run.start([sys.executable, "-c", take], stdin=theirs)
        os.close(theirs)
        self._unread = ""

    def start(self, code):
        """Returns the pids of `run` and of the child."""
        self.type(shlex.join(metered(f"exec(bytes.fromhex({code.encode().hex()!r}))")) + "\n")
        self.read_to("pid ")
        child = int(self.read_to("\n"))
        return os.getpgid(child), child

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def read_to(self, text):
        while text not in self._unread:
            assert select.select([self._fd], [], [], 60)[0], self._unread
            self._unread += os.read(self._fd, 4096).decode()
        before, _, self._unread = self._unread.partition(text)
        return before

    def close(self):
        os.close(self._fd)


@pytest.fixture
def terminal(run):
    opened = Terminal(run)
    yield opened
    opened.close()


def test_ctrl_c_arrives_once(terminal):
    job, _ = terminal.start(LISTENER)
    for _ in range(5):
        terminal.type("\x03")
        terminal.read_to("got 2")
        os.kill(job, COUNTED)
        assert "got" not in terminal.read_to(f"got {COUNTED}")


@pytest.mark.parametrize("how", ["ctrl-z", "signal", "itself"])
def test_a_shell_can_stop_and_resume_the_job(terminal, how):
    job, child = terminal.start(LISTENER)
    for _ in range(2):
        if how == "ctrl-z":
            terminal.type("\x1a")
        else:
            os.kill(*((job, signal.SIGTSTP) if how == "signal" else (child, signal.SIGSTOP)))
        terminal.read_to("Stopped")
        assert (state(job), state(child)) == ("T", "T")
        terminal.type("fg\n")
        os.kill(job, COUNTED)
        terminal.read_to(f"got {COUNTED}")
    os.kill(job, LAST)
    terminal.type("echo status=$?\n")
    terminal.read_to("status=0")
