"""Divides the frozen base among the ranks. Adapters, norms, biases and NF4's scales stay whole on each."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from adaptgrit.distributed.world import World


def is_divisible(parameter: torch.Tensor) -> bool:
    return not parameter.requires_grad and parameter.ndim > 1 and parameter.nbytes % 4 == 0


def shard_block(block: nn.Module, device: torch.device, world: World) -> None:
    for module in block.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype == torch.uint8 and is_divisible(parameter):
                # FSDP2 wants floats. On CUDA it copies 16-bit ones through fp32, which rewrites codes that spell NaN.
                codes = parameter.data.view(-1).view(torch.float32)[:, None]
                setattr(module, name, nn.Parameter(codes, requires_grad=False))
    _fully_shard(block, device, {parameter for parameter in block.parameters() if not is_divisible(parameter)})
    cast(Any, block).set_custom_all_gather(_meeting_all_gather(world))


def _meeting_all_gather(world: World) -> Any:
    """FSDP2's all-gather, opened by a meeting, so that no rank waits in it for one that has run out of memory."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

    class MeetingAllGather(DefaultAllGather):
        def __call__(self, *arguments: Any, **options: Any) -> Any:
            world.before_gather()
            return super().__call__(*arguments, **options)

    return MeetingAllGather()


def finish_sharding(decoder: nn.Module, device: torch.device) -> None:
    """A root, with no weights of its own, lets FSDP2 fetch each block while the one before it runs."""
    from torch.distributed.tensor import DTensor

    # It warns of changing the root's output in place, which nothing here does.
    warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \(FSDP{type(decoder).__name__}\) returned a view")
    _fully_shard(decoder, device, {p for p in decoder.parameters() if not isinstance(p, DTensor)})


def _fully_shard(module: nn.Module, device: torch.device, whole: set[nn.Parameter]) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), device.type)
    fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)


class ShardedMatrix:
    """The embedding, the head, or both if they are tied.

    FSDP2 gathers at each call of a module, and ranks call the head different numbers of times in a pass.
    """

    def __init__(self, users: list[nn.Module], world: World) -> None:
        self._world = world
        whole = users[0].get_parameter("weight").data
        num_rows = -(-len(whole) // dist.get_world_size())
        own = whole[dist.get_rank() * num_rows :][:num_rows]
        self.shard = whole.new_zeros(num_rows, whole.shape[1])
        self.shard[: len(own)] = own
        self._users, self._absent = users, whole.new_full((), torch.nan).expand(whole.shape)
        self.release()

    def gather(self, *_: object) -> None:
        padded = self.shard.new_empty(dist.get_world_size() * len(self.shard), self.shard.shape[1])
        self._world.before_gather()
        dist.all_gather(list(padded.split(len(self.shard))), self.shard)
        self._give(padded[: len(self._absent)])

    def release(self, *_: object) -> None:
        self._give(self._absent)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        self.gather()
        try:
            yield
        finally:
            self.release()

    def _give(self, weight: torch.Tensor) -> None:
        for user in self._users:
            user.weight = nn.Parameter(weight, requires_grad=False)


def shard_vocabulary(embedding: nn.Module, head: nn.Module, has_head: bool, world: World) -> ShardedMatrix | None:
    """The embedding then gathers itself. Returns the head's matrix, for its caller to gather."""
    is_tied = embedding.weight is head.weight
    first = ShardedMatrix([embedding, head] if is_tied else [embedding], world)
    embedding.register_forward_pre_hook(first.gather)
    embedding.register_forward_hook(first.release)
    return first if is_tied else ShardedMatrix([head], world) if has_head else None
