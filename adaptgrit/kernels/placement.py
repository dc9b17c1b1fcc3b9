"""Puts arrays on a device, and tells whether a tensor is on a GPU, or stands for one there in a memory forecast."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

_META_IS_GPU = ContextVar("meta_is_gpu", default=True)


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or (tensor.is_meta and _META_IS_GPU.get())


@contextmanager
def forecasting_for(is_gpu: bool) -> Iterator[None]:
    """Within the block, the meta device stands for a GPU or for a CPU. Outside any, it stands for a GPU."""
    token = _META_IS_GPU.set(is_gpu)
    try:
        yield
    finally:
        _META_IS_GPU.reset(token)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return the array as a tensor on `device`.

    A copy to a GPU goes through pinned memory, so the host can prepare the next micro-batch while the GPU works.
    """
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if torch.device(device).type == "cuda" else tensor).to(device, non_blocking=True)
