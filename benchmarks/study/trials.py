"""Trains and scores through the public functions, and keeps each result so that a study can be taken up again."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import adaptgrit
from adaptgrit.atomic import writing_file
from adaptgrit.backends.allocator import release_memory
from benchmarks.harness import read_rows

Scores = dict[str, float]
Rows = list[dict[str, Any]]
METRICS = ("ndcg@10", "loss_gen")


def read_splits(data: Path) -> dict[str, list[Rows]]:
    """Validation takes the questions of every fourth training passage, and every fifteenth chat."""
    pairs, chats = (read_rows(data / name / "train.jsonl") for name in ("xquad", "taskmaster"))
    held, held_chats = sorted({row["pos"][0] for row in pairs})[::4], chats[::15]
    return {
        "train": [
            [row for row in pairs if row["pos"][0] not in held],
            [row for row in chats if row not in held_chats],
        ],
        "validation": [[row for row in pairs if row["pos"][0] in held], held_chats],
        "test": [read_rows(data / name / "test.jsonl") for name in ("xquad", "taskmaster")],
    }


@dataclass(frozen=True)
class Trials:
    """`common` has the flags of every run."""

    folder: Path
    splits: dict[str, list[Rows]]
    common: dict[str, Any]

    def __post_init__(self) -> None:
        if self._kept("settings", lambda: self.common) != self.common:
            raise SystemExit(f"{self.folder} holds a study with other settings. Choose another --output_dir.")

    def untrained(self, split: str, **flags: Any) -> Scores:
        options = flags | {"passage_max_len": self.common["passage_max_len"]}
        return self._kept(f"{split}/base,{_name(flags)}", lambda: self._score(self.common["model"], split, **options))

    def trained(self, split: str, **flags: Any) -> Scores:
        return self._kept(f"{split}/{_name(flags)}", lambda: self._score(self._train(flags), split))

    def merged(self, split: str, base: str, **flags: Any) -> Scores:
        def merge_and_score() -> Scores:
            adaptgrit.merge(self._train(flags), merged := self.folder / "merged", base=base, overwrite=True)
            scores = self._score(merged, split)
            shutil.rmtree(merged)
            return scores

        return self._kept(f"{split}/merged on {base},{_name(flags)}", merge_and_score)

    def _train(self, flags: dict[str, Any]) -> Path:
        folder = self.folder / "runs" / _name(flags)
        if not (folder / f"checkpoint-{self.common['max_steps']}").exists():
            rows = self.splits["train"]
            adaptgrit.train(**self.common | flags, train_data=rows, output_dir=folder, resume=True)
        return folder

    def _score(self, model: str | Path, split: str, **flags: Any) -> Scores:
        scores = adaptgrit.eval(model, self.splits[split], dtype=self.common.get("dtype"), **flags)
        return {name: scores[name] for name in METRICS}

    def _kept(self, name: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if not (path := self.folder / f"{name}.json").exists():
            text = json.dumps(compute())
            release_memory()
            path.parent.mkdir(parents=True, exist_ok=True)
            with writing_file(path) as staging:
                staging.write_text(text)
        return json.loads(path.read_text())


def _name(flags: dict[str, Any]) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted(flags.items()))
