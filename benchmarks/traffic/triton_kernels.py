"""Intercepts Triton's launches on a machine without a driver, to find what a kernel reads and writes, or compile it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

_RUN = JITFunction.run
# Takes the kernel, its arguments by name, and its launch options.
OnLaunch = Callable[[JITFunction, dict[str, Any], dict[str, Any]], None]


class _NoDriver:
    """Stands in for CUDA's driver, of which Triton's compiler needs only the target."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> int:
        # Triton caches its target by device, so each capability poses as another one.
        return self._capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


@contextmanager
def intercepting_launches(on_launch: OnLaunch, capability: int = 90) -> Iterator[None]:
    """Within the block, call `on_launch` in place of every Triton kernel. The capability is such as 75 for sm_75."""

    def launch(kernel: JITFunction, *args: Any, grid: object, warmup: bool, **named: Any) -> None:
        options = {name: named.pop(name) for name in named.keys() - set(kernel.arg_names)}
        arguments = kernel.signature.bind(*args, **named)
        arguments.apply_defaults()
        with _disable_current_modes():
            on_launch(kernel, dict(arguments.arguments), options)

    with mock.patch.object(driver, "_active", _NoDriver(capability)), mock.patch.object(JITFunction, "run", launch):
        yield


def compile_kernel(kernel: JITFunction, arguments: dict[str, Any], options: dict[str, Any]) -> Any:
    """Compile an intercepted launch down to machine code, and return Triton's `CompiledKernel`."""
    return _RUN(kernel, grid=(1,), warmup=True, **arguments, **options)


_accesses: dict[object, list[str]] = {}


def accessed_tensors(kernel: JITFunction, arguments: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that the kernel's IR loads from, followed by those that it stores to."""
    constants = (arguments[each.name] if each.is_constexpr else type(arguments[each.name]) for each in kernel.params)
    if (key := (kernel, *constants)) not in _accesses:
        # torch would log a failed analysis, and go on as if every tensor were both read and written.
        with mock.patch.object(triton_kernel_wrap.log, "warning", side_effect=RuntimeError(f"cannot read {kernel}")):
            found = triton_kernel_wrap.identify_accessed_tensors(kernel, arguments, {}).read_writes
        _accesses[key] = [access.name for access in (*found.reads, *found.writes)]
    return [arguments[name] for name in _accesses[key] if isinstance(arguments[name], torch.Tensor)]
