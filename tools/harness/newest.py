"""Runs pytest on the newest agent CLIs, in an environment that has the newest SDKs.

A runtime can change its formats in any release, and the pinned tests would never notice.
"""

import json
import os
import subprocess
import sys
from importlib import metadata

from claude_agent_sdk._cli_version import __cli_version__

from harness import toolchain


def on_npm(package: str) -> str:
    command = [toolchain.npm(), "view", package, "version"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def main() -> None:
    versions = {
        "claude": __cli_version__,
        "claude_sdk": metadata.version("claude-agent-sdk"),
        "codex": metadata.version("openai-codex-cli-bin"),
        "copilot": on_npm("@github/copilot"),
        "gemini": on_npm("@google/gemini-cli"),
        "opencode": on_npm("opencode-ai"),
        "opencode_2": on_npm("@opencode/cli"),
    }
    print(*(f"{name} {version}" for name, version in versions.items()), sep=", ", flush=True)
    os.environ[toolchain.OTHER_VERSIONS] = json.dumps(versions)
    subprocess.run([sys.executable, "-m", "harness.toolchain"], check=True)
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *sys.argv[1:]])


if __name__ == "__main__":
    main()
