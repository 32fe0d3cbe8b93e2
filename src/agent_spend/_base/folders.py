"""Finds a user's files, and tells which have changed."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

_MTIME_SLACK_NS = 2 * 10**9
"""Some file systems round a file's time down by this much."""


def home_folder(env: Mapping[str, str]) -> Path:
    """Return the home folder of a process that has this environment."""
    return Path(env.get("HOME") or env.get("USERPROFILE") or os.path.expanduser("~"))  # noqa: PTH111


def modified_ns(path: Path | str) -> int:
    """Return when a file or a folder was last written, or zero if it is out of reach."""
    try:
        return os.stat(path).st_mtime_ns  # noqa: PTH116
    except (OSError, ValueError):
        return 0


def has_changed(path: Path | str, since_ns: int) -> bool:
    """Return whether a file or a folder may have been written since then."""
    return modified_ns(path) >= since_ns - _MTIME_SLACK_NS


def walk(
    top: str, is_wanted: Callable[[str], bool], on_error: Callable[[OSError], object] = bool
) -> Iterator[str]:
    """Yield the wanted files under `top`, which may also be a single file or be missing.

    Symbolic links are followed, but no folder is listed twice, and none that contains `top`.
    """
    folders, links, listed = [top], list[str](), set[str]()
    while folders or links:
        if not folders:  # links come last, so that a file keeps its real path where it has one here
            real = os.path.realpath(links[-1])
            inside = (real + os.sep).startswith
            is_known = any(inside(it + os.sep) for it in {os.path.realpath(top), *listed})
            contains_top = (os.path.realpath(top) + os.sep).startswith(real.rstrip(os.sep) + os.sep)
            link = links.pop()
            if is_known or contains_top:
                continue
            listed.add(real)
            folders.append(link)
        try:
            with os.scandir(path := folders.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif entry.is_symlink() and os.path.isdir(entry.path):  # noqa: PTH112
                        links.append(entry.path)
                    elif is_wanted(entry.path) and os.path.isfile(entry.path):  # noqa: PTH113
                        yield entry.path
        except (NotADirectoryError, FileNotFoundError):
            if is_wanted(path):
                yield path
        except OSError as error:
            on_error(error)
