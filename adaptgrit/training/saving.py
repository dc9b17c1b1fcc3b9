"""Saves a run. The checkpoint comes first, and no failure in what follows it can cost the run."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adaptgrit.backends.allocator import trim_allocators
from adaptgrit.errors import RunError, summarise
from adaptgrit.export.peft_adapter import write_peft_adapter
from adaptgrit.model.outputs import compute_adapter_outputs, recompute_outputs
from adaptgrit.reporting.page import write_report
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.folder import ADAPTER_FOLDER
from adaptgrit.runs.history import prune
from adaptgrit.runs.metrics import sync_metrics
from adaptgrit.training.run import Run

logger = logging.getLogger(__name__)


class Diverged(RunError):
    """The model is no longer finite, and must not be saved."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. Earlier checkpoints are intact.\nLower --learning_rate, or use --dtype bf16 or fp32."
        )


class Saver:
    """Every rank holds the adapters and their optimizer whole, so rank 0 writes alone and gathers nothing."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # False while the newest gradient is not finite. Such a model may be saved, but replaces nothing.
        self.may_replace = True
        self._saved_at = time.monotonic()
        self._attempted_step = run.saved_step
        self._exported_step: int | None = None
        self._spared: set[Path] = set()

    def is_time_to_save(self, step_seconds: float) -> bool:
        """Whether another step of this length would leave more than --save_minutes of training unsaved."""
        if not (minutes := self._run.config.run.save_minutes):
            return False
        # Rank 0's clock decides, since under sharding all ranks take part in a save.
        return self._run.world.gather(time.monotonic() - self._saved_at + step_seconds >= 60 * minutes)[0]

    def save(self, is_timed: bool = False) -> None:
        """Write the present step's checkpoint unless it has one, then prune, export the adapter and report."""
        run = self._run
        if run.state.step == run.saved_step:
            return
        self._attempted_step = run.state.step
        self._write_checkpoint(is_timed)
        run.saved_step = run.state.step
        if run.world.is_main:
            if self.may_replace:
                with _only_warning("Old checkpoints could not be removed"):
                    self._prune()
                with _only_warning(f"Step {run.state.step} is saved, but {ADAPTER_FOLDER}/ could not be written"):
                    self._export_adapter()
            self._report()
        self._saved_at = time.monotonic()

    def rescue(self) -> None:
        """After an error, try to save the last finished step.

        One of several ranks cannot, since the others have left the step at different points.
        """
        run = self._run
        if run.world.size == 1 and run.state.step != self._attempted_step and not run.optimizer.is_updating:
            with _only_warning(f"Step {run.state.step} could not be saved"):
                self.save()
                logger.info("Step %d is saved.", run.state.step)

    def finish(self) -> None:
        """Save the last step, and bring the adapter and the report up to it, also in a run that resumed at its end."""
        run = self._run
        self.save()
        if not self.may_replace:
            raise Diverged(
                f"the last gradient was not finite, so step {run.state.step}, though saved, may have diverged"
            )
        if not run.world.is_main:
            return
        self._report()
        try:
            self._export_adapter()
        except Exception as error:
            raise RunError(
                f"{run.folder / ADAPTER_FOLDER} could not be written ({summarise(error)}). "
                f"Step {run.state.step} is saved, and can be merged.\n"
                "Mend the cause, and the same command with --resume writes the adapter."
            ) from error

    def _write_checkpoint(self, is_timed: bool) -> None:
        run = self._run
        trim_allocators()
        outputs = recompute_outputs(run.model, run.probes)
        if not run.world.is_main:
            return
        adapter_outputs = compute_adapter_outputs(run.adapters.factors, run.principal, run.config.adapter.scale)
        probes = dataclasses.replace(run.probes, trained=outputs, adapters=adapter_outputs)
        state = dataclasses.replace(run.state, fit=run.memory.fit, is_timed=is_timed)
        checkpoint = Checkpoint(
            run.manifest, state, run.adapters.factors, run.principal, probes, run.adapters.added_rows
        )
        optimizer = run.optimizer.state_tensors()
        if checkpoint.has_diverged or not all(tensor.isfinite().all() for tensor in optimizer.values()):
            raise Diverged(f"the model has diverged, so step {run.state.step} is not saved")
        sync_metrics(run.folder)
        checkpoint.write(run.folder, optimizer)

    def _prune(self) -> None:
        for folder, foreign in prune(self._run.folder, self._run.config.run.save_total_limit).items():
            if folder not in self._spared:
                logger.warning("%s is kept, since adaptgrit did not write %s.", folder, foreign)
                self._spared.add(folder)

    def _export_adapter(self) -> None:
        run = self._run
        if self._exported_step != run.state.step and not run.adapters.added_rows:
            target, tokenizer = run.folder / ADAPTER_FOLDER, run.job.base.tokenizer
            write_peft_adapter(target, run.manifest, run.adapters.factors, run.principal, tokenizer)
            self._exported_step = run.state.step

    def _report(self) -> None:
        run = self._run
        with _only_warning("The report could not be written"):
            write_report(run.folder, run.config, run.job.data, run.job.schedule.num_steps, run.memory.forecast_bytes)


@contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("%s (%s).", consequence, summarise(error))
