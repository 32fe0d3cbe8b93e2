"""Keeps a fork apart from our late imports and our set-up on other threads.

A child inherits the lock of a module that another thread was importing, and hangs when it wants
that module. This holds no lock itself, since an import can wait for another thread's.
"""

import os
import time
from _thread import get_ident
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

WAIT_SECONDS = 5.0
"""The longest that a fork waits for one thing, and that anything waits for a fork."""
_POLL_SECONDS = 0.001

when_clear: list[Callable[[], None]] = []
"""Called before a fork, once no other thread is inside `between_forks`."""

_inside: list[int] = []
_forking: list[int] = []


@contextmanager
def between_forks() -> Iterator[None]:
    """Hold off forks during brief work that a child must not inherit half done."""
    me, deadline = get_ident(), time.monotonic() + WAIT_SECONDS
    nested = me in _inside
    _inside.append(me)  # before looking, as a fork does, so that one of the two sees the other
    while not nested and _has_others(_forking) and time.monotonic() < deadline:
        _inside.remove(me)
        time.sleep(_POLL_SECONDS)
        _inside.append(me)
    try:
        yield
    finally:
        _inside.remove(me)


def _has_others(threads: Iterable[int]) -> bool:
    return bool({*threads} - {get_ident()})


def before_fork() -> None:
    """Wait for the other threads. It may be registered more than once."""
    if get_ident() in _forking:
        return
    _forking.append(get_ident())
    deadline = time.monotonic() + WAIT_SECONDS
    while _has_others(_inside) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    for job in when_clear:
        job()


def _after_fork_in_parent() -> None:
    if get_ident() in _forking:  # else this module was loaded during the fork
        _forking.remove(get_ident())


def _after_fork_in_child() -> None:
    _forking.clear()
    _inside[:] = [thread for thread in _inside if thread == get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )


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
