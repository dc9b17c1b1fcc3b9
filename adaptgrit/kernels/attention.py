"""Attention kernels for packed sequences, in which a token attends only within its own sequence.

Each kernel takes queries, keys and values of shape [num_tokens, heads, dim], and returns a tensor shaped like the
queries. `per_sequence` runs on any device, and is the reference for the CUDA kernels.
"""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from adaptgrit.kernels.placement import is_on_gpu

FLASH = "flash attention"
# The most sequences in one micro-batch. Each adds to flash attention's backward workspace: 2 MiB in a 7B model.
FLASH_MOST_SEQUENCES = 64
# Gemma 4's global layers have larger heads than flash attention takes.
_FLASH_LARGEST_HEAD = 256
_FLASH_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters
# The memory-efficient kernel's tile size, and the limit on one call's workspace rows: 128 MiB in a 7B model.
_TILE, _MAX_WORKSPACE_ROWS = 64, 8192


@dataclass(frozen=True)
class Visibility:
    """The attention pattern of a packed batch: its sequences, whether it is causal, and any sliding window.

    As in transformers, a causal `window` includes the token itself, and a bidirectional one is a maximum distance.
    A causal sequence may have more keys than queries. Its queries are then those of its last tokens.
    """

    lengths: tuple[int, ...]
    # cu_seqlens, int32 [num_sequences + 1]: where each sequence starts, and where the last ends.
    boundaries: torch.Tensor
    causal: bool
    window: int | None = None
    # The lengths and the boundaries of the keys, if they are more than the queries.
    key_lengths: tuple[int, ...] | None = None
    key_boundaries: torch.Tensor | None = None

    @property
    def most_keys(self) -> int:
        return max(self.key_lengths or self.lengths)

    @property
    def is_windowed(self) -> bool:
        """Whether the sliding window has any effect, because some sequence is longer than it."""
        return bool(self.window and self.most_keys > self.window)


Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Visibility, float], torch.Tensor]


def kernels_for(capability: tuple[int, int] | None, dtype: torch.dtype) -> dict[str, Kernel]:
    """Return the CUDA kernels that support this compute capability and dtype, by name, fastest first."""
    if capability is None:
        return {}
    kernels: dict[str, Kernel] = {}
    if capability >= (8, 0) and dtype != torch.float32:
        kernels[FLASH] = flash
    kernels["memory-efficient attention"] = memory_efficient
    return kernels


def flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sees: Visibility, scale: float) -> torch.Tensor:
    """Compute attention with torch's variable-length flash attention."""
    if query.shape[-1] > _FLASH_LARGEST_HEAD:
        return per_sequence(query, key, value, sees, scale)
    options: dict[str, Any] = {"enable_gqa": True} if _FLASH_TAKES_GROUPS else {}
    if not _FLASH_TAKES_GROUPS:
        key, value = _repeat_kv(query, key, value)
    # Flash attention aligns a causal mask with the last query and the last key.
    edges = sees.boundaries
    key_edges = edges if sees.key_boundaries is None else sees.key_boundaries
    sizes = (edges, key_edges, max(sees.lengths), sees.most_keys)
    output = varlen_attn(query, key, value, *sizes, scale=scale, window_size=_flash_window(sees), **options)
    assert isinstance(output, torch.Tensor)
    return output


def _flash_window(sees: Visibility) -> tuple[int, int]:
    """Return how many tokens to its left and to its right a query may attend. -1 is no limit."""
    if sees.window and sees.is_windowed:
        if sees.causal:
            return sees.window - 1, 0
        return sees.window, sees.window
    if sees.causal:
        return -1, 0
    # For (-1, -1), torch 2.14 may run cuDNN on sm90 and sm100, whatever `enable_cudnn_sdp` says. cuDNN takes no window,
    # and flash attention drops one that covers the longest sequence, so this selects flash attention at no cost.
    longest = max(sees.lengths)
    return longest, longest


def flash_workspace_bytes(query: torch.Tensor) -> int:
    """Return the bytes that flash attention's backward pass allocates internally.

    They hold an fp32 accumulator for the padded queries, and a separate dK and dV for each query head.
    """
    return (4 * (len(query) + 128 * FLASH_MOST_SEQUENCES) + 2 * query.itemsize * len(query)) * query.shape[1:].numel()


def memory_efficient(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sees: Visibility, scale: float
) -> torch.Tensor:
    """Compute attention with torch's memory-efficient kernel, in several calls if one would need too much workspace."""
    if sees.is_windowed or sees.key_lengths:
        # The operator accepts a sliding window, but its backward pass ignores it. Its workspace is sized for as many
        # keys as queries.
        return per_sequence(query, key, value, sees, scale)
    runs = _split_by_workspace(sees.lengths) if torch.is_grad_enabled() else [slice(0, len(sees.lengths))]
    sizes = [sum(sees.lengths[run]) for run in runs]
    pieces = [states.split(sizes) if len(runs) > 1 else [states] for states in (query, *_repeat_kv(query, key, value))]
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
    """Return the most bytes that this kernel's backward pass allocates, in fp32, for sequences up to `longest`."""
    return 4 * max(_MAX_WORKSPACE_ROWS, _workspace_rows(longest)) * num_heads * _round_up_to_tile(head_dim)


def _split_by_workspace(lengths: tuple[int, ...]) -> list[slice]:
    """Split the sequences into slices, one per kernel call, that each stay within the workspace limit.

    The backward workspace pads every sequence of a call to the longest one.
    """
    runs, start, longest = [], 0, 0
    for index, length in enumerate(lengths):
        longest = max(longest, length)
        if index > start and (index + 1 - start) * _workspace_rows(longest) > _MAX_WORKSPACE_ROWS:
            runs.append(slice(start, index))
            start, longest = index, length
    return [*runs, slice(start, len(lengths))]


def _workspace_rows(length: int) -> int:
    """Return the workspace rows per sequence and head: accumulators for the padded queries, a K tile and a V tile."""
    return _round_up_to_tile(length) + 2 * _TILE


def _round_up_to_tile(size: int) -> int:
    return -(-size // _TILE) * _TILE


def per_sequence(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sees: Visibility,
    scale: float,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute attention separately for each sequence with SDPA, or eagerly if the logits are soft-capped.

    `sinks` are gpt-oss's learned logits, one for each head, which join every softmax and have no value.
    """
    if sees.key_lengths:
        # Zeros stand for the missing queries, since a mask would take quadratic memory.
        spans = list(zip(sees.lengths, sees.key_lengths, strict=True))
        by_sequence = zip(query.split(sees.lengths), sees.key_lengths, strict=True)
        padded = torch.cat([F.pad(own, (0, 0, 0, 0, total - len(own), 0)) for own, total in by_sequence])
        whole = replace(sees, lengths=sees.key_lengths, key_lengths=None)
        output = per_sequence(padded, key, value, whole, scale, softcap, sinks)
        return torch.cat(output.split([size for own, total in spans for size in (total - own, own)])[1::2])
    # On a GPU, SDPA supports grouped-query attention only in flash attention, and otherwise takes quadratic memory.
    if softcap or is_on_gpu(query):
        key, value = _repeat_kv(query, key, value)
    # Consecutive sequences of equal length run as one batch.
    runs = [(length, len(list(run))) for length, run in itertools.groupby(sees.lengths)]
    sizes = [length * count for length, count in runs]
    pieces = [states.split(sizes) if len(runs) > 1 else [states] for states in (query, key, value)]
    outputs = []
    for (length, count), *flat in zip(runs, *pieces, strict=True):
        q, k, v = (states.unflatten(0, (count, length)).transpose(1, 2) for states in flat)
        if sinks is None:
            output = _attend(q, k, v, sees, scale, softcap)
        else:
            output = _attend_with_sinks(q, k, v, sees, scale, sinks)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(runs) > 1 else outputs[0]


def _repeat_kv(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Repeat the key and value heads of grouped-query attention, so that each query head has one."""
    group_size = query.shape[1] // key.shape[1]
    if group_size == 1:
        return key, value
    return key.repeat_interleave(group_size, dim=1), value.repeat_interleave(group_size, dim=1)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sees: Visibility, scale: float, softcap: float | None
) -> torch.Tensor:
    """Compute attention for a batch of equally long sequences, shaped [count, heads, length, dim]."""
    length = query.shape[2]
    window = sees.window or length
    if not softcap and length <= window:
        return _scaled_dot_product(query, key, value, scale, is_causal=sees.causal)
    visible = _visible(length, sees, query.device)
    if not softcap:
        return _scaled_dot_product(query, key, value, scale, attn_mask=query.new_zeros(()).where(visible, -torch.inf))
    scores = torch.tanh((query * scale) @ key.mT / softcap) * softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _attend_with_sinks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sees: Visibility, scale: float, sinks: torch.Tensor
) -> torch.Tensor:
    """As `_attend`, with one more token in front, whose value is zero and whose logit is the head's sink.

    One more feature carries that logit: it is the sink in each query, 1 in that token's key, and 0 in the others. So
    SDPA's fused kernels still apply. They want head sizes in multiples of 8.
    """
    length, head_dim = query.shape[2:]
    query, key, value = (F.pad(states, (0, 8, 1, 0)) for states in (query, key, value))
    query[..., head_dim] = (sinks / scale).to(query.dtype)[:, None]
    key[:, :, 0, head_dim] = 1
    if length <= (sees.window or length):
        return _scaled_dot_product(query, key, value, scale, is_causal=sees.causal)[:, :, 1:, :head_dim]
    visible = F.pad(_visible(length, sees, query.device), (1, 0, 1, 0), value=True)
    mask = query.new_zeros(()).where(visible, -torch.inf)
    return _scaled_dot_product(query, key, value, scale, attn_mask=mask)[:, :, 1:, :head_dim]


def _visible(length: int, sees: Visibility, device: torch.device) -> torch.Tensor:
    """Return which keys each query of one sequence attends to, as [length, length]."""
    window, everything = sees.window or length, torch.ones(length, length, dtype=torch.bool, device=device)
    return everything.tril(0).triu(1 - window) if sees.causal else everything.tril(window).triu(-window)


def _scaled_dot_product(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, **mask: Any
) -> torch.Tensor:
    is_gqa = key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=is_gqa, **mask)
