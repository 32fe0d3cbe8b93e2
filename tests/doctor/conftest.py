import os
import re
from typing import NamedTuple

import pytest

from tests.command import main


class Said(NamedTuple):
    status: int
    text: str

    def of(self, level, subject):
        """The findings of that level and subject, each with its remedy."""
        return "".join(re.findall(rf"^{level} +{subject} +(.*\n(?: +-> .*\n)?)", self.text, re.M))


@pytest.fixture
def doctor(sink, tmp_path, monkeypatch, capsys):
    """Runs the command with more variables. It always has an endpoint of the test's own."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(
            ("CLAUDE", "CODEX", "COPILOT", "XDG")
        ):
            monkeypatch.delenv(name)
    for name in ("home", "project", "bin"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def run(*options, **env):
        with monkeypatch.context() as patch:
            for name, value in ({"PATH": tmp_path / "bin"} | sink.env() | env).items():
                patch.setenv(name, str(value))
            assert os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]
            status = main(["doctor", *options])
        printed = capsys.readouterr()
        assert printed.err == ""
        assert "could not run" not in printed.out
        assert not re.search(r"^(problem|warning) .*\n(?! +-> )", printed.out, re.M)
        assert status == bool(re.search("^problem ", printed.out, re.M))
        return Said(status, printed.out)

    return run
