"""Turns the SDK hooks on and off."""

import threading
from functools import partial

import wrapt
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from agent_spend._base.forks import between_forks, installed_version
from agent_spend._base.guard import guarded, warn_once
from agent_spend._contract.runtime import Runtime, Sdk
from agent_spend._engine import lifecycle, sigterm
from agent_spend._export import telemetry
from agent_spend._pricing import price_file
from agent_spend._sources.hooks import Patches, is_disabled
from agent_spend._sources.recovery import recover_in_background
from agent_spend._sources.registry import runtimes

_RECOVER_AFTER_SECONDS = 1.0  # the program's own start comes first

_lock = threading.RLock()
_patches: dict[tuple[str, str], Patches | None] | None = None
"""By runtime and module. It is None while the program is not instrumented."""


@between_forks()
def instrument(
    *, tracer_provider: TracerProvider | None = None, meter_provider: MeterProvider | None = None
) -> None:
    """Meter every supported SDK, model client and framework that the program imports.

    Telemetry goes to the given providers, else to the global ones. A second call changes only the
    providers that it names.
    """
    global _patches
    if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
        raise TypeError(f"tracer_provider must be a TracerProvider, not {tracer_provider!r}")
    if meter_provider is not None and not hasattr(meter_provider, "get_meter"):
        raise TypeError(f"meter_provider must be a MeterProvider, not {meter_provider!r}")
    with _lock:
        if tracer_provider or meter_provider:
            telemetry.use(tracer_provider, meter_provider)
        lifecycle.watch_sigterm()
        price_file.configured()  # so that an error in it shows at start-up
        if _patches is not None:
            return
        _patches = {}
    guarded(recover_in_background)(_RECOVER_AFTER_SECONDS)
    for runtime in runtimes():
        for sdk in runtime.sdks:
            if not is_disabled(runtime.name, sdk.distribution):
                wrapt.register_post_import_hook(partial(_patch, runtime, sdk), sdk.module)


def is_instrumented() -> bool:
    return _patches is not None


def uninstrument() -> None:
    """Take the SDK hooks out, and go back to the global providers."""
    global _patches
    with _lock:
        applied, _patches = _patches or {}, None
        for patches in applied.values():
            if patches is not None:
                patches.remove()
        telemetry.reset()
        sigterm.unwatch()


@guarded
@between_forks()
def _patch(runtime: Runtime, sdk: Sdk, _module: object) -> None:
    key = runtime.name, sdk.module
    with _lock:
        if _patches is None or key in _patches:
            return
        _patches[key] = None
        try:
            _patches[key] = Patches(sdk)
        except (LookupError, ImportError) as missing:
            # Without the distribution, this is some other package of the same name.
            if (version := installed_version(sdk.distribution)) is not None:
                message = "%s is not metered: %s %s has no %s; try a newer agent-spend"
                name = sdk.distribution if len(runtime.sdks) > 1 else runtime.name
                warn_once(
                    ("hooks", sdk.distribution), message, name, sdk.distribution, version, missing
                )
