"""One optimizer step for any set of objectives, with the balancing of their gradients and fp16's loss scale.

AdamW divides by the size of the summed gradient, so the objective with the larger norm would take the whole step.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch

from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.samplers import StepBatch
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.adapters.layers import Adapters
from adaptgrit.model.grit import GritModel
from adaptgrit.objectives.base import Evaluation, Objective, pass_of, passes_of
from adaptgrit.objectives.registry import OBJECTIVES
from adaptgrit.objectives.runner import TrainRunner, ValidationRunner
from adaptgrit.system.cuda import allowing_tf32
from adaptgrit.system.devices import half_dtype, peak_memory_bytes
from adaptgrit.system.distributed import World
from adaptgrit.training.memory import MemoryManager
from adaptgrit.training.optimizer import FlatAdamW, flat_norm

logger = logging.getLogger(__name__)


# A gradient that is smaller still has all but vanished, and what is left of it is rounding.
_MAX_FACTOR = 1e4
# At the lowest scale, fp16 holds gradients up to 7e7, and rounds those below 3e-5 to zero.
_MIN_SCALE, _INITIAL_SCALE, _MAX_SCALE = 2.0**-10, 2.0**12, 2.0**16
_STEPS_PER_DOUBLING = 200
# A scale below 1 loses small gradients, so one unusual batch must not keep it there for long.
_STEPS_PER_DOUBLING_BELOW_ONE = 10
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
    balancer: "GradientBalancer"
    scaler: "LossScaler"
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
        local_losses: dict[str, torch.Tensor] = {}
        with torch.enable_grad(), self.adapters.dropout(), allowing_tf32(self.allows_tf32), self.model.in_int8():
            # The order decides how the sum rounds, so a resumed run depends on it.
            for name, members in reversed(passes_of({name: self.objectives[name] for name in batch.batches}).items()):
                with self.balancer.separating(self.objectives[name].balanced_with), self.memory.running(name):
                    local_losses |= self._backward(name, members, batch)
        # Each loss is already normalised over the global batch, so ranks sum and never average.
        for gradients in (self.optimizer.gradients, *self.balancer.parts.values()):
            self.world.sum_(gradients)
            if self.scaler.scale != 1:
                gradients.div_(self.scaler.scale)
        losses = self.world.sum_(torch.stack([local_losses[name].double() for name in batch.batches]))
        return dict(zip(batch.batches, losses, strict=True))

    def _backward(self, name: str, members: list[str], batch: StepBatch) -> dict[str, torch.Tensor]:
        """Run the objectives that share the micro-batches of the one with this `name`. Return their losses."""
        objective, seed = self.objectives[name], None
        if self.noise_seed is not None:
            seed = self.noise_seed, batch.step, objective.seed_word or name
        runner = partial(TrainRunner, self.model, self.world, self.memory.plans[name], self.adapters.parameters)
        if members == [name]:
            return {name: objective.backward(runner(self.scaler.scale * objective.weight, seed), batch.batches[name])}
        objectives = [self.objectives[member] for member in members]
        losses = [replace(each.lm_loss(batch.batches[each.name]), weight=each.weight) for each in objectives]
        return dict(zip(members, runner(self.scaler.scale, seed).backward_lm_losses(losses), strict=True))

    def evaluate(self, corpus: Corpus) -> list[Evaluation]:
        """Score held-out rows on each objective, with smaller micro-batches if memory runs out."""
        return [self.run_as(name, partial(each.evaluate, corpus=corpus)) for name, each in self.objectives.items()]

    def run_as(self, name: str, work: Callable[[ValidationRunner], Result]) -> Result:
        """Give `work` a runner under the memory plan of the objective with this name."""
        name = pass_of(name, self.objectives)

        def attempt() -> Result:
            max_tokens, running = self.memory.plans[name].max_tokens, partial(self.memory.running, name)
            return work(ValidationRunner(self.model, self.world, max_tokens, running))

        return self.memory.retrying(attempt, "evaluation")

    def run_chats(self, work: Callable[[ValidationRunner], Result], sequences: list[Tokens]) -> Result:
        """Give `work` a runner for a few conversations, whatever the run trains, under its last objective's plan."""
        name = pass_of(list(self.objectives)[-1], self.objectives)
        running = partial(self.memory.running, name)

        def attempt() -> Result:
            planned = max(plan.max_tokens for plan in self.memory.plans.values())
            max_tokens = max(min(planned, _MAX_CHAT_TOKENS), *map(len, sequences))
            return work(ValidationRunner(self.model, self.world, max_tokens, running))

        return self.memory.retrying(attempt, "evaluation")

    def predict(self, chats: list[Tokens]) -> list[torch.Tensor]:
        """Return the model's `top_tokens` for the replies of each chat."""
        return self.run_chats(partial(ValidationRunner.predict, sequences=chats), chats)

    def holding_factors(self) -> AbstractContextManager[None]:
        """Cast the adapters to the compute dtype once for the block and not for each token, if a plan has the room."""
        has_room = any(plan.holds_factors for plan in self.memory.plans.values())
        return self.model.operands.factors.holding() if has_room else nullcontext()

    @property
    def peak_memory_bytes(self) -> int:
        """The most device memory in use so far, with the paged optimizer state that torch does not count."""
        return peak_memory_bytes(self.model.device) + self.optimizer.paged_bytes


class GradientBalancer:
    """Holds the part of the flat `gradients` that comes from each of the `balanced` objectives, by name."""

    def __init__(self, gradients: torch.Tensor, balanced: Iterable[str]) -> None:
        self._gradients = gradients
        self.parts = {name: torch.zeros_like(gradients) for name in balanced}

    @contextmanager
    def separating(self, name: str) -> Iterator[None]:
        """Add what the block adds to the gradient to this objective's part, if it is one that is balanced."""
        if (part := self.parts.get(name)) is not None:
            part.sub_(self._gradients)
        yield
        if part is not None:
            part.add_(self._gradients)

    def balance(self) -> dict[str, torch.Tensor]:
        """Scale each part up to the norm of the other objectives' gradient, and never down.

        Return, for each part, that norm over its own. The ratios stay on the device, so the host does not wait.
        """
        if not self.parts:
            return {}
        for part in self.parts.values():
            self._gradients.sub_(part)
        reference, ratios = flat_norm(self._gradients), {}
        for name, part in self.parts.items():
            norm = flat_norm(part)
            ratios[name] = (reference / norm).where(norm != 0, torch.nan)
            self._gradients.addcmul_(part, ratios[name].nan_to_num(1.0).clamp(1.0, _MAX_FACTOR).float())
        return ratios


class LossScaler:
    """`scale` multiplies the loss before the backward pass. In any dtype but fp16 it stays at 1."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._is_fp16 = dtype == torch.float16
        self.scale = _INITIAL_SCALE if self._is_fp16 else 1.0
        # The pass in which the newest step overflowed fp16, if no scale could prevent that.
        self.failed_pass: Literal["forward", "backward"] | None = None

    def lower_after_overflow(self, step: int, loss: float, grad_norm: float) -> bool:
        """Halve the scale if it may be what made the gradient overflow. Return whether the step should be repeated."""
        self.failed_pass = None
        if not self._is_fp16 or math.isfinite(grad_norm):
            return False
        if not math.isfinite(loss):
            self.failed_pass = "forward"
            return False
        if self.scale <= _MIN_SCALE:
            self.failed_pass = "backward"
            return False
        self.scale /= 2
        logger.info("Step %d overflowed fp16, and is repeated with loss scale %g.", step, self.scale)
        return True

    def grow_if_due(self, step: int) -> None:
        interval = _STEPS_PER_DOUBLING
        if self.scale < 1:
            interval = _STEPS_PER_DOUBLING_BELOW_ONE
        if self._is_fp16 and step % interval == 0:
            self.scale = min(2 * self.scale, _MAX_SCALE)

    def explain_failure(self, device: torch.device) -> str:
        """Return the cause and the remedy, for a run that has stopped with a `failed_pass`."""
        cause = "the forward pass, which no loss scale can prevent"
        if self.failed_pass == "backward":
            cause = f"the backward pass, even at a loss scale of 1/{1 / _MIN_SCALE:g}"
        wider = "with --dtype bf16"
        if half_dtype(device) != "bf16":
            wider = "with --dtype fp32, or on a GPU that has bf16, such as an L4"
        return (
            f"fp16 overflows in {cause}.\n"
            f"Start a new run {wider}. If the loss was rising before, lower --learning_rate instead."
        )


def _read_back(*groups: Mapping[str, torch.Tensor]) -> list[dict[str, float]]:
    """Return the values of fp64 scalars. This is the one point of a step at which the host waits for the device."""
    values = iter(torch.stack([scalar for group in groups for scalar in group.values()]).cpu().tolist())
    return [{name: next(values) for name in group} for group in groups]
