"""Refuses numbers that a flag takes, but that training cannot compute with."""

from adaptgrit.config.settings import TrainConfig
from adaptgrit.errors import InputError

_LARGEST_FP32 = 3.4e38
# A gradient's norm overflows fp32 from 2e19. Below this factor, whether it gets there depends on the model.
_LARGEST_GRADIENT_FACTOR = 1e24
_MOST_PISSA_ITERS = 100_000


def check_magnitudes(config: TrainConfig) -> None:
    """Only the flags that this run uses are checked, so call it once the mode is resolved."""
    adapter, objective, optimizer = config.adapter, config.objective, config.optimizer
    rate, alpha = optimizer.learning_rate, adapter.lora_alpha or adapter.lora_r
    _refuse_overflow("learning_rate", rate, rate, "Lower")
    _refuse_overflow("loraplus_lr_ratio", optimizer.loraplus_lr_ratio, rate * optimizer.loraplus_lr_ratio, "Lower")
    _refuse_overflow("weight_decay", optimizer.weight_decay, rate * optimizer.weight_decay, "Lower")
    _refuse_overflow("neftune_noise_alpha", objective.neftune_noise_alpha, objective.neftune_noise_alpha, "Lower")
    if objective.embeds:
        temperature = objective.temperature
        _refuse_overflow("temperature", temperature, 1 / temperature, "Raise", _LARGEST_GRADIENT_FACTOR)
    if objective.generates:
        weight = objective.gen_weight
        _refuse_overflow("loss_gen_factor", weight, weight, "Lower", _LARGEST_GRADIENT_FACTOR)
    if adapter.init != "pissa":
        _refuse_overflow("lora_alpha", alpha, adapter.scale, "Lower", _LARGEST_GRADIENT_FACTOR)
        return
    # PiSSA divides the singular values by the scale, so the gradient grows only with its root.
    _refuse_overflow("lora_alpha", alpha, adapter.scale, "Lower")
    _refuse_overflow("lora_alpha", alpha, 1 / (adapter.scale or alpha), "Raise")
    if config.base.bits == 4 and adapter.pissa_iters > _MOST_PISSA_ITERS:
        raise InputError(
            f"--pissa_iters is {adapter.pissa_iters:g}, and each round takes an SVD of every adapted layer.\n"
            f"Give a handful, and at most {_MOST_PISSA_ITERS:,}."
        )


def _refuse_overflow(name: str, value: float, factor: float, direction: str, largest: float = _LARGEST_FP32) -> None:
    """`factor` is what the flag's value makes training multiply by."""
    if factor > largest:
        raise InputError(f"--{name} {value:g} would overflow fp32 in training.\n{direction} it, or leave it out.")
