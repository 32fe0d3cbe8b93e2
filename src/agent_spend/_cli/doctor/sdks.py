"""Checks which runtimes and model libraries are installed, and whether our hooks fit them."""

import os
import shutil
import sys
from collections.abc import Iterator
from importlib import import_module

from agent_spend._base.forks import installed_version
from agent_spend._cli.doctor import Finding, ok, problem, warning
from agent_spend._contract.runtime import Library, Runtime, Sdk
from agent_spend._sources.hooks import DISABLE, disabled_names, is_disabled, locate
from agent_spend._sources.registry import runtimes


def check() -> Iterator[Finding]:
    """Yield the findings for every runtime. No CLI is started."""
    any_installed, unknown = False, disabled_names()
    for runtime in runtimes():
        unknown -= {runtime.name, *(sdk.distribution for sdk in runtime.sdks)}
        if found := list(_installed(runtime)):
            any_installed = True
            yield from found
            doubled = runtime.settings(os.environ).own_telemetry() if runtime.settings else ()
            yield from (warning(runtime.name, *it) for it in doubled)
        else:
            names = [sdk.distribution for sdk in runtime.sdks]
            names = ["model library"] if runtime.libraries else names
            names += [f"`{command}` on PATH" for command in runtime.commands[:1]]
            yield Finding("absent", runtime.name, f"no {' and no '.join(names) or 'SDK'}")
    if not any_installed:
        yield warning(
            "runtimes",
            f"no agent SDK is installed in {sys.prefix}, and no agent CLI is on PATH",
            "Install agent-spend where your program runs, and run this there. An adapter of your"
            " own, or a CLI in a container, needs neither.",
        )
    if unknown:
        yield warning(
            "runtimes",
            f"{DISABLE} has {', '.join(sorted(unknown))}, which turns nothing off",
            "Give the name of a runtime, as listed above, or of a framework's package.",
        )
    disabled = os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "")
    if {"agent_spend", "*"} & {name.strip() for name in disabled.split(",")}:
        yield problem(
            "runtimes",
            "opentelemetry-instrument is told not to load agent-spend",
            "Take agent_spend, or *, out of OTEL_PYTHON_DISABLED_INSTRUMENTATIONS.",
        )


def _installed(runtime: Runtime) -> Iterator[Finding]:
    own = [Library(sdk.distribution, (sdk.distribution,)) for sdk in runtime.sdks]
    for library in runtime.libraries or own:
        if version := installed_version(library.distribution):
            yield _library(runtime, library, f"{library.distribution} {version}")
    if command := next(filter(shutil.which, runtime.commands), None):
        yield ok(runtime.name, f"`{command}` is on PATH; `agent-spend run` meters it")


def _library(runtime: Runtime, library: Library, release: str) -> Finding:
    if library.gap is not None:
        text = f"{release} is not metered: {library.gap}"
        return warning(runtime.name, text, "If your program calls it, use agent_spend.wrap.")
    for sdk in runtime.sdks:
        if sdk.distribution in library.sdks and (version := installed_version(sdk.distribution)):
            name = release
            if sdk.distribution != library.distribution:
                name += f", which uses {sdk.distribution} {version},"
            if found := _why_not_metered(runtime.name, sdk, name):
                return found
    return ok(runtime.name, f"{release} is metered")


def _why_not_metered(runtime: str, sdk: Sdk, release: str) -> Finding | None:
    """Return why an installed SDK is not metered, if it is not."""
    if is_disabled(runtime, sdk.distribution):
        remedy = "Take it out of that setting, unless something else meters it."
        return warning(runtime, f"{release} is turned off by {DISABLE}", remedy)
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
    return None
