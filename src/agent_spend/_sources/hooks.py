"""Wraps functions. It puts a runtime's hooks into its SDK, all or none, and takes them out."""

import copy
import inspect
import os
import pkgutil
import re
from importlib import import_module
from typing import Any, SupportsIndex

import wrapt

from agent_spend._contract.runtime import Hook, Sdk

DISABLE = "AGENT_SPEND_DISABLE"


def _reduce(wrapper: Any, protocol: SupportsIndex) -> Any:
    function = wrapper.__wrapped__
    if inspect.isfunction(function):
        return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)
    return function.__reduce_ex__(protocol)


def _deepcopy(wrapper: Any, memo: dict[int, Any]) -> Any:
    if inspect.ismethod(method := wrapper.__wrapped__):
        return getattr(copy.deepcopy(method.__self__, memo), method.__name__)
    return wrapper


def _copy(wrapper: Any) -> Any:
    return wrapper


class _BoundWrapper(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    __reduce_ex__, __deepcopy__, __copy__ = _reduce, _deepcopy, _copy


class Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Wraps a function, and can be pickled and copied as that function could."""

    __reduce_ex__, __deepcopy__, __copy__ = _reduce, _deepcopy, _copy
    __bound_function_wrapper__ = _BoundWrapper


def disabled_names() -> set[str]:
    """Return the runtimes and the distributions whose hooks the user has turned off."""
    return set(re.findall(r"[\w.-]+", os.environ.get(DISABLE, "").lower().replace("_", "-")))


def is_disabled(runtime: str, distribution: str) -> bool:
    names = {name.lower().replace("_", "-") for name in (runtime, distribution)}
    return not names.isdisjoint(disabled_names())


def locate(hook: Hook) -> tuple[Any, str]:
    """Return the hooked function's owner and name, or raise `LookupError` if it is missing."""
    *path, name = hook.name.split(".")
    try:
        owner = import_module(hook.module)
        for part in path:
            owner = getattr(owner, part)
        getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise LookupError(f"{hook.module}.{hook.name}") from error
    return owner, name


class Patches:
    def __init__(self, sdk: Sdk) -> None:
        self._active = True
        self._applied: list[tuple[Any, str, Any]] = []
        for (owner, name), hook in [(locate(hook), hook) for hook in sdk.hooks()]:
            original = inspect.getattr_static(owner, name)
            patch = Wrapper(original, hook.wrapper, enabled=lambda: self._active)
            setattr(owner, name, patch)
            self._applied.append((owner, name, patch))

    def remove(self) -> None:
        """Remove the patches. One that another library has wrapped since is only switched off."""
        self._active = False
        for owner, name, patch in reversed(self._applied):
            if inspect.getattr_static(owner, name) is patch:
                setattr(owner, name, patch.__wrapped__)
