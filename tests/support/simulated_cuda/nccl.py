"""NCCL's process group, carried by gloo. Like NCCL, it refuses host tensors."""

import functools
import inspect

import torch.distributed as dist

from tests.support.simulated_cuda.placement import HOST, place_of, tensors_in

_COLLECTIVES = ["all_reduce", "all_gather", "all_gather_into_tensor", "broadcast"]
_nccl_groups = []


def _connecting_by_gloo(init_process_group):
    @functools.wraps(init_process_group)
    def simulated(backend=None, *args, device_id=None, **kwargs):
        init_process_group("gloo", *args, **kwargs)
        if backend != "gloo":
            _nccl_groups.append(dist.group.WORLD)

    return simulated


def _refusing_host_tensors(collective):
    signature = inspect.signature(collective)

    @functools.wraps(collective)
    def simulated(*args, **kwargs):
        arguments = signature.bind(*args, **kwargs).arguments
        is_nccl = (arguments.get("group") or dist.group.WORLD) in _nccl_groups
        if is_nccl and any(place_of(tensor) == HOST for tensor in tensors_in(arguments.values())):
            raise RuntimeError("No backend type associated with device type cpu")
        return collective(*args, **kwargs)

    return simulated


def install():
    dist.init_process_group = _connecting_by_gloo(dist.init_process_group)
    for name in _COLLECTIVES:
        setattr(dist, name, _refusing_host_tensors(getattr(dist, name)))
