"""Fuses a frozen linear layer and its LoRA adapter into one autograd function. PEFT's forward is the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class FrozenLinear:
    """The forward and backward arithmetic of a frozen linear layer with a LoRA adapter.

    y = x W^T + bias + (s u A^T) B^T, where s is the LoRA scale, and u is x after any dropout. With low = s u A^T:

        d low = dy B        dB = dy^T low        dA = s (d low)^T u        dx = dy W        du = s (d low) A

    W and the bias are fetched for one matmul and then dropped, since W may be quantised or sharded.
    """

    weight: Callable[[], torch.Tensor]
    bias: Callable[[], torch.Tensor | None]
    scale: float

    def forward(
        self, x: torch.Tensor, u: torch.Tensor, a: torch.Tensor, b: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the output y, and the rank-sized activation `low` that the backward pass needs."""
        low = (u @ a.to(x.dtype).T).mul_(self.scale)
        if u is x and _should_merge(x, a):
            return F.linear(x, self._merged_weight(a, b), self.bias()), low
        return F.linear(x, self.weight(), self.bias()).addmm_(low, b.to(x.dtype).T), low

    def backward_adapter(
        self, grad_y: torch.Tensor, u: torch.Tensor, low: torch.Tensor, b: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return s (d low), and the gradients dA and dB of the LoRA factors."""
        grad_low = (grad_y @ b.to(u.dtype)).mul_(self.scale)
        return grad_low, (u.T @ grad_low).T.to(b.dtype), (grad_y.T @ low).to(b.dtype)

    def backward_input(
        self, grad_y: torch.Tensor, grad_low: torch.Tensor, a: torch.Tensor, b: torch.Tensor
    ) -> torch.Tensor:
        """Return the input's gradient dx + du, for a layer without dropout."""
        if _should_merge(grad_y, a):
            return grad_y @ self._merged_weight(a, b)
        return (grad_y @ self.weight()).addmm_(grad_low, a.to(grad_y.dtype))

    def _merged_weight(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self.weight(), b, a, alpha=self.scale)


def _should_merge(rows: torch.Tensor, factor: torch.Tensor) -> bool:
    """Return whether to add s B A to W before the matmul, instead of adding the adapter's output to every row.

    That is cheaper when there are many rows. It needs true fp32: 16 bits, or a GPU's TF32, would round the update away.
    """
    return rows.dtype == factor.dtype and not rows.is_cuda and len(rows) > rows.shape[1]


class _LoraLinear(torch.autograd.Function):
    """A LoRA layer whose only saved activations are the adapter's input u and the rank-sized `low`."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, dropped: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor, frozen: FrozenLinear
    ) -> torch.Tensor:
        u = x if dropped is None else dropped
        y, low = frozen.forward(x, u, a, b)
        ctx.save_for_backward(u, low, a, b)
        ctx.frozen, ctx.has_dropout = frozen, dropped is not None
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        u, low, a, b = ctx.saved_tensors
        grad_low, grad_a, grad_b = ctx.frozen.backward_adapter(grad_y, u, low, b)
        grad_x = grad_dropped = None
        if ctx.needs_input_grad[0] and ctx.has_dropout:
            grad_x, grad_dropped = grad_y @ ctx.frozen.weight(), grad_low @ a.to(u.dtype)
        elif ctx.needs_input_grad[0]:
            grad_x = ctx.frozen.backward_input(grad_y, grad_low, a, b)
        return grad_x, grad_dropped, grad_a, grad_b, None


def lora_linear(
    x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, frozen: FrozenLinear, dropout: float = 0.0
) -> torch.Tensor:
    """Return the output of the frozen layer plus its LoRA adapter.

    `x` [..., in] has the weight's dtype. The factors `a` [rank, in] and `b` [out, rank] are fp32.
    """
    rows = x.reshape(-1, x.shape[-1])
    dropped = F.dropout(rows, dropout) if dropout else None
    return _LoraLinear.apply(rows, dropped, a, b, frozen).view(*x.shape[:-1], len(b))


class _FrozenMatmul(torch.autograd.Function):
    """A frozen layer without an adapter. Backward fetches the weight again, so no dense copy of it is saved."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Callable[[], torch.Tensor], bias: Any) -> torch.Tensor:
        ctx.weight = weight
        return F.linear(x, weight(), bias)

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return grad_y @ ctx.weight(), None, None


def frozen_linear(x: torch.Tensor, weight: Callable[[], torch.Tensor], bias: torch.Tensor | None) -> torch.Tensor:
    """Return the output of a frozen layer, whose [out, in] weight may be quantised or sharded."""
    return _FrozenMatmul.apply(x, weight, bias)
