"""Attention over sequences laid end to end, registered with transformers under our own name."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AttentionInterface

from adaptgrit.kernels.attention import Kernel, Visibility, per_sequence

PACKED_ATTENTION = "adaptgrit_packed"


@dataclass(frozen=True)
class Packing:
    """Travels with each forward call, so that the direction is never shared state."""

    sees: Visibility
    kernel: Kernel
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
    sees = dataclasses.replace(packing.sees, window=sliding_window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # The gradient of an index would be copied into a new tensor of zeros, where that of a squeeze is a view.
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    output = per_sequence(q, k, v, sees, scale, softcap) if softcap else packing.kernel(q, k, v, sees, scale)
    return output.unsqueeze(0), None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
