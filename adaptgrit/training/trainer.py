"""The training loop, which decides when to step, log, evaluate and save, and the saving itself."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from adaptgrit.config.run_format import ADAPTER_FOLDER, CALIBRATION_FILE
from adaptgrit.config.settings import RunConfig, TrainConfig
from adaptgrit.dataset.samplers import Schedule
from adaptgrit.model.reference_outputs import compute_adapter_outputs, overflows, record_trained
from adaptgrit.planning.costs import ModelFlops
from adaptgrit.planning.duration import step_flops
from adaptgrit.retrieval.calibration import Calibration
from adaptgrit.runs.checkpoint import Checkpoint, TrainState, read_checkpoint, step_of
from adaptgrit.runs.history import best_checkpoint, prune, sync_metrics
from adaptgrit.runs.peft_adapter import write_peft_adapter
from adaptgrit.system.devices import backend_of
from adaptgrit.system.host_memory import trim_allocators
from adaptgrit.training.optimizer import learning_rate
from adaptgrit.training.step import TrainModule
from adaptgrit.training.trackers import MetricsLog
from adaptgrit.training.validation import Validator
from adaptgrit.utils.errors import Interrupted, RunError, summarise
from adaptgrit.utils.ownership import replace_in_folder
from adaptgrit.utils.progress import activity, report_step
from adaptgrit.utils.results import TrainResult

logger = logging.getLogger(__name__)


MAX_STEPS_NOT_FINITE = 5


@dataclass
class Trainer:
    """Runs the steps of `schedule` through `module`, and evaluates, logs and saves when that is due."""

    config: TrainConfig
    module: TrainModule
    schedule: Schedule
    validator: Validator
    saver: "Saver"
    log: MetricsLog
    flops: ModelFlops
    # The number of steps that are finished.
    step: int = 0

    def train(self) -> TrainResult:
        """Train to the last step. After a signal or an error, save the last finished step before raising."""
        with self.log.tracking(self.step):
            try:
                self._loop()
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
        best = best_checkpoint(self.saver.folder, self.config.run.criterion) if self.module.world.is_main else None
        return TrainResult(
            output_dir=self.saver.folder,
            num_steps=self.step,
            before=self.validator.scores.get(0, {}),
            after=self.validator.scores.get(self.step, {}),
            best_checkpoint=best,
            best=self.validator.scores.get(step_of(best), {}) if best else {},
            findings=self.validator.findings(self.step),
        )

    def _loop(self) -> None:
        options, num_steps, num_not_finite = self.config.run, self.schedule.num_steps, 0
        self.saver.start_clock()
        self._evaluate_if_due()
        while self.step < num_steps:
            if self.validator.has_stalled(options.early_stopping_patience):
                logger.info("Stopping early: no improvement in %d evaluations.", options.early_stopping_patience)
                break
            with activity(f"Training step {self.step + 1:,} of {num_steps:,}"):
                line = self._take_step()
            num_not_finite = 0 if math.isfinite(line["grad_norm"]) else num_not_finite + 1
            self.saver.is_healthy = not num_not_finite
            self.log.record(line)
            num_evaluations = self.schedule.num_due_from(self.step, options.eval_steps, options.eval_each_epoch)
            report_step(line, num_steps, num_evaluations * self.validator.last_seconds)
            if num_not_finite == min(MAX_STEPS_NOT_FINITE, num_steps):
                raise Diverged(f"the gradient has stopped being finite (step {self.step})")
            if num_not_finite:
                logger.warning("The gradient of step %d is not finite, so its update is skipped.", self.step)
            is_best = self._evaluate_if_due()
            is_due = is_best or self._is_due(options.save_steps, options.save_each_epoch)
            # A step whose update was skipped may have diverged, so it is saved only if the run may end with it.
            is_wanted = is_best and options.load_best_model_at_end and self.validator.is_finite(self.step)
            if is_wanted or (self.saver.is_healthy and (is_due or self.saver.is_time_to_save(line["seconds"]))):
                self.saver.save(self.state, is_timed=not is_due)
        self.saver.finish(self.state)

    def _take_step(self) -> dict[str, Any]:
        """Train one step, and return its line of metrics.jsonl."""
        start, batch = time.perf_counter(), self.schedule.batch(self.step + 1)
        data_seconds = time.perf_counter() - start
        metrics = self.module.train_step(
            batch, learning_rate(self.config.optimizer, batch.step, self.schedule.num_steps)
        )
        self.step, seconds = batch.step, time.perf_counter() - start
        model, world = self.module.model, self.module.world
        flops = sum(step_flops(self.flops, model, self.module.objectives, self.config.draws_noise, batch).values())
        peak_flops = backend_of(model.device).peak_flops(model.device, model.dtype)
        return {
            "step": self.step,
            **metrics.to_json(),
            "tokens": batch.num_tokens,
            "seconds": seconds,
            "data_seconds": data_seconds,
            "flops": round(flops),
            "mfu": flops / seconds / (peak_flops * world.size) if peak_flops else None,
            "peak_memory_bytes": self.module.peak_memory_bytes,
        }

    def _evaluate_if_due(self) -> bool:
        """Return whether this step has just been evaluated, and is the best so far."""
        is_due = self.step == 0 or self._is_due(self.config.run.eval_steps, self.config.run.eval_each_epoch)
        if not is_due:
            return False
        is_best = self.validator.validate(self.step)
        self.saver.attach(self.step, self.validator.calibration)
        return is_best

    def _is_due(self, every: int | None, each_epoch: bool) -> bool:
        return self.step == self.schedule.num_steps or self.schedule.is_due(self.step, every, each_epoch)

    @property
    def state(self) -> TrainState:
        module, scores = self.module, self.validator.scores
        state = TrainState(self.step, module.memory.plans, module.scaler.scale, module.world.size, scores.get(0, {}))
        return dataclasses.replace(state, scores=scores.get(self.step, {}))


class Diverged(RunError):
    """The model is no longer finite, and must not be saved."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. Earlier checkpoints are intact.\nLower --learning_rate, or use --dtype bf16 or fp32."
        )


class Saver:
    """Writes checkpoints, the PEFT adapter and the report. Every rank holds the adapters whole, so rank 0 writes alone.

    `live` is a `Checkpoint` whose factors are the model's own parameters, so it always has the current weights. Each
    save writes a copy of it with that step's state and reference outputs.
    """

    def __init__(
        self,
        folder: Path,
        options: RunConfig,
        module: TrainModule,
        live: Checkpoint,
        tokenizer: PreTrainedTokenizerBase,
        write_report: Callable[[int], None] | None,
    ) -> None:
        self.folder, self.live, self._options, self._module = folder, live, options, module
        self._tokenizer, self._write_report, self._world = tokenizer, write_report, module.world
        # False while the newest gradient is not finite. Such a model may be saved, but replaces nothing.
        self.is_healthy = True
        self._saved_step = self._attempted_step = live.state.step
        self._exported_step: int | None = None
        self._calibrations: dict[int, Calibration | None] = {}
        # The checkpoints that were not pruned for holding a user's file, and have been warned of.
        self._spared: set[Path] = set()
        self.start_clock()

    def start_clock(self) -> None:
        """Count --save_minutes from this moment."""
        self._saved_at = time.monotonic()

    def attach(self, step: int, calibration: Calibration | None) -> None:
        """Give the step's checkpoint its calibration. A run that was stopped while evaluating has saved it already."""
        self._calibrations = {step: calibration}
        if calibration and step == self._saved_step and self._world.is_main:
            replace_in_folder(self.folder / f"checkpoint-{step}", CALIBRATION_FILE, calibration.dumps())

    def is_time_to_save(self, step_seconds: float) -> bool:
        """Whether another step of this duration would leave more than --save_minutes of training unsaved."""
        if not (minutes := self._options.save_minutes):
            return False
        # Rank 0's clock decides, since under sharding all ranks take part in a save.
        return self._world.gather(time.monotonic() - self._saved_at + step_seconds >= 60 * minutes)[0]

    def save(self, state: TrainState, is_timed: bool = False) -> None:
        """Write the step's checkpoint unless it has one. Then prune, export the adapter and write the report."""
        if state.step == self._saved_step:
            return
        self._attempted_step = state.step
        self._write_checkpoint(dataclasses.replace(state, is_timed=is_timed))
        self._saved_step = state.step
        if self._world.is_main:
            if self.is_healthy:
                with _only_warning("Old checkpoints could not be removed"):
                    self._prune()
                with _only_warning(f"Step {state.step} is saved, but {ADAPTER_FOLDER}/ could not be written"):
                    self._export_adapter(state.step)
            self._report()
        self.start_clock()

    def save_after_error(self, state: TrainState) -> None:
        """Try to save the last finished step. One of several ranks cannot, since each left the step elsewhere."""
        if self._world.size == 1 and state.step != self._attempted_step and not self._module.optimizer.is_updating:
            with _only_warning(f"Step {state.step} could not be saved"):
                self.save(state)
                logger.info("Step %d is saved.", state.step)

    def finish(self, state: TrainState) -> None:
        """Save the last step, and write its adapter and report, even if a resumed run had no step left to take."""
        self.save(state)
        if not self.is_healthy:
            raise Diverged(f"the last gradient was not finite, so step {state.step}, though saved, may have diverged")
        if not self._world.is_main:
            return
        self._report()
        try:
            self._export_adapter(state.step)
        except Exception as error:
            raise RunError(
                f"{self.folder / ADAPTER_FOLDER} could not be written ({summarise(error)}). "
                f"Step {state.step} is saved, and can be merged.\n"
                "Fix the cause, and the same command with --resume writes the adapter."
            ) from error

    @activity("Saving a checkpoint")
    def _write_checkpoint(self, state: TrainState) -> None:
        live = self.live
        trim_allocators()
        reference_outputs = record_trained(self._module.model, live.reference_outputs)
        has_overflow = overflows(self._module.model, live.reference_outputs)
        if not self._world.is_main:
            return
        adapter_outputs = compute_adapter_outputs(live.factors, live.pissa_init, live.adapters)
        reference_outputs = dataclasses.replace(reference_outputs, adapters=adapter_outputs)
        checkpoint = dataclasses.replace(
            live, state=state, reference_outputs=reference_outputs, calibration=self._calibrations.get(state.step)
        )
        optimizer = self._module.optimizer.state_tensors()
        if has_overflow or checkpoint.has_diverged or not all(tensor.isfinite().all() for tensor in optimizer.values()):
            raise Diverged(f"the model has diverged, so step {state.step} is not saved")
        sync_metrics(self.folder)
        checkpoint.write(self.folder, optimizer)

    def _prune(self) -> None:
        for folder, foreign in prune(self.folder, self._options.save_total_limit, self._options.criterion).items():
            if folder not in self._spared:
                logger.warning("%s is kept, since adaptgrit did not write %s.", folder, foreign)
                self._spared.add(folder)

    def _export_adapter(self, step: int) -> None:
        """Write the PEFT adapter of this step or, under --load_best_model_at_end, of the best one."""
        best = best_checkpoint(self.folder, self._options.criterion) if self._options.load_best_model_at_end else None
        wanted = step_of(best) if best else step
        if self._exported_step != wanted and self.live.manifest.has_peft_adapter:
            checkpoint = read_checkpoint(best) if best and wanted != step else self.live
            write_peft_adapter(self.folder / ADAPTER_FOLDER, checkpoint, self._tokenizer)
            self._exported_step = wanted

    def _report(self) -> None:
        if self._write_report:
            with _only_warning("The report could not be written"):
                self._write_report(self._module.memory.forecast_bytes)


@contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("%s (%s).", consequence, summarise(error))
