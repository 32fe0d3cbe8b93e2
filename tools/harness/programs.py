"""Pinned programs from Debian and conda-forge, unpacked into the cache. Nothing needs root."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from harness.toolchain import Missing, cached

ACTIONLINT = "1.7.12"
DOCKER_COMPOSE = "5.5.1"
VICTORIAMETRICS = "1.112.0"
# Debian 12's VictoriaMetrics has no OTLP receiver. Debian 13's runs on both.
_DEBIAN_RELEASE = "trixie"
_DEBIAN_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg"


def actionlint() -> Path:
    return _from_conda_forge("actionlint", ACTIONLINT)


def docker_compose() -> Path:
    return _from_conda_forge("docker-compose", DOCKER_COMPOSE)


def victoriametrics(program: str) -> Path:
    """`victoria-metrics`, `vmalert` or `vmalert-tool`."""
    return _from_debian("victoria-metrics", VICTORIAMETRICS) / "usr/bin" / program


def conda_forge(folder: Path, package: str, *options: str) -> None:
    """Installs a package into `env` in the folder."""
    channel = ["--override-channels", "--channel=conda-forge"]
    create = ["create", "--yes", "--quiet", f"--prefix={folder / 'env'}", *channel]
    run_tool(folder, "micromamba", *create, *options, package)


def _from_conda_forge(name: str, version: str) -> Path:
    folder = cached(f"{name}-{version}", lambda empty: conda_forge(empty, f"{name}={version}"))
    return folder / "env/bin" / name


def _from_debian(name: str, version: str) -> Path:
    """From this machine's own mirror, with package lists that the system never sees."""

    def install(folder: Path) -> None:
        work = folder / "apt"
        (work / "lists/partial").mkdir(parents=True)
        mirrors = run_tool(work, "apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian")
        if not mirrors:
            raise Missing(f"{name} comes from Debian, and apt knows no mirror: run apt-get update")
        source = f"deb [signed-by={_DEBIAN_KEYS}] {mirrors.split()[0]} {_DEBIAN_RELEASE} main\n"
        (work / "sources.list").write_text(source)
        settings = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": os.devnull,
            "Dir::State::Lists": work / "lists",
            "Dir::Cache": work / "cache",
            "Acquire::Languages": "none",
        }
        apt = ["apt-get", *(f"-o{key}={value}" for key, value in settings.items())]
        run_tool(work, *apt, "update", "--error-on=any")
        run_tool(work, *apt, "download", f"{name}={version}+*")
        (package,) = work.glob("*.deb")
        run_tool(work, "dpkg-deb", "--extract", str(package), str(folder))
        shutil.rmtree(work)

    return cached(f"{name}-{version}", install)


def run_tool(folder: Path, program: str, *args: str) -> str:
    if not shutil.which(program):
        raise Missing(f"{program} is not on PATH, and the tests install a pinned program with it")
    done = subprocess.run(
        [program, *args], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{program} {' '.join(args)} failed:\n{done.stderr or done.stdout}")
    return done.stdout
