"""Learning-rate schedules."""

import math

from adaptgrit.config.settings import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, num_steps: int) -> float:
    """The rate of a step, counted from 1.

    After warm-up it equals transformers'. Warm-up starts above 0, where transformers spends a step at rate 0.
    """
    if config.lr_scheduler_type == "constant":
        return config.learning_rate
    num_warmup = min(math.ceil(round(num_steps * config.warmup_ratio, 6)), num_steps)
    if step <= num_warmup:
        return config.learning_rate * step / (num_warmup + 1)
    progress = (step - 1 - num_warmup) / (num_steps - num_warmup)
    shares = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant_with_warmup": 1}
    return config.learning_rate * shares[config.lr_scheduler_type]
