"""Gives freed memory back to the system, on the GPU and on the host alike."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from adaptgrit.backends.heap import map_tensors_afresh, restore_heap, trim_heap


def trim_allocators() -> None:
    """Release the memory that the allocators have cached, except pinned memory, which is slow to allocate again."""
    torch.cuda.empty_cache()
    trim_heap()


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Give each host tensor back as it is freed, for work that streams through weights and would leave many holes."""
    trim_heap()
    map_tensors_afresh()
    try:
        yield
    finally:
        restore_heap()


def release_memory() -> None:
    """Release the memory of a model or micro-batch that has been dropped, whose tensors may be in reference cycles."""
    gc.collect()
    trim_allocators()
    release_pinned_memory()


def release_pinned_memory() -> None:
    """Release the pinned host memory that torch has cached, which after offloading can be most of the host's."""
    if not torch.cuda.is_initialized():
        return
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()
    else:
        # torch 2.11 has only the private call.
        torch._C._host_emptyCache()
