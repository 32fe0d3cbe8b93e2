"""The pinned model clients and agent frameworks, installed on demand into the cache.

They are too heavy for the project's own environment, and they need two releases of `openai`. So
each text file here becomes a folder for PYTHONPATH. The checkout's Python runs the programs, and so
the checkout's own source meters them. To change a pin, pass the file through `uv pip compile`.
"""

from __future__ import annotations

import hashlib
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.providers.models import FakeModels
from harness.sandbox import Sandbox
from harness.toolchain import cached

SETS = ("openai3", "openai2")


def folder(name: str) -> Path:
    """Returns the folder that holds one set of libraries."""
    pins = Path(__file__).with_name(f"{name}.txt")
    digest = hashlib.sha256(pins.read_bytes()).hexdigest()[:8]

    def install(target: Path) -> None:
        uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--system-certs"]
        options = [f"--python={sys.executable}", f"--target={target}", f"--requirements={pins}"]
        subprocess.run([*uv, *options], stdin=subprocess.DEVNULL, check=True)

    return cached(f"libraries-{name}-{sys.implementation.cache_tag}-{digest}", install)


@contextmanager
def sandbox(name: str) -> Iterator[Sandbox]:
    """Opens a sandbox in which one set of libraries can reach only a loopback provider."""
    libraries = folder(name)
    with FakeModels() as provider, Sandbox() as box:
        box.provider = provider
        box.env |= {"PYTHONPATH": str(libraries), **provider.environment()}
        yield box
