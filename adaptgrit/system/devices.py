"""Picks the device, its backend and the dtype; seeds its random numbers, and recognises its errors."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
import xxhash
from safetensors import SafetensorError

from adaptgrit.system.backend import Backend
from adaptgrit.system.cpu import CpuBackend
from adaptgrit.system.cpu_matmul import has_native_bf16
from adaptgrit.system.cuda import CudaBackend, cuda_version, has_nvidia_gpu
from adaptgrit.utils.errors import InputError, RunError, summarise
from adaptgrit.utils.threads import TORCH_STATE_LOCK

logger = logging.getLogger(__name__)
_warn_once = cache(logger.warning)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
CPU = torch.device("cpu")
BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend()}
_OR_USE_THE_CPU = 'To use the CPU, set CUDA_VISIBLE_DEVICES="".'


def pick_device() -> torch.device:
    """Return the current GPU, or the CPU if there is none. Raise `InputError` for a GPU that torch cannot use."""
    if not uses_gpus():
        return CPU
    try:
        device = torch.device("cuda", torch.cuda.current_device())
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise _cuda_failure(error) from error
    _require_kernels_for(device)
    return device


def uses_gpus() -> bool:
    """Whether work runs on GPUs. Raise `InputError` if there are some and CUDA cannot start. Takes no GPU memory."""
    if torch.cuda.is_available():
        return True
    if not has_nvidia_gpu():
        return False
    if not torch.version.cuda:
        # Such a build is usually installed on purpose.
        _warn_once(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} is built without CUDA, so the CPU is used. "
            'Install a CUDA build of torch, or set CUDA_VISIBLE_DEVICES="" to silence this.'
        )
        return False
    try:
        # This raises the error that `is_available` keeps to itself.
        torch.cuda.init()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise _cuda_failure(error) from error
    return True


def _cuda_failure(error: Exception) -> InputError:
    """Return the refusal for a machine on which starting CUDA raised `error`."""
    supported, built_for = cuda_version(), torch.version.cuda
    # A driver runs every build of its own major version of CUDA, and of earlier ones.
    if supported and built_for and supported[0] < int(built_for.partition(".")[0]):
        return InputError(
            f"the NVIDIA driver supports CUDA {supported[0]}.{supported[1]}, "
            f"and torch {torch.__version__} is built for CUDA {built_for}.\n"
            f"Update the driver, or install a torch for CUDA {supported[0]} from pytorch.org. {_OR_USE_THE_CPU}"
        )
    checks = "that `nvidia-smi` works, and reboot if the driver was just updated"
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen:
        checks = f"that `nvidia-smi` works, and lists the GPUs of CUDA_VISIBLE_DEVICES={chosen}"
    return InputError(
        f"this machine has a GPU, but CUDA cannot start ({summarise(error)}).\nCheck {checks}. {_OR_USE_THE_CPU}"
    )


def _require_kernels_for(device: torch.device) -> None:
    """Refuse a GPU that this build of torch was not compiled for, on which the first kernel would fail."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:
        # ROCm names its targets otherwise.
        return
    capability = torch.cuda.get_device_capability(device)
    for kind, major, minor in targets:
        # Machine code ("sm") runs on later GPUs of its own generation, and PTX ("compute") on all later ones.
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return
    raise InputError(
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)}, "
        f"of compute capability {capability[0]}.{capability[1]}.\n"
        f"Install a build from pytorch.org that has: older GPUs need one for an older CUDA. {_OR_USE_THE_CPU}"
    )


def backend_of(device: torch.device) -> Backend:
    return BACKENDS[device.type]


def compute_capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def half_dtype(device: torch.device) -> str:
    """Return the name of the best 16-bit dtype that the device computes in."""
    # torch.cuda.is_bf16_supported() is true on a T4 too, where bf16 is emulated.
    capability = compute_capability(device)
    return "fp16" if capability and capability < (8, 0) else "bf16"


def pick_dtype(wanted: str, device: torch.device) -> str:
    """Resolve --dtype for the device, and refuse bf16 on a GPU that lacks it."""
    if device.type == "cpu":
        fastest = "bf16" if has_native_bf16() else "fp32"
        return fastest if wanted == "auto" else wanted
    if wanted == "bf16" and half_dtype(device) != "bf16":
        raise InputError(f"{torch.cuda.get_device_name(device)} has no bf16 arithmetic.\nUse --dtype fp16.")
    return half_dtype(device) if wanted == "auto" else wanted


def seed_of(*identity: object) -> int:
    return xxhash.xxh32_intdigest(repr(identity).encode())


@contextmanager
def seeded(device: torch.device, *identity: object) -> Iterator[None]:
    """Seed torch's generators from `identity` within the block, and restore them afterwards."""
    seed = seed_of(*identity)
    with TORCH_STATE_LOCK, torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that memory ran out. cuBLAS, cuSOLVER, Triton, NCCL and the CPU each word it otherwise."""
    signs = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED", "Failed to CUDA calloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def peak_memory_bytes(device: torch.device) -> int:
    """Return the peak so far: of allocated memory on a GPU, and of the process's resident memory on a CPU."""
    return backend_of(device).peak_bytes(device)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


@contextmanager
def machine_faults() -> Iterator[None]:
    """Turn a full disk or a full GPU into a `RunError`. Neither is a bug, so neither should show a traceback."""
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
