"""Tells rounding from a fault: runs a 16-bit model in fp32 with its routing held fixed, and compares two results.

No fixed limit can tell them apart in 16 bits, where models amplify rounding by very different amounts. A computation is
instead compared with the same one in fp32, and may be about as far from it as the plain 16-bit computation is.

In fp32 the weights keep the values that they have. Each is widened a few rows at a time for one operation, so the
reference needs no second model, and hardly more memory than the 16-bit pass.

Rounding tips a router's near ties, and another expert moves a token's state much further than rounding does. So one
computation records its choices and the other replays them. The replay keeps its own router's weights, which it gives to
the recorded experts in the same order of size. At a tie those weights are equal, and a faulty router still shows.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from adaptgrit.kernels.lora_linear import frozen_linear
from adaptgrit.model.base.architecture import is_fused_experts
from adaptgrit.model.base.quantization import dense_weight, is_quantised
from adaptgrit.model.patching import Forward, hooking, wrapping_forwards
from adaptgrit.system.devices import is_out_of_memory
from adaptgrit.utils.errors import summarise

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_ELEMENTS_WIDENED_AT_ONCE = 2**21
_IN_PLACE = re.compile(r".*[^_]_|__(setitem|set|iadd|isub|imul|itruediv|idiv)__")
_CASTS = ("to", "type", "half", "bfloat16")

# Two correct fp32 computations of a deep model differ by far less than this, on any device.
FP32_TOLERANCE = 1e-3
# A correct computation may be this many times as far from fp32 as the plain one, since it rounds in other places.
_ROUNDING_MARGIN = 2

# For each block that has experts, those of each token, [num_tokens, num_active], from the largest weight down.
Routing = list[torch.Tensor]
# Takes a block's number among those with experts, its choices in that order, and the rows that are not padding.
_Visit = Callable[[int, torch.Tensor, torch.Tensor], None]


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the mean over rows of |found - expected| / |expected|, or infinity if either is not finite."""
    found, expected = found.float().cpu(), expected.float().cpu()
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-12)
    return errors.mean().nan_to_num(torch.inf, torch.inf).item()


def excess_error(error: float, dtype: torch.dtype, plain_error: float = 0.0) -> str | None:
    """Describe a relative error against fp32 that rounding does not explain. Otherwise return None.

    Args:
        error: The relative error of the computation that is judged.
        dtype: The model's dtype. Its resolution is always allowed, since the plain computation may happen to be exact.
        plain_error: The plain computation's relative error against fp32. It is 0 where both sides ran in fp32.
    """
    limit = _ROUNDING_MARGIN * plain_error + max(torch.finfo(dtype).eps, FP32_TOLERANCE)
    # The limit is infinite if the plain computation overflowed, which excuses nothing.
    if error <= limit < torch.inf:
        return None
    return f"off by {error:.1e}, where rounding explains {limit:.1e}"


def failure_of(check: Callable[[], str | None]) -> str | None:
    """Run a fast path's check. Return the reason that it failed, or None if it passed.

    An exception counts as a failure, except that an out-of-memory error is re-raised.
    """
    try:
        return check()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"the fast path fails ({summarise(error)})"


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def centred(logits: torch.Tensor) -> torch.Tensor:
    """Return the logits in fp32, with each row's mean subtracted.

    Softmax ignores a constant offset, and a large one (GPT-2's is about -100) would hide real differences.
    """
    return logits.float() - logits.float().mean(-1, keepdim=True)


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


@contextmanager
def recording_routing(root: nn.Module, lengths: Sequence[int] = ()) -> Iterator[Routing]:
    """Yield the routing of all forward passes within the block, one after another. A dense model's is empty.

    Args:
        root: A model, or any module of it.
        lengths: The lengths of the sequences, if they may run as padded rows.
    """
    routing = [torch.empty(0, dtype=torch.int64) for _ in find_experts(root)]

    def record(block: int, chosen: torch.Tensor, rows: torch.Tensor) -> None:
        routing[block] = torch.cat([routing[block], chosen[rows].cpu().long()])

    with _visiting_choices(root, lengths, record):
        yield routing


@contextmanager
def replaying_routing(root: nn.Module, routing: Routing, lengths: Sequence[int] = ()) -> Iterator[None]:
    """Within the block, send the tokens to the recorded experts. They must come in the order that they had then."""
    remaining = list(routing)

    def replay(block: int, chosen: torch.Tensor, rows: torch.Tensor) -> None:
        chosen[rows] = remaining[block][: len(rows)].to(chosen.device, chosen.dtype)
        remaining[block] = remaining[block][len(rows) :]

    with _visiting_choices(root, lengths, replay):
        yield


def find_experts(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if is_fused_experts(module)]


def _visiting_choices(root: nn.Module, lengths: Sequence[int], visit: _Visit) -> ExitStack:
    def before_experts(block: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        hidden, chosen, weights = (*args, *kwargs.values())
        weights, order = weights.sort(dim=1, descending=True, stable=True)
        chosen = chosen.gather(1, order)
        visit(block, chosen, _unpadded_rows(len(chosen), lengths).to(chosen.device))
        return (hidden, chosen, weights), {}

    hooks = ExitStack()
    for block, experts in enumerate(find_experts(root)):
        hooks.enter_context(experts.register_forward_pre_hook(partial(before_experts, block), with_kwargs=True))
    return hooks


def _unpadded_rows(num_rows: int, lengths: Sequence[int]) -> torch.Tensor:
    if not lengths or num_rows <= sum(lengths):
        return torch.arange(num_rows)
    width = num_rows // len(lengths)
    return torch.cat([number * width + torch.arange(length) for number, length in enumerate(lengths)])
