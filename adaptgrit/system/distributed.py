"""The processes of a run, the collectives between them, and the watchdog that notices when one has gone.

Every collective starts with `sync_or_abort`, a barrier that also carries abort requests. A rank that must stop, because
of a signal or an out-of-memory error, reports it at the next barrier, and all ranks then raise the same exception. No
rank is left blocked in a collective.
"""

import heapq
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from adaptgrit.system.environment import Placement, find_placement, meeting_point
from adaptgrit.utils.errors import InputError, Interrupted, RunError, summarise

_HEARTBEAT_SECONDS = 0.25
# Detects a node that stops responding. A killed process needs no timeout, since its connections close at once.
_HEARTBEAT_TIMEOUT = timedelta(minutes=5)
# How long the main thread gets to raise a failure before the process is ended. One blocked in NCCL never would.
_GRACE_SECONDS = 10

# Tokenising, a download or a step may take hours, so barriers must not time out. The watchdog detects dead ranks.
_NO_TIMEOUT = timedelta(days=7)
_CONNECT_TIMEOUT = timedelta(minutes=15)
# Element counts of the warm-up messages. There are several because NCCL picks its algorithm by message size.
_WARM_UP_SIZES = (1, 2**16, 2**24)


class PeerOutOfMemory(MemoryError):
    """Raised on every rank once some rank has reported an out-of-memory error."""


@dataclass
class World:
    """This process's place among the ranks of a run, with collectives that all ranks can abort together."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # With a sharded base, each micro-batch is itself a series of collectives, which ranks can only abort together.
    is_sharded: bool = False
    # The number of the signal that asks the run to stop, or 0.
    stop_signal: int = 0
    # The gloo group for barriers. It runs on the host, so that a barrier never waits for a GPU.
    host_group: Any = None
    watchdog: "Watchdog | None" = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sync_or_abort(self, out_of_memory: bool = False) -> None:
        """Wait for all ranks, then raise the same exception on each if any of them must stop.

        A stop signal raises `Interrupted`. A rank that passes `out_of_memory` makes all raise `PeerOutOfMemory`.
        """
        stop, ran_out = self._max_over_ranks([self.stop_signal, out_of_memory])
        # A sharded model that has run out of memory cannot be saved, so the stop is deferred until the restart.
        if stop and not (ran_out and self.is_sharded):
            raise Interrupted(stop)
        if ran_out:
            raise PeerOutOfMemory

    def before_gather(self) -> None:
        """Sync before an all-gather of weights, and raise if a rank is out of memory. Stop signals are deferred."""
        if self._max_over_ranks([0, False])[1]:
            raise PeerOutOfMemory

    def raise_if_aborted(self) -> None:
        """Raise if another rank has failed or, unless the base is sharded, if a stop signal has arrived.

        Called often within a micro-batch, so that neither has to wait for its end.
        """
        if self.watchdog:
            if self.watchdog.failure:
                raise self.watchdog.failure
            self.stop_signal = self.stop_signal or self.watchdog.stop_signal
        if self.stop_signal and not self.is_sharded:
            self.sync_or_abort()

    def before_microbatch(self) -> None:
        """Check for an abort. With a sharded base also sync, since ranks then run each micro-batch in lockstep."""
        self.raise_if_aborted()
        if self.is_sharded:
            self.sync_or_abort()

    def agree_on_counts(self, *wanted: int) -> list[int]:
        """Return how many micro-batches of each kind this rank must run.

        That is `wanted`, or with a sharded base the maximum over all ranks, which must run in lockstep.
        """
        if not self.is_sharded:
            return list(wanted)
        self.sync_or_abort()
        return self._max_over_ranks(wanted)

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum the tensor over all ranks in place, and return it."""
        self.sync_or_abort()
        if self.size > 1:
            dist.all_reduce(tensor, group=None if tensor.is_cuda else self.host_group)
        return tensor

    def join_rows(self, local: torch.Tensor, indices: torch.Tensor, num_rows: int) -> torch.Tensor:
        """Return a [num_rows, dim] tensor of all ranks' rows, each rank's `local` rows at its `indices`.

        The gradient flows back to this rank's rows only.
        """
        all_rows = self.sum_(local.new_zeros(num_rows, local.shape[1]).index_copy_(0, indices, local.detach()))
        return all_rows.index_copy_(0, indices, local)

    def gather(self, value: Any) -> list[Any]:
        """All-gather a JSON-serialisable value, and return every rank's in rank order."""
        self.sync_or_abort()
        return _gather_json(value, self.host_group) if self.size > 1 else [value]

    def require_same(self, value: Any, what: str, remedy: str) -> None:
        """Raise `InputError` on every rank unless all of them pass the same `value`."""
        values = self.gather(value)
        for rank, other in enumerate(values):
            if other != values[0]:
                raise InputError(f"ranks 0 and {rank} differ in {what}.\n{remedy}.")

    def local_share(self, costs: Sequence[int]) -> list[int]:
        """Divide items among the ranks by cost, and return the indices of this rank's items in order."""
        return sorted(balance(costs, self.size)[self.rank])

    @contextmanager
    def one_per_node_first(self) -> Iterator[None]:
        """Run the block on each node's first rank before the others, which then find its result in a cache."""
        if self.local_rank:
            self.sync_or_abort()
        yield
        if not self.local_rank:
            self.sync_or_abort()

    def _max_over_ranks(self, values: Sequence[int]) -> list[int]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.host_group)
        return tensor.tolist()


@contextmanager
def joining_world() -> Iterator[World]:
    """Connect to the other ranks, if there are any, and yield the `World`.

    An error on any rank is raised from this block on all of them, with its real cause.
    """
    place = find_placement() or Placement()
    if place.size == 1:
        yield World()
        return
    # The default process group outlives the run, because a launcher's store cannot set up another for a second run.
    if not dist.is_initialized():
        _connect(place)
    world = World(place.rank, place.size, place.local_rank, host_group=dist.new_group(None, _NO_TIMEOUT, "gloo"))
    world.watchdog = Watchdog(lambda: world.stop_signal)
    with world.watchdog:
        world.local_size = world.gather(socket.gethostname()).count(socket.gethostname())
        yield world
    dist.destroy_process_group(world.host_group)


def _connect(place: Placement) -> None:
    """Select this rank's GPU, if there is one, and initialise the default process group."""
    os.environ |= meeting_point()
    device = None
    if torch.cuda.is_available():
        # Under Slurm, each task may see only its own GPU.
        num_gpus = torch.cuda.device_count()
        if num_gpus > 1 and place.local_rank >= num_gpus:
            raise InputError(f"this node has more processes than its {num_gpus} GPUs.\nStart one for each GPU.")
        device = torch.device("cuda", place.local_rank % num_gpus)
        torch.cuda.set_device(device)
    try:
        # The connection timeout also suffices for this group's collectives, which start only after a barrier.
        dist.init_process_group(
            "nccl" if device else "gloo",
            rank=place.rank,
            world_size=place.size,
            timeout=_CONNECT_TIMEOUT,
            device_id=device,
        )
        if device:
            _warm_up_collectives(device, place.size)
    except dist.DistError as error:
        raise RunError(
            f"the {place.size} processes could not all connect ({summarise(error)}).\n"
            "Check that each one started, and that MASTER_ADDR and MASTER_PORT can be reached."
        ) from error


def _warm_up_collectives(device: torch.device, size: int) -> None:
    """Run each collective at several sizes, so that NCCL allocates its buffers before free memory is measured.

    NCCL allocates them on the first use of each algorithm.
    """
    for num_elements in _WARM_UP_SIZES:
        values = torch.zeros(size, -(-num_elements // size), device=device)
        dist.all_reduce(values)
        dist.all_gather(list(values), values[0].clone())
    torch.cuda.synchronize(device)


class Watchdog:
    """A context manager that runs the watchdog, which spreads stop signals and failures to every rank."""

    def __init__(self, local_stop_signal: Callable[[], int]) -> None:
        # What the watchdog has learned from any rank, for the main thread to act on.
        self.stop_signal = 0
        self.failure: Exception | None = None
        self._local_stop_signal = local_stop_signal
        self._group = dist.new_group(None, _HEARTBEAT_TIMEOUT, "gloo")
        self._parent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._local_error: BaseException | None = None
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        # Interrupted is not a failure: all ranks raise it together, and each waits here for the rank that saves.
        self._local_error = None if isinstance(error, Interrupted) else error
        self._leaving.set()
        self._thread.join()
        if self.failure and self.failure is not error:
            raise self.failure from error

    def _keep_watch(self) -> None:
        """Run the watchdog thread: record a failure, and end the process if the main thread does not react in time."""
        try:
            self.failure = self._await_end()
        except RuntimeError:
            # Only a dead rank's neighbours in the ring get an error. Closing our connections passes it on.
            dist.destroy_process_group(vars(self).pop("_group"))
            self.failure = RunError(
                "another process of the run was killed, or its node cannot be reached.\n"
                "Earlier checkpoints are intact: pass --resume."
            )
        if self.failure and not self._leaving.wait(_GRACE_SECONDS):
            print(f"error: {self.failure}", file=sys.stderr, flush=True)
            os._exit(2 if isinstance(self.failure, InputError) else 1)

    def _await_end(self) -> Exception | None:
        """Exchange status until all ranks have finished or one has failed. Return the error to raise here, or None."""
        while True:
            has_left = self._leaving.wait(_HEARTBEAT_SECONDS)
            if self._parent not in (None, os.getppid()):
                return RunError("the launcher was killed.\nEarlier checkpoints are intact: pass --resume.")
            status = torch.tensor([self._local_stop_signal(), has_left and self._local_error is not None, not has_left])
            dist.all_reduce(status, dist.ReduceOp.MAX, self._group)
            self.stop_signal, any_failed, any_working = status.tolist()
            if any_failed:
                return self._first_failure(self._local_error if has_left else None)
            if not any_working:
                return None

    def _first_failure(self, error: BaseException | None) -> Exception | None:
        """Gather every rank's error, and return the lowest failed rank's as an exception to raise here.

        Return None on that rank itself, which raises its original error with the traceback.
        """
        is_user_facing = isinstance(error, InputError | RunError)
        report = None
        if error is not None:
            text = str(error) if is_user_facing else f"{type(error).__name__}: {summarise(error)}."
            report = [isinstance(error, InputError), text]
        rank, (is_input, message) = next(pair for pair in enumerate(_gather_json(report, self._group)) if pair[1])
        if rank == dist.get_rank():
            return None
        return InputError(message) if is_input else RunError(f"on rank {rank}: {message}")


def is_collective_error(error: BaseException) -> bool:
    """Return whether the error comes from torch.distributed or NCCL."""
    return isinstance(error, dist.DistError) or "NCCL" in str(error)


def balance(costs: Sequence[int], num_shares: int) -> list[list[int]]:
    """Split items into `num_shares` shares of about equal total cost, and return each share's item indices.

    Greedy: items are taken from the costliest down, and each goes to the share with the lowest total so far.
    """
    loads = [(0, share) for share in range(num_shares)]
    shares: list[list[int]] = [[] for _ in loads]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, share = loads[0]
        heapq.heapreplace(loads, (load + costs[index], share))
        shares[share].append(index)
    return shares


def _gather_json(value: Any, group: Any) -> list[Any]:
    """All-gather a JSON-serialisable value, and return every rank's in rank order.

    torch's `all_gather_object` is avoided because it would unpickle data from the network.
    """
    local = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    longest = torch.tensor(len(local))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    texts = torch.full((dist.get_world_size(group), int(longest)), ord(" "), dtype=torch.uint8)
    dist.all_gather(list(texts), torch.cat([local, texts[0, len(local) :]]), group)
    return [json.loads(text.numpy().tobytes()) for text in texts]
