"""The memory that a run may use."""

import logging
from dataclasses import dataclass, replace

import psutil
import torch

from adaptgrit.backends.allocator import release_memory, reserved_bytes, trim_allocators
from adaptgrit.backends.cgroups import cgroup_free_bytes
from adaptgrit.distributed.placement import Placement, find_placement
from adaptgrit.distributed.world import World
from adaptgrit.sizes import GIB, MIB, format_size

logger = logging.getLogger(__name__)

# What no tensor accounts for. The CPU's figure is measured; the GPU's are allowances that no GPU has confirmed.
_CPU_RUNTIME_BYTES = 30 * MIB
_CUDA_CONTEXT_BYTES = 700 * MIB
_NCCL_BYTES = 600 * MIB
_CUDA_HOST_BYTES = GIB
# Left free for what cuBLAS, cuSOLVER, Triton and lazily loaded kernels take outside torch's allocator: at first, and
# once the start-up probes have run them.
_CUDA_RESERVE_BYTES, _WARM_CUDA_RESERVE_BYTES = 512 * MIB, 256 * MIB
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
            return _cuda_runtime_bytes(self.num_devices > 1)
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
    free = host_memory
    if device.type == "cuda":
        # The forecast counts the context and NCCL, which have taken their memory already.
        has_nccl = (find_placement() or Placement()).size > 1
        free = max(0, torch.cuda.mem_get_info(device)[0] - _CUDA_RESERVE_BYTES) + _cuda_runtime_bytes(has_nccl)
    if max_memory and max_memory > free:
        logger.info("Only %s is free, so the run is fitted to that instead of --max_memory.", format_size(free))
    return Machine(device.type, min(max_memory or free, free), host_memory if device.type == "cuda" else None, resident)


def remeasured(machine: Machine, device: torch.device, held_before: int) -> Machine:
    """`machine`, with less memory if the GPU's libraries or another program have taken more than was left for them.

    `held_before` is what torch's allocator held before the run began to load.
    """
    ours = reserved_bytes(device) - held_before + machine.runtime_bytes
    memory = torch.cuda.mem_get_info(device)[0] + ours - _WARM_CUDA_RESERVE_BYTES
    return replace(machine, memory=min(machine.memory, memory))


def _cuda_runtime_bytes(has_nccl: bool) -> int:
    return _CUDA_CONTEXT_BYTES + _NCCL_BYTES * has_nccl


def tightest(machine: Machine, world: World) -> Machine:
    """Of all ranks' machines, so that all choose the same fit."""
    memory, host, process = zip(
        *world.gather([machine.memory, machine.host_memory, machine.process_bytes]), strict=True
    )
    return Machine(machine.kind, min(memory), min(host) if machine.host_memory else None, max(process), world.size)


def _available_host_bytes() -> int:
    """The limits of a container or a Slurm job count too, which the kernel's own figures ignore."""
    return min([psutil.virtual_memory().available, *cgroup_free_bytes()])
