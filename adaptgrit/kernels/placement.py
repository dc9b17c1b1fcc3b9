"""Tells the kernels whether they run on a GPU, also in a memory forecast, where every tensor is on the meta device."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
