"""The other instrumentations of the Claude Agent SDK, each installed in its own environment."""

import subprocess
import sys
from pathlib import Path

from harness import toolchain

PEERS = {
    "otel": "otel-instrumentation-claude-agent-sdk==0.0.6",
    "openinference": "openinference-instrumentation-claude-agent-sdk==0.1.22",
    "logfire": "logfire==6.2.0",
}


def python(peer: str) -> Path:
    """The interpreter of the peer's environment, which is made the first time."""
    sdk = f"claude-agent-sdk=={toolchain.CLAUDE_SDKS[toolchain.CLAUDE]}"

    def install(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin/python", "-m", "pip", "install", "-q", "--disable-pip-version-check"]
        subprocess.run([*pip, PEERS[peer], sdk, "opentelemetry-sdk"], check=True)

    return toolchain.cached(PEERS[peer].replace("==", "-"), install) / "bin/python"
