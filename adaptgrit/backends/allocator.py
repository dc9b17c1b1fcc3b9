"""Makes the device's allocator keep to what the forecast counts.

On a CPU that is glibc's. It can map each tensor afresh, which wastes nothing but spends a third of a step on page
faults, or reuse its heap, which is fast but leaves holes. The holes are given back whenever they threaten the limit.
"""

import ctypes
import gc
import logging
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import psutil
import torch
from torch import nn

from adaptgrit.backends.devices import is_wsl
from adaptgrit.errors import summarise
from adaptgrit.sizes import MIB

logger = logging.getLogger(__name__)

# The holes that the heap is allowed, as a share of the activations in it. Logits come and go among a language pass's.
HEAP_HOLES = {"embed": 0.15, "score": 0.33}

_M_MXFAST, _M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -2, -3, -4
_NEVER = -1
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_TRIAL_SEGMENT_BYTES = 32 * MIB
_SMALL_TENSOR_BYTES = 64 * 1024
# glibc's own values, and the threshold that it reaches by itself.
_USUAL_FAST_BYTES, _USUAL_PAD, _USUAL_MAPPINGS, _LARGE_TENSOR_BYTES = 128, 128 * 1024, 65536, 32 * MIB
# A thread's heap comes in pieces of 64 MiB, and keeps those that fall empty only under a larger pad than that.
_GROWTH_BYTES, _PIECE_BYTES, _PIECES_AHEAD = 512 * MIB, 63 * MIB, 4
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_size_t


def reserved_bytes(device: torch.device) -> int:
    """What torch's allocator holds of a GPU."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def hold_to(num_bytes: int, device: torch.device) -> None:
    """On a GPU, cap all that torch's allocator holds. On a CPU, stop the heap from keeping freed tensors."""
    if device.type == "cuda":
        # Past this, torch raises an error that a step recovers from, where WSL2 would spill into slow host memory.
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, max(0, num_bytes) / torch.cuda.mem_get_info(device)[1]), device
        )
    else:
        _tune_heap(_SMALL_TENSOR_BYTES, _SMALL_TENSOR_BYTES)


def expandable_segments(device: torch.device) -> AbstractContextManager[None]:
    """Let the CUDA allocator grow its segments, since micro-batches of ever new sizes would fragment fixed ones.

    The user's own allocator settings stand. WSL2 and ROCm lack the virtual memory calls, or part of them.
    """
    is_users_choice = any(name in os.environ for name in _ALLOCATOR_VARIABLES)
    if device.type != "cuda" or is_users_choice or is_wsl() or torch.version.hip:
        return nullcontext()
    return _expanding_segments(device)


@contextmanager
def _expanding_segments(device: torch.device) -> Iterator[None]:
    def set_expandable(is_on: bool) -> None:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{is_on}")

    torch.cuda.empty_cache()
    try:
        try:
            set_expandable(True)
            # Some virtual GPUs refuse the first mapping.
            torch.empty(_TRIAL_SEGMENT_BYTES, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            set_expandable(False)
            logger.info("Expandable segments are off (%s).", summarise(error))
        yield
    finally:
        set_expandable(False)


@contextmanager
def reusing_heap(watched: Iterable[nn.Module], most_resident: int) -> Iterator[None]:
    process = psutil.Process()
    marked: set[int] = set()

    def watch() -> None:
        if process.memory_info().rss > most_resident:
            trim_allocators()
        # Huge pages spare most page faults and misses of the address cache. A kernel without them ignores this.
        _advise(pieces := _pieces_ahead() - marked, mmap.MADV_HUGEPAGE)
        marked.update(pieces)

    _tune_heap(None, _NEVER)
    try:
        with _between(watched, watch):
            yield
    finally:
        _advise(marked, mmap.MADV_NOHUGEPAGE)
        _tune_heap(_SMALL_TENSOR_BYTES, _NEVER)


def sparing_heap(watched: Iterable[nn.Module]) -> ExitStack:
    """A tensor that finds an old hole in the heap is not mapped afresh, and its pages would stay once it is freed."""
    trim_allocators()
    return _between(watched, trim_allocators)


def _between(modules: Iterable[nn.Module], action: Callable[[], None]) -> ExitStack:
    """Until it is left, `action` runs after each module's forward pass, and before its backward pass."""

    def after_forward(module: nn.Module, inputs: object, output: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
        action()
        if (states := output[0] if isinstance(output, tuple) else output).requires_grad:
            states.register_hook(lambda _: action())

    hooks = ExitStack()
    for module in modules:
        hooks.enter_context(module.register_forward_hook(after_forward))
    return hooks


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


def _tune_heap(mapped_from: int | None, trimmed_from: int) -> None:
    """With a `mapped_from` of None, tensors of every size come from the heap."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, mapped_from or _LARGE_TENSOR_BYTES)
        mallopt(_M_MMAP_MAX, _USUAL_MAPPINGS if mapped_from else 0)
        mallopt(_M_TOP_PAD, _USUAL_PAD if mapped_from else _GROWTH_BYTES)
        # Aligning a tensor leaves a crumb beside it. In a fast bin, that would keep freed tensors from joining.
        mallopt(_M_MXFAST, _USUAL_FAST_BYTES if mapped_from else 0)
        mallopt(_M_TRIM_THRESHOLD, trimmed_from)


def _pieces_ahead() -> set[int]:
    """Where this thread's heap will grow next, found by taking the space without touching it."""
    starts = [_libc.malloc(ctypes.c_size_t(_PIECE_BYTES)) for _ in range(_PIECES_AHEAD)]
    for start in starts[::-1]:
        _libc.free(ctypes.c_size_t(start))
    return {start - start % mmap.PAGESIZE for start in starts if start}


def _advise(pieces: set[int], advice: int) -> None:
    for start in pieces:
        _libc.madvise(ctypes.c_size_t(start), ctypes.c_size_t(_PIECE_BYTES + mmap.PAGESIZE), advice)
