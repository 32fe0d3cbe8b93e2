"""Imports names at their first use, and finds the version of an installed package."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from agent_spend._base.forks import between_forks


def lazy_names(package: dict[str, Any], modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a `__getattr__` for a package's globals. `modules` lists each module's names."""
    homes = {name: module for module, names in modules.items() for name in names.split()}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        with between_forks():
            module = import_module(f"agent_spend.{homes[name]}")
            package[name] = module if homes[name] == name else getattr(module, name)
        return package[name]

    return load


@between_forks()
def installed_version(distribution: str) -> str | None:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(distribution)
    except PackageNotFoundError:
        return None
