"""The memory that a run may use."""

import logging
from dataclasses import dataclass, replace

import psutil
import torch

from adaptgrit.backends.allocator import release_memory, trim_allocators
from adaptgrit.backends.base import Backend
from adaptgrit.backends.cgroups import cgroup_free_bytes
from adaptgrit.backends.devices import BACKENDS, backend_of
from adaptgrit.distributed.placement import Placement, find_placement
from adaptgrit.distributed.world import World
from adaptgrit.sizes import format_size

logger = logging.getLogger(__name__)

# Of the host's free memory. A host that runs out kills a process, so other programs are left room to grow.
_HOST_SHARE = 0.85


@dataclass(frozen=True)
class Machine:
    """The limits of one process of a run, in bytes. On a CPU, `memory` bounds the resident memory of the process."""

    kind: str
    memory: int
    # None where the host is not known, or is the device.
    host_memory: int | None
    # The size of this process before it holds a model.
    process_bytes: int
    num_devices: int = 1

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.kind]

    @property
    def is_gpu(self) -> bool:
        return self.backend.is_gpu

    @property
    def runtime_bytes(self) -> int:
        return self.backend.runtime_bytes(self.process_bytes, self.num_devices)


def imagined_machine(kind: str, memory: int) -> Machine:
    """Describe a device that is not here, for `adaptgrit plan`."""
    return Machine(kind, memory, None, psutil.Process().memory_info().rss)


def this_machine(device: torch.device, max_memory: int | None, num_on_host: int = 1) -> Machine:
    """Measure the free memory for one of `num_on_host` processes that share the host."""
    backend = backend_of(device)
    if backend.is_gpu:
        # In a notebook, an earlier run may still hold the card.
        release_memory()
    trim_allocators()
    resident = psutil.Process().memory_info().rss
    host_memory = resident + round(_HOST_SHARE * _available_host_bytes() / num_on_host)
    free = backend.free_bytes(device, host_memory, (find_placement() or Placement()).size)
    if max_memory and max_memory > free:
        logger.info("Only %s is free, so the run is fitted to that instead of --max_memory.", format_size(free))
    return Machine(backend.kind, min(max_memory or free, free), host_memory if backend.is_gpu else None, resident)


def remeasured(machine: Machine, device: torch.device, reserved_before: int) -> Machine:
    """Return `machine` with less memory, if the device's libraries or another program have taken more than expected.

    `reserved_before` is what torch's allocator held before the run began to load.
    """
    backend = backend_of(device)
    own_bytes = backend.reserved_bytes(device) - reserved_before + machine.runtime_bytes
    return replace(machine, memory=backend.remeasure(device, machine.memory, own_bytes))


def tightest(machine: Machine, world: World) -> Machine:
    """Return the tightest limits of all the ranks, so that all choose the same plans."""
    memory, host, process = zip(
        *world.gather([machine.memory, machine.host_memory, machine.process_bytes]), strict=True
    )
    return Machine(machine.kind, min(memory), min(host) if machine.host_memory else None, max(process), world.size)


def _available_host_bytes() -> int:
    """Return the host's free memory within the limits of a container or a Slurm job, which psutil ignores."""
    return min([psutil.virtual_memory().available, *cgroup_free_bytes()])
