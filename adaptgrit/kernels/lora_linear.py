"""A frozen linear layer plus its adapter, as one autograd function. PEFT's own forward is the plain reference."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F


class _LoraLinear(torch.autograd.Function):
    """y = x W^T + bias + (s u A^T) B^T, where u is x after dropout, or x itself. With low = s u A^T:

        d low = dy B        dB = dy^T low        dA = s (d low)^T u        dx = dy W        du = s (d low) A

    Only u and the narrow `low` are saved. A quantised W is expanded for one product and then dropped.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        dropped: torch.Tensor | None,
        a: torch.Tensor,
        b: torch.Tensor,
        dense_weight: Callable[[], torch.Tensor],
        bias: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        u = x if dropped is None else dropped
        low = (u @ a.to(x.dtype).T).mul_(scale)
        ctx.save_for_backward(u, low, a, b)
        ctx.dense_weight, ctx.scale, ctx.has_dropout = dense_weight, scale, dropped is not None
        return F.linear(x, dense_weight(), bias).addmm_(low, b.to(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        u, low, a, b = ctx.saved_tensors
        grad_low = (grad_y @ b.to(u.dtype)).mul_(ctx.scale)
        grad_x = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_x = grad_y @ ctx.dense_weight()
            if ctx.has_dropout:
                grad_dropped = grad_low @ a.to(u.dtype)
            else:
                grad_x.addmm_(grad_low, a.to(u.dtype))
        return grad_x, grad_dropped, (grad_low.T @ u).to(a.dtype), (grad_y.T @ low).to(b.dtype), None, None, None


def lora_linear(
    x: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    dense_weight: Callable[[], torch.Tensor],
    bias: torch.Tensor | None,
    scale: float,
    dropout: float = 0.0,
) -> torch.Tensor:
    """`x` [..., in] has the weight's type; the factors `a` [rank, in] and `b` [out, rank] are fp32."""
    rows = x.reshape(-1, x.shape[-1])
    dropped = F.dropout(rows, dropout) if dropout else None
    return _LoraLinear.apply(rows, dropped, a, b, dense_weight, bias, scale).view(*x.shape[:-1], len(b))
