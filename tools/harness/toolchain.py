"""The pinned real programs, installed on demand into a cache outside the checkout.

``python -m harness.toolchain`` installs all of them. No agent CLI is taken from PATH, and none
is run here: run them only in a ``harness.sandbox.Sandbox``.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

from filelock import FileLock

OTHER_VERSIONS = "HARNESS_VERSIONS"
"""The variable by which `harness.newest` replaces the pins."""
_VERSIONS = {
    "claude": "2.1.358",
    "claude_sdk": "0.2.205",
    "codex": "0.167.0",
    "copilot": "1.0.102",
    "gemini": "0.72.0",
    "opencode": "1.19.5",
    "opencode_2": "2.2.5",
} | json.loads(os.environ.get(OTHER_VERSIONS, "{}"))

CLAUDE = _VERSIONS["claude"]
CODEX = _VERSIONS["codex"]
OLD_CODEX = "0.147.0"
COPILOT = _VERSIONS["copilot"]
OLD_COPILOT = "1.0.80"
GEMINI = _VERSIONS["gemini"]
OPENCODE = _VERSIONS["opencode"]
OPENCODE_2 = _VERSIONS["opencode_2"]
# The release of claude-agent-sdk that bundles each Claude Code version.
CLAUDE_SDKS = {CLAUDE: _VERSIONS["claude_sdk"], "2.1.283": "0.2.160", "2.1.222": "0.2.130"}
_PLATFORM = f"{sys.platform}-{'arm64' if platform.machine() in ('arm64', 'aarch64') else 'x64'}"


class Missing(RuntimeError):
    """A prerequisite is absent. The message says what to install."""


def cache_dir() -> Path:
    """$AGENT_SPEND_CACHE, or else agent-spend in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(os.environ.get("AGENT_SPEND_CACHE") or user_cache / "agent-spend")
    return folder.expanduser().absolute()


def cached(name: str, install: Callable[[Path], object]) -> Path:
    """The cache's folder ``name``, which ``install(empty_folder)`` fills the first time.

    The folder gets its name only when it is complete, so an interrupted install is redone.
    """
    folder = cache_dir() / name
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{name}.lock")):
        if not folder.exists():
            print(f"Installing {name} into {folder.parent}", file=sys.stderr, flush=True)
            staging = folder.with_name(f"{name}.partial")
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            install(staging)
            staging.rename(folder)
    return folder


def claude(version: str = CLAUDE) -> Path:
    """The Claude Code CLI."""
    return claude_sdk(version) / "claude_agent_sdk/_bundled/claude"


def claude_sdk(version: str = CLAUDE) -> Path:
    """A folder for PYTHONPATH that holds the SDK which bundles this CLI version."""
    sdk = CLAUDE_SDKS[version]
    if version == CLAUDE:
        return _site_packages("claude-agent-sdk", sdk)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
    return cached(
        f"claude-agent-sdk-{sdk}",
        lambda folder: _install([*pip, f"--target={folder}", f"claude-agent-sdk=={sdk}"]),
    )


def codex(version: str = CODEX) -> Path:
    """The Codex CLI. npm publishes each platform's as a version of one package."""
    if version != CODEX:
        package = npm_package("@openai/codex", f"{version}-{_PLATFORM}")
        return next(package.glob("vendor/*/bin/codex"))
    return _site_packages("openai-codex-cli-bin", CODEX) / "codex_cli_bin/bin/codex"


def copilot(version: str = COPILOT) -> Path:
    """The GitHub Copilot CLI."""
    return npm_package(f"@github/copilot-{_PLATFORM}", version) / "copilot"


def gemini(version: str = GEMINI) -> Path:
    """Gemini CLI, which is a script for the system's Node."""
    return npm_package("@google/gemini-cli", version).parents[1] / ".bin/gemini"


def opencode(version: str = OPENCODE) -> Path:
    """The OpenCode CLI."""
    prefix = "opencode" if version.startswith("1.") else "@opencode/cli"
    return npm_package(f"{prefix}-{_PLATFORM}", version) / "bin/opencode"


def redis_server() -> Path:
    """The system's Redis server."""
    return _on_path("redis-server", "apt-get install redis-server, or brew install redis")


def chromium() -> Path:
    return _on_path("chromium", "apt-get install chromium, or brew install chromium")


def node() -> Path:
    return _on_path("node", "apt-get install nodejs, or brew install node")


def npm() -> Path:
    return _on_path("npm", "apt-get install npm, or brew install node")


def _on_path(program: str, remedy: str) -> Path:
    found = shutil.which(program)
    if not found:
        raise Missing(f"{program} is not on PATH. To install it: {remedy}")
    return Path(found)


def _site_packages(package: str, version: str) -> Path:
    for found in metadata.distributions(name=package):
        if found.version == version:
            return Path(str(found.locate_file("")))
    raise Missing(f"{package} {version} is not installed: pip install {package}=={version}")


def npm_package(package: str, version: str) -> Path:
    """For a CLI, take this platform's package: its wrapper may run the CLI on install."""

    def install(folder: Path) -> None:
        options = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"]
        _install([str(npm()), "install", *options, f"--prefix={folder}", f"{package}@{version}"])

    return cached(f"{Path(package).name}-{version}", install) / "node_modules" / package


def _install(command: list[str]) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Could not install {command[-1]}:\n{done.stderr}")


def main() -> None:
    """Install what can be installed, and name what is missing: its tests will be skipped."""
    tools: list[Callable[[], Path]] = [partial(claude, version) for version in CLAUDE_SDKS]
    tools += [codex, partial(codex, OLD_CODEX), copilot, partial(copilot, OLD_COPILOT)]
    tools += [gemini, opencode, partial(opencode, OPENCODE_2), redis_server]
    for tool in tools:
        try:
            print(tool())
        except Missing as missing:
            print(missing, file=sys.stderr)


if __name__ == "__main__":
    main()
