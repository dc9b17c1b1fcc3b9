"""Sends a run's metrics to metrics.jsonl, and to the trackers that --report_to names.

A tracker that fails is dropped with a warning, since metrics.jsonl holds the same data.
"""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from adaptgrit.config.flags import flatten
from adaptgrit.config.settings import TrainConfig
from adaptgrit.runs.folder import WANDB_ID_FILE
from adaptgrit.runs.history import append_metrics
from adaptgrit.utils.errors import summarise
from adaptgrit.utils.files import writing_file

logger = logging.getLogger(__name__)


class _TensorBoard:
    def __init__(self, folder: Path, config: TrainConfig, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides the old events of the steps that a resumed run repeats.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_step + 1 if resumed_step else 0)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _WandB:
    def __init__(self, folder: Path, config: TrainConfig, resumed_step: int) -> None:
        import wandb

        if not (resumed_step and (folder / WANDB_ID_FILE).exists()):
            with writing_file(folder / WANDB_ID_FILE) as path:
                path.write_text(uuid.uuid4().hex[:12])
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "adaptgrit"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            id=(folder / WANDB_ID_FILE).read_text(),
            resume="allow" if resumed_step else None,
            dir=folder,
            config=flatten(config),
            settings=wandb.Settings(console="off"),
        )
        # Plot against a "step" metric, since wandb's built-in step can only increase and a resumed run repeats steps.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step} | values)

    def close(self) -> None:
        self._run.finish()


_TRACKER_CLASSES = {"tensorboard": _TensorBoard, "wandb": _WandB}


class MetricsLog:
    """Every rank has one, and only that of the main rank writes."""

    def __init__(self, folder: Path, config: TrainConfig, is_main: bool) -> None:
        self._folder, self._config, self._is_main = folder, config, is_main
        self._trackers: dict[str, Any] = {}

    @contextmanager
    def tracking(self, resumed_step: int) -> Iterator[None]:
        """Also send the lines that are recorded within the block to the trackers of --report_to."""
        try:
            for name, tracker_class in _TRACKER_CLASSES.items():
                if self._is_main and name in self._config.run.report_to:
                    with self._dropping_on_failure(name):
                        self._trackers[name] = tracker_class(self._folder, self._config, resumed_step)
            yield
        finally:
            for name in list(self._trackers):
                with self._dropping_on_failure(name):
                    self._trackers.pop(name).close()

    def record(self, line: dict[str, Any]) -> None:
        """Append a line to metrics.jsonl. Trackers get its keys prefixed by "train/" or "eval/"."""
        if not self._is_main:
            return
        append_metrics(self._folder, line)
        values = {
            f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}": value
            for key, value in line.items()
            if key != "step" and value is not None
        }
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_failure(name):
                tracker.log(line["step"], values)

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except ImportError:
            logger.warning("%s is not installed, so the run goes on without it. `pip install %s` adds it.", name, name)
        except Exception as error:
            self._trackers.pop(name, None)
            logger.warning("%s failed (%s), so the run goes on without it.", name, summarise(error))
