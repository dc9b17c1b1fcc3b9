"""One optimizer step. Both losses are normalised over the step's whole batch, so its passes simply add up."""

import logging
import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from adaptgrit.backends.devices import allowing_tf32, seeded
from adaptgrit.backends.lanes import Lanes
from adaptgrit.dataset.batching.schedule import RetrievalBatch, StepPlan
from adaptgrit.objectives.contrastive_loss import contrastive_loss
from adaptgrit.objectives.gradient_cache import backward_cached
from adaptgrit.objectives.microbatches import Group, Microbatches
from adaptgrit.objectives.neftune import noisy_embeddings
from adaptgrit.training.rates import learning_rate
from adaptgrit.training.run import Run

logger = logging.getLogger(__name__)

_STEPS_PER_SCALE_DOUBLING = 200
_MAX_LOSS_SCALE = 2.0**16


@dataclass(frozen=True)
class StepMetrics:
    """From before the update, and None for what the run lacks. Loss and norm are before balancing and clipping."""

    loss: float
    loss_emb: float | None
    loss_gen: float | None
    grad_norm: float
    grad_ratio: float | None
    learning_rate: float


def train_step(run: Run, plan: StepPlan) -> StepMetrics:
    first_scale = run.state.loss_scale
    while True:
        loss_emb, loss_gen = compute_gradients(run, plan)
        grad_norm = run.optimizer.gradient_norm()
        loss = (loss_emb or 0.0) + run.config.objective.gen_weight * (loss_gen or 0.0)
        if math.isfinite(grad_norm) or not math.isfinite(loss) or run.state.loss_scale <= 1:
            break
        # An fp16 overflow. The step is repeated rather than skipped, so that no example is lost to the scale.
        run.state.loss_scale /= 2
        logger.info("Step %d overflowed fp16, and is repeated with loss scale %g.", plan.step, run.state.loss_scale)
    # AdamW divides by the size of the sum, so the objective with the longer gradient would take the whole step.
    grad_ratio = None if run.language_gradients is None else run.optimizer.balance(run.language_gradients)
    balanced_norm = grad_norm if grad_ratio is None else run.optimizer.gradient_norm()
    rate = learning_rate(run.config.optimizer, plan.step, run.job.schedule.num_steps)
    # The last point at which a rank can have the step dropped or done again.
    run.world.sync_or_abort()
    if math.isfinite(grad_norm):
        run.optimizer.update(rate, balanced_norm)
    else:
        # The scale was not at fault, and left low it would let small gradients vanish for thousands of steps.
        run.state.loss_scale = first_scale
    if run.model.dtype == torch.float16 and plan.step % _STEPS_PER_SCALE_DOUBLING == 0:
        run.state.loss_scale = min(2 * run.state.loss_scale, _MAX_LOSS_SCALE)
    return StepMetrics(loss, loss_emb, loss_gen, grad_norm, grad_ratio, rate)


def compute_gradients(run: Run, plan: StepPlan) -> tuple[float | None, float | None]:
    """Leave the gradient of the step's loss on the adapters, and return loss_emb and loss_gen."""
    run.optimizer.gradients.zero_()
    with torch.enable_grad(), run.adapters.dropout(), allowing_tf32(run.config.base.tf32):
        own_loss_gen = _backward_language(run, plan) if plan.conversations else None
        if run.language_gradients is not None:
            run.language_gradients.copy_(run.optimizer.gradients)
        loss_emb = _backward_contrastive(run, plan.step, plan.retrieval) if plan.retrieval else None
    # Both losses are normalised over the global batch, so ranks sum and never average.
    for gradients in (run.optimizer.gradients, run.language_gradients):
        if gradients is not None:
            run.world.sum_(gradients).div_(run.state.loss_scale)
    # The host waits for the device only now, when every pass has been queued.
    loss_gen = None if own_loss_gen is None else run.world.sum_(own_loss_gen).item()
    return None if loss_emb is None else loss_emb.item(), loss_gen


def _backward_contrastive(run: Run, step: int, batch: RetrievalBatch) -> torch.Tensor:
    passes, fit = Microbatches(run.model, run.world, "embed", batch.queries + batch.passages), run.memory.fit["embed"]
    (groups, num_lanes), objective = passes.in_lanes(fit), run.config.objective
    # The passes at the end are kept, and one in each lane always can be.
    num_kept = max(num_lanes, int(np.sum(np.cumsum([*map(passes.size, groups[::-1])]) <= fit.kept_tokens)))
    replayed, kept = passes.in_step(groups[:-num_kept], groups[-num_kept:])

    def loss_of(own: torch.Tensor) -> torch.Tensor:
        # Every rank computes the whole loss, which costs little beside the passes and spares exchanging its gradient.
        queries, passages = passes.join(own, replayed + kept).split([len(batch.queries), len(batch.passages)])
        return contrastive_loss(
            queries, passages, batch.positives, batch.masked, objective.temperature, objective.matryoshka_dims
        )

    twice, once = ([partial(_forward, run, step, passes, group) for group in series] for series in (replayed, kept))
    with run.memory.running("embed"):
        lanes = Lanes(num_lanes, run.adapters.parameters)
        return backward_cached(twice, once, loss_of, run.state.loss_scale, lanes, run.world.before_microbatch)


def _backward_language(run: Run, plan: StepPlan) -> torch.Tensor:
    sequences, objective = plan.conversations, run.config.objective
    num_supervised = sum(int(tokens.mask.sum()) for tokens in sequences)
    divisor = plan.num_conversations if objective.loss_gen_type == "token" else num_supervised
    weight = run.state.loss_scale * objective.gen_weight / divisor
    passes = Microbatches(run.model, run.world, "score", sequences)
    groups, num_lanes = passes.in_lanes(run.memory.fit["score"])
    forwards = [partial(_forward, run, plan.step, passes, group) for group in passes.in_step(groups)[0]]
    with run.memory.running("score"):
        sums = Lanes(num_lanes, run.adapters.parameters).backward(forwards, [weight] * len(forwards))
    return torch.stack(sums).double().sum() / divisor


def _forward(run: Run, step: int, passes: Microbatches, group: Group) -> torch.Tensor:
    with ExitStack() as stack:
        if run.config.draws_noise:
            # Noise depends on the pass alone, so that a replay, and a resumed run, draw the same.
            stack.enter_context(seeded(run.model.device, run.config.optimizer.seed, step, passes.task, *group[:1]))
        if passes.task == "score":
            lengths = [len(passes.sequences[index]) for index in group]
            stack.enter_context(noisy_embeddings(run.model, lengths, run.config.objective.neftune_noise_alpha))
        return passes.run(group)
