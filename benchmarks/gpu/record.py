"""One card's results, in one JSON file, from which a later call knows what is left to run."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import LEAST_SECONDS, PART_SECONDS, PARTS, TESTS
from benchmarks.gpu.rows import Row

PASSED, FAILED, UNFINISHED, NOT_RUN = "passed", "failed", "unfinished", "not run"


def source_digest(root: Path) -> str:
    """Identify the code under test. A copied checkout may have no git, or changes that are not committed."""
    digest = hashlib.sha256()
    for path in sorted(
        path for folder in ("adaptgrit", "benchmarks", "tests") for path in root.glob(f"{folder}/**/*.py")
    ):
        digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:12]


@dataclass
class Record:
    path: Path
    machine: Row
    source: str
    # By name: its status, source, seconds and rows. A row that is kept from other code has its own source.
    parts: dict[str, dict[str, Any]]

    @classmethod
    def open(cls, machine: Row, toy: bool, source: str, folder: Path, fallback: Path) -> "Record":
        """Go on from this card's file in `folder`, or else from that in `fallback`. Only `folder` is written to."""
        title = f"{machine['card'] or 'cpu'} torch {machine['torch']}{' toy' if toy else ''}"
        name = re.sub(r"[^a-z0-9.]+", "-", title.lower()) + ".json"
        earlier = next((place / name for place in (folder, fallback) if (place / name).exists()), None)
        return cls(folder / name, machine, source, json.loads(earlier.read_bytes())["parts"] if earlier else {})

    def status(self, name: str) -> str:
        return self.parts[name]["status"] if name in self.parts else NOT_RUN

    def rows(self, name: str) -> list[Row]:
        return self.parts[name]["rows"] if name in self.parts else []

    def seconds(self, name: str) -> float:
        return self.parts[name]["seconds"] if name in self.parts else 0

    def is_stale(self, name: str) -> bool:
        return name in self.parts and self.parts[name]["source"] != self.source

    def is_due(self, name: str) -> bool:
        """GPU time is short, so what has passed stands, and what has failed waits until the code changes."""
        return self.status(name) in (NOT_RUN, UNFINISHED) or (self.status(name) == FAILED and self.is_stale(name))

    def seconds_needed(self, name: str) -> float:
        """The least time with which a part is worth starting. A measurement that is cut off has to start again."""
        if name in TESTS:
            return LEAST_SECONDS
        needed = PARTS[name]
        if self.status(name) == UNFINISHED and not self.is_stale(name):
            needed = max(needed, 1.5 * self.seconds(name))
        return min(needed, PART_SECONDS)

    def tests_done(self, name: str) -> list[Row]:
        """The rows of the tests that need not run again, by the same rule."""
        rows = [row for row in self.rows(name) if "test" in row]
        if not self.is_stale(name):
            return rows
        return [{"source": self.parts[name]["source"]} | row for row in rows if row.get("passed", True)]

    def update(self, name: str, status: str, seconds: float, rows: list[Row]) -> None:
        self.parts[name] = {"status": status, "source": self.source, "seconds": round(seconds), "rows": rows}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        staging = self.path.with_suffix(".partial")
        staging.write_text(json.dumps({"machine": self.machine, "parts": self.parts}, indent=2) + "\n")
        staging.replace(self.path)
