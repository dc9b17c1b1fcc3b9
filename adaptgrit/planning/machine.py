"""The memory that a run may use."""

import logging
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from adaptgrit.distributed.world import World
from adaptgrit.planning.allocator import release_memory, trim_allocators
from adaptgrit.sizes import GIB, MIB, format_size

logger = logging.getLogger(__name__)

# What no tensor accounts for. The CPU's figure is measured; the GPU's are allowances that no GPU has confirmed.
_CPU_RUNTIME_BYTES = 30 * MIB
_CUDA_CONTEXT_BYTES = 700 * MIB
_NCCL_BYTES = 600 * MIB
_CUDA_HOST_BYTES = GIB
# The share that is left free: for fragmentation on a GPU, and for small allocations on a CPU.
_MARGINS = {"cpu": 0.03, "cuda": 0.07}
# Of the host's free memory. A host that runs out kills a process, so other programs are left room to grow.
_HOST_SHARE = 0.85


@dataclass(frozen=True)
class Machine:
    """On a CPU the device is the process, so `memory` bounds its resident memory and `host_memory` has no use."""

    kind: str
    memory: int
    # None where the host is not known, or is the device.
    host_memory: int | None
    # This process before it holds a model.
    process_bytes: int
    num_devices: int = 1

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"

    @property
    def runtime_bytes(self) -> int:
        if self.is_gpu:
            return _CUDA_CONTEXT_BYTES + _NCCL_BYTES * (self.num_devices > 1)
        return self.process_bytes + _CPU_RUNTIME_BYTES

    @property
    def host_runtime_bytes(self) -> int:
        return self.process_bytes + (_CUDA_HOST_BYTES if self.is_gpu else _CPU_RUNTIME_BYTES)

    @property
    def margin(self) -> float:
        return _MARGINS[self.kind]


def imagined_machine(kind: str, memory: int) -> Machine:
    return Machine(kind, memory, None, psutil.Process().memory_info().rss)


def this_machine(device: torch.device, max_memory: int | None, num_on_host: int = 1) -> Machine:
    """For one of `num_on_host` processes that share the host's memory."""
    if device.type == "cuda":
        # In a notebook, an earlier run may still hold the card.
        release_memory()
    trim_allocators()
    resident = psutil.Process().memory_info().rss
    host_memory = resident + round(_HOST_SHARE * _available_host_bytes() / num_on_host)
    free = torch.cuda.mem_get_info(device)[0] + _CUDA_CONTEXT_BYTES if device.type == "cuda" else host_memory
    if max_memory and max_memory > free:
        logger.info("Only %s is free, so the run is fitted to that instead of --max_memory.", format_size(free))
    return Machine(device.type, min(max_memory or free, free), host_memory if device.type == "cuda" else None, resident)


def tightest(machine: Machine, world: World) -> Machine:
    """Of all ranks' machines, so that all choose the same fit."""
    memory, host, process = zip(
        *world.gather([machine.memory, machine.host_memory, machine.process_bytes]), strict=True
    )
    return Machine(machine.kind, min(memory), min(host) if machine.host_memory else None, max(process), world.size)


def _available_host_bytes() -> int:
    """A container's limit counts too, which the kernel's own figures ignore."""
    available = psutil.virtual_memory().available
    groups = {
        Path("/sys/fs/cgroup"): ("memory.max", "anon"),
        Path("/sys/fs/cgroup/memory"): ("memory.limit_in_bytes", "total_rss"),
    }
    for folder, (limit_file, used_key) in groups.items():
        try:
            usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            available = min(available, int((folder / limit_file).read_text()) - int(usage[used_key]))
        except (OSError, ValueError, KeyError):
            continue
    return available
