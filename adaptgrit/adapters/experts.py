"""Runs a mixture's experts on frozen `ExpertStack`s, with an adapter for each expert.

The references are transformers' own forward pass of the experts, and PEFT's `target_parameters`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from adaptgrit.adapters.factors import Factors
from adaptgrit.backends.cpu_matmul import uses_onednn, usual_row_count
from adaptgrit.kernels.lora_linear import LoraGroup, LoraLayerOperands, frozen_linear, lora_linear
from adaptgrit.kernels.placement import is_on_gpu
from adaptgrit.pretrained.expert_stack import ExpertStack

# Applies one projection of the expert with this number to its rows.
Project = Callable[[int, torch.Tensor], torch.Tensor]


class StackAdapter(nn.Module):
    """The factors of all of a stack's experts: `a` is [experts, rank, in] and `b` is [experts, out, rank]."""

    def __init__(self, factors: Factors, scale: float, dropout: float) -> None:
        super().__init__()
        self.a, self.b, self.scale = factors.a, factors.b, scale
        self.dropout = nn.Dropout(dropout)


def find_stacked_experts(block: nn.Module) -> list[nn.Module]:
    """Return the block's modules whose weights have become `ExpertStack`s, and so need `run_experts`."""
    return [module for module in block.modules() if isinstance(getattr(module, "down_proj", None), ExpertStack)]


def run_experts(experts: Any, *inputs: torch.Tensor, **named_inputs: torch.Tensor) -> torch.Tensor:
    """The forward function of transformers' `experts` module. Only the experts that have tokens are dequantised.

    The inputs are the hidden states [tokens, dim], and each token's experts and their weights, both [tokens, active].
    """
    hidden, chosen, weights = (*inputs, *named_inputs.values())
    num_tokens, num_active = chosen.shape
    experts_in_order, order = chosen.flatten().sort(stable=True)
    counts = _count_tokens(chosen, experts.down_proj.num_experts)
    up, down = (
        _projection(experts, "gate_up_proj" if experts.has_gate else "up_proj"),
        _projection(experts, "down_proj"),
    )
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    pads_rows = not is_on_gpu(hidden) and uses_onednn(hidden.dtype)

    def run_expert(expert: int, rows: torch.Tensor) -> torch.Tensor:
        if not pads_rows:
            return down(expert, activate(up(expert, rows)))
        padded = F.pad(rows, (0, 0, 0, usual_row_count(len(rows)) - len(rows)))
        return down(expert, activate(up(expert, padded)))[: len(rows)]

    by_expert = hidden.index_select(0, order // num_active).split(counts)
    outputs = torch.cat([run_expert(expert, rows) for expert, rows in enumerate(by_expert) if len(rows)])
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts._apply_post_expert_norm(outputs, experts_in_order)
    outputs = outputs.index_select(0, order.argsort()).view(num_tokens, num_active, -1)
    return (weights[:, None].to(outputs.dtype) @ outputs).squeeze(1)


def _count_tokens(chosen: torch.Tensor, num_experts: int) -> list[int]:
    """Return each expert's number of tokens."""
    if chosen.is_meta:
        # A forecast assumes the worst routing: all tokens choose the same experts, whose temporaries are then largest.
        return [len(chosen)] * chosen.shape[1]
    return chosen.flatten().bincount(minlength=num_experts).tolist()


def _projection(experts: nn.Module, name: str) -> Project:
    stack, adapter = getattr(experts, name), getattr(experts, name).adapter
    # Unbinding once gives the stack one gradient, where indexing would give it a whole one for each expert.
    factors = list(zip(adapter.a.unbind(), adapter.b.unbind(), strict=True)) if adapter else []

    def weight_of(expert: int, dtype: torch.dtype) -> torch.Tensor:
        return stack.dense(expert).to(dtype)

    def bias_of(expert: int, dtype: torch.dtype) -> torch.Tensor | None:
        return getattr(experts, f"{name}_bias")[expert].to(dtype) if experts.has_bias else None

    def project(expert: int, rows: torch.Tensor) -> torch.Tensor:
        # The rows are in fp32 while a 16-bit model runs as its own reference.
        weight, bias = partial(weight_of, expert, rows.dtype), partial(bias_of, expert, rows.dtype)
        if not adapter:
            return frozen_linear(rows, weight, bias())
        group = LoraGroup([LoraLayerOperands(*factors[expert], adapter.scale, weight, bias)])
        return lora_linear(rows, group, adapter.dropout.p if adapter.dropout.training else 0.0)[0]

    return project
