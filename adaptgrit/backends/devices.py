"""The device, the arithmetic type, and seeded randomness on them."""

import platform
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError

from adaptgrit.errors import InputError, RunError, summarise
from adaptgrit.shared_state import TORCH_STATE_LOCK, SharedContext

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
CPU = torch.device("cpu")


def pick_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else CPU


def compute_capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def is_wsl() -> bool:
    """Whether this is WSL2, whose CUDA driver supports managed and virtual memory only in part."""
    return "microsoft" in platform.release().lower()


def half_dtype(device: torch.device) -> str:
    # torch.cuda.is_bf16_supported() is true on a T4 too, where bf16 is emulated.
    capability = compute_capability(device)
    return "fp16" if capability and capability < (8, 0) else "bf16"


def pick_dtype(wanted: str, device: torch.device) -> str:
    if device.type == "cpu":
        return "fp32" if wanted == "auto" else wanted
    if wanted == "bf16" != half_dtype(device):
        raise InputError(f"{torch.cuda.get_device_name(device)} has no bf16 arithmetic.\nUse --dtype fp16.")
    return half_dtype(device) if wanted == "auto" else wanted


@contextmanager
def seeded(device: torch.device, *identity: object) -> Iterator[None]:
    """Within the block, random numbers depend on `identity` alone. The caller's generators are left as they were."""
    seed = xxhash.xxh32_intdigest(repr(identity).encode())
    with TORCH_STATE_LOCK, torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


@contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """Only the steps take it, so that probes, PiSSA's SVD and stored outputs keep all of fp32."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if allowed:
        matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        if allowed:
            matmul.fp32_precision = before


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
WITHOUT_CUDNN_ATTENTION = SharedContext(_disabling_cudnn_attention)


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, cuSOLVER, Triton, NCCL and the CPU's allocator each report it as a RuntimeError in their own words."""
    signs = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED", "Failed to CUDA calloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def peak_memory_bytes(device: torch.device) -> int:
    """The most so far: allocated device memory on a GPU, and the process's resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage also counts the peak of the process that started this one, so it comes second.
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * (int(kibibytes[1]) if kibibytes else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


@contextmanager
def machine_faults() -> Iterator[None]:
    """A full disk or card is no bug, so it gets a message rather than a traceback."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(
                f"the device ran out of memory ({summarise(error).partition('. GPU')[0]}).\n"
                "Free it of other work, or use --bits 4."
            ) from error
        # The tokenizers library raises a bare Exception, with Rust's wording.
        if isinstance(error, OSError | SafetensorError) or "(os error " in str(error):
            raise RunError(
                f"a file could not be read or written ({summarise(error)}).\n"
                "Check free space and permissions. Earlier checkpoints are intact."
            ) from error
        raise
