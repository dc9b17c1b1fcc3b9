"""Counts the bytes that code would hold, by running it on the meta device."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from adaptgrit.kernels.attention import flash_workspace_bytes
from adaptgrit.shared_state import TORCH_STATE_LOCK

META = torch.device("meta")

_aten = torch.ops.aten


class MemoryTrace(TorchDispatchMode):
    """Follows every storage that is made while it is entered. A copy to the CPU is counted as host memory."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = self.host = 0
        self._followed: set[int] = set()

    def __enter__(self) -> "MemoryTrace":
        TORCH_STATE_LOCK.acquire()
        # On this device SDPA would choose its quadratic kernel, which real devices do not use.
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
            # Stock code asks whether it may skip a mask; no is the answer that costs more.
            return args[0].new_zeros((), device="cpu").item()
        if func is _aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.host += args[0].nbytes
            return torch.empty_like(args[0])
        result = _run_remembering(func, args, kwargs)
        inputs = {
            id(leaf.untyped_storage()) for leaf in _leaves(*args, *kwargs.values()) if isinstance(leaf, torch.Tensor)
        }
        for leaf in _leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_meta:
                storage = leaf.untyped_storage()
                if id(storage) not in inputs and id(storage) not in self._followed:
                    self._follow(storage)
        if "_varlen_attn_backward" in func.name():
            self.peak = max(self.peak, self.live + flash_workspace_bytes(args[1]))
        return result

    def _follow(self, storage: torch.UntypedStorage) -> None:
        self._followed.add(id(storage))
        self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self._release, id(storage), storage.nbytes())

    def _release(self, identity: int, num_bytes: int) -> None:
        self._followed.discard(identity)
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
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    return _aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, attn_mask=mask)[0]


def _leaves(*values: Any) -> list[Any]:
    """An operator's arguments nest one level at most, and torch's general flattening would double a trace's time."""
    return [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]


_layouts: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}
_MAX_LAYOUTS = 100_000


def _run_remembering(func: Any, args: Any, kwargs: Any) -> Any:
    """Most meta kernels are slow Python, and blocks and tiles repeat the same calls."""
    if func is _aten._grouped_mm.default and args[0].ndim == 2 and args[1].ndim == 3:
        # The experts' product, whose meta kernel takes bf16 only.
        return args[0].new_empty(len(args[0]), args[1].shape[2])
    leaves = _leaves(*args, *kwargs.values())
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if func.is_view or func._schema.is_mutable or not tensors or not tensors[0].is_meta:
        return func(*args, **kwargs)
    key = (
        func,
        *kwargs,
        *((leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in leaves),
    )
    if layout := _layouts.get(key):
        return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=META)
    result = func(*args, **kwargs)
    is_new = isinstance(result, torch.Tensor) and all(
        result.untyped_storage() is not t.untyped_storage() for t in tensors
    )
    if is_new and result.is_meta and len(_layouts) < _MAX_LAYOUTS:
        _layouts[key] = (result.shape, result.stride(), result.dtype)
    return result
