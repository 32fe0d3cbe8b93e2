"""Builds the servers from the Go modules pinned in go/, into the cache."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from harness.toolchain import Missing, cached

MODULES = Path(__file__).resolve().parent / "go"
ALERTMANAGER = "github.com/prometheus/alertmanager"

# Each program's module under MODULES, and its package.
PROGRAMS = {
    "collector": ("collector", "."),
    "prometheus": ("prometheus", "github.com/prometheus/prometheus/cmd/prometheus"),
    "promtool": ("prometheus", "github.com/prometheus/prometheus/cmd/promtool"),
    "alertmanager": ("alertmanager", f"{ALERTMANAGER}/cmd/alertmanager"),
    "jaeger": ("jaeger", "github.com/jaegertracing/jaeger/cmd/jaeger"),
}
# For a quicker build: no debug data, and none of Prometheus's cloud service discovery.
FLAGS = ["-trimpath", "-tags=remove_all_sd", "-gcflags=all=-dwarf=false", "-ldflags=-s -w"]


def program(name: str) -> Path:
    """The executable, which takes minutes to build the first time and after a pin changes."""
    module, package = PROGRAMS[name]
    sources = b"".join(path.read_bytes() for path in sorted((MODULES / module).iterdir()))

    def build(folder: Path) -> None:
        work = shutil.copytree(MODULES / module, folder / "module")
        if name == "alertmanager":
            _stub_web_ui(work)
        _go(work, "build", *FLAGS, "-o", str(folder / name), package)
        shutil.rmtree(work)

    return cached(f"{name}-{hashlib.sha256(sources).hexdigest()[:12]}", build) / name


def _stub_web_ui(work: Path) -> None:
    """Alertmanager embeds its built web pages, which its Go module leaves out."""
    source = json.loads(_go(work, "mod", "download", "-json", ALERTMANAGER))["Dir"]
    copy = shutil.copytree(source, work / "source")
    for folder, _, _ in os.walk(copy):
        Path(folder).chmod(0o755)  # Go keeps modules read-only
    (copy / "ui/app/dist").mkdir()
    (copy / "ui/app/dist/index.html").touch()
    _go(work, "mod", "edit", f"-replace={ALERTMANAGER}=./source")


def _go(folder: Path, *args: str) -> str:
    go = shutil.which("go")
    if not go:
        raise Missing("go is not on PATH. The servers need Go 1.26.8 or later: https://go.dev/dl")
    env = os.environ | {"CGO_ENABLED": "0", "GOWORK": "off"}
    command = ["nice", go, *args]  # other tests run beside the build
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"go {' '.join(args)} failed:\n{done.stderr or done.stdout}")
    return done.stdout
