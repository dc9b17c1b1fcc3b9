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
    masked: Sequence[tuple[int, np.ndarray]],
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


def queries_per_tile(num_passages: int) -> int:
    return max(1, SCORES_PER_TILE // num_passages)


def truncated(vectors: torch.Tensor, dim: int | None) -> torch.Tensor:
    return vectors if dim is None else F.normalize(vectors[:, :dim], dim=-1)


def _loss_at_one_size(
    queries: torch.Tensor,
    passages: torch.Tensor,
    positives: Sequence[int],
    masked: Sequence[tuple[int, np.ndarray]],
    temperature: float,
) -> torch.Tensor:
    """Mean cross-entropy of each query's positive among all passages.

    `queries` [num_queries, dim] and `passages` [num_passages, dim] are fp32 unit vectors. `masked` lists
    queries with the passages that are known to match them, and so must not count as negatives. The similarity matrix
    and its mask exist a tile of queries at a time, and each tile is computed again for its gradient.
    """
    num_rows = queries_per_tile(len(passages))
    masked_by_tile: dict[int, list[tuple[int, np.ndarray]]] = {}
    for row, columns in masked:
        masked_by_tile.setdefault(row // num_rows, []).append((row % num_rows, columns))

    def tile_loss(tile: torch.Tensor, candidates: torch.Tensor, number: int) -> torch.Tensor:
        scores = tile @ candidates.T / temperature
        targets = np.array(positives[number * num_rows : (number + 1) * num_rows])
        if number in masked_by_tile:
            mask = np.zeros(scores.shape, bool)
            for row, columns in masked_by_tile[number]:
                mask[row][columns] = True
                mask[row, targets[row]] = False
            scores = scores.masked_fill(to_device(mask, scores.device), -torch.inf)
        return F.cross_entropy(scores, to_device(targets, scores.device), reduction="sum")

    sums = [
        checkpoint(tile_loss, tile, passages, number, use_reentrant=False, preserve_rng_state=False)
        for number, tile in enumerate(queries.split(num_rows))
    ]
    return torch.stack(sums).sum() / len(queries)
