"""Asks NVIDIA's driver what torch does not tell: whether GPUs exist that it cannot use, and what they support."""

import ctypes
import os
from pathlib import Path
from typing import Any

import torch

# From cuda.h.
_SUCCESS, _ERROR_STUB_LIBRARY, _ERROR_NO_DEVICE = 0, 34, 100
_ATTRIBUTE_MANAGED_MEMORY, _ATTRIBUTE_CONCURRENT_MANAGED_ACCESS = 83, 89
_ATTACH_HOST = 2

_TRIAL_BYTES = 4096
DEVICE_FOLDER = Path("/dev")


def load_library() -> Any:
    """Return the driver's library, or None if it is not installed."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def has_nvidia_gpu() -> bool:
    """Whether this process was given an NVIDIA GPU, whether or not torch can use it."""
    # An empty value hides every GPU, and so does -1 or Slurm's "NoDevFiles".
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and not chosen.lstrip().startswith((*"0123456789", "GPU-", "MIG-")):
        return False
    # torch counts with NVML, which works with a driver that is too old for CUDA.
    if torch.version.cuda and torch.cuda.device_count() > 0:
        return True
    library = load_library()
    if library is None:
        return False
    status = library.cuInit(0)
    if status == _SUCCESS:
        return True
    if status == _ERROR_STUB_LIBRARY:
        return False
    if status == _ERROR_NO_DEVICE and chosen is None:
        # As in a Slurm job without GPUs, on a node that has some.
        return False
    # The library also fails on a machine without a GPU, such as a cluster's login node.
    return any(DEVICE_FOLDER.glob("nvidia[0-9]*"))


def cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports, as (major, minor), or None if the driver does not say."""
    library, version = load_library(), ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.pointer(version)) != _SUCCESS or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10


def supports_paging() -> bool:
    """Whether the current GPU has managed memory that the driver can move to the host on demand."""
    library, device = load_library(), ctypes.c_int()
    # This also makes torch's context current in this thread, which the allocation below needs.
    torch.cuda.synchronize()
    if library is None or library.cuDeviceGet(ctypes.pointer(device), torch.cuda.current_device()) != _SUCCESS:
        return False
    for attribute in (_ATTRIBUTE_MANAGED_MEMORY, _ATTRIBUTE_CONCURRENT_MANAGED_ACCESS):
        value = ctypes.c_int()
        if library.cuDeviceGetAttribute(ctypes.pointer(value), attribute, device) != _SUCCESS or not value.value:
            return False
    # Software that shares a GPU may pass on the card's attributes, and still refuse the call.
    address = ctypes.c_uint64()
    if library.cuMemAllocManaged(ctypes.pointer(address), ctypes.c_size_t(_TRIAL_BYTES), _ATTACH_HOST) != _SUCCESS:
        return False
    library.cuMemFree_v2(address)
    return True
