"""Attention over sequences laid end to end, registered with transformers under our own name."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from adaptgrit.kernels.attention import Kernel, Visibility, per_sequence

PACKED_ATTENTION = "adaptgrit_packed"


@dataclass(frozen=True)
class AttentionCall:
    """One attention module's tensors in a forward pass, each [num_tokens, heads, dim], after any QK-norm and RoPE."""

    module: torch.nn.Module
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    output: torch.Tensor
    scale: float


# Returns the output that the model goes on with.
Intercept = Callable[[AttentionCall], torch.Tensor]
# Takes the module, its new queries, keys and values, and then the scale, window, soft cap and learned sinks.
CachedAttention = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Packing:
    """The sequence boundaries and the direction of one forward call. As an argument, it is never shared state."""

    sees: Visibility
    kernel: Kernel
    # Lets the start-up probe see that the model passes its window on, which a few tokens could not show.
    windows_seen: set[int] = field(default_factory=set)
    # Lets it see that each of a hybrid's other layers is given the boundaries.
    mixers_seen: set[torch.nn.Module] = field(default_factory=set)
    # Lets the search for the attention sink look into every attention call.
    intercept: Intercept | None = None
    # Takes the place of `kernel` in decoding, where the keys of earlier steps are in a cache.
    attend_cached: CachedAttention | None = None


def attend(module: Any, *inputs: Any, packing: Packing | None = None, **options: Any) -> tuple[torch.Tensor, Any]:
    """Run packed attention for a call that has a `packing`, and the model's stock attention for any other."""
    if packing:
        query, key, value, *_ = inputs
        return packed_attention(query, key, value, packing, module, **options)
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    return ALL_ATTENTION_FUNCTIONS.get_interface(module.config.stock_attention, eager)(module, *inputs, **options)


def packed_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: Packing,
    module: Any = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attend within each sequence. Takes [1, heads, num_tokens, dim] and returns [1, num_tokens, heads, dim]."""
    if sliding_window:
        packing.windows_seen.add(sliding_window)
    sees = dataclasses.replace(packing.sees, window=sliding_window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # The gradient of an index would be copied into a new tensor of zeros, where that of a squeeze is a view.
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if packing.attend_cached:
        return packing.attend_cached(module, q, k, v, scale, sliding_window, softcap, s_aux).unsqueeze(0), None
    # The fused kernels want value heads as wide as the queries', and DeepSeek's are narrower.
    padding = max(0, q.shape[-1] - v.shape[-1])
    values = F.pad(v, (0, padding)) if padding else v
    if softcap or s_aux is not None:
        output = per_sequence(q, k, values, sees, scale, softcap, s_aux)
    else:
        output = packing.kernel(q, k, values, sees, scale)
    if padding:
        output = output[..., :-padding]
    if packing.intercept:
        output = packing.intercept(AttentionCall(module, q, k, v, output, scale))
    return output.unsqueeze(0), None


AttentionInterface.register(PACKED_ATTENTION, attend)
