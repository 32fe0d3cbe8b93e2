"""The README's first command."""

import re
import sys
from pathlib import Path

import pytest

from demo.__main__ import FRAMEWORK
from harness import libraries
from harness.otlp import OtlpSink
from harness.sandbox import Sandbox
from tests.exported import TOLERANCE

ROOT = Path(__file__).parent.parent


@pytest.mark.live
def test_the_demo_exports_the_bill_and_prints_what_the_readme_shows():
    cache = libraries.environment(*FRAMEWORK).parent  # nothing can be installed from a sandbox
    with OtlpSink() as sink, Sandbox() as box:
        box.env |= {"PYTHONPATH": str(ROOT), "AGENT_SPEND_CACHE": str(cache)}
        done = box.run([sys.executable, "-m", "demo"], **sink.env("grpc"))
    assert (done.returncode, done.stderr) == (0, "")
    _, table, _, _, framework, _ = re.split(r"\n\n|\n(?=Exported the traces)", done.stdout)
    run_bill = float(re.findall(r"billed \$(\S+)", framework)[0])
    *bills, whole = (float(re.findall(r"\$(\d\.\d{8})", row)[-1]) for row in table.splitlines()[1:])

    costs = [span.attributes["agent_spend.cost.usd"] for span in sink.sends]
    assert costs == pytest.approx([*bills, run_bill], abs=TOLERANCE)
    assert sink.total("agent_spend.cost") == pytest.approx(whole + run_bill, abs=TOLERANCE)
    flags = [span.attributes["agent_spend.unmetered"] for span in sink.sends]
    assert flags == [False, False, False, True, False, False, False]
    assert sink.sends[-2].attributes["agent_spend.stopped_by"] == "max_cost_usd=$0.02"
    assert "subagent researcher" in framework
    assert table in (ROOT / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("app", ["app", pytest.param("framework_app", marks=pytest.mark.live)])
def test_the_demos_programs_refuse_to_run_against_a_real_provider(app):
    python = sys.executable if app == "app" else libraries.environment(*FRAMEWORK) / "bin/python"
    with Sandbox() as box:
        done = box.run([python, ROOT / f"tools/demo/{app}.py"])
    assert done.returncode == 1
    assert "dev.py demo" in done.stderr
