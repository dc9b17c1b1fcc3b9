"""Wraps liger-kernel's Triton kernels in the signatures of the portable ones. liger is imported on first use."""

import importlib.util

import torch


def is_installed() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def rms_norm(x: torch.Tensor, scale: torch.Tensor, eps: float) -> torch.Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # The "gemma" casting mode computes in fp32. The last argument turns off the in-place backward pass, which would
    # overwrite a gradient that a residual connection may share.
    return LigerRMSNormFunction.apply(x, scale, eps, 0.0, "gemma", False)


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    from liger_kernel.ops.rope import LigerRopeFunction

    return LigerRopeFunction.apply(query, key, cos, sin)


def silu_gating(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)
