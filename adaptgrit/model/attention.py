"""Attention over sequences laid end to end, registered with transformers under our own name."""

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
    sequences = zip(*(states.split(packing.lengths, dim=2) for states in (query, key, value)), strict=True)
    outputs = [
        _attend(q, k, v, packing.causal, scale, sliding_window, softcap).transpose(1, 2) for q, k, v in sequences
    ]
    return torch.cat(outputs, dim=1), None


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
        return F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale)
    visible = _visible(length, causal, window or length, query.device)
    if not softcap:
        return F.scaled_dot_product_attention(query, key, value, attn_mask=visible, scale=scale)
    scores = torch.tanh((query * scale) @ key.mT / softcap) * softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _visible(length: int, causal: bool, window: int, device: torch.device) -> torch.Tensor:
    """As in transformers, a causal window counts the token itself and a bidirectional one is a distance."""
    everything = torch.ones(length, length, dtype=torch.bool, device=device)
    return everything.tril(0).triu(1 - window) if causal else everything.tril(window).triu(-window)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
