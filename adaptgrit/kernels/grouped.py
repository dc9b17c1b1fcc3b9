"""Multiplies each of several experts' rows by that expert's frozen weight, in one call where the device allows it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

# torch's grouped matmul wants every row of its operands to start at a multiple of this many bytes.
_ALIGNMENT = 16


class RowGroups(NamedTuple):
    """How many consecutive rows each expert has."""

    counts: list[int]
    # Their running totals, as int32 on the device. None where it has no grouped matmul.
    ends: torch.Tensor | None


def grouped_linear(x: torch.Tensor, weights: Callable[[], torch.Tensor], groups: RowGroups) -> torch.Tensor:
    """Return [num_rows, out] for `x` [num_rows, in]. `weights` gives [num_experts, out, in], and may dequantise."""
    return _GroupedLinear.apply(x, weights, groups)


class _GroupedLinear(torch.autograd.Function):
    """Backward fetches the weights again, so no dense copy of them is saved."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weights: Callable[[], torch.Tensor], groups: RowGroups) -> torch.Tensor:
        ctx.weights, ctx.groups = weights, groups
        return _multiply(x, weights().mT, groups)

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _multiply(grad_y, ctx.weights(), ctx.groups), None, None


def _multiply(x: torch.Tensor, matrices: torch.Tensor, groups: RowGroups) -> torch.Tensor:
    is_aligned = all(size * x.itemsize % _ALIGNMENT == 0 for size in matrices.shape[1:])
    if groups.ends is not None and is_aligned:
        return F.grouped_mm(x.contiguous(), matrices, offs=groups.ends)
    y = x.new_empty(len(x), matrices.shape[2])
    for rows, matrix, result in zip(x.split(groups.counts), matrices, y.split(groups.counts), strict=True):
        if len(rows):
            torch.mm(rows, matrix, out=result)
    return y
