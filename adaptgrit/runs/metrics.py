"""Reads and writes a run's metrics.jsonl, which has one line per training step and one per evaluation."""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any

from adaptgrit.atomic import writing_file

METRICS_FILE = "metrics.jsonl"


def append_metrics(run_folder: Path, line: dict[str, Any]) -> None:
    """Append a line to metrics.jsonl. A value that is not finite is written as null, since JSON has no NaN."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in line.items()
    }
    with (run_folder / METRICS_FILE).open("a") as file:
        file.write(json.dumps(finite) + "\n")


def sync_metrics(run_folder: Path) -> None:
    """Flush metrics.jsonl to disk. Call before a checkpoint, so a power cut cannot keep a step but lose its line."""
    with (run_folder / METRICS_FILE).open("a") as file:
        os.fsync(file.fileno())


def read_metrics(run_folder: Path) -> list[dict[str, Any]]:
    """Return the lines of metrics.jsonl, skipping any that was only partly written."""
    path, lines = run_folder / METRICS_FILE, []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            lines.append(json.loads(text))
    return lines


def read_scores(run_folder: Path) -> dict[int, dict[str, float]]:
    """Return the evaluation metrics by step, without their "eval_" prefix. Skip an evaluation that has a null."""
    found = {
        line["step"]: {key.removeprefix("eval_"): value for key, value in line.items() if key.startswith("eval_")}
        for line in read_metrics(run_folder)
    }
    return {step: scores for step, scores in found.items() if scores and None not in scores.values()}


def trim_metrics(run_folder: Path, last_step: int) -> None:
    """Remove the lines of the steps after `last_step`."""
    _rewrite(run_folder, [line for line in read_metrics(run_folder) if line["step"] <= last_step])


def retire_scores(run_folder: Path) -> None:
    """Rename the logged `eval_*` metrics to `earlier_eval_*`, so they are not compared with those of other rows.

    Call when the held-out rows change.
    """
    lines = [
        {f"earlier_{key}" if key.startswith("eval_") else key: value for key, value in line.items()}
        for line in read_metrics(run_folder)
    ]
    _rewrite(run_folder, lines)


def _rewrite(run_folder: Path, lines: list[dict[str, Any]]) -> None:
    with writing_file(run_folder / METRICS_FILE) as path:
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
