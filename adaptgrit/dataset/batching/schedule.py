"""Which examples each step takes: a pure function of the data, the settings, the seed and the step's number."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from adaptgrit.config.settings import OptimizerConfig
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import InputError


class Batch(Protocol):
    """One objective's examples for one step."""

    @property
    def sequences(self) -> list[Tokens]:
        """All that the model has to run."""

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of sequences of each kind, such as queries and passages. The loss's memory depends on them."""


class Sampler(ABC):
    """Chooses one objective's batches. `steps_per_epoch` is 0 if the data has no example for it."""

    steps_per_epoch: int

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """Return the batch of a step, counted from 1. It must not depend on which other steps were asked for."""

    def check(self) -> None:  # noqa: B027
        """Raise `InputError` if nothing could be learned from these batches."""


@dataclass(frozen=True)
class StepBatch:
    """The global batch of one step, by objective. It is the same for any memory and any number of processes."""

    step: int
    batches: Mapping[str, Batch]

    @property
    def num_tokens(self) -> int:
        return sum(len(tokens) for batch in self.batches.values() for tokens in batch.sequences)


class Schedule:
    """The steps of a run. An epoch lasts until the objective that needs the most steps has seen all its examples."""

    def __init__(self, samplers: Mapping[str, Sampler], config: OptimizerConfig) -> None:
        self.samplers = {name: sampler for name, sampler in samplers.items() if sampler.steps_per_epoch}
        if not self.samplers:
            raise InputError("--source_weights are so low that an epoch has no example.\nRaise them.")
        self.steps_per_epoch = max(sampler.steps_per_epoch for sampler in self.samplers.values())
        self.num_steps = config.max_steps or self._steps_of(config.num_train_epochs or 1)

    def batch(self, step: int) -> StepBatch:
        """Return the global batch of a step, counted from 1."""
        return StepBatch(step, {name: sampler.batch(step) for name, sampler in self.samplers.items()})

    def check(self) -> None:
        """Raise `InputError` if an objective could learn nothing from its batches."""
        for sampler in self.samplers.values():
            sampler.check()

    def is_due(self, step: int, every: int | None, each_epoch: bool) -> bool:
        """Whether `step` is a multiple of `every` or, with `each_epoch`, the last of an epoch."""
        return bool(every and step % every == 0) or (each_epoch and step % self.steps_per_epoch == 0)

    def num_due_from(self, first: int, every: int | None, each_epoch: bool) -> int:
        """Count the steps from `first` on that are due, with the run's last step, which always is."""

        def num_multiples(period: int) -> int:
            return (self.num_steps - 1) // period - (first - 1) // period

        periods = [period for period in (every, each_epoch and self.steps_per_epoch) if period]
        counted_twice = num_multiples(math.lcm(*periods)) if len(periods) == 2 else 0
        return 1 + sum(map(num_multiples, periods)) - counted_twice

    def _steps_of(self, num_epochs: float) -> int:
        if math.isinf(num_steps := self.steps_per_epoch * num_epochs):
            raise InputError(
                f"--num_train_epochs {num_epochs:g}, at {self.steps_per_epoch:,} steps each, is more steps than can be "
                "counted.\nLower it, or give --max_steps."
            )
        return max(1, math.ceil(round(num_steps, 6)))
