"""The project's tasks. Needs only Python 3.11+ and pip: it makes .venv and installs the rest."""

from __future__ import annotations

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - say so before the import below fails
    sys.exit("agent-spend needs Python 3.11 or later.")

import tomllib

ROOT = Path(__file__).resolve().parent
SCRIPTS = "Scripts" if sys.platform == "win32" else "bin"
AGENT_SDKS = (
    "agent-client-protocol",
    "claude-agent-sdk",
    "github-copilot-sdk",
    "openai-codex",
    "opencode-ai",
)

# Each task is a series of modules or scripts to run. The user's arguments go to the last one.
TASKS = {
    "demo": ["demo"],
    "test": ["pytest -n 2 --dist loadgroup -m quick"],
    "test-all": ["harness.toolchain", "pytest -n 3 --dist loadgroup"],
    "newest": ["harness.newest -m live -n 2 --dist loadgroup"],
    "lint": [
        "ruff check .",
        "ruff format --check .",
        "mypy",
        "lint-imports --no-cache --no-logo",
        "deptry src",
    ],
    "stack": ["stack"],
    "bench": ["benchmarks"],
}


def run(*command: str) -> None:
    if code := subprocess.run(command).returncode:
        sys.exit(code)


def requirements(groups: dict[str, list[str | dict[str, str]]], name: str) -> list[str]:
    found = []
    for entry in groups[name]:
        found += [entry] if isinstance(entry, str) else requirements(groups, entry["include-group"])
    return found


def pip_install(venv: Path, *wanted: str) -> None:
    if not any(venv.glob(f"{SCRIPTS}/pip*")):
        run(sys.executable, "-m", "venv", str(venv))
    run(*command(venv, "pip install -q --disable-pip-version-check"), *wanted)


def install(venv: Path, group: str) -> None:
    """Bring an environment up to date, unless that was done for this very pyproject.toml."""
    pyproject = (ROOT / "pyproject.toml").read_bytes()
    digest = hashlib.sha256(pyproject).hexdigest()
    stamp = venv / f"{group}.stamp"
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing the project and its {group} dependencies into {venv.name}", file=sys.stderr)
    wanted = requirements(tomllib.loads(pyproject.decode())["dependency-groups"], group)
    pip_install(venv, "-e", ".", *wanted)
    stamp.write_text(digest)


def command(venv: Path, step: str) -> list[str]:
    name, *args = step.split()
    program = [name] if "-" in name else ["python", "-m", name]
    return [str(venv / SCRIPTS / program[0]), *program[1:], *args]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the task")
    options = parser.parse_args()
    os.chdir(ROOT)
    venv = ROOT / (".venv-newest" if options.task == "newest" else ".venv")
    install(venv, "demo" if options.task == "demo" else "dev")
    if options.task == "newest":
        pip_install(venv, "--upgrade", *AGENT_SDKS)
    *first, last = (command(venv, step) for step in TASKS[options.task])
    for step in first:
        run(*step)
    if sys.platform == "win32":  # there, execv returns at once and loses the exit code
        run(*last, *options.args)
    else:
        os.execv(last[0], [*last, *options.args])  # so that signals go straight to the task


if __name__ == "__main__":
    main()
