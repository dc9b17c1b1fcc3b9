"""Sees every operator, those of the backward pass too: checks its inputs, runs it, and marks its results."""

import functools
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulated_cuda.checks import check_operator
from tests.support.simulated_cuda.kernels import kernel_for, run_plainly
from tests.support.simulated_cuda.placement import (
    DEVICE,
    HOST,
    META,
    UNDECIDED,
    place_of,
    put,
    state,
    storage_of,
    tensors_in,
)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class _SimulatedDevice(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, and the guard against it would cost a fifth of each call."""
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if types and any(kind.__name__ == "DTensor" for kind in types):
            # A DTensor runs the operator on its shard, and that call comes back here.
            return NotImplemented
        kwargs = kwargs or {}
        is_composite, is_view, kernel = _describe(operator)
        if is_composite:
            # Under inference mode, operators such as `linear` and `item` arrive whole. The rules are for their parts.
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if is_view or state.in_kernel:
            return operator(*args, **kwargs)

        inputs = tensors_in((*args, *kwargs.values()))
        places = [place_of(tensor) for tensor in inputs]
        if DEVICE in places:
            check_operator(operator, args, kwargs, inputs, self._card)
        place = state.target or (DEVICE if DEVICE in places else HOST if HOST in places else UNDECIDED)
        state.in_kernel = True
        try:
            result = (kernel if place == DEVICE else run_plainly)(operator, args, kwargs)
        finally:
            state.in_kernel = False

        settled = {id(storage_of(tensor)) for tensor, old in zip(inputs, places, strict=True) if old != UNDECIDED}
        for tensor in tensors_in(result if isinstance(result, (list, tuple)) else [result]):
            if place_of(tensor) not in (META, DEVICE) and id(storage_of(tensor)) not in settled:
                put(tensor, place)
        return result


@functools.cache
def _describe(operator):
    name = operator.name()
    is_composite = torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, _COMPOSITE
    )
    return is_composite, operator.is_view, kernel_for(operator)


def install(card):
    """A dispatch mode holds for one thread, so each new thread enters its own."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_with_device(thread):
        with _SimulatedDevice(card):
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_with_device
    _SimulatedDevice(card).__enter__()
