"""Wraps liger-kernel's Triton kernels in the signatures of the portable ones. liger is imported on first use.

Where its autograd functions would copy a strided tensor, make the host wait or compile again, the functions and
kernels below them are called. Those are private, so pyproject.toml bounds liger's version.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

# The casting mode that computes a norm in fp32.
_IN_FP32 = "gemma"
_MAX_LOGITS_PER_BLOCK = 2**15


def is_installed() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def rms_norm(x: torch.Tensor, scale: torch.Tensor, eps: float) -> torch.Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # The last argument turns off the in-place backward pass, which would overwrite a gradient that a residual
    # connection may share.
    return LigerRMSNormFunction.apply(x, scale, eps, 0.0, _IN_FP32, False)


def residual_norm(
    residual: torch.Tensor, update: torch.Tensor | None, scale: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Add any `update` to the residual stream. Return the sum's RMSNorm, and the sum."""
    return _ResidualNorm.apply(residual.contiguous(), update, scale, eps)


class _ResidualNorm(torch.autograd.Function):
    """Returns norm(s) and s, for s = residual + update. One kernel gives the sum of their gradients."""

    @staticmethod
    def forward(
        ctx: Any, residual: torch.Tensor, update: torch.Tensor | None, scale: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward
        from liger_kernel.ops.rms_norm import rms_norm_forward

        if update is None:
            normed, _, rstd, block_size, num_warps, mode = rms_norm_forward(residual, scale, eps, 0.0, _IN_FP32, None)
            total = residual
        else:
            normed, total, rstd, block_size, num_warps, _, mode = fused_add_rms_norm_forward(
                update, residual, scale, eps, 0.0, _IN_FP32
            )
        ctx.save_for_backward(total, rstd)
        ctx.scale, ctx.casting_mode, ctx.block_size, ctx.num_warps = scale, mode, block_size, num_warps
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad_normed: torch.Tensor, grad_total: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from liger_kernel.ops.fused_add_rms_norm import _fused_add_rms_norm_backward_kernel
        from liger_kernel.ops.utils import torch_to_triton_dtype

        total, rstd = ctx.saved_tensors
        width = total.shape[-1]
        num_rows = total.numel() // width
        gradient = torch.empty_like(total, memory_format=torch.contiguous_format)
        # liger's own wrapper divides the rows among the multiprocessors, to sum the gradient of the norm's weight. Each
        # one's share is a compile-time constant, so most new sizes would compile. That weight is frozen here, so each
        # row gets a program of its own, as in the forward pass.
        _fused_add_rms_norm_backward_kernel[(num_rows,)](
            dY_ptr=grad_normed.contiguous(),
            dY_row_stride=width,
            dS_out_ptr=grad_total.contiguous(),
            dS_out_row_stride=width,
            dX_ptr=gradient,
            dX_row_stride=width,
            X_ptr=total,
            X_row_stride=width,
            X_dtype=torch_to_triton_dtype[total.dtype],
            W_ptr=ctx.scale,
            W_row_stride=ctx.scale.stride(0),
            RSTD_ptr=rstd,
            RSTD_row_stride=rstd.stride(0),
            dW_ptr=None,
            dW_row_stride=0,
            n_rows=num_rows,
            n_cols=width,
            offset=0.0,
            rows_per_program=1,
            casting_mode=ctx.casting_mode,
            BLOCK_SIZE=ctx.block_size,
            has_dS_out=True,
            COMPUTE_DW=False,
            num_warps=ctx.num_warps,
            num_stages=2,
        )
        return gradient, gradient if ctx.needs_input_grad[1] else None, None, None


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    # The kernel has one table of angles for all of a batch's rows, so they are laid end to end.
    shape = len(query), query.shape[2]
    states = [each.transpose(1, 2).flatten(0, 1)[None] for each in (query, key)]
    angles = [each.expand(*shape, -1).flatten(0, 1) for each in (cos, sin)]
    rotated = LigerStridedRopeFunction.apply(*states, *angles, cos.shape[-1], 1)
    query, key = (each.squeeze(0).unflatten(0, shape).transpose(1, 2) for each in rotated)
    return query, key


class SiluGating:
    def forward(self, gate_up: torch.Tensor) -> torch.Tensor:
        from liger_kernel.ops.swiglu import swiglu_fused_gate_up_forward

        return swiglu_fused_gate_up_forward(gate_up)[1]

    def recompute(self, gate_up: torch.Tensor) -> tuple[torch.Tensor, Callable[[torch.Tensor], object]]:
        from liger_kernel.ops.swiglu import swiglu_fused_gate_up_backward

        return self.forward(gate_up), partial(swiglu_fused_gate_up_backward, gate_up, in_place=True)


def softmax_loss(logits: torch.Tensor, targets: torch.Tensor, needs_grad: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the summed cross-entropy in fp32, and the logits overwritten with its gradient if that is needed."""
    import triton
    from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel

    num_rows, vocab_size = logits.shape
    losses = logits.new_empty(num_rows, dtype=torch.float32)
    # liger's own wrapper reads three values back from the device, to count and check the targets.
    liger_cross_entropy_kernel[(num_rows,)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=targets,
        Y_stride=targets.stride(0),
        loss_ptr=losses,
        loss_stride=1,
        n_cols=vocab_size,
        n_non_ignore=1,
        sum_non_ignore_weight=1,
        ignore_index=-100,
        reduction="sum",
        HAS_GRADIENTS=needs_grad,
        BLOCK_SIZE=min(_MAX_LOGITS_PER_BLOCK, triton.next_power_of_2(vocab_size)),
        num_warps=16 if torch.version.hip else 32,
        **dict.fromkeys(["weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr", "softcap"]),
        **dict.fromkeys(["token_accuracy_stride", "predicted_tokens_stride"], 0),
        **dict.fromkeys(["weight_sum", "lse_square_scale", "label_smoothing"], 0.0),
        **dict.fromkeys(["RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS"], False),
        **dict.fromkeys(["HAS_WEIGHT", "HAS_SOFTCAPPING"], False),
    )
    return losses.sum(), logits
