"""Runs the checkout on Python for Windows, under Wine.

    with Windows() as windows:
        windows.run(["python", "-m", "agent_spend", "report"])

Wine comes from the system. Python and the libraries are installed into the toolchain's cache, in
the versions that this environment has.
"""

from __future__ import annotations

import hashlib
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from harness.programs import conda_forge, run_tool
from harness.sandbox import Argv, Sandbox
from harness.toolchain import Missing, cached

PYTHON = "3.12.14"
_ROOT = Path(__file__).parents[2]
# No messages of Wine's own, no offer to download Mono or Gecko, and no entries in the user's menu.
# No WMI either: Wine 8 crashes on the query with which Python's `platform` module begins.
_QUIET = {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml,wbemprox,winemenubuilder.exe="}
# Wheels that are built with Rust need this function, which Wine 8 lacks.
_RANDOM_BYTES = "LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def windows_path(path: Path) -> str:
    return str(PureWindowsPath("Z:", path))


class Windows(Sandbox):
    """A sandbox whose commands are Windows programs. It has a C: drive and a user of its own."""

    def __enter__(self) -> Self:
        python, libraries, template = _python(), _libraries(), _template()
        super().__enter__()
        prefix = self.home.parent / "wine"
        shutil.copytree(template, prefix, symlinks=True, ignore=_system_folder)
        (prefix / "drive_c/windows").symlink_to(template / "drive_c/windows")
        self.profile = next((prefix / "drive_c/users").glob("[!P]*"))
        """The Windows user's home folder."""
        self.bin = self.home.parent / "bin"
        self.env |= _QUIET | {
            "WINEPREFIX": str(prefix),
            "WINEPATH": _search_path(self.bin, python, python / "Library/bin"),
            "PYTHONPATH": _search_path(_ROOT / "src", libraries),
        }
        # Started now, the server and its helpers do not inherit the pipes of the first command.
        for command in ["wineserver", "--persistent"], ["wine", "cmd", "/c", "exit"]:
            super().popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait()
        return self

    def __exit__(self, *exc: object) -> None:
        super().popen(["wineserver", "--kill"]).wait()
        super().__exit__(*exc)

    def popen(self, argv: Argv, **options: Any) -> subprocess.Popen[Any]:
        return super().popen(["wine", *argv], **options)


def _python() -> Path:
    def install(folder: Path) -> None:
        conda_forge(folder, f"python={PYTHON}", "--platform=win-64")
        (folder / "random.def").write_text(_RANDOM_BYTES)
        options = ["--shared", "--entry=0", "--output=env/bcryptprimitives.dll"]
        run_tool(folder, "x86_64-w64-mingw32-ld", *options, "random.def")

    return cached(f"windows-python-{PYTHON}", install) / "env"


def _libraries() -> Path:
    wanted = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = sorted({f"{found.name}=={found.version}" for found in metadata.distributions()})

    def install(folder: Path) -> None:
        (folder / "pins.txt").write_text("\n".join(pins))
        target = ["--platform=win_amd64", f"--python-version={PYTHON}", "--target=."]
        options = ["--only-binary=:all:", "--no-compile", "--constraint=pins.txt"]
        run_tool(folder, sys.executable, "-m", "pip", "install", *target, *options, *wanted)

    digest = hashlib.sha256(repr([PYTHON, wanted, pins]).encode()).hexdigest()[:12]
    return cached(f"windows-libraries-{digest}", install)


def _template() -> Path:
    """Returns a Wine prefix to copy, because making one takes many seconds."""
    if not shutil.which("wine"):
        raise Missing("wine is not on PATH. To install it: apt-get install wine wine64")

    def install(folder: Path) -> None:
        with Sandbox() as box:
            script = "wine wineboot --init && wineserver --wait"
            done = box.run(["sh", "-c", script], WINEPREFIX=str(folder), **_QUIET)
        if done.returncode:
            raise RuntimeError(f"Could not make a Wine prefix:\n{done.stderr}")

    version = run_tool(_ROOT, "wine", "--version").split()[0]
    return cached(f"{version}-prefix", install)


def _system_folder(folder: str, names: list[str]) -> list[str]:
    return ["windows"] if folder.endswith("drive_c") else []


def _search_path(*folders: Path) -> str:
    return ";".join(map(windows_path, folders))
