"""metrics.jsonl: a line per step, and a line per evaluation."""

import json
import math
from pathlib import Path
from typing import Any

from adaptgrit.atomic import writing_file

METRICS_FILE = "metrics.jsonl"


def append_metrics(run_folder: Path, line: dict[str, Any]) -> None:
    """A value that is not finite is written as null, since JSON has no NaN."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in line.items()
    }
    with (run_folder / METRICS_FILE).open("a") as file:
        file.write(json.dumps(finite) + "\n")


def trim_metrics(run_folder: Path, last_step: int) -> None:
    """Drop the lines of later steps, and a line that was cut short."""
    path = run_folder / METRICS_FILE
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    with writing_file(path) as trimmed:
        trimmed.write_text(
            "".join(line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= last_step)
        )
