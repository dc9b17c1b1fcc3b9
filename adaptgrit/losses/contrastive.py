"""The contrastive loss over a step's whole batch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F


def contrastive_loss(
    queries: torch.Tensor,
    passages: torch.Tensor,
    positives: Sequence[int],
    masked: Sequence[tuple[int, int]],
    temperature: float,
) -> torch.Tensor:
    """Mean cross-entropy of each query's positive among all passages.

    `queries` [num_queries, dim] and `passages` [num_passages, dim] are fp32 unit vectors. `masked` lists the
    (query, passage) pairs that are known to match too, and so must not count as negatives.
    """
    scores = queries @ passages.T / temperature
    if masked:
        rows, columns = torch.tensor(masked, device=scores.device).T
        scores = scores.index_put((rows, columns), scores.new_tensor(-torch.inf))
    return F.cross_entropy(scores, torch.tensor(positives, device=scores.device))
