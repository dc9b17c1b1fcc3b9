"""Gradient caching (Gao et al. 2021): a loss over more vectors than memory can hold the activations of."""

from collections.abc import Callable, Sequence

import torch

Encode = Callable[[], torch.Tensor]


def backward_cached(
    replayed: Sequence[Encode],
    kept: Sequence[Encode],
    loss_of: Callable[[torch.Tensor], torch.Tensor],
    scale: float,
    between_passes: Callable[[], None],
) -> torch.Tensor:
    """Accumulate the gradient of `scale * loss_of(all vectors)`, where the replayed vectors come first.

    Each of `kept` runs once, and its activations stay until the loss is known. Each of `replayed` runs first without
    a graph and later with one, and must give the same vectors both times.
    """
    with torch.no_grad():
        cached = [encode() for encode in replayed]
    live = [encode() for encode in kept]
    leaves = [vectors.detach().requires_grad_() for vectors in cached + live]
    loss = loss_of(torch.cat(leaves))
    (loss * scale).backward()
    # The newest first, which is the order in which a sharded model fetches its blocks ahead.
    while live:
        between_passes()
        live.pop().backward(leaves.pop().grad)
    for encode, leaf in zip(replayed, leaves, strict=True):
        encode().backward(leaf.grad)
    return loss.detach()
