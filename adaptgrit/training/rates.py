"""The default learning rate, and its schedules."""

import math

from adaptgrit.config.settings import OptimizerConfig, TrainConfig

# The best rate at the reference point: width 576, rank and alpha 16, batch 16 and 24 steps. It is lower where the
# factors start larger than plain LoRA's, because a step then moves their product further.
_REFERENCE_RATES = {"lora": 3e-3, "pissa": 6e-4, "gaussian": 6e-4}


def default_learning_rate(config: TrainConfig, width: int, num_steps: int) -> float:
    """Return the peak rate of a run that is given none. docs/training.md has the formula, and the sweeps behind it."""
    adapter = config.adapter
    batch_size = config.batch.conversations_per_step if config.objective.generates else config.batch.pairs_per_step
    rate = _REFERENCE_RATES[adapter.init]
    rate *= (576 / max(width, 576)) ** 0.5
    rate *= (16 / (max(adapter.lora_r, 8) * adapter.scale)) ** 0.5
    rate *= (min(batch_size, 128) / 16) ** 0.25
    rate *= (24 / max(num_steps, 24)) ** 0.25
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
