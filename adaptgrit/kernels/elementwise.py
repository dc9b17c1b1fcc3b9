"""RMSNorm and rotary position embedding without temporary tensors. The model's own layers are the reference."""

from typing import Any

import torch


def rms_norm(x: torch.Tensor, scale: torch.Tensor, eps: float) -> torch.Tensor:
    """Return the RMSNorm of `x` [..., dim] with the frozen fp32 weight `scale` [dim]."""
    return _RmsNorm.apply(x, scale, eps)


class _RmsNorm(torch.autograd.Function):
    """Computes y = x r w, with r = (mean(x^2) + eps)^-1/2. With g = dy w:    dx = r (g - x r^2 mean(g x))

    It computes in fp32 but saves x in its original dtype, whereas plain autograd saves an fp32 copy.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, scale: torch.Tensor, eps: float) -> torch.Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=scale.dtype)
        r = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, r)
        ctx.scale = scale
        return (x * r).mul_(scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        x, r = ctx.saved_tensors
        g = grad_y * ctx.scale
        along_x = (g * x).mean(-1, keepdim=True).mul_(r).mul_(r)
        return g.addcmul_(x, along_x, value=-1).mul_(r).to(x.dtype), None, None


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `query` and `key`, both [batch, heads, num_tokens, dim], with the rotary embedding applied.

    `cos` and `sin` are [batch, num_tokens, width], where width is at most dim.
    """
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)


class _Rotate(torch.autograd.Function):
    """Rotates each pair (x[i], x[i + width / 2]) by its angle. Backward rotates the gradient by the opposite angle."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.angles = cos, sin
        return _apply_rotation(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.angles
        return _apply_rotation(grad_y, cos, sin, -1), None, None


def _apply_rotation(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, sign: int) -> torch.Tensor:
    """Return `x` rotated by the angles, or by their negatives if `sign` is -1. Dimensions beyond `cos` are copied."""
    width = cos.shape[-1]
    first, second = slice(0, width // 2), slice(width // 2, width)
    y = torch.empty_like(x)
    torch.mul(x[..., :width], cos, out=y[..., :width])
    y[..., first].addcmul_(x[..., second], sin[..., first], value=-sign)
    y[..., second].addcmul_(x[..., first], sin[..., first], value=sign)
    if width < x.shape[-1]:
        y[..., width:] = x[..., width:]
    return y
