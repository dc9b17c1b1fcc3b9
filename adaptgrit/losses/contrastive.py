"""The contrastive loss over a step's whole batch."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from adaptgrit.dataset.packing import to_device

SCORES_PER_TILE = 2**23


def contrastive_loss(
    queries: torch.Tensor,
    passages: torch.Tensor,
    positives: Sequence[int],
    masked: Sequence[tuple[int, int]],
    temperature: float,
    dims: Sequence[int] = (),
) -> torch.Tensor:
    """The loss of whole vectors or, with Matryoshka `dims` (Kusupati et al. 2022), its mean over those sizes too.

    A mean, unlike a sum, leaves the balance with the language loss as it was.
    """
    sides = [(queries, passages)] + [
        (truncated(queries, dim), truncated(passages, dim)) for dim in sorted(set(dims)) if dim < queries.shape[1]
    ]
    return torch.stack([_loss_at_one_size(*pair, positives, masked, temperature) for pair in sides]).mean()


def truncated(vectors: torch.Tensor, dim: int | None) -> torch.Tensor:
    return vectors if dim is None else F.normalize(vectors[:, :dim], dim=-1)


def _loss_at_one_size(
    queries: torch.Tensor,
    passages: torch.Tensor,
    positives: Sequence[int],
    masked: Sequence[tuple[int, int]],
    temperature: float,
) -> torch.Tensor:
    """Mean cross-entropy of each query's positive among all passages.

    `queries` [num_queries, dim] and `passages` [num_passages, dim] are fp32 unit vectors. `masked` lists the
    (query, passage) pairs that are known to match too, and so must not count as negatives. The similarity matrix
    exists a tile of queries at a time, and each tile is computed again for its gradient.
    """
    num_rows = max(1, SCORES_PER_TILE // len(passages))
    masked_by_tile: dict[int, list[tuple[int, int]]] = {}
    for row, column in masked:
        masked_by_tile.setdefault(row // num_rows, []).append((row % num_rows, column))

    def tile_loss(tile: torch.Tensor, candidates: torch.Tensor, number: int) -> torch.Tensor:
        scores = tile @ candidates.T / temperature
        if number in masked_by_tile:
            rows, columns = to_device(np.array(masked_by_tile[number]), scores.device).T
            scores = scores.index_put((rows, columns), scores.new_full((), -torch.inf))
        targets = to_device(np.array(positives[number * num_rows : (number + 1) * num_rows]), scores.device)
        return F.cross_entropy(scores, targets, reduction="sum")

    sums = [
        checkpoint(tile_loss, tile, passages, number, use_reentrant=False, preserve_rng_state=False)
        for number, tile in enumerate(queries.split(num_rows))
    ]
    return torch.stack(sums).sum() / len(queries)
