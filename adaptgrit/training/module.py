"""One optimizer step, and one evaluation, for any set of objectives."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from adaptgrit.adapters.layers import Adapters
from adaptgrit.backends.cuda import allowing_tf32
from adaptgrit.backends.devices import peak_memory_bytes
from adaptgrit.dataset.batching.schedule import Batch, StepBatch
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.distributed.world import World
from adaptgrit.model.grit import GritModel
from adaptgrit.objectives.base import Evaluation, Objective
from adaptgrit.objectives.registry import OBJECTIVES
from adaptgrit.objectives.runner import TrainRunner, ValidationRunner
from adaptgrit.progress import Track, untracked
from adaptgrit.training.balancing import GradientBalancer
from adaptgrit.training.loss_scale import LossScaler
from adaptgrit.training.memory import MemoryManager
from adaptgrit.training.optimizer import FlatAdamW

Result = TypeVar("Result")

# A plan for embedding has no room for logits, so conversations run in small micro-batches.
_MAX_CHAT_TOKENS = 512


@dataclass(frozen=True)
class StepMetrics:
    """A step's figures from before its update. `loss` and `grad_norm` are from before balancing and clipping."""

    loss: float
    # These two are by the objective's name.
    losses: dict[str, float]
    grad_ratios: dict[str, float]
    grad_norm: float
    learning_rate: float

    def to_json(self) -> dict[str, Any]:
        """Return them as metrics.jsonl stores them, with null for the objectives that the run lacks."""
        return {
            "loss": self.loss,
            **{kind.loss_name: self.losses.get(kind.name) for kind in OBJECTIVES},
            "grad_norm": self.grad_norm,
            **{kind.ratio_name: self.grad_ratios.get(kind.name) for kind in OBJECTIVES if kind.ratio_name},
            "learning_rate": self.learning_rate,
        }


@dataclass(frozen=True)
class TrainModule:
    """The model and all that updates it. It knows nothing of time, data order or files, which are the `Trainer`'s."""

    model: GritModel
    adapters: Adapters
    objectives: Mapping[str, Objective]
    optimizer: FlatAdamW
    balancer: GradientBalancer
    scaler: LossScaler
    memory: MemoryManager
    world: World
    # Seeds dropout and NEFTune. None if the run has neither.
    noise_seed: int | None
    allows_tf32: bool

    def train_step(self, batch: StepBatch, learning_rate: float) -> StepMetrics:
        """Update the adapters once. If memory runs out, the step is done again with smaller micro-batches."""
        return self.memory.retrying(partial(self._step, batch, learning_rate), f"step {batch.step}")

    def _step(self, batch: StepBatch, learning_rate: float) -> StepMetrics:
        first_scale = self.scaler.scale
        while True:
            on_device = self.compute_gradients(batch)
            norms = {"before": self.optimizer.gradient_norm()}
            ratios = self.balancer.balance()
            norms["balanced"] = self.optimizer.gradient_norm() if ratios else norms["before"]
            losses, grad_ratios, read_norms = _read_back(on_device, ratios, norms)
            grad_norm, balanced_norm = read_norms.values()
            loss = sum(self.objectives[name].weight * each for name, each in losses.items())
            # After an fp16 overflow the step is repeated rather than skipped, so no example is lost to the scale.
            if not self.scaler.lower_after_overflow(batch.step, loss, grad_norm):
                break
        # The last chance for any rank to abort or retry the step. No weight may change before it.
        self.world.sync_or_abort()
        if math.isfinite(grad_norm):
            self.optimizer.update(learning_rate, balanced_norm)
        else:
            # Lowering the loss scale did not help, so restore it. Left low, it would let small gradients underflow.
            self.scaler.scale = first_scale
        self.scaler.grow_if_due(batch.step)
        return StepMetrics(loss, losses, grad_ratios, grad_norm, learning_rate)

    def compute_gradients(self, batch: StepBatch) -> dict[str, torch.Tensor]:
        """Accumulate every objective's gradient over the global batch. Return the losses, by objective."""
        for gradients in (self.optimizer.gradients, *self.balancer.parts.values()):
            gradients.zero_()
        local_losses = {}
        with torch.enable_grad(), self.adapters.dropout(), allowing_tf32(self.allows_tf32):
            # The order decides how the sum rounds, so a resumed run depends on it.
            for name in reversed(list(batch.batches)):
                with self.balancer.separating(self.objectives[name].balanced_with), self.memory.running(name):
                    local_losses[name] = self._backward(self.objectives[name], batch.step, batch.batches[name])
        # Each loss is already normalised over the global batch, so ranks sum and never average.
        for gradients in (self.optimizer.gradients, *self.balancer.parts.values()):
            self.world.sum_(gradients)
            if self.scaler.scale != 1:
                gradients.div_(self.scaler.scale)
        losses = self.world.sum_(torch.stack([local_losses[name].double() for name in batch.batches]))
        return dict(zip(batch.batches, losses, strict=True))

    def _backward(self, objective: Objective, step: int, batch: Batch) -> torch.Tensor:
        plan, scale = self.memory.plans[objective.name], self.scaler.scale * objective.weight
        seed = None if self.noise_seed is None else (self.noise_seed, step, objective.stored_name())
        return objective.backward(
            TrainRunner(self.model, self.world, plan, self.adapters.parameters, scale, seed), batch
        )

    def evaluate(self, corpus: Corpus, track: Track) -> list[Evaluation]:
        """Score held-out rows on each objective, with smaller micro-batches if memory runs out."""

        def evaluate_on(name: str) -> Evaluation:
            max_tokens, running = self.memory.plans[name].max_tokens, partial(self.memory.running, name)
            runner = ValidationRunner(self.model, self.world, max_tokens, running, track)
            return self.objectives[name].evaluate(runner, corpus)

        return self.memory.retrying(lambda: [*map(evaluate_on, self.objectives)], "evaluation")

    def run_chats(self, work: Callable[[ValidationRunner], Result], sequences: list[Tokens]) -> Result:
        """Give `work` a runner for a few conversations, whatever the run trains, under its last objective's plan."""
        name = list(self.objectives)[-1]
        running = partial(self.memory.running, name)

        def attempt() -> Result:
            planned = max(plan.max_tokens for plan in self.memory.plans.values())
            max_tokens = max(min(planned, _MAX_CHAT_TOKENS), *map(len, sequences))
            return work(ValidationRunner(self.model, self.world, max_tokens, running, untracked))

        return self.memory.retrying(attempt, "evaluation")

    @property
    def peak_memory_bytes(self) -> int:
        """The most device memory in use so far, with the paged optimizer state that torch does not count."""
        return peak_memory_bytes(self.model.device) + self.optimizer.paged_bytes


def _read_back(*groups: Mapping[str, torch.Tensor]) -> list[dict[str, float]]:
    """Return the values of fp64 scalars. This is the one point of a step at which the host waits for the device."""
    values = iter(torch.stack([scalar for group in groups for scalar in group.values()]).cpu().tolist())
    return [{name: next(values) for name in group} for group in groups]
