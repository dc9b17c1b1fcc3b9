"""The training loop. It decides when to step, log, evaluate and save, and leaves how to its collaborators."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from adaptgrit.config.settings import OptimizerConfig, RunConfig
from adaptgrit.dataset.batching.schedule import Schedule
from adaptgrit.errors import Interrupted
from adaptgrit.planning.flops import ModelFlops
from adaptgrit.reporting.metrics_log import MetricsLog
from adaptgrit.results import TrainResult
from adaptgrit.runs.history import best_checkpoint
from adaptgrit.runs.state import TrainState
from adaptgrit.training.module import TrainModule
from adaptgrit.training.rates import learning_rate
from adaptgrit.training.saving import Diverged, Saver
from adaptgrit.training.validation import Validator

logger = logging.getLogger(__name__)

# See `Reporter.show_step`.
ShowStep = Callable[[dict[str, Any], int, float], None]

_MAX_STEPS_NOT_FINITE = 5


@dataclass
class Trainer:
    module: TrainModule
    schedule: Schedule
    validator: Validator
    saver: Saver
    log: MetricsLog
    lr_config: OptimizerConfig
    options: RunConfig
    flops: ModelFlops
    # Of all the run's devices together. None if it is not known.
    peak_flops: float | None
    # The number of steps that are finished.
    step: int = 0

    def train(self, show_step: ShowStep) -> TrainResult:
        """Train to the last step. After a signal or an error, save the last finished step before raising."""
        with self.log.tracking(self.step):
            try:
                self._loop(show_step)
            except Interrupted:
                self.saver.save(self.state)
                if self.step:
                    logger.info("Step %d is saved. The same command with --resume goes on from there.", self.step)
                raise
            except Diverged:
                raise
            except Exception:
                self.saver.save_after_error(self.state)
                raise
        return TrainResult(
            output_dir=self.saver.folder,
            num_steps=self.step,
            before=self.validator.scores.get(0, {}),
            after=self.validator.scores.get(self.step, {}),
            best_checkpoint=best_checkpoint(self.saver.folder) if self.module.world.is_main else None,
            findings=self.validator.findings(self.step),
        )

    def _loop(self, show_step: ShowStep) -> None:
        options, num_steps, num_not_finite = self.options, self.schedule.num_steps, 0
        self.saver.start_clock()
        self._evaluate_if_due()
        while self.step < num_steps:
            if self.validator.has_stalled(options.early_stopping_patience):
                logger.info("Stopping early: %d scorings have brought no new best.", options.early_stopping_patience)
                break
            line = self._take_step()
            num_not_finite = 0 if math.isfinite(line["grad_norm"]) else num_not_finite + 1
            self.saver.is_healthy = not num_not_finite
            self.log.record(line)
            num_evaluations = self.schedule.num_due_from(self.step, options.eval_steps, options.eval_each_epoch)
            show_step(line, num_steps, num_evaluations * self.validator.last_seconds)
            if num_not_finite == min(_MAX_STEPS_NOT_FINITE, num_steps):
                raise Diverged(f"the gradient has stopped being finite (step {self.step})")
            if num_not_finite:
                logger.warning("The gradient of step %d is not finite, so its update is skipped.", self.step)
            is_best = self._evaluate_if_due()
            is_due = is_best or self._is_due(options.save_steps, options.save_each_epoch)
            if self.saver.is_healthy and (is_due or self.saver.is_time_to_save(line["seconds"])):
                self.saver.save(self.state, is_timed=not is_due)
        self.saver.finish(self.state)

    def _take_step(self) -> dict[str, Any]:
        """Train one step, and return its line of metrics.jsonl."""
        start, batch = time.perf_counter(), self.schedule.batch(self.step + 1)
        data_seconds = time.perf_counter() - start
        metrics = self.module.train_step(batch, learning_rate(self.lr_config, batch.step, self.schedule.num_steps))
        self.step, seconds = batch.step, time.perf_counter() - start
        tasks = {name: objective.task for name, objective in self.module.objectives.items()}
        flops = sum(self.flops.necessary(tasks[name], each.sequences) for name, each in batch.batches.items())
        return {
            "step": self.step,
            **metrics.to_json(),
            "tokens": batch.num_tokens,
            "seconds": seconds,
            "data_seconds": data_seconds,
            "flops": round(flops),
            "mfu": flops / seconds / self.peak_flops if self.peak_flops else None,
            "peak_memory_bytes": self.module.peak_memory_bytes,
        }

    def _evaluate_if_due(self) -> bool:
        """Return whether this step has just been evaluated, and is the best so far."""
        is_due = self.step == 0 or self._is_due(self.options.eval_steps, self.options.eval_each_epoch)
        return is_due and self.validator.validate(self.step)

    def _is_due(self, every: int | None, each_epoch: bool) -> bool:
        return self.step == self.schedule.num_steps or self.schedule.is_due(self.step, every, each_epoch)

    @property
    def state(self) -> TrainState:
        module, initial_scores = self.module, self.validator.scores.get(0, {})
        return TrainState(self.step, module.memory.plans, module.scaler.scale, module.world.size, initial_scores)
