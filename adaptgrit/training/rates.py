"""Learning-rate schedules."""

import math

from adaptgrit.config.settings import OptimizerConfig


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
