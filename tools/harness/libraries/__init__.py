"""The pinned model clients and agent frameworks, installed on demand into the cache.

They are too heavy for the project's own environment, and they need two releases of `openai`. So
each text file here becomes an environment. It has the product's dependencies but not the product,
which comes from the checkout. To change a pin, pass the file through `uv pip compile`.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.providers.models import FakeModels
from harness.sandbox import Sandbox
from harness.toolchain import cached

SETS = ("openai3", "openai2")

_ROOT = Path(__file__).resolve().parents[3]
_PROJECT = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]


def environment(name: str, *only: str) -> Path:
    """Return the virtual environment that holds one set of libraries, or `only` some of them."""
    pins = Path(__file__).with_name(f"{name}.txt")
    ours = [*_PROJECT["dependencies"], *_PROJECT["optional-dependencies"]["redis"]]
    digest = hashlib.sha256(f"{pins.read_text()}{ours}{sys.base_prefix}".encode()).hexdigest()
    wanted = ["-c" if only else "-r", str(pins), *only, *ours]

    def install(folder: Path) -> None:
        uv = [sys.executable, "-m", "uv", "--quiet", "--system-certs"]
        subprocess.run([*uv, "venv", "--relocatable", "-p", sys.executable, folder], check=True)
        subprocess.run([*uv, "pip", "install", "-p", folder, *wanted], check=True)

    return cached("-".join(("libraries", name, *only, digest[:8])), install)


@contextmanager
def sandbox(name: str, *only: str) -> Iterator[Sandbox]:
    """Open a sandbox whose `python` has one set of libraries, pointed at a loopback provider."""
    scripts = environment(name, *only) / "bin"
    with FakeModels() as provider, Sandbox() as box:
        box.provider = provider
        box.env |= provider.environment()
        box.env["PATH"] = f"{scripts}{os.pathsep}{box.env['PATH']}"
        paths = _ROOT / "src", _ROOT / "tools", _ROOT, _entry_point(box.home.parent / "site")
        box.env["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        yield box


def _entry_point(folder: Path) -> Path:
    """Write the package metadata by which `opentelemetry-instrument` finds the product."""
    (info := folder / "agent_spend-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {_PROJECT['name']}\nVersion: 0\n")
    target = _PROJECT["entry-points"]["opentelemetry_instrumentor"]["agent_spend"]
    (info / "entry_points.txt").write_text(
        f"[opentelemetry_instrumentor]\nagent_spend = {target}\n"
    )
    return folder
