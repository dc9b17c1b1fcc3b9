"""The CUDA backend."""

import logging
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MappingProxyType

import torch

from adaptgrit.backends import driver
from adaptgrit.backends.allocator import release_pinned_memory
from adaptgrit.backends.base import Backend
from adaptgrit.backends.cards import find_card
from adaptgrit.backends.variables import ALLOCATOR_VARIABLES
from adaptgrit.errors import summarise
from adaptgrit.shared_state import SharedContext
from adaptgrit.sizes import GIB, MIB

logger = logging.getLogger(__name__)

# Memory that no tensor accounts for. These are allowances, which no GPU has confirmed.
_CONTEXT_BYTES = 700 * MIB
_NCCL_BYTES = 600 * MIB
_HOST_BYTES = GIB
# Left free for what cuBLAS, cuSOLVER, Triton and lazily loaded kernels take outside torch's allocator: at first, and
# once the start-up probes have run them.
_RESERVE_BYTES, _WARM_RESERVE_BYTES = 512 * MIB, 256 * MIB
_TRIAL_SEGMENT_BYTES = 32 * MIB


class CudaBackend(Backend):
    kind = "cuda"
    is_gpu = True
    memory_margin = 0.07
    max_microbatch_tokens = MappingProxyType({"embed": 16384, "lm_loss": 16384})
    min_microbatch_tokens = 512
    efficient_microbatch_tokens = 2048
    inference_microbatch_tokens = 8192

    def runtime_bytes(self, process_bytes: int, num_processes: int) -> int:
        return _CONTEXT_BYTES + (_NCCL_BYTES if num_processes > 1 else 0)

    def host_runtime_bytes(self, process_bytes: int) -> int:
        return process_bytes + _HOST_BYTES

    def free_bytes(self, device: torch.device, host_bytes: int, num_processes: int) -> int:
        # The forecast counts the context and NCCL, which have taken their memory already.
        return max(0, torch.cuda.mem_get_info(device)[0] - _RESERVE_BYTES) + self.runtime_bytes(0, num_processes)

    def reserved_bytes(self, device: torch.device) -> int:
        return torch.cuda.memory_reserved(device)

    def remeasure(self, device: torch.device, limit: int, own_bytes: int) -> int:
        return min(limit, torch.cuda.mem_get_info(device)[0] + own_bytes - _WARM_RESERVE_BYTES)

    def peak_bytes(self, device: torch.device) -> int:
        return torch.cuda.max_memory_allocated(device)

    def limit_memory(self, device: torch.device, num_bytes: int) -> None:
        # Past the cap, torch raises an error that a step recovers from, where WSL2 would spill into slow host memory.
        fraction = max(0, num_bytes) / torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, fraction), device)

    @contextmanager
    def training(self, device: torch.device) -> Iterator[None]:
        try:
            with expandable_segments(device), _WITHOUT_CUDNN_ATTENTION:
                yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, device)
            torch.cuda.empty_cache()
            release_pinned_memory()

    @contextmanager
    def using(self, device: torch.device) -> Iterator[None]:
        # A new thread's current GPU is the first, and Triton launches on the current one.
        with torch.cuda.device(device), _WITHOUT_CUDNN_ATTENTION:
            yield

    def peak_flops(self, device: torch.device, dtype: torch.dtype) -> float | None:
        card = find_card(torch.cuda.get_device_name(device))
        return card.flops if card and dtype != torch.float32 else None

    def paging_obstacle(self) -> str | None:
        if _is_wsl():
            return "WSL2 does not fully support managed memory"
        # A ROCm build has no NVIDIA driver to ask.
        if not torch.version.hip and not driver.supports_paging():
            return "the driver cannot page this GPU's memory, as is usual on a virtual GPU"
        return None


def expandable_segments(device: torch.device) -> AbstractContextManager[None]:
    """Let the allocator grow its segments, since micro-batches of ever new sizes would fragment fixed ones.

    The user's own allocator settings stand. WSL2 and ROCm lack the virtual memory calls, or part of them.
    """
    if any(name in os.environ for name in ALLOCATOR_VARIABLES) or _is_wsl() or torch.version.hip:
        return nullcontext()
    return _expanding_segments(device)


@contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """Let fp32 matrix products round to TF32. Only steps use it, so probes, the SVD and stored outputs stay exact."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if allowed:
        matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        if allowed:
            matmul.fp32_precision = before


def can_pin_activations() -> bool:
    """Whether offloaded activations may fill the host with pinned memory, of which WSL2 allows little."""
    return not _is_wsl()


def _is_wsl() -> bool:
    """Whether this is WSL2, whose CUDA driver supports managed and virtual memory only in part."""
    return "microsoft" in platform.release().lower()


@contextmanager
def _expanding_segments(device: torch.device) -> Iterator[None]:
    def set_expandable(is_on: bool) -> None:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{is_on}")

    torch.cuda.empty_cache()
    try:
        try:
            set_expandable(True)
            # Some virtual GPUs refuse the first mapping.
            torch.empty(_TRIAL_SEGMENT_BYTES, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            set_expandable(False)
            logger.info("Expandable segments are off (%s).", summarise(error))
        yield
    finally:
        set_expandable(False)


@contextmanager
def _disabling_cudnn_attention() -> Iterator[None]:
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


# From sm90, SDPA prefers cuDNN, which builds a plan for each new shape. Our shapes change with every sequence, and
# with every generated token.
_WITHOUT_CUDNN_ATTENTION = SharedContext(_disabling_cudnn_attention)
