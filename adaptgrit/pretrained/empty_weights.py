"""Builds modules with their parameters on the meta device, without affecting other threads.

accelerate's and PEFT's `init_empty_weights` patch a method of `nn.Module`. While the patch is active, layers created by
any thread land on the meta device, and two overlapping threads leave the patch in place permanently.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_this_thread = threading.local()


@contextmanager
def empty_weights() -> Iterator[None]:
    """Put the parameters that this thread creates on the meta device. Buffers stay real."""
    _this_thread.builds_empty = True
    try:
        yield
    finally:
        _this_thread.builds_empty = False


def _move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if not getattr(_this_thread, "builds_empty", False):
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


# The hook is never removed, since changing torch's table of hooks could break a thread that is iterating over it.
nn.modules.module.register_module_parameter_registration_hook(_move_to_meta)  # type: ignore[arg-type]
