"""Accounts for the card's memory. There is no cache, so reserved equals allocated and nothing fragments."""

import weakref
from contextlib import contextmanager

import torch

CONTEXT_BYTES = 300 * 2**20


class DeviceMemory:
    def __init__(self):
        self.capacity = 0
        # torch's own allocator: its tensors now, their peak, and the share of the card that it may use.
        self.allocated = self.peak = 0
        self.fraction = 1.0
        # What the CUDA context, other libraries and other processes hold.
        self.outside = CONTEXT_BYTES
        # Sizes in bytes. None is ever removed, since bitsandbytes never frees managed memory.
        self.paged_allocations = []
        # How often the cache of pinned host memory has been emptied.
        self.host_cache_releases = 0
        self._storages = {}

    @property
    def free(self):
        """What `mem_get_info` reports. Paged buffers count as resident."""
        return max(0, self._room - sum(self.paged_allocations))

    @property
    def _room(self):
        """What can be allocated. The driver evicts paged buffers to make room, so they do not count."""
        return self.capacity - self.outside - self.allocated

    def allocate(self, storage):
        """Count a storage as torch's until it is freed, or raise if it does not fit."""
        self._storages[weakref.ref(storage, self._release)] = 0
        self.resize(storage, storage.nbytes())

    def resize(self, storage, num_bytes):
        reference = weakref.ref(storage)
        growth = num_bytes - self._storages[reference]
        if growth > 0 and growth > min(self._room, self.fraction * self.capacity - self.allocated):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {growth} bytes. GPU 0 is simulated.")
        self._storages[reference] = num_bytes
        self.allocated += growth
        self.peak = max(self.peak, self.allocated)

    def _release(self, reference):
        self.allocated -= self._storages.pop(reference)

    def take_outside(self, num_bytes):
        """Take memory past torch's allocator, as cuBLAS or NCCL would. Only `mem_get_info` shows it."""
        if num_bytes > self._room:
            raise RuntimeError("CUDA error: out of memory")
        self.outside += num_bytes

    @contextmanager
    def taken_outside(self, num_bytes=0):
        """Take memory for the block. Whatever `take_outside` takes within it is given back too."""
        before = self.outside
        self.take_outside(num_bytes)
        try:
            yield
        finally:
            self.outside = before


memory = DeviceMemory()
