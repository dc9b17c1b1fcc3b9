"""Turns on each kernel whose values and gradients equal the plain path's, on the real modules and the real device."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from adaptgrit.backends.devices import compute_capability, seeded
from adaptgrit.dataset.batching.packing import PackedBatch
from adaptgrit.kernels import liger
from adaptgrit.kernels.attention import Kernel, Visibility, kernels_for, per_sequence
from adaptgrit.model.agreement import TOLERANCES, failure_of, relative_error
from adaptgrit.model.fastpaths.fusion import Fusion, find_fusions
from adaptgrit.model.grit import GritModel
from adaptgrit.model.overrides import Forward

logger = logging.getLogger(__name__)

# Compares the whole model, as it is now, with the plain path.
Check = Callable[[], str | None]

# Uneven, and past the kernels' blocks of 64 and 128 tokens.
_LENGTHS = (131, 1, 70, 9)
_WINDOW = 6


def turn_on_fusions(model: GritModel, batch: PackedBatch, check_whole: Check) -> None:
    on_gpu = compute_capability(model.device) is not None
    if on_gpu and not liger.is_installed():
        logger.info("liger-kernel is not installed, so element-wise work runs in plain torch.")
    fusions = list(find_fusions(model.lm.base_model, with_liger=on_gpu and liger.is_installed()))
    faults = _try_fusions(model, batch, [fusion for fusion in fusions if not fusion.obstacle])
    for fusion in fusions:
        if fusion.part in model.fused:
            continue
        if fusion.obstacle:
            logger.info("The %s kernel steps aside, because %s.", fusion.name, fusion.obstacle)
        elif fault := faults.get(fusion.name):
            logger.warning("The %s kernel is turned off, because %s.", fusion.name, fault)
        else:
            model.fuse(fusion)
    if fault := failure_of(check_whole):
        model.unfuse()
        logger.warning("The fused kernels are turned off, because with them %s.", fault)


def turn_on_attention_kernel(model: GritModel, check_whole: Check) -> None:
    kernels = kernels_for(compute_capability(model.device), model.dtype)
    if kernels and getattr(model.config, "attn_logit_softcapping", None):
        logger.info("Attention runs a sequence at a time, because no CUDA kernel of torch's caps its scores.")
        return
    for name, kernel in kernels.items():
        model.attention_kernel = kernel
        if fault := failure_of(partial(_attention_fault, model, kernel)) or failure_of(check_whole):
            model.attention_kernel = per_sequence
            logger.warning("The %s kernel is turned off, because %s.", name, fault)
        else:
            model.fused["attention"] = name
            return


def _try_fusions(model: GritModel, batch: PackedBatch, fusions: list[Fusion]) -> dict[str, str]:
    """Each is tried from within a real pass, where a module has its real arguments and, if sharded, its weights."""
    faults: dict[str, str] = {}
    tried: set[tuple[str, nn.Module]] = set()

    def trial(fusion: Fusion, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (fusion.name, module) not in tried:
            tried.add((fusion.name, module))
            if fault := failure_of(partial(_module_fault, module, fusion.forwards[module], args, kwargs, model.dtype)):
                faults[fusion.name] = fault

    with ExitStack() as hooks:
        for fusion in fusions:
            one_of_each = {_kind_of(module): module for module in fusion.forwards}
            for module in one_of_each.values():
                hooks.enter_context(module.register_forward_pre_hook(partial(trial, fusion), with_kwargs=True))
        model.hidden_states(batch, causal=True)
    return faults


def _kind_of(module: nn.Module) -> tuple[object, ...]:
    """Layers of one class can differ by a setting, as where only some of them rotate."""
    settings = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | None)}
    settings.pop("layer_idx", None)
    return (type(module), *settings.items(), *(parameter.shape for parameter in module.parameters()))


def _module_fault(
    module: nn.Module, fused: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype
) -> str | None:
    def run(forward: Forward, x: torch.Tensor) -> torch.Tensor:
        output = forward(x, *args[1:], **kwargs) if args else forward(**kwargs | {"hidden_states": x})
        return output[0] if isinstance(output, tuple) else output

    hidden = args[0] if args else kwargs["hidden_states"]
    with seeded(hidden.device, "probe"), _random_adapters(module) as factors:
        return _difference(partial(run, fused), partial(run, module.forward), [hidden], factors, dtype)


@contextmanager
def _random_adapters(module: nn.Module) -> Iterator[list[torch.Tensor]]:
    """LoRA starts with B = 0, at which a wrong kernel could pass."""
    factors: list[torch.Tensor] = [parameter for parameter in module.parameters() if parameter.requires_grad]
    values = [factor.data for factor in factors]
    try:
        for factor in factors:
            factor.data = torch.randn_like(factor) * 0.3 * factor.shape[-1] ** -0.5
        yield factors
    finally:
        for factor, value in zip(factors, values, strict=True):
            factor.data = value


def _attention_fault(model: GritModel, kernel: Kernel) -> str | None:
    config = model.config
    num_heads = config.num_attention_heads
    num_shared = getattr(config, "num_key_value_heads", None) or num_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    like = partial(torch.empty, dtype=model.dtype, device=model.device)
    states = [like(sum(_LENGTHS), heads, width) for heads in (num_heads, num_shared, num_shared)]
    boundaries = torch.tensor(np.cumsum((0, *_LENGTHS)), dtype=torch.int32, device=model.device)
    for causal in (True, False):
        for window in {None, _WINDOW if getattr(config, "sliding_window", None) else None}:
            sees = Visibility(_LENGTHS, boundaries, causal, window)
            fast, plain = (_bound(attend, sees, 0.8 * width**-0.5) for attend in (kernel, per_sequence))
            with seeded(model.device, "probe"):
                if fault := _difference(fast, plain, states, [], model.dtype):
                    return fault
    return None


def _bound(kernel: Kernel, sees: Visibility, scale: float) -> Callable[..., torch.Tensor]:
    return lambda query, key, value: kernel(query, key, value, sees, scale)


@torch.enable_grad()
def _difference(
    fast: Callable[..., torch.Tensor],
    plain: Callable[..., torch.Tensor],
    like: Sequence[torch.Tensor],
    factors: Sequence[torch.Tensor],
    dtype: torch.dtype,
) -> str | None:
    """On random inputs of the shapes of `like`."""
    inputs = [torch.randn_like(tensor) for tensor in like]
    direction, results = None, []
    for compute in (plain, fast):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = compute(*leaves)
        direction = torch.randn_like(output) if direction is None else direction
        results.append([output, *torch.autograd.grad(output, [*leaves, *factors], direction.clone())])
    error = max(relative_error(found.flatten(), expected.flatten()) for expected, found in zip(*results, strict=True))
    return f"it differs from the plain path by {error:.1e}" if error > TOLERANCES[dtype] else None
