"""Opens a page in Chromium, with a throwaway profile and no way to the network."""

import subprocess
from pathlib import Path

from harness import toolchain
from harness.sandbox import Sandbox

_OPTIONS = (
    "--headless",
    "--no-sandbox",  # it cannot start its own sandbox as root, or in a container
    "--disable-gpu",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
    "--enable-logging=stderr",
)


def open_page(page: Path, picture: Path, height: int = 1100) -> subprocess.CompletedProcess[str]:
    """Save a screenshot. The result's stdout is the page's DOM, and its stderr has the console."""
    with Sandbox() as box:
        output = "--dump-dom", f"--screenshot={picture}", f"--window-size=1000,{height}"
        done = box.run([toolchain.chromium(), *_OPTIONS, *output, page.as_uri()])
    done.check_returncode()
    return done
