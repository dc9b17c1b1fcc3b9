"""Saves a run. The checkpoint comes first, and no failure in what follows it can cost the run."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from adaptgrit.backends.allocator import trim_allocators
from adaptgrit.config.filenames import ADAPTER_FOLDER
from adaptgrit.config.settings import RunConfig
from adaptgrit.errors import RunError, summarise
from adaptgrit.export.peft.adapter import write_peft_adapter
from adaptgrit.model.outputs import compute_adapter_outputs, overflows, record_trained
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.history import prune
from adaptgrit.runs.metrics import sync_metrics
from adaptgrit.runs.state import TrainState
from adaptgrit.training.module import TrainModule

logger = logging.getLogger(__name__)


class Diverged(RunError):
    """The model is no longer finite, and must not be saved."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. Earlier checkpoints are intact.\nLower --learning_rate, or use --dtype bf16 or fp32."
        )


class Saver:
    """Writes checkpoints, the PEFT adapter and the report. Every rank holds the adapters whole, so rank 0 writes alone.

    `live` is a `Checkpoint` whose factors are the model's own parameters, so it always has the current weights. Each
    save writes a copy of it with that step's state and probe outputs.
    """

    def __init__(
        self,
        folder: Path,
        options: RunConfig,
        module: TrainModule,
        live: Checkpoint,
        tokenizer: PreTrainedTokenizerBase,
        write_report: Callable[[], None],
    ) -> None:
        self.folder, self.live, self._options, self._module = folder, live, options, module
        self._tokenizer, self._write_report, self._world = tokenizer, write_report, module.world
        # False while the newest gradient is not finite. Such a model may be saved, but replaces nothing.
        self.is_healthy = True
        self._saved_step = self._attempted_step = live.state.step
        self._exported_step: int | None = None
        # The checkpoints that were not pruned for holding a user's file, and have been warned of.
        self._spared: set[Path] = set()
        self.start_clock()

    def start_clock(self) -> None:
        """Count --save_minutes from this moment."""
        self._saved_at = time.monotonic()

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
                "Mend the cause, and the same command with --resume writes the adapter."
            ) from error

    def _write_checkpoint(self, state: TrainState) -> None:
        live = self.live
        trim_allocators()
        probes = record_trained(self._module.model, live.probes)
        has_overflow = overflows(self._module.model, live.probes)
        if not self._world.is_main:
            return
        adapter_outputs = compute_adapter_outputs(live.factors, live.principal, live.adapters)
        probes = dataclasses.replace(probes, adapters=adapter_outputs)
        checkpoint = dataclasses.replace(live, state=state, probes=probes)
        optimizer = self._module.optimizer.state_tensors()
        if has_overflow or checkpoint.has_diverged or not all(tensor.isfinite().all() for tensor in optimizer.values()):
            raise Diverged(f"the model has diverged, so step {state.step} is not saved")
        sync_metrics(self.folder)
        checkpoint.write(self.folder, optimizer)

    def _prune(self) -> None:
        for folder, foreign in prune(self.folder, self._options.save_total_limit).items():
            if folder not in self._spared:
                logger.warning("%s is kept, since adaptgrit did not write %s.", folder, foreign)
                self._spared.add(folder)

    def _export_adapter(self, step: int) -> None:
        if self._exported_step != step and self.live.manifest.has_peft_adapter:
            write_peft_adapter(self.folder / ADAPTER_FOLDER, self.live, self._tokenizer)
            self._exported_step = step

    def _report(self) -> None:
        with _only_warning("The report could not be written"):
            self._write_report()


@contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("%s (%s).", consequence, summarise(error))
