"""Gives freed memory back to the system, on the GPU and on the host alike."""

import gc

import torch

from adaptgrit.backends.heap import trim_heap


def trim_allocators() -> None:
    """Release the memory that the allocators have cached."""
    torch.cuda.empty_cache()
    trim_heap()


def release_memory() -> None:
    """Release the memory of a model or micro-batch that has been dropped, whose tensors may be in reference cycles."""
    gc.collect()
    trim_allocators()
