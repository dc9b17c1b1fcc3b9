"""Attention over sequences laid end to end, registered with transformers under our own name."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

PACKED_ATTENTION = "adaptgrit_packed"


@dataclass(frozen=True)
class Packing:
    """Travels with each forward call, so that the direction is never shared state."""

    lengths: tuple[int, ...]
    causal: bool
    # Lets the start-up probe see that the model passes its window on, which a few tokens could not show.
    windows_seen: set[int] = field(default_factory=set)


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, num_tokens, dim] and returns [1, num_tokens, heads, dim]."""
    if sliding_window:
        packing.windows_seen.add(sliding_window)
    if (group_size := query.shape[1] // key.shape[1]) > 1:
        # With enable_gqa, SDPA falls back to quadratic memory wherever flash attention does not apply.
        key, value = key.repeat_interleave(group_size, dim=1), value.repeat_interleave(group_size, dim=1)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Neighbours of one length run as a batch.
    runs = [(length, len(list(run))) for length, run in itertools.groupby(packing.lengths)]
    pieces = [
        states[0].transpose(0, 1).split([length * count for length, count in runs]) for states in (query, key, value)
    ]
    outputs = []
    for (length, count), *flat in zip(runs, *pieces, strict=True):
        q, k, v = (states.unflatten(0, (count, length)).transpose(1, 2) for states in flat)
        outputs.append(_attend(q, k, v, packing.causal, scale, sliding_window, softcap).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    causal: bool,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> torch.Tensor:
    length = query.shape[2]
    if not softcap and (not window or length <= window):
        return _fused_attention(query, key, value, scale, is_causal=causal)
    visible = _visible(length, causal, window or length, query.device)
    if not softcap:
        return _fused_attention(query, key, value, scale, attn_mask=query.new_zeros(()).where(visible, -torch.inf))
    scores = torch.tanh((query * scale) @ key.mT / softcap) * softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _fused_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, **mask: Any
) -> torch.Tensor:
    if query.is_meta:
        # Forecasts run here. On this device SDPA would choose its quadratic kernel, which real devices do not use.
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale, **mask)[0]
    return F.scaled_dot_product_attention(query, key, value, scale=scale, **mask)


def _visible(length: int, causal: bool, window: int, device: torch.device) -> torch.Tensor:
    """As in transformers, a causal window counts the token itself and a bidirectional one is a distance."""
    everything = torch.ones(length, length, dtype=torch.bool, device=device)
    return everything.tril(0).triu(1 - window) if causal else everything.tril(window).triu(-window)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
