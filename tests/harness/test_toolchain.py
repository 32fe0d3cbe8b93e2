import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import toolchain


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_CACHE", str(tmp_path))


def test_concurrent_callers_install_once():
    installs, together = [], threading.Barrier(8)

    def ask(_):
        together.wait()
        return toolchain.cached("tool", installs.append)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(ask, range(8))) == {toolchain.cache_dir() / "tool"}
    assert len(installs) == 1


def test_an_interrupted_install_is_redone_from_nothing():
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        toolchain.cached("tool", interrupted)
    folder = toolchain.cached("tool", lambda folder: (folder / "whole").touch())
    assert [file.name for file in folder.iterdir()] == ["whole"]


@pytest.mark.parametrize(
    ("tool", "needs"), [(toolchain.opencode, "npm"), (toolchain.redis_server, "redis-server")]
)
def test_a_missing_prerequisite_is_named(tool, needs, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(toolchain.Missing, match=f"apt-get install {needs}"):
        tool()
