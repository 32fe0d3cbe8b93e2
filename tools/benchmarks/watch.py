"""Measures how fast `agent-spend watch` reads a long history, beside ccusage.

The real Claude Code makes one session of 40 requests against a loopback provider. The history is
copies of its transcript under new ids, with the tools' output lengthened to reach the wanted size.
"""

import argparse
import json
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from harness.otlp import OtlpSink
from harness.sandbox import Argv, Sandbox
from harness.toolchain import npm_package

CCUSAGE = "20.0.24"
TURNS, TOOLS = 4, 9
SOURCE_LINE = "    total = sum(item.price * item.count for item in order.items)\\n"
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
ANY_ID = re.compile(rf'({UUID.pattern}|(?<=")(?:msg|req)_[\w-]+(?="))')
TOOL_OUTPUT = re.compile(r'("(?:content|stdout)":")(?=step)')
IDLE_SECONDS = 60
ONCE = ["agent-spend", "watch", "--once"]
REPORT = ["agent-spend", "report", "--json"]


class Transcript(NamedTuple):
    path: str
    text: str
    usd: float

    def lengthened(self, size: int) -> "Transcript":
        outputs = len(TOOL_OUTPUT.findall(self.text))
        padding = SOURCE_LINE * ((size - len(self.text)) // outputs // len(SOURCE_LINE))
        return self._replace(text=TOOL_OUTPUT.sub(lambda found: found[0] + padding, self.text))

    def copies(self, *, one_session: bool = False) -> Iterator[tuple[str, bytes]]:
        """Yields paths and contents. The ids of requests have the form of Anthropic's own."""
        session, parts = Path(self.path).stem, ANY_ID.split(self.text)
        while True:
            new = {old: _like(old) for old in parts[1::2]} | (
                {session: session} if one_session else {}
            )
            text = "".join(new.get(part, part) if at % 2 else part for at, part in enumerate(parts))
            yield self.path.replace(session, new[session]), text.encode()


def _like(old: str) -> str:
    return str(uuid.uuid4()) if UUID.fullmatch(old) else f"{old[:4]}01{uuid.uuid4().hex[:22]}"


def record() -> Transcript:
    command = ["claude", "-p", f"script: {'tool ' * TOOLS}say", "--allowedTools=Bash"]
    with Sandbox("claude") as box:
        for turn in range(TURNS):
            box.run([*command, *["--continue"] * bool(turn)]).check_returncode()
        (path,) = box.home.glob(".claude/projects/*/*.jsonl")
        usd = box.provider.billed_usd()
        return Transcript(str(path.relative_to(box.home)), path.read_text(), usd)


def write(home: Path, copies: Iterator[tuple[str, bytes]], count: int) -> float:
    """Adds copies to their files, and returns the megabytes written."""
    written = 0
    for _ in range(count):
        name, data = next(copies)
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        with (home / name).open("ab") as file:
            written += file.write(data)
    return written / 1e6


def seconds(box: Sandbox, *commands: Argv, **env: str) -> float:
    began = time.monotonic()
    for command in commands:
        box.run(command, **env).check_returncode()
    return time.monotonic() - began


def history(transcript: Transcript, files: int) -> None:
    packages = npm_package("ccusage", CCUSAGE).parent
    ccusage = [packages / ".bin/ccusage", "daily", "--offline", "--json"]
    with Sandbox() as box:
        megabytes = write(box.home, transcript.copies(), files)
        peer = median(seconds(box, ccusage) for _ in range(5))
        print(f"{files:,} transcripts, {megabytes:,.0f} MB. ccusage {CCUSAGE} takes {peer:.2f} s.")
        ledgers = [{"AGENT_SPEND_LEDGER": str(box.home / f"{it}.sqlite3")} for it in range(3)]
        first, env = median(seconds(box, ONCE, REPORT, **it) for it in ledgers), ledgers[0]
        print(f"The first watch --once and report: {first:.2f} s, {first / peer:.1f}x")
        again = median(seconds(box, ONCE, REPORT, **env) for _ in range(5))
        print(f"The next, with nothing new: {again:.2f} s, {again / peer:.1f}x")
        total = json.loads(box.run(REPORT, **env).stdout)["total"]["cost_usd"]
        print(f"Recorded ${total:,.4f} of a bill of ${files * transcript.usd:,.4f}", flush=True)

        with OtlpSink() as sink:
            watcher = psutil.Process(box.popen(["agent-spend", "watch"], **sink.env() | env).pid)
            time.sleep(10)
            watcher.cpu_percent()
            time.sleep(IDLE_SECONDS)
            memory = sum(it.memory_info().rss for it in (watcher, *watcher.children())) / 1e6
            print(f"An idle watcher: {watcher.cpu_percent():.1f}% of a core, {memory:.0f} MB")


def one_file(transcript: Transcript, count: int) -> None:
    with Sandbox() as box:
        copies = transcript.copies(one_session=True)
        megabytes = write(box.home, copies, count)
        first = seconds(box, ONCE)
        write(box.home, copies, 1)
        again = seconds(box, ONCE)
        total = json.loads(box.run(REPORT).stdout)["total"]["cost_usd"]
        print(
            f"One file of {megabytes:,.0f} MB: {first:.2f} s at first, and {again:.2f} s after"
            f" {TURNS} new turns. Recorded ${total:,.4f} of ${(count + 1) * transcript.usd:,.4f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--files", type=int, default=1000)
    options = parser.parse_args()
    transcript = record().lengthened(options.megabytes * 10**6 // options.files)
    history(transcript, options.files)
    one_file(transcript, options.files)
