"""Which runtimes are installed, and whether our hooks fit their SDKs. No CLI is started."""

import os
import shutil
import sys
from collections.abc import Iterator
from importlib import import_module

from agent_spend._base.versions import installed_version
from agent_spend._cli.doctor import own_telemetry
from agent_spend._cli.doctor.finding import Finding, ok, problem, warning
from agent_spend._contract.runtime import Runtime, Sdk
from agent_spend._sources.hooks import locate
from agent_spend._sources.registry import runtimes


def check() -> Iterator[Finding]:
    any_installed = False
    for runtime in runtimes():
        if found := list(_installed(runtime)):
            any_installed = True
            yield from found
            yield from own_telemetry.check(runtime.name)
        else:
            names = [sdk.distribution for sdk in runtime.sdks]
            names += [f"`{command}` on PATH" for command in runtime.commands[:1]]
            yield Finding("absent", runtime.name, f"no {' and no '.join(names) or 'SDK'}")
    if not any_installed:
        yield warning(
            "runtimes",
            f"no agent SDK is installed in {sys.prefix}, and no agent CLI is on PATH",
            "Install agent-spend where your program runs, and run this there. An adapter of your"
            " own, or a CLI in a container, needs neither.",
        )
    disabled = os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "")
    if {"agent_spend", "*"} & {name.strip() for name in disabled.split(",")}:
        yield problem(
            "runtimes",
            "opentelemetry-instrument is told not to load agent-spend",
            "Take agent_spend, or *, out of OTEL_PYTHON_DISABLED_INSTRUMENTATIONS.",
        )


def _installed(runtime: Runtime) -> Iterator[Finding]:
    for sdk in runtime.sdks:
        if version := installed_version(sdk.distribution):
            yield _fit(runtime.name, sdk, f"{sdk.distribution} {version}")
    if command := next(filter(shutil.which, runtime.commands), None):
        yield ok(runtime.name, f"`{command}` is on PATH; `agent-spend run` meters it")


def _fit(runtime: str, sdk: Sdk, release: str) -> Finding:
    try:
        import_module(sdk.module)
    except Exception as error:
        text = f"{release} cannot be imported: {type(error).__name__}: {error}"
        return problem(runtime, text, f"Install it again: pip install -U {sdk.distribution}")
    try:
        for hook in sdk.hooks():
            locate(hook)
    except LookupError as missing:
        return problem(
            runtime,
            f"{release} has no {missing}, so its sends are not metered",
            f"Upgrade agent-spend and {sdk.distribution}, or go back to a version of the SDK that"
            f" docs/runtimes/{runtime}.md lists.",
        )
    return ok(runtime, f"{release}: the hooks fit")
