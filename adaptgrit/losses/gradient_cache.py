"""Gradient caching (Gao et al. 2021): a loss over more vectors than memory can hold the activations of."""

from collections.abc import Callable, Sequence

import torch

Encode = Callable[[], torch.Tensor]


def backward_cached(
    replayed: Sequence[Encode], kept: Sequence[Encode], loss_of: Callable[[torch.Tensor], torch.Tensor], scale: float
) -> torch.Tensor:
    """Accumulate the gradient of `scale * loss_of(all vectors)`, where the replayed vectors come first.

    Each of `kept` runs once, and its activations stay until the loss is known. Each of `replayed` runs first without
    a graph and later with one, and must give the same vectors both times.
    """
    with torch.no_grad():
        cached = [encode().requires_grad_() for encode in replayed]
    loss = loss_of(torch.cat([*cached, *(encode() for encode in kept)]))
    (loss * scale).backward()
    for encode, vectors in zip(replayed, cached, strict=True):
        encode().backward(vectors.grad)
    return loss.detach()
