"""The processes of a run. A single one is a world too, whose collectives do nothing.

Every collective opens with a meeting. A rank that has to break off, for a signal or for want of memory, goes to the
next meeting and says so, and all ranks then raise the same exception. None is left waiting in a collective.
"""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from adaptgrit.distributed.balancing import balance
from adaptgrit.distributed.exchange import gather_json
from adaptgrit.distributed.placement import Placement, find_placement, meeting_point
from adaptgrit.distributed.watch import Watch
from adaptgrit.errors import InputError, Interrupted, RunError, summarise

# Tokenising, a download or a step may take hours, so no wait is too long. The watch notices a rank that has died.
_NO_TIMEOUT = timedelta(days=7)
_JOINING = timedelta(minutes=15)
# NCCL chooses its algorithm by the size of the message.
_WARM_UP_VALUES = (1, 2**16, 2**24)


class PeerOutOfMemory(MemoryError):
    """On some rank, which has told the others."""


def is_collective_error(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or "NCCL" in str(error)


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # Once the base is sharded, a pass is itself a series of collectives, which ranks can only leave together.
    is_sharded: bool = False
    # The number of the signal that asks the run to stop, or 0.
    stop_signal: int = 0
    # Meetings are on the host, so that they never wait for a GPU.
    host_group: Any = None
    watch: Watch | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sync_or_abort(self, out_of_memory: bool = False) -> None:
        stop, ran_out = self._largest([self.stop_signal, out_of_memory])
        # A sharded model that has run out of memory cannot be saved, so a stop waits for the restart.
        if stop and not (ran_out and self.is_sharded):
            raise Interrupted(stop)
        if ran_out:
            raise PeerOutOfMemory

    def before_gather(self) -> None:
        """Meet before weights are gathered, to hear of a rank that has run out of memory. A stop waits."""
        if self._largest([0, False])[1]:
            raise PeerOutOfMemory

    def raise_if_aborted(self) -> None:
        """Called often within a pass, so that a stop or another rank's failure need not wait for its end."""
        if self.watch:
            self.watch.raise_failure()
            self.stop_signal = self.stop_signal or self.watch.stop_signal
        if self.stop_signal and not self.is_sharded:
            self.sync_or_abort()

    def before_microbatch(self) -> None:
        self.raise_if_aborted()
        if self.is_sharded:
            self.sync_or_abort()

    def agree_on_counts(self, *wanted: int) -> list[int]:
        """How many of each kind this rank must run: in lockstep, as many as any other."""
        if not self.is_sharded:
            return list(wanted)
        self.sync_or_abort()
        return self._largest(wanted)

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        self.sync_or_abort()
        if self.size > 1:
            dist.all_reduce(tensor, group=None if tensor.is_cuda else self.host_group)
        return tensor

    def join_rows(self, own: torch.Tensor, places: torch.Tensor, num_rows: int) -> torch.Tensor:
        """Every rank's rows, each at its place. The gradient flows back to this rank's own."""
        everyone = self.sum_(own.new_zeros(num_rows, own.shape[1]).index_copy_(0, places, own.detach()))
        return everyone.index_copy_(0, places, own)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's JSON value."""
        self.sync_or_abort()
        return gather_json(value, self.host_group) if self.size > 1 else [value]

    def require_same(self, value: Any, what: str, remedy: str) -> None:
        values = self.gather(value)
        if others := [rank for rank, other in enumerate(values) if other != values[0]]:
            raise InputError(f"ranks 0 and {others[0]} differ in {what}.\n{remedy}.")

    def local_share(self, costs: Sequence[int]) -> list[int]:
        """This rank's items, by number."""
        return sorted(balance(costs, self.size)[self.rank])

    @contextmanager
    def one_per_node_first(self) -> Iterator[None]:
        """For work that leaves its result in a cache, which the node's other ranks then find."""
        if self.local_rank:
            self.sync_or_abort()
        yield
        if not self.local_rank:
            self.sync_or_abort()

    def _largest(self, values: Sequence[int]) -> list[int]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.host_group)
        return tensor.tolist()


@contextmanager
def joining_world() -> Iterator[World]:
    """An error on any rank leaves this block on all of them, with its real cause."""
    place = find_placement() or Placement()
    if place.size == 1:
        yield World()
        return
    # The connection outlasts the run, since a launcher's store could not set up another for a second run.
    if not dist.is_initialized():
        _connect(place)
    world = World(place.rank, place.size, place.local_rank, host_group=dist.new_group(None, _NO_TIMEOUT, "gloo"))
    world.watch = Watch(lambda: world.stop_signal)
    with world.watch:
        world.local_size = world.gather(socket.gethostname()).count(socket.gethostname())
        yield world
    dist.destroy_process_group(world.host_group)


def _connect(place: Placement) -> None:
    os.environ |= meeting_point()
    device = None
    if torch.cuda.is_available():
        # Under Slurm, each task may see only its own GPU.
        if place.local_rank >= (num_gpus := torch.cuda.device_count()) > 1:
            raise InputError(f"this node has more processes than its {num_gpus} GPUs.\nStart one for each GPU.")
        device = torch.device("cuda", place.local_rank % num_gpus)
        torch.cuda.set_device(device)
    try:
        # Its own timeout is enough for this group, whose collectives begin only once all ranks have met.
        dist.init_process_group(
            "nccl" if device else "gloo", rank=place.rank, world_size=place.size, timeout=_JOINING, device_id=device
        )
        if device:
            _warm_up_collectives(device, place.size)
    except dist.DistError as error:
        raise RunError(
            f"the {place.size} processes could not all connect ({summarise(error)}).\n"
            "Check that each one started, and that MASTER_ADDR and MASTER_PORT can be reached."
        ) from error


def _warm_up_collectives(device: torch.device, size: int) -> None:
    """NCCL allocates buffers at the first use of each algorithm, which must come before free memory is measured."""
    for num_values in _WARM_UP_VALUES:
        values = torch.zeros(size, -(-num_values // size), device=device)
        dist.all_reduce(values)
        dist.all_gather(list(values), values[0].clone())
    torch.cuda.synchronize(device)
