"""Gradient caching (Gao et al. 2021): a loss over more vectors than one forward pass can hold."""

from collections.abc import Callable, Sequence

import torch


def backward_cached(
    encoders: Sequence[Callable[[], torch.Tensor]],
    loss_of: Callable[[torch.Tensor], torch.Tensor],
    scale: float = 1.0,
) -> torch.Tensor:
    """Accumulate the gradient of `scale * loss_of(all vectors)`, with one encoder's activations alive at a time.

    An encoder must give the same vectors when it is called again. The last one is called only once, since its
    activations can stay until the loss is known; a batch that fits in one pass therefore pays nothing.
    """
    *replayed, kept = encoders
    with torch.no_grad():
        cached = [encode().requires_grad_() for encode in replayed]
    loss = loss_of(torch.cat([*cached, kept()]))
    (loss * scale).backward()
    for encode, vectors in zip(replayed, cached, strict=True):
        encode().backward(vectors.grad)
    return loss.detach()
