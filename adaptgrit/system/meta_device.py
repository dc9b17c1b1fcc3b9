"""Measures the memory that code would allocate, by running it on the meta device."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from adaptgrit.kernels.attention import flash_workspace_bytes
from adaptgrit.utils.threads import TORCH_STATE_LOCK

META = torch.device("meta")

# This operator of bitsandbytes' cannot run on the meta device, where it compares a shape with a list.
DEQUANTISE_INTO = "bitsandbytes::dequantize_4bit.out"

_aten = torch.ops.aten

# A tensor's shape, strides and dtype.
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]
# For each call of an operator: the layout of its new result, or the index of the argument that it changed in place.
_known_results: dict[Hashable, _Layout | int] = {}
_MAX_KNOWN_RESULTS = 100_000


class MemoryTrace(TorchDispatchMode):
    """Tracks the bytes of every meta storage that is created inside the context.

    `live` is the current total and `peak` its maximum. Copies to the CPU are counted separately, in `host`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = self.host = 0
        self._tracked: set[int] = set()

    def __enter__(self) -> "MemoryTrace":
        TORCH_STATE_LOCK.acquire()
        # On the meta device SDPA would choose its math kernel, whose memory is quadratic. Real devices do not use it.
        self._overrides = torch.library.Library("aten", "IMPL")
        self._overrides.impl("scaled_dot_product_attention", _fused_attention, "AutogradMeta")
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        del self._overrides
        super().__exit__(*error)
        TORCH_STATE_LOCK.release()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            # transformers reads a scalar to decide whether it may skip a mask. Answer no, which costs more memory.
            return args[0].new_zeros((), device="cpu").item()
        if func is _aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.host += args[0].nbytes
            return torch.empty_like(args[0])
        if func.is_view:
            # A view allocates nothing.
            return func(*args, **kwargs)
        leaves = _leaves(*args, *kwargs.values())
        result = _run_cached(func, args, kwargs, leaves)
        inputs = {id(leaf.untyped_storage()) for leaf in leaves if isinstance(leaf, torch.Tensor)}
        for leaf in _leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_meta:
                storage = leaf.untyped_storage()
                if id(storage) not in inputs and id(storage) not in self._tracked:
                    self._track(storage)
        if "_varlen_attn_backward" in func.name():
            self.peak = max(self.peak, self.live + flash_workspace_bytes(args[1]))
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        self._tracked.add(id(storage))
        self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self._release, id(storage), storage.nbytes())

    def _release(self, identity: int, num_bytes: int) -> None:
        self._tracked.discard(identity)
        self.live -= num_bytes


def _fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> torch.Tensor:
    """Stand in for SDPA with a flash kernel, whose memory is linear in the sequence length."""
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    return _aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, attn_mask=mask)[0]


def _leaves(*values: Any) -> list[Any]:
    """Return an operator's arguments as a flat list.

    They nest one level at most, and torch's general pytree flattening would double the time of a trace.
    """
    return [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]


def _layout_of(tensor: torch.Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


def _run_cached(func: Any, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
    """Run an operator, or return a result like the one that the same call gave before. `leaves` are its arguments.

    Most meta kernels are slow Python code, and decoder blocks and sequence tiles repeat the same calls.
    """
    if func is _aten._grouped_mm.default and args[0].ndim == 2 and args[1].ndim == 3:
        # The grouped matmul of MoE experts. Its meta kernel accepts only bf16, so build the result directly.
        return args[0].new_empty(len(args[0]), args[1].shape[2])
    if func.name() == DEQUANTISE_INTO and args[0].is_meta:
        return None
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors or not tensors[0].is_meta:
        return func(*args, **kwargs)
    key = (func, *kwargs, *(_layout_of(leaf) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in leaves))
    known = _known_results.get(key)
    if isinstance(known, int):
        return tensors[known]
    if known:
        return torch.empty_strided(known[0], known[1], dtype=known[2], device=META)

    layouts_before = [_layout_of(tensor) for tensor in tensors]
    result = func(*args, **kwargs)
    if not (isinstance(result, torch.Tensor) and result.is_meta and len(_known_results) < _MAX_KNOWN_RESULTS):
        return result
    if not func._schema.is_mutable:
        if all(result.untyped_storage() is not tensor.untyped_storage() for tensor in tensors):
            _known_results[key] = _layout_of(result)
    elif torch.Tag.inplace_view not in func.tags:
        for index, tensor in enumerate(tensors):
            # An `out` argument may have been resized, which would have to be done again.
            if tensor is result and _layout_of(result) == layouts_before[index]:
                _known_results[key] = index
    return result
