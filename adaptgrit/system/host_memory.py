"""The host's memory: its cgroup limits, the tuning of glibc's heap, and giving freed memory back to the system.

glibc can map each tensor afresh, which wastes nothing but spends a third of a step on page faults, or reuse its heap,
which is fast but leaves holes. The holes are given back whenever they threaten the limit.
"""

import ctypes
import gc
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import nn

from adaptgrit.utils.sizes import MIB

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")

# For each controller (unnamed in cgroup v2): the file that holds the limit, and the key in memory.stat for the memory
# that the kernel cannot reclaim.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}

# mallopt's parameters, from malloc.h.
_M_MXFAST, _M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -2, -3, -4
_NEVER = -1
_SMALL_TENSOR_BYTES = 64 * 1024
# glibc's own values, and the threshold that it reaches by itself.
_USUAL_FAST_BYTES, _USUAL_PAD, _USUAL_MAPPINGS, _LARGE_TENSOR_BYTES = 128, 128 * 1024, 65536, 32 * MIB
# A thread's heap comes in pieces of 64 MiB, and keeps those that fall empty only under a larger pad than that.
_GROWTH_BYTES, _PIECE_BYTES, _PIECES_AHEAD = 512 * MIB, 63 * MIB, 4
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_size_t


def available_host_bytes() -> int:
    """Return the host's free memory within the limits of a container or a Slurm job, which psutil ignores.

    Exceeding the limit of any cgroup, from the process's own up to the root, can get the process killed.
    """
    free = psutil.virtual_memory().available
    cgroups = _process_cgroups()
    for controller, (limit_file, used_key) in _CGROUP_FILES.items():
        group = Path(cgroups.get(controller, "").lstrip("/"))
        for folder in (_CGROUP_ROOT / controller / path for path in (group, *group.parents)):
            # Skip a cgroup that has no limit (its file says "max") or no folder (a container sees its cgroup as the
            # root).
            with suppress(OSError, ValueError, KeyError):
                usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free = min(free, int((folder / limit_file).read_text()) - int(usage[used_key]))
    return free


def _process_cgroups() -> dict[str, str]:
    """Return this process's cgroup path for each controller, from lines such as "4:memory:/slurm/uid_1/job_2"."""
    lines = _MEMBERSHIP_FILE.read_text().splitlines() if _MEMBERSHIP_FILE.exists() else []
    fields = (line.split(":", 2) for line in lines)
    return {controller: path for _, controllers, path in fields for controller in controllers.split(",")}


def release_memory() -> None:
    """Release the memory of a model or micro-batch that has been dropped, whose tensors may be in reference cycles."""
    gc.collect()
    trim_allocators()
    release_pinned_memory()


def trim_allocators() -> None:
    """Release the memory that the allocators have cached, except pinned memory, which is slow to allocate again."""
    torch.cuda.empty_cache()
    _trim_heap()


def release_pinned_memory() -> None:
    """Release the pinned host memory that torch has cached, which after offloading can be most of the host's."""
    if not torch.cuda.is_initialized():
        return
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()
    else:
        # torch 2.11 has only the private call.
        torch._C._host_emptyCache()


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Give each host tensor back as it is freed, for work that streams through weights and would leave many holes."""
    _trim_heap()
    map_tensors_afresh()
    try:
        yield
    finally:
        restore_heap()


def map_tensors_afresh() -> None:
    """Give every tensor but the smallest its own mapping, which returns to the system when it is freed."""
    _tune_heap(_SMALL_TENSOR_BYTES, _SMALL_TENSOR_BYTES)


def restore_heap() -> None:
    """Go back to the settings that glibc reaches by itself."""
    _tune_heap(_LARGE_TENSOR_BYTES, 2 * _LARGE_TENSOR_BYTES)
    _trim_heap()


@contextmanager
def reusing_heap(watched: Iterable[nn.Module], max_resident: int) -> Iterator[None]:
    """Take all tensors from the heap, and trim it after any `watched` module that leaves it above `max_resident`."""
    process = psutil.Process()
    marked: set[int] = set()

    def watch() -> None:
        if process.memory_info().rss > max_resident:
            _trim_heap()
        # Huge pages spare most page faults and TLB misses. A kernel without them ignores this.
        pieces = _pieces_ahead() - marked
        _advise(pieces, mmap.MADV_HUGEPAGE)
        marked.update(pieces)

    _tune_heap(None, _NEVER)
    try:
        with _between(watched, watch):
            yield
    finally:
        _advise(marked, mmap.MADV_NOHUGEPAGE)
        _tune_heap(_SMALL_TENSOR_BYTES, _NEVER)


def sparing_heap(watched: Iterable[nn.Module]) -> ExitStack:
    """Trim the heap after each `watched` module. A tensor placed in an old hole would keep its pages once freed."""
    _trim_heap()
    return _between(watched, _trim_heap)


def _between(modules: Iterable[nn.Module], action: Callable[[], None]) -> ExitStack:
    """Run `action` after each module's forward pass and before its backward pass, until the context is left."""

    def after_forward(module: nn.Module, inputs: object, output: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
        action()
        states = output[0] if isinstance(output, tuple) else output
        if states.requires_grad:
            states.register_hook(lambda _: action())

    hooks = ExitStack()
    for module in modules:
        hooks.enter_context(module.register_forward_hook(after_forward))
    return hooks


def _trim_heap() -> None:
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def _tune_heap(mapped_from: int | None, trimmed_from: int) -> None:
    """Set the size from which tensors are mapped (None: never), and that from which free space is trimmed."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, mapped_from or _LARGE_TENSOR_BYTES)
        mallopt(_M_MMAP_MAX, _USUAL_MAPPINGS if mapped_from else 0)
        mallopt(_M_TOP_PAD, _USUAL_PAD if mapped_from else _GROWTH_BYTES)
        # memalign leaves small free chunks beside a tensor. In a fast bin, they would stop neighbours from merging.
        mallopt(_M_MXFAST, _USUAL_FAST_BYTES if mapped_from else 0)
        mallopt(_M_TRIM_THRESHOLD, trimmed_from)


def _pieces_ahead() -> set[int]:
    """Return the addresses where this thread's heap will grow next, found by taking the space without touching it."""
    starts = [_libc.malloc(ctypes.c_size_t(_PIECE_BYTES)) for _ in range(_PIECES_AHEAD)]
    for start in starts[::-1]:
        _libc.free(ctypes.c_size_t(start))
    return {start - start % mmap.PAGESIZE for start in starts if start}


def _advise(pieces: set[int], advice: int) -> None:
    for start in pieces:
        _libc.madvise(ctypes.c_size_t(start), ctypes.c_size_t(_PIECE_BYTES + mmap.PAGESIZE), advice)
