"""A run in progress: its model, its optimizer and its place in the schedule."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from adaptgrit.adapters.factors import Factors
from adaptgrit.adapters.layers import Adapters
from adaptgrit.config.settings import TrainConfig
from adaptgrit.distributed.world import World
from adaptgrit.model.grit import GritModel
from adaptgrit.model.outputs import ProbeRecord
from adaptgrit.reporting.trackers import Trackers
from adaptgrit.runs.checkpoint import TrainState
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.metrics import append_metrics
from adaptgrit.training.memory import MemoryManager
from adaptgrit.training.optimizer import FlatAdamW
from adaptgrit.training.setup.job import Job

INITIAL_FP16_SCALE = 2.0**12


@dataclass
class Run:
    job: Job
    folder: Path
    manifest: Manifest
    model: GritModel
    adapters: Adapters
    principal: dict[str, Factors]
    optimizer: FlatAdamW
    memory: MemoryManager
    state: TrainState
    world: World
    # The language loss's part of the gradient, where the two parts are balanced.
    language_gradients: torch.Tensor | None
    # As they were when the run started or resumed.
    probes: ProbeRecord
    saved_step: int = 0
    # The held-out scores so far, by step.
    scores: dict[int, dict[str, float]] = dataclasses.field(default_factory=dict)
    trackers: Trackers = dataclasses.field(default_factory=Trackers)

    @property
    def config(self) -> TrainConfig:
        return self.job.config

    def is_due(self, every: int | None, each_epoch: bool) -> bool:
        periods = [every, self.job.schedule.steps_per_epoch * each_epoch]
        return any(self.state.step % period == 0 for period in periods if period)

    def record(self, line: dict[str, Any]) -> None:
        if self.world.is_main:
            append_metrics(self.folder, line)
            self.trackers.log(line)
