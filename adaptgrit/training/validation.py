"""Evaluates the held-out rows and the built-in chats during a run, and keeps their scores."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adaptgrit.config.settings import RunConfig
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.objectives.contrastive import Contrastive
from adaptgrit.objectives.evaluator import NearestPassages
from adaptgrit.objectives.runner import ValidationRunner
from adaptgrit.retrieval.calibration import Calibration
from adaptgrit.retrieval.metrics import scores_by_source
from adaptgrit.runs.folder import read_samples, record_samples, write_held_out_rows
from adaptgrit.runs.history import num_evaluations_since_best, read_scores
from adaptgrit.scoring.scorers import scores_of
from adaptgrit.system.host_memory import trim_allocators
from adaptgrit.training.chat_check import ChatCheck
from adaptgrit.training.findings import derive_findings
from adaptgrit.training.samples import ReportSampler
from adaptgrit.training.step import TrainModule
from adaptgrit.training.task_score import TaskEvaluator
from adaptgrit.training.trackers import MetricsLog
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.progress import activity

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    """The held-out scores of the model at one step and, on the main rank, its samples and results by row."""

    scores: dict[str, float]
    samples: dict[str, Any] | None
    rows: list[dict[str, Any]]
    calibration: Calibration | None = None


@dataclass
class Validator:
    module: TrainModule
    held_out: Corpus
    # None without --match.
    task: TaskEvaluator | None
    options: RunConfig
    # None for a model that has no LM head, or whose template refuses the built-in chats.
    chat_check: ChatCheck | None
    sampler: ReportSampler
    folder: Path
    log: MetricsLog
    calibrate: Callable[[ValidationRunner, NearestPassages], Calibration | None]
    # The scores so far, by step.
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    # That of the last evaluation in this process, for its step's checkpoint.
    calibration: Calibration | None = None
    # How long this process's last evaluation took, or 0 before its first.
    last_seconds: float = 0.0
    # The part of that time which grows with the number of held-out rows.
    held_out_seconds: float = 0.0
    # The part of that which calibrating took.
    calibration_seconds: float = 0.0

    def validate(self, step: int) -> bool:
        """Evaluate the model and record its scores. Return whether they are the best so far."""
        # A resumed run has evaluated the step that it starts from, unless it was stopped in doing so.
        if step in self.scores:
            return False
        self.record(step, self.evaluate(calibrates=step > 0))
        return self._is_best(step)

    def _is_best(self, step: int) -> bool:
        return step in self.scores and num_evaluations_since_best(self.scores, self.options.criterion) == 0

    def is_finite(self, step: int) -> bool:
        return all(map(math.isfinite, self.scores[step].values()))

    def load_scores(self, untrained: Validation | None) -> None:
        """Read the run's scores so far. `untrained` has those of step 0, if a resumed run had to take them again."""
        world = self.module.world
        self.scores = dict(world.gather(list(read_scores(self.folder).items()) if world.is_main else None)[0])
        if untrained and 0 not in self.scores:
            self.record(0, untrained)

    def findings(self, step: int) -> dict[str, Any]:
        """Return what the evaluations say of the model at this step. Only the main rank keeps them."""
        return derive_findings(read_samples(self.folder) if self.module.world.is_main else {}, step, self.scores)

    def has_stalled(self, patience: int | None) -> bool:
        """Whether the last `patience` evaluations have brought no new best."""
        return bool(patience and num_evaluations_since_best(self.scores, self.options.criterion) >= patience)

    @activity("Evaluating")
    def evaluate(self, calibrates: bool = False) -> Validation:
        """Evaluate the model as it is, and record nothing. Calibrating runs the held-out passages a second time."""
        trim_allocators()
        world, start = self.module.world, time.perf_counter()
        evaluations = self.module.evaluate(self.held_out) if self.held_out.parts else []
        predictions = self.task.evaluate(self.module, self.sampler) if self.task else []
        nearest = next((each.nearest for each in evaluations if each.nearest), None)
        calibration, scored_at = None, time.perf_counter()
        if calibrates and nearest:
            calibration = self.module.run_as(Contrastive.name, lambda runner: self.calibrate(runner, nearest))
        end = time.perf_counter()
        self.held_out_seconds, self.calibration_seconds = end - start, end - scored_at
        found = scores_of(predictions) | {name: score for each in evaluations for name, score in each.scores.items()}
        # Ranks act on the scores, so all take those of rank 0.
        scores = world.gather({name: score.value for name, score in found.items()})[0]
        check = self.chat_check
        chat = self.module.run_chats(check.score, check.sequences) if check else {}
        samples, rows = None, []
        if world.is_main:
            with _without_samples_on_failure(), self.module.holding_factors():
                # One rank cannot generate from a sharded base.
                model = None if world.is_sharded else self.module.model
                samples = self.sampler.take(evaluations, model)
                chat = {name: value for name, value in chat.items() if math.isfinite(value)}
                if check and "loss" in chat:
                    samples["chat_loss"] = chat.pop("loss")
                    samples["chat"] = chat | {"replies": check.replies(model) if model else [], "run": check.settings}
                rows = self.sampler.rows(evaluations)
                if self.task:
                    samples["task"] = self.task.summarise(predictions)
                    for row, prediction in zip((row for row in rows if "loss" in row), predictions, strict=True):
                        row |= prediction
                if calibrates and nearest:
                    samples["calibration"] = calibration and calibration.summary()
                samples["by_source"] = scores_by_source(rows)
        self.last_seconds = time.perf_counter() - start
        return Validation(scores, samples, rows, calibration)

    def record(self, step: int, validation: Validation) -> None:
        """Log the scores. The samples and results by row are kept for the step that the run's folder stands for."""
        self.calibration = validation.calibration
        if scores := validation.scores:
            self.scores[step] = scores
            self.log.record({"step": step} | {f"eval_{name}": value for name, value in scores.items()})
            logger.info("Held out, at step %d: %s", step, "  ".join(f"{k} {value:.3f}" for k, value in scores.items()))
        keeps_best = bool(step and self.options.load_best_model_at_end)
        if keeps_best and not self._is_best(step):
            return
        if validation.samples:
            with _without_samples_on_failure():
                record_samples(self.folder, step, validation.samples | {"is_best": keeps_best})
        if validation.rows and step >= max(self.scores, default=0):
            try:
                write_held_out_rows(self.folder, step, validation.rows)
            except (InputError, OSError) as error:
                logger.warning("The results by row are not written: %s", str(error).splitlines()[0])


@contextmanager
def _without_samples_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("The report gets no samples or baseline of this step (%s).", summarise(error))
