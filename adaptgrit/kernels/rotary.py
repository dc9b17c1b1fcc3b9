"""Rotary position embedding without temporaries. The model's own `apply_rotary_pos_emb` is the plain reference."""

from typing import Any

import torch


def _turn(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, sign: int) -> torch.Tensor:
    width = cos.shape[-1]
    first, second, sin = slice(0, width // 2), slice(width // 2, width), sin[..., : width // 2]
    y = torch.empty_like(x)
    torch.mul(x[..., :width], cos, out=y[..., :width])
    y[..., first].addcmul_(x[..., second], sin, value=-sign)
    y[..., second].addcmul_(x[..., first], sin, value=sign)
    if width < x.shape[-1]:
        y[..., width:] = x[..., width:]
    return y


class _Rotate(torch.autograd.Function):
    """Turns each pair (x[i], x[i + width / 2]) by its angle. The gradient is turned back by the same angle."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.angles = cos, sin
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.angles
        return _turn(grad_y, cos, sin, -1), None, None


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """States are [batch, heads, num_tokens, dim], and `cos` and `sin` [batch, num_tokens, width of at most dim]."""
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)
