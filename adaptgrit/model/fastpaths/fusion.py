"""Finds the modules of a loaded transformers model that a fused kernel could run.

Nothing is changed here: `kernel_probes` decides which fusions are applied, and only to our instance of the model.
"""

import inspect
import types
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from adaptgrit.adapters.layers import ADAPTER
from adaptgrit.kernels import liger
from adaptgrit.kernels.gated_mlp import Gating, gated_down
from adaptgrit.kernels.lora_linear import FrozenLinear, lora_linear
from adaptgrit.kernels.rms_norm import rms_norm
from adaptgrit.kernels.rotary import rotate
from adaptgrit.model.overrides import Forward
from adaptgrit.pretrained.nf4 import dense_weight

_STOCK_ROTATION = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class Fusion:
    """A fused kernel for one `part` of the model, given as a replacement `forward` for each module it covers."""

    part: str
    forwards: dict[nn.Module, Forward]
    uses_liger: bool = False
    # Why the kernel cannot be used, if the run sets an option that it does not support.
    obstacle: str | None = None

    @property
    def name(self) -> str:
        return f"{'Liger' if self.uses_liger else 'fused'} {self.part}"


def find_fusions(decoder: nn.Module, with_liger: bool) -> Iterator[Fusion]:
    """Return the fusions that apply to `decoder`. Where several cover the same part, the fastest comes first."""
    modules = list(decoder.modules())
    fusions = [Fusion("adapters", {m: partial(_run_adapted, m) for m in modules if isinstance(m, LoraLayer)})]
    for uses_liger in [True, False] if with_liger else [False]:
        fusions += [find(modules, uses_liger) for find in (_gated_mlps, _norms, _rotations)]
    return (fusion for fusion in fusions if fusion.forwards)


def _lora_operands(layer: Any) -> tuple[torch.Tensor, torch.Tensor, FrozenLinear]:
    """Return a PEFT LoRA layer's A, B and frozen base layer, in the form that the fused kernels take."""
    base = layer.base_layer
    frozen = FrozenLinear(partial(dense_weight, base), lambda: base.bias, layer.scaling[ADAPTER])
    return layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight, frozen


def _dropout_rate(layer: Any) -> float:
    return getattr(layer.lora_dropout[ADAPTER], "p", 0.0)


def _run_adapted(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return lora_linear(x, *_lora_operands(layer), _dropout_rate(layer) if layer.lora_dropout[ADAPTER].training else 0.0)


def _gated_mlps(modules: list[nn.Module], uses_liger: bool) -> Fusion:
    """Return the fusion for gated MLPs whose down projection has an adapter. Liger's kernel covers SiLU only."""
    forwards: dict[nn.Module, Forward] = {}
    for mlp in modules:
        activation = getattr(mlp, "act_fn", None) or getattr(mlp, "activation_fn", None)
        is_gated = hasattr(mlp, "gate_up_proj") or (hasattr(mlp, "gate_proj") and hasattr(mlp, "up_proj"))
        if activation and is_gated and isinstance(getattr(mlp, "down_proj", None), LoraLayer):
            if not uses_liger:
                forwards[mlp] = partial(_run_gated, mlp, partial(_plain_gating, activation))
            elif "SiLU" in type(activation).__name__:
                forwards[mlp] = partial(_run_gated, mlp, liger.silu_gating)
    obstacles = ["--lora_dropout is set" for mlp in forwards if _dropout_rate(mlp.down_proj)]
    obstacles += ["--use_dora is set" for mlp in forwards if hasattr(mlp.down_proj, "is_rescaled")]
    return Fusion("gated MLP", forwards, uses_liger, next(iter(obstacles), None))


def _plain_gating(activation: Forward, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return activation(gate) * up


def _run_gated(mlp: Any, gating: Gating, x: torch.Tensor) -> torch.Tensor:
    gate, up = mlp.gate_up_proj(x).chunk(2, -1) if hasattr(mlp, "gate_up_proj") else (mlp.gate_proj(x), mlp.up_proj(x))
    return gated_down(gate, up, *_lora_operands(mlp.down_proj), gating)


def _norms(modules: list[nn.Module], uses_liger: bool) -> Fusion:
    """Return the fusion for RMSNorm modules that take a single input."""
    forwards: dict[nn.Module, Forward] = {}
    for norm in modules:
        eps, weight = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None), getattr(norm, "weight", 0)
        is_rms_norm = type(norm).__name__.endswith("RMSNorm") and len(inspect.signature(norm.forward).parameters) == 1
        if is_rms_norm and eps and isinstance(weight, torch.Tensor) and weight.ndim == 1:
            # A large constant input normalises to ones, so the output is the effective scale. This holds whether the
            # model family multiplies by `weight` or by `1 + weight`.
            scale = norm.forward(torch.full(weight.shape, 2.0**14, device=weight.device)).detach().float()
            forwards[norm] = partial(_run_norm, liger.rms_norm if uses_liger else rms_norm, scale, eps)
    return Fusion("RMSNorm", forwards, uses_liger)


def _run_norm(kernel: Forward, scale: torch.Tensor, eps: float, x: torch.Tensor) -> torch.Tensor:
    return kernel(x, scale, eps)


def _rotations(modules: list[nn.Module], uses_liger: bool) -> Fusion:
    """Return the fusion for the attention modules that apply rotary position embeddings (RoPE)."""
    kernel = liger.rotate if uses_liger else rotate
    forwards: dict[nn.Module, Forward] = {
        module: partial(forward, module)
        for module in modules
        if (forward := _forward_with_rope_kernel(type(module), kernel))
    }
    return Fusion("RoPE", forwards, uses_liger)


def _forward_with_rope_kernel(kind: type[nn.Module], kernel: Forward) -> Forward | None:
    """Return a copy of the class's `forward` that calls `kernel` in place of `apply_rotary_pos_emb`.

    Return None if `forward` does not call that function. The class itself is not modified.
    """
    stock = inspect.unwrap(kind.forward)
    if not isinstance(stock, types.FunctionType) or _STOCK_ROTATION not in stock.__code__.co_names:
        return None
    # The kernel stands in for Llama's function. Gemma 4's takes other arguments, and gpt-oss's half as many angles.
    rotation = stock.__globals__.get(_STOCK_ROTATION)
    rotation = getattr(rotation, "forward", rotation)
    if "rotate_half" not in stock.__globals__ or not rotation or "x" in inspect.signature(rotation).parameters:
        return None
    names = stock.__globals__ | {_STOCK_ROTATION: kernel}
    forward = types.FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)
    forward.__kwdefaults__ = stock.__kwdefaults__
    return forward
