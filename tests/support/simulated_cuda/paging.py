"""bitsandbytes' managed memory. To torch such a buffer is a host tensor, and only bitsandbytes' kernels may mix it."""

import bitsandbytes as bnb
import torch

from tests.support.simulated_cuda.allocator import memory
from tests.support.simulated_cuda.placement import storage_of
from tests.support.simulated_cuda.syncs import note_sync


def _get_paged(*shape, dtype=torch.float32, device=bnb.functional.FIRST_CUDA_DEVICE):
    buffer = torch.empty(shape, dtype=dtype)
    # Managed memory is not cleared. These bytes spell NaN.
    buffer.view(torch.uint8).fill_(255)
    storage_of(buffer).is_managed = True
    buffer.is_paged, buffer.page_deviceid = True, device.index
    memory.paged_allocations.append(buffer.nbytes)
    return buffer


def _fill(buffer, value, device=None, prefetch=True):
    buffer.fill_(value)
    note_sync("synchronize")


def _prefetch_tensor(buffer, to_cpu=False):
    assert buffer.is_paged, "Only paged tensors can be prefetched!"


def install():
    vars(bnb.functional).update(get_paged=_get_paged, fill=_fill, prefetch_tensor=_prefetch_tensor)
