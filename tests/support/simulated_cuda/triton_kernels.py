"""Liger's kernels, through Triton's interpreter. It is slow, so Liger counts as absent unless a test asks for it."""

import functools
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from adaptgrit.kernels import liger
from tests.support.simulated_cuda.placement import HOST, place_of, tensors_in, thread_state


def install():
    liger.is_installed = lambda: False


@contextmanager
def interpreting_liger():
    _adapt_interpreter()
    with mock.patch.object(liger, "is_installed", lambda: True):
        yield


@functools.cache
def _adapt_interpreter():
    import triton.language as tl
    from liger_kernel.ops import fused_add_rms_norm, rms_norm
    from triton.runtime import interpreter

    convert, launch = interpreter._implicit_cvt, interpreter.GridExecutor.__call__

    def convert_floats_too(value):
        """The interpreter leaves a float as it is, where the compiler makes it a scalar."""
        if type(value) is not float:
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    def launch_without_bf16(executor, *args, **kwargs):
        """The interpreter's bf16 arithmetic is wrong, so the kernel runs on fp32 copies."""
        if any(place_of(tensor) == HOST for tensor in tensors_in((*args, *kwargs.values()))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        with _disable_current_modes(), thread_state("in_kernel", True):
            named = dict(enumerate(args)) | kwargs
            narrow = {n: x.data for n, x in named.items() if torch.is_tensor(x) and x.dtype == torch.bfloat16}
            # An output may be an input too, and then must have the same copy.
            copies = {x.data_ptr(): torch.empty_strided(x.shape, x.stride()).copy_(x) for x in narrow.values()}
            wide = {n: copies[x.data_ptr()] for n, x in narrow.items()}
            widened = {n: wide.get(n, tl.float32 if x is tl.bfloat16 else x) for n, x in named.items()}
            launch(executor, *(widened.pop(n) for n in range(len(args))), **widened)
            for n, x in narrow.items():
                x.copy_(wide[n])

    interpreter._implicit_cvt = convert_floats_too
    interpreter.GridExecutor.__call__ = launch_without_bf16
    # The interpreter has no libdevice.
    rms_norm.rsqrt = fused_add_rms_norm.rsqrt = lambda x: tl.rsqrt(x)
