"""Writes and deletes the files that `setup` manages."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


class SetupError(Exception):
    """A step cannot be done. The message says why."""


def replace(path: Path, data: bytes) -> bool:
    """Write a file in one step, through any link to it. Return whether it changed.

    A file keeps its permissions. A new one is for its owner alone, since it may hold a secret.
    """
    path = path.resolve()
    if path.exists():
        if path.read_bytes() == data:
            return False
        path.open("ab").close()  # a file that is read-only is not to be replaced
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        new = Path(folder, path.name)
        new.touch(0o600)
        new.write_bytes(data)
        if path.exists():
            shutil.copymode(path, new)
        new.replace(path)
    return True


def delete(path: Path, top: Path) -> bool:
    """Delete a file, and the folders below `top` that it leaves empty. Return whether it did."""
    if not path.exists():
        return False
    path.unlink()
    with suppress(OSError):
        for folder in path.relative_to(top).parents[:-1]:
            (top / folder).rmdir()
    return True
