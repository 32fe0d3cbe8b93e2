"""The README's and the task pages' examples, run as they are written, and the manual's links."""

import json
import re
import sys
from pathlib import Path

import pytest

from harness.sandbox import Sandbox
from tests.slack import slack_server

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
TASKS = "alerts budgets chargeback dashboards fastapi hooks laptops report run watch"
# Installing, Docker and the FastAPI server have tests of their own.
OURS = re.compile(r"(\w+='[^']*' )?(export|agent-spend|opentelemetry-instrument python)\b")
APP = """
import anyio, claude_agent_sdk

async def main():
    async for _ in claude_agent_sdk.query(prompt="Hello"):
        pass

anyio.run(main)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    lines += re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.M)
    return [line for line in lines if OURS.match(line)]


def spent(box):
    return json.loads(box.run(["agent-spend", "report", "--json"]).stdout)["total"]["cost_usd"]


@pytest.mark.live
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in TASKS.split())])
def test_the_commands_work_and_record_the_bill(page, sink):
    with Sandbox("claude") as box, slack_server() as webhook:
        (box.cwd / "app.py").write_text(APP)
        for manager in "systemctl", "launchctl":
            stand_in = Path(box.env["PATH"].partition(":")[0], manager)
            stand_in.write_text("#!/bin/sh\n")
            stand_in.chmod(0o755)
        box.run(["claude", "-p", "An earlier session"]).check_returncode()
        script = "\n".join(["agent-spend watch --once", *commands(page)])
        script = re.sub(r"https://hooks\.slack\S+", webhook.url, script)
        endpoint = sink.env("grpc")["OTEL_EXPORTER_OTLP_ENDPOINT"]
        script = re.sub(r"(?<=OTLP_ENDPOINT=)\S+", endpoint, script)
        script = script.replace("agent-spend watch --label", "agent-spend watch --once --label")
        done = box.run(["bash", "-ec", script])
        assert commands(page)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        assert spent(box) == pytest.approx(box.provider.billed_usd(), abs=1e-6)


def test_the_python_example_of_a_budget_prints_what_it_says():
    (source,) = blocks("docs/budgets.md", "python")
    with Sandbox() as box:
        done = box.run([sys.executable, "-c", source])
    assert (done.stdout, done.stderr) == (source.rpartition("# ")[2], "")


@pytest.mark.live
def test_the_example_of_a_line_reader_records_the_bill(sink):
    (source,) = blocks("docs/run.md", "python")
    with Sandbox("claude") as box:
        box.run([sys.executable, "-c", source], **sink.env()).check_returncode()
        assert sink.total("agent_spend.cost") == pytest.approx(box.provider.billed_usd(), abs=1e-6)


@pytest.mark.slow
def test_the_example_of_a_price_file_prices_a_private_model():
    usage = "agent_spend.Usage(model='acme-coder', input_tokens=10**6, output_tokens=10**6)"
    source = f"import agent_spend\nwith agent_spend.send('acme') as send: send.report({usage})"
    with Sandbox() as box:
        (box.cwd / "prices.toml").write_text(*blocks("docs/prices.md", "toml"))
        done = box.run([sys.executable, "-c", source], AGENT_SPEND_PRICES="prices.toml")
        assert (done.stderr, spent(box)) == ("", 2.5)


@pytest.mark.slow
def test_the_example_of_session_files_is_watched():
    source = blocks("docs/adding-a-runtime.md", "python")[1]
    source += "from agent_spend.plugin import Runtime\nRUNTIME = Runtime('acme', files=files)"
    line = {"time": "2026-01-02T03:04:05Z", "id": "1", "cwd": "/", "cost": 0.25}
    with Sandbox() as box:
        (box.cwd / "acme_spend.py").write_text(source)
        (package := box.cwd / "acme_spend-1.dist-info").mkdir()
        (package / "METADATA").write_text("Name: acme-spend\nVersion: 1\n")
        entry = "[agent_spend.runtimes]\nacme = acme_spend:RUNTIME\n"
        (package / "entry_points.txt").write_text(entry)
        (box.home / ".acme").mkdir()
        lines = (json.dumps(line | {"type": kind}) + "\n" for kind in ("prompt", "reply", "done"))
        (box.home / ".acme/s.jsonl").write_text("".join(lines))
        done = box.run(["agent-spend", "watch", "--once"], PYTHONPATH=str(box.cwd))
        assert (done.stderr, spent(box)) == ("", 0.25)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            text = target.read_text() if anchor and target.exists() else ""
            headings = re.findall(r"^#+ (.*)", text.lower(), re.M)
            anchors = {re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
