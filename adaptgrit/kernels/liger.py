"""Wraps liger-kernel's Triton kernels in the signatures of the portable ones. liger is imported on first use.

Where its autograd functions would copy a strided tensor or make the host wait, the functions below them are called.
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


class _ResidualNorm(torch.autograd.Function):
    """Returns norm(s) and s, for s = residual + update. One kernel gives the sum of their gradients."""

    @staticmethod
    def forward(
        ctx: Any, residual: torch.Tensor, update: torch.Tensor | None, scale: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward
        from liger_kernel.ops.rms_norm import rms_norm_forward

        if update is None:
            normed, _, rstd, *launch, mode = rms_norm_forward(residual, scale, eps, 0.0, _IN_FP32, None)
            total = residual
        else:
            normed, total, rstd, *launch, _, mode = fused_add_rms_norm_forward(
                update, residual, scale, eps, 0.0, _IN_FP32
            )
        ctx.save_for_backward(total, rstd)
        ctx.scale, ctx.settings = scale, (0.0, mode, *launch)
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad_normed: torch.Tensor, grad_total: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_backward

        total, rstd = ctx.saved_tensors
        grads = grad_normed.contiguous(), grad_total.contiguous()
        gradient, *_ = fused_add_rms_norm_backward(
            *grads, total, ctx.scale, rstd, *ctx.settings, num_stages=2, in_place=False, needs_dw=False
        )
        return gradient, gradient if ctx.needs_input_grad[1] else None, None, None


def residual_norm(
    residual: torch.Tensor, update: torch.Tensor | None, scale: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Add any `update` to the residual stream. Return the sum's RMSNorm, and the sum."""
    return _ResidualNorm.apply(residual.contiguous(), update, scale, eps)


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

    (num_rows, vocab_size), losses = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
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
