"""Lists the files under a folder."""

import os
from collections.abc import Callable, Iterator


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
