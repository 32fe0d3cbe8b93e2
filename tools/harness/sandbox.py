"""Runs agent CLIs, and programs that start them, where they cannot spend anyone's money.

    with Sandbox("claude") as box:
        box.run(["claude", "-p", "script: tool say", "--allowedTools=Bash"], **sink.env())
        box.provider.billed_usd()

The environment is built from nothing. SDKs hand their own environment to the CLI, so a program
that uses one must run in here too: ``box.run([sys.executable, "program.py"])``.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import IO, Any, Self

from harness import toolchain
from harness.offline import RUNTIMES
from harness.ports import reserved_port
from harness.providers.base import Provider

Argv = Sequence[str | Path]
Stream = int | IO[Any] | None


class Sandbox:
    """A throwaway home and working folder, with ``runtime``'s CLI and a provider if one is named.

    PATH holds the pinned CLI, this Python environment's scripts and the system's basics.
    For an older Claude ``version``, PYTHONPATH holds the SDK that bundles it.
    """

    home: Path
    cwd: Path
    env: dict[str, str]
    cli: Path
    provider: Provider

    def __init__(self, runtime: str | None = None, version: str | None = None) -> None:
        self.runtime = runtime
        self.version = version

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="box-", ignore_cleanup_errors=True)
            self._root = Path(stack.enter_context(folder)).resolve()
            self.home, self.cwd = self._root / "home", self._root / "project"
            for name in ("home", "project", "tmp", "bin"):
                (self._root / name).mkdir(mode=0o700)
            self.env = self._base_env() | _dead_proxy(stack.enter_context(socket.socket()))
            if self.runtime:
                self._add_runtime(self.runtime, stack)
            stack.callback(self._kill_strays)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc: object) -> None:
        self._kill_strays()  # also first, since a stray can hold a pipe that a thread is reading
        self._cleanup.close()

    def run(
        self, argv: Argv, *, input: str | None = None, timeout: float = 240, **extra_env: str
    ) -> subprocess.CompletedProcess[str]:
        """Run to the end and capture the output. The exit code is not checked."""
        stdin = DEVNULL if input is None else PIPE
        process = self.popen(argv, stdin=stdin, stdout=PIPE, stderr=PIPE, text=True, **extra_env)
        stdout, stderr = process.communicate(input, timeout)
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def popen(
        self,
        argv: Argv,
        *,
        stdin: Stream = DEVNULL,
        stdout: Stream = PIPE,
        stderr: Stream = PIPE,
        text: bool = True,
        **extra_env: str,
    ) -> subprocess.Popen[Any]:
        """Start a process that leads its own group. It is killed when the sandbox closes."""
        process = subprocess.Popen(
            argv,
            cwd=self.cwd,
            env=self.env | extra_env,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            encoding="utf-8" if text else None,
            start_new_session=True,
        )
        self._cleanup.callback(_kill_group, process)
        return process

    def reserve_port(self) -> int:
        """A port for a server in this sandbox, which stays its own after the server has died."""
        return self._cleanup.enter_context(reserved_port())

    def _base_env(self) -> dict[str, str]:
        return {
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "PATH": f"{self._root / 'bin'}:{sysconfig.get_path('scripts')}:/usr/bin:/bin",
            "TMPDIR": str(self._root / "tmp"),
            "XDG_RUNTIME_DIR": str(self._root / "tmp"),
        }

    def _add_runtime(self, name: str, stack: ExitStack) -> None:
        runtime = RUNTIMES[name]
        self.cli = runtime.cli(self.version) if self.version else runtime.cli()
        (self._root / "bin" / name).symlink_to(self.cli)
        self.provider = stack.enter_context(runtime.provider())
        self.env |= runtime.configure(self.home, self.provider.url, self.cli)
        if name == "claude" and self.version and self.version != toolchain.CLAUDE:
            self.env["PYTHONPATH"] = str(toolchain.claude_sdk(self.version))

    def _kill_strays(self) -> None:
        for pid in _detached_in(self._root):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _dead_proxy(reserved: socket.socket) -> dict[str, str]:
    """Send all but loopback traffic to a port that is held, so nothing can ever listen on it."""
    reserved.bind(("127.0.0.1", 0))
    proxy = f"http://127.0.0.1:{reserved.getsockname()[1]}"
    env = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": "127.0.0.1,localhost"}
    return env | {name.lower(): value for name, value in env.items()}


def _kill_group(process: subprocess.Popen[Any]) -> None:
    # Leaving the block closes the pipes, which may fail on unsent input, and reaps the process.
    with suppress(BrokenPipeError), process, suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _detached_in(folder: Path) -> Iterator[int]:
    """Agents start tools in new sessions, which outlive the group. Linux can still find them.

    The caller's own session is spared, and so is a person's shell: it has a terminal.
    """
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(folder):
                session, terminal = (process / "stat").read_text().rpartition(")")[2].split()[3:5]
                if int(session) != os.getsid(0) and terminal == "0":
                    yield int(process.name)
