"""Gradient caching (Gao et al. 2021): a loss over more vectors than memory can hold the activations of."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from adaptgrit.backends.lanes import Lanes, Pass


def backward_cached(
    replayed: Sequence[Pass],
    kept: Sequence[Pass],
    loss_of: Callable[[torch.Tensor], torch.Tensor],
    scale: float,
    lanes: Lanes,
    between_passes: Callable[[], None],
) -> torch.Tensor:
    """Accumulate the gradient of `scale * loss_of(all vectors)`, where the replayed vectors come first.

    Each of `kept` runs once, and its activations stay until the loss is known. Each of `replayed` runs first without
    a graph and later with one, and must give the same vectors both times.
    """
    vectors = dict(enumerate(lanes.forward([*map(torch.no_grad(), replayed), *kept])))
    leaves = [each.detach().requires_grad_() for each in vectors.values()]
    loss = loss_of(torch.cat(leaves))
    (loss * scale).backward()

    def with_graph(number: int) -> torch.Tensor:
        if number < len(replayed):
            return replayed[number]()
        between_passes()
        return vectors.pop(number)

    # The newest first, which frees the kept passes, and is the order in which a sharded model fetches blocks ahead.
    order = range(len(leaves))[::-1]
    lanes.backward([partial(with_graph, number) for number in order], [leaves[number].grad for number in order])
    return loss.detach()
