import shutil
from pathlib import Path

import pytest

from harness.toolchain import Missing
from stack import build


@pytest.fixture(params=["system", "pinned"])
def promtool(request):
    """Debian's is 2.42, the oldest that the rules support. Its ranges include both ends."""
    if request.param == "pinned":
        return build.program("promtool")
    if found := shutil.which("promtool"):
        return Path(found)
    raise Missing("promtool is not on PATH. To install it: apt-get install prometheus")
