import pytest

from harness.sandbox import Sandbox
from tests.run.file_plugin.notes_runtime import Notes
from tests.run.runner import FILE_PLUGIN, Runner


@pytest.fixture
def run():
    with Sandbox() as box:
        yield Runner(box)


@pytest.fixture
def notes(run):
    """Installs the runtime `notes`, and gives a function that opens one of its sessions."""
    run.box.env |= {"PYTHONPATH": str(FILE_PLUGIN), "NOTES": str(run.box.home / "notes")}
    return lambda name="s": Notes(run.box.env["NOTES"], name)
