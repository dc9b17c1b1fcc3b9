"""Attention within sequences laid end to end. `per_sequence` runs anywhere, and is the reference for the CUDA ones.

Each kernel takes queries, keys and values of [num_tokens, heads, dim], and returns the queries' shape.
"""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn


@dataclass(frozen=True)
class Visibility:
    """As in transformers, a causal `window` counts the token itself and a bidirectional one is a distance."""

    lengths: tuple[int, ...]
    # int32 [num_sequences + 1]: where each sequence starts, and where the last ends.
    boundaries: torch.Tensor
    causal: bool
    window: int | None = None

    @property
    def is_windowed(self) -> bool:
        return bool(self.window and max(self.lengths) > self.window)


Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Visibility, float], torch.Tensor]

FLASH = "flash attention"
# In one pass. The gradient's workspace grows with their number, by 2 MiB each in a 7B model.
FLASH_MOST_SEQUENCES = 64
_FLASH_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters
# The memory-efficient kernel's tile, and the rows of workspace that one call may take: 128 MiB in a 7B model.
_TILE, _MOST_WORKSPACE_ROWS = 64, 8192


def kernels_for(capability: tuple[int, int] | None, dtype: torch.dtype) -> dict[str, Kernel]:
    """Those that a GPU of this compute capability can run, the fastest first."""
    if capability is None:
        return {}
    has_flash = capability >= (8, 0) and dtype != torch.float32
    return ({FLASH: flash} if has_flash else {}) | {"memory-efficient attention": memory_efficient}


def flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sees: Visibility, scale: float) -> torch.Tensor:
    options: dict[str, Any] = {"enable_gqa": True} if _FLASH_TAKES_GROUPS else {}
    if not _FLASH_TAKES_GROUPS:
        key, value = _for_each_head(query, key, value)
    reach = sees.window - sees.causal if sees.window and sees.is_windowed else -1
    edges, longest, window = sees.boundaries, max(sees.lengths), (reach, 0 if sees.causal else reach)
    output = varlen_attn(query, key, value, edges, edges, longest, longest, scale=scale, window_size=window, **options)
    assert isinstance(output, torch.Tensor)
    return output


def flash_workspace_bytes(query: torch.Tensor) -> int:
    """What its gradient allocates unseen: an fp32 sum for padded queries, and each head's own dK and dV."""
    return (4 * (len(query) + 128 * FLASH_MOST_SEQUENCES) + 2 * query.itemsize * len(query)) * query.shape[1:].numel()


def memory_efficient(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sees: Visibility, scale: float
) -> torch.Tensor:
    if sees.is_windowed:
        # This operator takes a window, but its gradient ignores it.
        return per_sequence(query, key, value, sees, scale)
    runs = _within_workspace(sees.lengths) if torch.is_grad_enabled() else [slice(0, len(sees.lengths))]
    sizes = [sum(sees.lengths[run]) for run in runs]
    pieces = [
        states.split(sizes) if len(runs) > 1 else [states] for states in (query, *_for_each_head(query, key, value))
    ]
    outputs = []
    for run, *flat in zip(runs, *pieces, strict=True):
        edges, longest = sees.boundaries[run.start : run.stop + 1], max(sees.lengths[run])
        edges = edges - edges[:1] if run.start else edges
        states = (states[None].contiguous() for states in flat)
        output = torch.ops.aten._efficient_attention_forward(
            *states, None, edges, edges, longest, longest, 0.0, int(sees.causal), torch.is_grad_enabled(), scale=scale
        )
        outputs.append(output[0].squeeze(0))
    return torch.cat(outputs) if len(runs) > 1 else outputs[0]


def memory_efficient_workspace_bytes(longest: int, num_heads: int, head_dim: int) -> int:
    """The most that its gradient allocates unseen, in fp32, for sequences up to this length."""
    return 4 * max(_MOST_WORKSPACE_ROWS, _workspace_rows(longest)) * num_heads * _in_whole_tiles(head_dim)


def _within_workspace(lengths: tuple[int, ...]) -> list[slice]:
    """Divide sequences into calls, since the gradient's workspace pads every one of a call to its longest."""
    runs, start, longest = [], 0, 0
    for index, length in enumerate(lengths):
        longest = max(longest, length)
        if index > start and (index + 1 - start) * _workspace_rows(longest) > _MOST_WORKSPACE_ROWS:
            runs.append(slice(start, index))
            start, longest = index, length
    return [*runs, slice(start, len(lengths))]


def _workspace_rows(length: int) -> int:
    """For one sequence and head: the sums for its padded queries, and for a tile each of keys and of values."""
    return _in_whole_tiles(length) + 2 * _TILE


def _in_whole_tiles(size: int) -> int:
    return -(-size // _TILE) * _TILE


def per_sequence(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sees: Visibility,
    scale: float,
    softcap: float | None = None,
) -> torch.Tensor:
    # On a GPU, SDPA shares keys between heads only in flash attention, and otherwise falls to quadratic memory.
    # In a forecast, half precision stands for a GPU.
    if softcap or query.is_cuda or query.dtype != torch.float32:
        key, value = _for_each_head(query, key, value)
    # Neighbours of one length run as a batch.
    runs = [(length, len(list(run))) for length, run in itertools.groupby(sees.lengths)]
    sizes = [length * count for length, count in runs]
    pieces = [states.split(sizes) if len(runs) > 1 else [states] for states in (query, key, value)]
    outputs = []
    for (length, count), *flat in zip(runs, *pieces, strict=True):
        q, k, v = (states.unflatten(0, (count, length)).transpose(1, 2) for states in flat)
        outputs.append(_attend(q, k, v, sees, scale, softcap).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(runs) > 1 else outputs[0]


def _for_each_head(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    group_size = query.shape[1] // key.shape[1]
    if group_size == 1:
        return key, value
    return key.repeat_interleave(group_size, dim=1), value.repeat_interleave(group_size, dim=1)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sees: Visibility, scale: float, softcap: float | None
) -> torch.Tensor:
    """Over [count, heads, length, dim]."""
    length = query.shape[2]
    window = sees.window or length
    if not softcap and length <= window:
        return _scaled_dot_product(query, key, value, scale, is_causal=sees.causal)
    everything = torch.ones(length, length, dtype=torch.bool, device=query.device)
    visible = everything.tril(0).triu(1 - window) if sees.causal else everything.tril(window).triu(-window)
    if not softcap:
        return _scaled_dot_product(query, key, value, scale, attn_mask=query.new_zeros(()).where(visible, -torch.inf))
    scores = torch.tanh((query * scale) @ key.mT / softcap) * softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _scaled_dot_product(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, **mask: Any
) -> torch.Tensor:
    shares_keys = key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=shares_keys, **mask)
