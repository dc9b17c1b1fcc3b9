"""Finds the fastest way in which this CPU multiplies matrices: in which dtype, and through which library."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from adaptgrit.shared_state import SharedContext

# Between fp32's relative error, which is about 1e-7, and bf16's, which is about 2e-3.
_MAX_FP32_ERROR = 1e-5


def has_native_bf16() -> bool:
    """Whether torch has bf16 instructions to multiply with. Without them, bf16 is several times slower than fp32."""
    features = torch.cpu.get_capabilities()
    has_instructions = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    # ATEN_CPU_CAPABILITY can hold torch to older instructions.
    return has_instructions and torch.backends.cpu.get_cpu_capability() == "AVX512" and _has_onednn()


@cache
def prefers_onednn() -> bool:
    """Whether fp32 is faster through oneDNN than through MKL, which uses AVX-512 only on Intel's CPUs.

    A rule decides it, and not a timing, so that a run rounds alike each time that it starts.
    """
    features = torch.cpu.get_capabilities()
    is_amd_with_avx512 = "AMD" in features.get("cpu_name", "") and features.get("avx512_f")
    if not (is_amd_with_avx512 and torch.backends.mkl.is_available() and _has_onednn()) or features.get("amx_bf16"):
        return False
    matrix = torch.arange(2.0**16, dtype=torch.float32, device="cpu").sin().view(256, 256)
    exact = matrix.double() @ matrix.double().T
    with _through_onednn():
        return bool(torch.dist((matrix @ matrix.T).double(), exact) < _MAX_FP32_ERROR * exact.norm())


def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


@contextmanager
def _through_onednn() -> Iterator[None]:
    """Send fp32 matmuls to oneDNN.

    torch's only switch for that is the one that permits oneDNN to round the operands to bf16. oneDNN does so only with
    AMX, and `prefers_onednn` checks that the product keeps fp32's precision.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@contextmanager
def _choosing_library() -> Iterator[None]:
    if not prefers_onednn():
        yield
        return
    with _through_onednn():
        yield


FASTEST_FP32 = SharedContext(_choosing_library)
