"""Runs a 16-bit model in fp32, as the reference that tells rounding from a fault, and imitates 16-bit rounding in it.

The weights keep the values that they have. Each is widened a few rows at a time for one operation, so the reference
needs no second model, and hardly more memory than the 16-bit pass.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from adaptgrit.kernels.lora_linear import frozen_linear
from adaptgrit.model.overrides import Forward, hooking, wrapping_forwards
from adaptgrit.pretrained.nf4 import dense_weight, is_quantised

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_ELEMENTS_WIDENED_AT_ONCE = 2**21
_IN_PLACE = re.compile(r".*[^_]_|__(setitem|set|iadd|isub|imul|itruediv|idiv)__")
_CASTS = ("to", "type", "half", "bfloat16")


@contextmanager
def computing_in_fp32(root: nn.Module) -> Iterator[None]:
    """Within the block, `root` computes in fp32 from token ids or from fp32 inputs. It must have no fused kernels."""
    embeddings = [module for module in root.modules() if isinstance(module, nn.Embedding)]
    linears = [module for module in root.modules() if type(module) is nn.Linear or is_quantised(module)]
    with (
        hooking(dict.fromkeys(embeddings, lambda _, __, states: states.float())),
        linears_in_fp32([layer for layer in linears if not layer.weight.requires_grad]),
        _StayInFp32(),
    ):
        yield


def linears_in_fp32(layers: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Within the block, these frozen linear layers multiply in fp32."""
    return wrapping_forwards({layer: partial(_linear_in_fp32, layer) for layer in layers})


def _linear_in_fp32(layer: Any, _: Forward, x: torch.Tensor) -> torch.Tensor:
    x, weight = x.float(), dense_weight(layer)
    pieces = weight.split(max(1, _ELEMENTS_WIDENED_AT_ONCE // weight.shape[1]))
    output = torch.cat([frozen_linear(x, piece.float, None) for piece in pieces], dim=-1)
    return output if layer.bias is None else output + layer.bias


class _StayInFp32(TorchFunctionMode):
    """Widens each 16-bit tensor that meets an fp32 one, and skips each cast from fp32 to 16 bits."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        has_fp32 = any(_has_dtype(value, torch.float32) for value in (*args, *kwargs.values()))
        # What is written in place has to stay the tensor that it is.
        writes = "out" in kwargs or _IN_PLACE.fullmatch(name)
        if not has_fp32 or writes:
            return func(*args, **kwargs)
        result = func(*map(_widen, args), **{key: _widen(value) for key, value in kwargs.items()})
        # A scalar is a constant of the model, such as Gemma's embedding scale, and so keeps its rounding.
        if name in _CASTS and _has_dtype(result, *_HALF_DTYPES) and result.ndim > 0:
            return args[0].to(result.device)
        return result


def _has_dtype(value: object, *dtypes: torch.dtype) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in dtypes


def _widen(value: Any) -> Any:
    return value.float() if _has_dtype(value, *_HALF_DTYPES) else value


def rounding_activations(root: nn.Module, dtype: torch.dtype, scale: float = 1.0) -> AbstractContextManager[None]:
    """Within the block, each module of `root` rounds its fp32 output to `dtype`, which imitates 16-bit arithmetic.

    The output is rounded at `scale` times its size, so that each scale gives other errors of the same magnitude.
    """

    def round_output(_: nn.Module, __: Any, output: Any) -> Any:
        if not _has_dtype(output, torch.float32):
            return output
        # The cast is a copy, which `computing_in_fp32` does not skip.
        rounded = torch.empty_like(output, dtype=dtype).copy_(output * scale).float() / scale
        return rounded.where(rounded.isfinite(), output)

    return hooking(dict.fromkeys(root.modules(), round_output))
