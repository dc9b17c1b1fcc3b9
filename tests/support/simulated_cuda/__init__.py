"""A simulated CUDA device for a machine without one. docs/gpu.md says what it can and cannot show.

Tensors stay CPU tensors with real values. A mark on each storage says which device it stands for, `.device` reports
the mark, and every operator is checked as CUDA would check it.

    install("l4")                           # for the rest of the process
    with counting_syncs() as syncs: ...     # what made the host wait, and where
    with memory.taken_outside(2**30): ...   # as cuBLAS or NCCL would take it
    memory.paged_allocations                # the size of each managed buffer that bitsandbytes has asked for
    memory.host_cache_releases              # how often pinned memory was released

`python -m tests.support.simulated_cuda l4 train --config quickstart` runs a command on a simulated card.
"""

import importlib
import os

from tests.support.simulated_cuda.allocator import memory
from tests.support.simulated_cuda.cards import CARDS
from tests.support.simulated_cuda.syncs import counting_syncs

__all__ = ["CARDS", "counting_syncs", "install", "memory"]


def install(name):
    """Make torch see the card of this name, in every thread that starts from now on. It cannot be undone."""
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    # torch.compile would build kernels for a real card.
    importlib.import_module("torch._dynamo").config.disable = True
    # These libraries choose their backends on import, and must find the CPU's.
    for module in ("bitsandbytes", "peft", "transformers.modeling_utils"):
        importlib.import_module(module)
    from tests.support.simulated_cuda import attention, dispatch, driver, nccl, paging, runtime, tensors, triton_kernels

    card = CARDS[name]
    memory.capacity = card.total_memory
    tensors.install()
    runtime.install(card)
    driver.install()
    attention.install(card)
    paging.install()
    nccl.install()
    triton_kernels.install()
    dispatch.install(card)
