"""The models and the splits of the public data. Validation rows come out of the training rows."""

from pathlib import Path

from benchmarks.harness import read_rows
from benchmarks.study.tasks import Rows, split_rows

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
SEEDS = (1, 2, 3)


def read_splits(data: Path, name: str, every: int) -> dict[str, Rows]:
    """Return the "train", "validation" and "test" rows of a data set, with one training row in `every` set aside."""
    train, validation = split_rows(read_rows(data / name / "train.jsonl"), every)
    return {"train": train, "validation": validation, "test": read_rows(data / name / "test.jsonl")}
