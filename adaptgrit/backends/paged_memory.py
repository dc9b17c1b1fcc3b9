"""Reuses the managed memory of paged optimizers from run to run, since bitsandbytes has no call that frees it."""

import threading
import weakref
from typing import Any

import torch

# The buffers of optimizers that no longer exist. Their finalisers append to it at any moment, without the lock.
_spare: list[torch.Tensor] = []
_spare_lock = threading.Lock()


def reuse_paged_buffers(optimizer: Any) -> None:
    """Make a bitsandbytes optimizer reuse spare paged buffers for its state.

    When the optimizer is garbage-collected, all of its paged buffers become spares.
    """
    allocate, held = type(optimizer).get_state_buffer, []
    owner = weakref.proxy(optimizer)

    def get_state_buffer(parameter: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        spare = _take_spare(parameter, dtype) if owner.is_paged and parameter.is_cuda else None
        buffer = allocate(owner, parameter, dtype) if spare is None else spare
        if not getattr(buffer, "is_paged", False):
            return buffer
        held.append(buffer)
        return buffer if spare is None else _cleared_view(spare, parameter)

    optimizer.get_state_buffer = get_state_buffer
    weakref.finalize(optimizer, _spare.extend, held)


def _take_spare(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    """Remove and return the smallest spare buffer that can hold this parameter's state, or None if none can."""
    with _spare_lock:
        fitting = [
            (buffer.numel(), index)
            for index, buffer in enumerate(_spare)
            if buffer.dtype == dtype and buffer.numel() >= parameter.numel()
        ]
        return _spare.pop(min(fitting)[1]) if fitting else None


def _cleared_view(buffer: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Return a zeroed view of `buffer` in the parameter's shape, marked as paged for bitsandbytes."""
    # The host may touch managed memory only while no kernel does.
    torch.cuda.synchronize()
    view: Any = buffer.view(-1)[: parameter.numel()].view(parameter.shape).zero_()
    view.is_paged, view.page_deviceid = True, parameter.device.index
    return view
