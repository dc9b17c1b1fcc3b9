"""Rejects flag values that are within their flag's range, but too extreme for training to compute with."""

from adaptgrit.config.settings import TrainConfig
from adaptgrit.errors import InputError

_LARGEST_FP32 = 3.4e38
# The largest accepted multiplier on the gradient. Computing a norm overflows fp32 from 2e19, and with a smaller
# multiplier than this it depends on the model whether the gradient norm gets there.
_LARGEST_GRADIENT_FACTOR = 1e24
# Stands in for an automatic rate, which is not known until the weights are.
_USUAL_RATE = 3e-3
_MAX_PISSA_ITERS = 100_000


def check_magnitudes(config: TrainConfig) -> None:
    """Raise `InputError` for a value that would overflow fp32, or for an excessive --pissa_iters.

    Only the flags that this run uses are checked, so call it after the mode is resolved.
    """
    adapter, objective, optimizer = config.adapter, config.objective, config.optimizer
    lr = _USUAL_RATE if optimizer.learning_rate is None else optimizer.learning_rate
    alpha = adapter.lora_alpha or adapter.lora_r
    _refuse_overflow("learning_rate", lr, lr, "Lower")
    _refuse_overflow("loraplus_lr_ratio", optimizer.loraplus_lr_ratio, lr * optimizer.loraplus_lr_ratio, "Lower")
    _refuse_overflow("weight_decay", optimizer.weight_decay, lr * optimizer.weight_decay, "Lower")
    _refuse_overflow("neftune_noise_alpha", objective.neftune_noise_alpha, objective.neftune_noise_alpha, "Lower")
    _refuse_overflow("adam_epsilon", optimizer.adam_epsilon, 1 / optimizer.adam_epsilon, "Raise")
    if objective.distill_weight:
        weight, temperature = objective.distill_weight, objective.teacher_temperature
        _refuse_overflow("distill_weight", weight, weight, "Lower", _LARGEST_GRADIENT_FACTOR)
        _refuse_overflow("teacher_temperature", temperature, 1 / temperature, "Raise")
        _refuse_overflow("teacher_temperature", temperature, temperature, "Lower")
    if objective.embeds:
        temperature = objective.temperature
        _refuse_overflow("temperature", temperature, 1 / temperature, "Raise", _LARGEST_GRADIENT_FACTOR)
    if objective.generates:
        weight = objective.gen_weight
        _refuse_overflow("loss_gen_factor", weight, weight, "Lower", _LARGEST_GRADIENT_FACTOR)
    weight = config.retention.retention_weight or 0.0
    _refuse_overflow("retention_weight", weight, weight, "Lower", _LARGEST_GRADIENT_FACTOR)
    if adapter.init != "pissa":
        _refuse_overflow("lora_alpha", alpha, adapter.scale, "Lower", _LARGEST_GRADIENT_FACTOR)
        return
    # PiSSA divides the singular values by the scale, so the gradient grows only with the scale's square root.
    _refuse_overflow("lora_alpha", alpha, adapter.scale, "Lower")
    _refuse_overflow("lora_alpha", alpha, 1 / (adapter.scale or alpha), "Raise")
    if config.base.bits == 4 and adapter.pissa_iters > _MAX_PISSA_ITERS:
        raise InputError(
            f"--pissa_iters is {adapter.pissa_iters:g}, and each round takes an SVD of every adapted layer.\n"
            f"Give a handful, and at most {_MAX_PISSA_ITERS:,}."
        )


def _refuse_overflow(name: str, value: float, factor: float, direction: str, largest: float = _LARGEST_FP32) -> None:
    """Raise `InputError` if `factor`, the multiplier that the flag's `value` leads to, exceeds `largest`."""
    if factor > largest:
        raise InputError(f"--{name} {value:g} would overflow fp32 in training.\n{direction} it, or leave it out.")
