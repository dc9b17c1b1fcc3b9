"""The default learning rate, and its schedules."""

import math
from typing import NamedTuple

from adaptgrit.config.settings import OptimizerConfig, TrainConfig


class _Law(NamedTuple):
    """The rate for one --init at the reference point, and its exponents for the weights' size and for the rank."""

    rate: float
    of_rms: float
    of_rank: float


# PiSSA's factors grow as the root of the weights, so its rate does too. LoRA's factors start the same on any base.
_LAWS = {"lora": _Law(4e-3, 0.85, -0.5), "pissa": _Law(6e-4, 0.5, -0.65), "gaussian": _Law(8e-4, 0.85, -0.5)}


def default_learning_rate(config: TrainConfig, width: int, weight_rms: float, num_steps: int) -> float:
    """Return the peak rate of a run that is given none. docs/training.md has the formula, and links to its sweeps.

    Args:
        config: The run's settings, with its batch sizes resolved.
        width: The base's hidden size.
        weight_rms: The root mean square of its projections' weights, which differs tenfold between families.
        num_steps: The length of the run.
    """
    adapter, batch, law = config.adapter, config.batch, _LAWS[config.adapter.init]
    # The reference point is SmolLM2-135M at rank 16, in batches of 4. No factor grows far past the sweeps' range.
    rate = law.rate * (min(max(weight_rms, 0.002), 0.2) / 0.19) ** law.of_rms
    rate *= (max(width, 576) / 576) ** -0.25
    rate *= (max(adapter.lora_r, 8) / 16) ** law.of_rank
    rate *= (max(adapter.scale, 0.25) * max(config.optimizer.loraplus_lr_ratio, 1)) ** -0.5
    if config.objective.generates:
        rate *= (min(batch.conversations_per_step, 32) / 4) ** 0.35
    if config.objective.embeds:
        # The contrastive loss pulls a model away from chat harder than SFT does, and retention has to hold it.
        rate *= 2 / 3
    rate *= (max(num_steps, 100) / 100) ** -0.15
    return float(f"{rate:.2g}")


def learning_rate(config: OptimizerConfig, step: int, num_steps: int) -> float:
    """Return the learning rate of a step, counted from 1. As in transformers, warm-up starts at 0."""
    if config.lr_scheduler_type == "constant":
        return config.peak_rate
    # One step is always left at the full rate, or a run of one step would train nothing.
    by_ratio = math.ceil(round(num_steps * config.warmup_ratio, 6))
    num_warmup = min(by_ratio if config.warmup_steps is None else config.warmup_steps, num_steps - 1)
    if step <= num_warmup:
        return config.peak_rate * (step - 1) / num_warmup
    progress = (step - 1 - num_warmup) / (num_steps - num_warmup)
    shares = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant_with_warmup": 1}
    return config.peak_rate * shares[config.lr_scheduler_type]
