"""The fast paths that each tiny model must take on a GPU.

The self-tests turn a failing fast path off, and training then goes on correctly. A test that only compares
gradients would therefore pass with every CUDA kernel broken.
"""

import torch

from adaptgrit.kernels import liger

_PARTS_LACKED = {
    "gemma2": {"attention"},
    "phi3": {"QKV"},
    "gpt2": {"QKV", "gated MLP", "RMSNorm", "RoPE"},
    "neox": {"QKV", "gated MLP", "RMSNorm"},
    "bloom": {"QKV", "batches", "prefixes", "gated MLP", "RMSNorm", "RoPE", "attention"},
    "falcon": {"QKV", "batches", "prefixes", "gated MLP", "RMSNorm", "attention"},
    "mixtral": {"gated MLP"},
}
_LLAMA_BLOCKS = {"llama", "mistral", "qwen2", "qwen3"}


def expected_attention(dtype):
    has_flash = torch.cuda.get_device_capability() >= (8, 0) and dtype != "fp32"
    return "flash attention" if has_flash else "memory-efficient attention"


def expected_fast_paths(family, dtype):
    """As `GritModel.fast_paths` names them, for default adapters."""
    maker = "Liger" if liger.is_installed() else "fused"
    paths = {"batches": "packed batches", "loss": "chunked loss", "adapters": "fused adapters"}
    paths |= {part: f"{maker} {part}" for part in ("gated MLP", "RMSNorm", "RoPE")}
    paths |= {"QKV": "fused QKV", "attention": expected_attention(dtype), "prefixes": "shared prefixes"}
    if liger.is_installed() and family in _LLAMA_BLOCKS:
        paths["residual norm"] = "Liger residual norm"
    if liger.is_installed() and dtype != "fp32" and family != "gemma2":
        paths["softmax"] = "Liger softmax"
    if family.startswith("gemma"):
        # Liger's gate is SiLU, and Gemma's is GELU.
        paths["gated MLP"] = "fused gated MLP"
    return {part: path for part, path in paths.items() if part not in _PARTS_LACKED.get(family, ())}
