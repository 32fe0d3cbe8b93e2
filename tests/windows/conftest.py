import shutil

import pytest

from harness.wine import Windows, windows_path
from tests.run.runner import FILE_PLUGIN, PLUGINS


@pytest.fixture(scope="package")
def _wine():
    with Windows() as started:
        started.env["PYTHONPATH"] += f";{windows_path(PLUGINS)};{windows_path(FILE_PLUGIN)}"
        started.env["NOTES"] = windows_path(started.cwd / "notes")
        yield started


@pytest.fixture
def windows(_wine):
    """The tests share one Wine, which is slow to start. Each finds its folders empty."""
    shutil.rmtree(_wine.profile / "AppData/Local/agent-spend", ignore_errors=True)
    for folder in _wine.cwd, _wine.bin:
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return _wine
