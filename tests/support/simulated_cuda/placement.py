"""Which device each tensor stands for. The mark is on the storage, so views and `.data` share it."""

import threading
from contextlib import contextmanager

import torch

from tests.support.simulated_cuda.allocator import memory

HOST, DEVICE, META = "cpu", "cuda", "meta"
# Made in C++ from another tensor's options, as autograd makes zeros. Its device is that of whatever it meets.
UNDECIDED = "undecided"

storage_of = torch._C.TensorBase.untyped_storage
_is_meta = torch._C.TensorBase.is_meta.__get__


class _ThreadState(threading.local):
    # Within a kernel, tensors show themselves as the CPU tensors that they are, and nothing is checked.
    in_kernel = False
    # Where new tensors go, while a factory or a copy between devices runs.
    target = None


state = _ThreadState()


def place_of(tensor):
    # A DTensor is where its shard is.
    tensor = tensor.__dict__.get("_local_tensor", tensor) if type(tensor) is not torch.Tensor else tensor
    return META if _is_meta(tensor) else getattr(storage_of(tensor), "place", HOST)


def put(tensor, place):
    """Mark a tensor that is new or undecided."""
    storage = storage_of(tensor)
    if place == DEVICE:
        memory.allocate(storage)
    storage.place = place


def is_pinned(tensor):
    return getattr(storage_of(tensor), "is_page_locked", False)


def is_managed(tensor):
    return getattr(storage_of(tensor), "is_managed", False)


def tensors_in(values):
    """The tensors among an operator's arguments or results, which nest at most one list deep."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


@contextmanager
def thread_state(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)
