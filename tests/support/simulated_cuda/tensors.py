"""The Python side of tensors: making them on the device, moving them, and asking where they are.

torch's C++ never sees the device "cuda". Each function here takes it out of the arguments and sets the target instead.
"""

import functools

import torch
import torch.utils._device

from tests.support.simulated_cuda.allocator import memory
from tests.support.simulated_cuda.placement import (
    DEVICE,
    HOST,
    META,
    UNDECIDED,
    is_pinned,
    place_of,
    state,
    storage_of,
    thread_state,
)
from tests.support.simulated_cuda.syncs import note_sync

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_Tensor = torch._C.TensorBase

_FACTORIES = ["empty", "empty_strided", "zeros", "ones", "full", "eye", "scalar_tensor", "arange", "linspace"]
_FACTORIES += ["logspace", "tril_indices", "triu_indices", "rand", "randn", "randint", "randperm"]
_LIKE_FACTORIES = ["empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"]
_NEW_METHODS = ["new_empty", "new_zeros", "new_ones", "new_full"]


def _kind_of(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == DEVICE and device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device.type


def _factory(make, default_place):
    """`default_place` is None where the result follows the first argument."""

    @functools.wraps(make)
    def simulated(*args, **kwargs):
        if state.in_kernel:
            return make(*args, **kwargs)
        pins = kwargs.pop("pin_memory", False)
        place = default_place if kwargs.get("device") is None else _kind_of(kwargs["device"])
        if place == DEVICE:
            kwargs["device"] = CPU
        with thread_state("target", place):
            tensor = make(*args, **kwargs)
        return _pin(tensor) if pins else tensor

    return simulated


def _converter(convert):
    """For `torch.tensor` and `torch.as_tensor`, which build on the host and then copy."""

    @functools.wraps(convert)
    def simulated(data, *args, device=None, **kwargs):
        if device is None or _kind_of(device) == META:
            return convert(data, *args, **kwargs | ({} if device is None else {"device": device}))
        requires_grad = kwargs.pop("requires_grad", False)
        tensor = _to(convert(data, *args, **kwargs, device=CPU), device)
        return tensor.requires_grad_() if requires_grad else tensor

    return simulated


def _to(tensor, *args, copy=False, **kwargs):
    if args and torch.is_tensor(args[0]):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and isinstance(args[0], int):
        args = (torch.device("cuda", args[0]), *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype, "memory_format": memory_format or torch.preserve_format}
    source, destination = place_of(tensor), device and _kind_of(device)
    if (source, destination) == (META, DEVICE):
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if device is None or META in (source, destination) or state.in_kernel:
        return _Tensor.to(tensor, device=device, copy=copy, **options)
    if source == destination or (source, destination) == (UNDECIDED, HOST):
        return _Tensor.to(tensor, copy=copy, **options)
    if source != UNDECIDED and not (non_blocking and (source == DEVICE or is_pinned(tensor))):
        note_sync("copy to the device" if destination == DEVICE else "copy to the host")
    return _Transfer.apply(tensor, destination, options)


class _Transfer(torch.autograd.Function):
    """A copy to the other device, whose gradient is copied back."""

    @staticmethod
    def forward(ctx, tensor, destination, options):
        ctx.device, ctx.dtype = tensor.device, tensor.dtype
        with thread_state("target", destination):
            return _Tensor.to(tensor, copy=True, **options)

    @staticmethod
    def backward(ctx, gradient):
        return _to(gradient, ctx.device, ctx.dtype), None, None


def _shows_as_cuda(tensor):
    return not state.in_kernel and place_of(tensor) == DEVICE


def _pin(tensor):
    if _shows_as_cuda(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    pinned = tensor.clone()
    storage_of(pinned).is_page_locked = True
    return pinned


def _numpy(tensor, *, force=False):
    if _shows_as_cuda(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return _Tensor.numpy(_to(tensor, CPU), force=force)


def _tolist(tensor):
    if _shows_as_cuda(tensor):
        note_sync("tolist")
    return _Tensor.tolist(tensor)


def _resize_storage(storage, num_bytes):
    """FSDP2 frees a gathered weight this way."""
    if getattr(storage, "place", HOST) == DEVICE:
        memory.resize(storage, num_bytes)
    return torch._C.StorageBase.resize_(storage, num_bytes)


def install():
    # Filled now, this cache holds the real factories, which are the ones that `with torch.device("meta")` meets.
    torch.utils._device._device_constructors()
    for name in _FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name), HOST))
    for name in _LIKE_FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name), None))
    for name in _NEW_METHODS:
        setattr(torch.Tensor, name, _factory(getattr(_Tensor, name), None))
    torch.tensor, torch.as_tensor = _converter(torch.tensor), _converter(torch.as_tensor)
    torch.UntypedStorage.resize_ = _resize_storage

    members = {
        "device": property(lambda tensor: CUDA if _shows_as_cuda(tensor) else _Tensor.device.__get__(tensor)),
        "is_cuda": property(_shows_as_cuda),
        "is_cpu": property(lambda tensor: tensor.device == CPU),
        "to": _to,
        "cpu": lambda tensor: _to(tensor, CPU),
        "cuda": lambda tensor, device=None, non_blocking=False: _to(tensor, device or CUDA, non_blocking=non_blocking),
        "type_as": lambda tensor, other: _to(tensor, other),
        "new_tensor": lambda like, data, **kw: torch.tensor(data, **{"dtype": like.dtype, "device": like.device} | kw),
        "pin_memory": _pin,
        "is_pinned": is_pinned,
        "numpy": _numpy,
        "tolist": _tolist,
    }
    for name, member in members.items():
        setattr(torch.Tensor, name, member)
