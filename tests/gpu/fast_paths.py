"""The fast paths that each tiny model must take on a GPU.

The start-up probes turn a failing fast path off, and training then goes on correctly. A test that only compares
gradients would therefore pass with every CUDA kernel broken.
"""

import torch

from adaptgrit.kernels import liger

_PARTS_LACKED = {
    "gemma2": {"attention"},
    "gpt2": {"gated MLP", "RMSNorm", "RoPE"},
    "neox": {"gated MLP", "RMSNorm"},
    "bloom": {"batches", "gated MLP", "RMSNorm", "RoPE", "attention"},
    "falcon": {"batches", "gated MLP", "RMSNorm", "attention"},
    "mixtral": {"gated MLP"},
}


def expected_attention(dtype):
    has_flash = torch.cuda.get_device_capability() >= (8, 0) and dtype != "fp32"
    return "flash attention" if has_flash else "memory-efficient attention"


def expected_fast_paths(family, dtype):
    """As `GritModel.fast_paths` names them, for default adapters."""
    maker = "Liger" if liger.is_installed() else "fused"
    paths = {"batches": "packed batches", "loss": "chunked loss", "adapters": "fused adapters"}
    paths |= {part: f"{maker} {part}" for part in ("gated MLP", "RMSNorm", "RoPE")}
    paths["attention"] = expected_attention(dtype)
    if family.startswith("gemma"):
        # Liger's gate is SiLU, and Gemma's is GELU.
        paths["gated MLP"] = "fused gated MLP"
    return {part: path for part, path in paths.items() if part not in _PARTS_LACKED.get(family, ())}
