"""Recorded runs of the real CLIs and SDKs, each beside what its provider billed."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

RECORDINGS = Path(__file__).resolve().parents[2] / "tests/recordings"


@dataclass(frozen=True)
class Case:
    """One folder of recordings."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def meta(self) -> dict[str, Any]:
        """case.json: what happened, and each invocation's arguments, files and bill."""
        meta: dict[str, Any] = self.json("case.json")
        return meta

    def json(self, file: str) -> Any:
        """The value in a .json file."""
        return json.loads((self.path / file).read_bytes())

    def lines(self, file: str) -> list[Any]:
        """The messages in a .jsonl file, parsed afresh."""
        return [json.loads(line) for line in (self.path / file).read_bytes().splitlines()]

    def __str__(self) -> str:
        return self.name


def case(runtime: str, name: str) -> Case:
    return Case(RECORDINGS / runtime / name)


def cases(runtime: str) -> list[Case]:
    """All of a runtime's cases, by name. With pytest: ``parametrize("case", ..., ids=str)``."""
    return [Case(path) for path in sorted((RECORDINGS / runtime).iterdir()) if path.is_dir()]
