"""Gradient caching (Gao et al. 2021): a loss over more vectors than memory can hold the activations of."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch

from adaptgrit.backends.executor import Executor, Forward


def backward_cached(
    rerun: Sequence[Forward],
    kept: Sequence[Forward],
    loss_of: Callable[[torch.Tensor], torch.Tensor],
    scale: float,
    executor: Executor,
    before_backward: Callable[[], None],
) -> torch.Tensor:
    """Accumulate the gradient of `scale * loss_of(all vectors)`, and return the loss. Those of `rerun` come first.

    Each of `kept` runs once, and its activations stay until the loss is known. Each of `rerun` runs first without
    a graph and later with one, and must give the same vectors both times. `before_backward` precedes the backward
    pass of each kept micro-batch.
    """
    vectors = dict(enumerate(executor.forward([*map(torch.no_grad(), rerun), *kept])))
    leaves = [each.detach().requires_grad_() for each in vectors.values()]
    loss = loss_of(torch.cat(leaves))
    (loss * scale).backward()

    def with_graph(number: int) -> torch.Tensor:
        if number < len(rerun):
            return rerun[number]()
        before_backward()
        return vectors.pop(number)

    # The newest goes first. That frees the kept activations, and is the order in which FSDP2 prefetches blocks.
    order = range(len(leaves))[::-1]
    gradients = [cast(torch.Tensor, leaves[number].grad) for number in order]
    executor.backward([partial(with_graph, number) for number in order], gradients)
    return loss.detach()
