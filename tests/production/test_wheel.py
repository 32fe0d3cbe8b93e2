"""The package, installed with its declared dependencies alone, far from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import agent_spend

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def wheel(folder):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Commits the checkout as it is, less what Git ignores, to a repository of its own."""
    git = ["git", f"--git-dir={folder}/.git", f"--work-tree={ROOT}"]
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    env = {"PATH": str(Path(shutil.which("git")).parent), "HOME": str(folder)}
    subprocess.run(["git", "init", "-q", folder], check=True, env=env)
    subprocess.run([*git, "add", "--all"], check=True, env=env, cwd=ROOT)
    subprocess.run([*git, *author, "commit", "-qm", "test"], check=True, env=env, cwd=ROOT)
    return f"git+{folder.as_uri()}"


@pytest.mark.stack
@pytest.mark.parametrize("make", [wheel, git_url])
def test_the_installed_package_works(service, tmp_path, make):
    scripts, origin = tmp_path / "venv/bin", make(tmp_path / "origin")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", scripts.parent], check=True)
    subprocess.run(
        [*PIP, "--python", scripts / "python", "install", "--no-compile", origin], check=True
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

    def command(*args):
        done = service.box.run([scripts / "agent-spend", *args])
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    home = service.box.home
    assert agent_spend.__version__ in command("--version")
    assert "$1.00" in command()
    command("report", "--by", "model", "--html", home / "spend.html")
    assert "claude-haiku-4-5" in (home / "spend.html").read_text()
    (home / ".claude").mkdir(exist_ok=True)
    command("setup", "hooks")
    assert str(scripts) in (home / ".claude/settings.json").read_text()
