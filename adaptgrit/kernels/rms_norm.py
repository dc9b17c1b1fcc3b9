"""RMSNorm with a frozen weight, as one autograd function. The model's norm layer is the reference."""

from typing import Any

import torch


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


def rms_norm(x: torch.Tensor, scale: torch.Tensor, eps: float) -> torch.Tensor:
    """Return the RMSNorm of `x` [..., dim] with the frozen fp32 weight `scale` [dim]."""
    return _RmsNorm.apply(x, scale, eps)
