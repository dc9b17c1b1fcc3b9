"""Runs one trial through the public functions. Results are kept, so a study goes on where it stopped."""

import json
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

import adaptgrit
from adaptgrit.utils.files import locking, writing_file
from benchmarks.harness import isolated
from benchmarks.study.scoring import PerExample, load_encoder, score_bm25, score_encoder, score_replies
from benchmarks.study.tasks import Rows, Task, read_task

_ENCODER_STEPS, _ENCODER_BATCH_SIZE = 300, 32


@dataclass(frozen=True)
class Trial:
    """A model, what is done to it, and the rows that score it.

    A trained model is scored as a run on the validation rows, and as a merged folder in stock sentence-transformers on
    the test rows. `mining` has the arguments of a `mine` that the training pairs go through first.
    """

    task: str
    split: Literal["validation", "test"]
    kind: Literal["trained", "bm25", "encoder", "tuned encoder"]
    model: str = ""
    flags: dict[str, Any] = field(default_factory=dict)
    mining: dict[str, Any] = field(default_factory=dict)
    # None leaves it to OMP_NUM_THREADS or the machine.
    threads: int | None = None

    @property
    def name(self) -> str:
        settings = self.flags | {f"mine_{key}": value for key, value in self.mining.items()}
        settings |= {"threads": self.threads} if self.threads else {}
        words = [f"{key}={Path(str(value)).name}" for key, value in sorted(settings.items())]
        return f"{self.task}-{self.split}/{','.join(filter(None, [self.kind, Path(self.model).name, *words]))}"


@dataclass(frozen=True)
class Study:
    """Several processes may share one `folder`. Each takes the trials that no other has taken."""

    data: Path
    folder: Path

    def result(self, trial: Trial) -> dict[str, Any] | None:
        """Return a finished trial's `scores` by example, and the `seconds` and `threads` of its training."""
        path = self.folder / f"{trial.name}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def run_if_free(self, trial: Trial) -> None:
        """Run a trial in a process of its own, unless it is finished or another process has it."""
        with ExitStack() as stack:
            try:
                stack.enter_context(locking(self.folder / f"{trial.name}.lock", "taken"))
            except adaptgrit.InputError:
                return
            if not self.result(trial):
                isolated(self.run, trial)

    def run(self, trial: Trial) -> None:
        if trial.threads:
            torch.set_num_threads(trial.threads)
        task, scratch = read_task(trial.task, self.data), self.folder / trial.name
        scratch.mkdir(parents=True, exist_ok=True)
        score, seconds = _prepare(trial, task, scratch)
        result = {"scores": score(task.held_out[trial.split]), "seconds": seconds, "threads": torch.get_num_threads()}
        with writing_file(self.folder / f"{trial.name}.json") as staging:
            staging.write_text(json.dumps(result))
        shutil.rmtree(scratch)


def _prepare(trial: Trial, task: Task, scratch: Path) -> tuple[Callable[[Rows], PerExample], float | None]:
    """Do any training. Return the function that scores the model, and the seconds that `train` took."""
    if trial.kind == "bm25":
        return score_bm25, None
    if trial.kind == "trained":
        run, seconds = _train(trial, task, scratch)
        return partial(_score_run, run, trial), seconds
    encoder = load_encoder(trial.model)
    if trial.kind == "tuned encoder":
        _tune_encoder(encoder, task.train[0], scratch, **trial.flags)
    return partial(score_encoder, encoder), None


def _train(trial: Trial, task: Task, scratch: Path) -> tuple[Path, float | None]:
    """Return the run's folder, and how long `train` took unless it was resumed."""
    sources: list[Any] = [*task.train]
    if trial.mining:
        if not (mined := scratch / "mined.jsonl").exists():
            adaptgrit.mine(train_data=[sources[0]], output=mined, **trial.mining)
        sources[0] = mined
    run, started = scratch / "run", time.monotonic()
    is_resumed = run.exists()
    flags = {"dtype": "fp32"} | task.flags | trial.flags | {"model": trial.model, "save_minutes": 5}
    adaptgrit.train(**flags, train_data=sources, output_dir=run, resume=True)
    return run, None if is_resumed else time.monotonic() - started


def _score_run(run: Path, trial: Trial, rows: Rows) -> PerExample:
    mode, scores = trial.flags.get("mode"), {}
    model = run if trial.split == "validation" else Path(adaptgrit.merge(run, run.with_name("merged"), overwrite=True))
    if mode != "generative":
        scores |= score_encoder(adaptgrit.load(model, dtype="fp32") if model is run else load_encoder(model), rows)
    if mode != "embedding":
        scores |= score_replies(model, rows)
    return scores


def _tune_encoder(encoder: Any, rows: Rows, scratch: Path, learning_rate: float) -> None:
    """Fully fine-tune an encoder with sentence-transformers' own trainer, on batches without repeated texts."""
    from datasets import Dataset
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    arguments = SentenceTransformerTrainingArguments(
        str(scratch),
        max_steps=_ENCODER_STEPS,
        per_device_train_batch_size=_ENCODER_BATCH_SIZE,
        learning_rate=learning_rate,
        warmup_steps=_ENCODER_STEPS // 10,
        batch_sampler="no_duplicates",
        save_strategy="no",
        report_to="none",
    )
    pairs = Dataset.from_list([{"anchor": row["query"], "positive": row["pos"][0]} for row in rows])
    SentenceTransformerTrainer(encoder, arguments, pairs, loss=MultipleNegativesRankingLoss(encoder)).train()
