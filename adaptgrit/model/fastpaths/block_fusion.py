"""Finds the fusions that span several modules of a block. They build on those of `fusion`, which must be applied."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from adaptgrit.kernels import liger
from adaptgrit.kernels.lora_linear import LoraGroup, lora_linear
from adaptgrit.kernels.operands import OperandCache
from adaptgrit.model.fastpaths.fusion import PROJECTED, Fusion, dropout_obstacle, lora_operands, norm_operands
from adaptgrit.model.overrides import Forward

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_NORMS = ("input_layernorm", "post_attention_layernorm")


def find_block_fusions(decoder: nn.Module, cache: OperandCache, fused: Mapping[str, str]) -> Iterator[Fusion]:
    """Return the fusions that apply to `decoder`, given the name of the kernel that runs each of its `fused` parts."""
    modules = list(decoder.modules())
    fusions = [_joined_projections(modules, cache)] if "adapters" in fused else []
    if fused.get("RMSNorm", "").startswith("Liger"):
        fusions.append(_residual_norms(modules))
    return (fusion for fusion in fusions if fusion.forwards)


def _joined_projections(modules: list[nn.Module], cache: OperandCache) -> Fusion:
    """Return the fusion that computes an attention module's adapted q, k and v projections as one."""
    forwards: dict[nn.Module, Forward] = {}
    joined: list[nn.Module] = []
    for attention in modules:
        layers = [layer for name in _PROJECTIONS if isinstance(layer := getattr(attention, name, None), LoraLayer)]
        if len(layers) > 1 and len({layer.in_features for layer in layers}) == 1:
            group = LoraGroup([*map(lora_operands, layers)], cache, may_stack=True)
            forwards[attention] = partial(_project_first, attention.forward, layers, group)
            joined += layers
    return Fusion("QKV", forwards, obstacle=dropout_obstacle(joined))


def _project_first(forward: Forward, layers: list[nn.Module], group: LoraGroup, *args: Any, **options: Any) -> Any:
    """Run the attention module's `forward`, whose projections find their outputs ready. Their hooks still run."""
    x = args[0] if args else options["hidden_states"]
    *outputs, last = lora_linear(x, group)
    # Attention saves the values for the backward pass, and as a view they would keep the unrotated queries alive.
    outputs.append(last.contiguous() if torch.is_grad_enabled() else last)
    token = PROJECTED.set((x, dict(zip(layers, outputs, strict=True))))
    del outputs, last
    try:
        return forward(*args, **options)
    finally:
        PROJECTED.reset(token)


def _residual_norms(modules: list[nn.Module]) -> Fusion:
    """Return the fusion of the residual sums with the norms, for blocks whose code is that of Llama's."""
    forwards: dict[nn.Module, Forward] = {}
    for block in modules:
        if _code_of(type(block)) == _code_of(LlamaDecoderLayer):
            first, second = (norm_operands(getattr(block, name)) for name in _NORMS)
            if first and second:
                forwards[block] = partial(_run_block, block, first, second)
    return Fusion("residual norm", forwards, uses_liger=True)


def _code_of(kind: type[nn.Module]) -> tuple[object, ...] | None:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code and (code.co_code, code.co_names, code.co_varnames)


def _run_block(
    block: Any, first_norm: Any, second_norm: Any, hidden_states: torch.Tensor, **options: Any
) -> torch.Tensor:
    normed, residual = liger.residual_norm(hidden_states, None, *first_norm)
    normed = block.self_attn(hidden_states=normed, **options)[0]
    normed, residual = liger.residual_norm(residual, normed, *second_norm)
    return residual + block.mlp(normed)
