"""The study's data sets, each with rows to train on, validation rows to tune on, and test rows to report on."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from adaptgrit.config.files import PRESETS
from benchmarks.harness import read_rows

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Task:
    """`flags` are those of every run on the task. Each entry of `train` is one source."""

    train: list[Rows]
    held_out: dict[str, Rows]
    flags: dict[str, Any] = field(default_factory=dict)


@cache
def read_task(name: str, data: Path) -> Task:
    return {"quickstart": _quickstart, "banking77": _banking77, "pubmedqa": _pubmedqa, "xquad": _xquad}[name](data)


def _quickstart(_: Path) -> Task:
    pairs, chats, held_out = (
        read_rows(PRESETS / "quickstart" / f"{n}.jsonl") for n in ("pairs", "chats", "heldout_pairs")
    )
    return Task([pairs, chats], {"test": held_out}, {"config": "quickstart", "eval_data": []})


def _banking77(data: Path) -> Task:
    """Validation takes every fourteenth row. All rows share the 77 intents, so no split could keep passages apart."""
    train, validation = split_rows(read_rows(data / "banking77" / "train.jsonl"), 14)
    return Task([train], {"validation": validation, "test": read_rows(data / "banking77" / "test.jsonl")})


def _pubmedqa(data: Path) -> Task:
    """The test rows are the BEIR folder's 500 questions, each with its own abstract. None is set aside to tune on."""
    folder = data / "pubmedqa" / "beir"
    queries, abstracts = (
        {row["_id"]: row["text"] for row in read_rows(folder / f"{n}.jsonl")} for n in ("queries", "corpus")
    )
    judgements = [line.split("\t") for line in (folder / "qrels" / "test.tsv").read_text().splitlines()[1:]]
    test = [{"query": queries[query], "pos": [abstracts[abstract]]} for query, abstract, _ in judgements]
    return Task([read_rows(data / "pubmedqa" / "train.jsonl")], {"test": test})


def _xquad(data: Path) -> Task:
    """XQuAD's pairs with Taskmaster's dialogues. Validation takes every fourth passage and every fifteenth dialogue."""
    pairs = read_rows(data / "xquad" / "train.jsonl")
    held = sorted({row["pos"][0] for row in pairs})[::4]
    chats, validation_chats = split_rows(read_rows(data / "taskmaster" / "train.jsonl"), 15)
    held_out = {
        "validation": [row for row in pairs if row["pos"][0] in held] + validation_chats,
        "test": [row for name in ("xquad", "taskmaster") for row in read_rows(data / name / "test.jsonl")],
    }
    flags = {"batch_size": 16, "generative_batch_size": 4, "passage_max_len": 64, "max_steps": 20, "warmup_steps": 3}
    return Task([[row for row in pairs if row["pos"][0] not in held], chats], held_out, flags)


def split_rows(rows: Rows, every: int) -> tuple[Rows, Rows]:
    return [row for number, row in enumerate(rows) if number % every], rows[::every]
