"""Makes the device's allocator keep to what the forecast counts.

On a CPU that is glibc's. It can map each tensor afresh, which wastes nothing but spends a third of a step on page
faults, or reuse its heap, which is fast but leaves holes. The holes are given back whenever they threaten the limit.
"""

import ctypes
import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch
from torch import nn

from adaptgrit.sizes import GIB, MIB

# The holes that the heap is allowed, as a share of the activations in it.
HEAP_HOLES = 0.15

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SMALL_TENSOR_BYTES = 64 * 1024
# The most that glibc accepts.
_LARGE_TENSOR_BYTES = 32 * MIB
_libc = ctypes.CDLL(None)


def hold_to(num_bytes: int, device: torch.device) -> None:
    if device.type == "cuda":
        # Past this, torch raises an error that a step recovers from, where WSL2 would spill into slow host memory.
        allowed = num_bytes + torch.cuda.memory_reserved(device)
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / torch.cuda.mem_get_info(device)[1]), device)
    else:
        _tune_heap(_SMALL_TENSOR_BYTES, _SMALL_TENSOR_BYTES)


@contextmanager
def reusing_heap(watched: Iterable[nn.Module], most_resident: int) -> Iterator[None]:
    """The resident memory is looked at after each watched module's forward pass, and before its backward pass."""
    process = psutil.Process()

    def watch(*_: object) -> None:
        if process.memory_info().rss > most_resident:
            trim_allocators()

    def watch_both_ways(module: nn.Module, inputs: object, output: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
        watch()
        if (states := output[0] if isinstance(output, tuple) else output).requires_grad:
            states.register_hook(watch)

    _tune_heap(_LARGE_TENSOR_BYTES, 2 * GIB - 1)
    with ExitStack() as stack:
        stack.callback(_tune_heap, _SMALL_TENSOR_BYTES, 2 * GIB - 1)
        for module in watched:
            stack.enter_context(module.register_forward_hook(watch_both_ways))
        yield


def restore_allocator(device: torch.device) -> None:
    """For a program that goes on after a run. The heap's values are those that glibc reaches by itself."""
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    _tune_heap(_LARGE_TENSOR_BYTES, 2 * _LARGE_TENSOR_BYTES)
    trim_allocators()


def release_memory() -> None:
    """After a model or a pass has been dropped, whose tensors may hang in reference cycles."""
    gc.collect()
    trim_allocators()


def trim_allocators() -> None:
    torch.cuda.empty_cache()
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def _tune_heap(mapped_from: int, trimmed_from: int) -> None:
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, mapped_from)
        mallopt(_M_TRIM_THRESHOLD, trimmed_from)
