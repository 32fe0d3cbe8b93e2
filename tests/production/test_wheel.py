"""The wheel, installed with its declared dependencies alone, far from the checkout."""

import subprocess
import sys
from pathlib import Path

import agent_spend

ROOT = Path(__file__).parents[2]


def test_the_installed_wheel_works(service, tmp_path):
    scripts = tmp_path / "venv/bin"
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", scripts.parent], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run(
        [*pip, "--python", scripts / "python", "install", "--no-compile", wheel], check=True
    )

    source = """
        with agent_spend.send("acme") as send:
            send.report(Usage(model="claude-haiku-4-5", input_tokens=10**6))
        assert agent_spend.AgentSpendInstrumentor().is_instrumented_by_opentelemetry
        print(os.path.dirname(agent_spend.__file__))
    """
    output = service.run_quietly(source, launcher=["opentelemetry-instrument"], PATH=str(scripts))
    package = Path(output.strip())
    assert package.is_relative_to(tmp_path)
    assert service.costs == [1]

    def files(folder):
        found = (path for path in folder.rglob("*.*") if path.suffix != ".pyc")
        return {path.relative_to(folder) for path in found}

    assert Path("py.typed") in files(package)
    assert files(package) == files(ROOT / "src/agent_spend")
    version = service.box.run([scripts / "agent-spend", "--version"])
    assert agent_spend.__version__ in version.stdout
