"""Pools hidden states into one unit vector per text, in the same way as sentence-transformers."""

import torch
import torch.nn.functional as F

from adaptgrit.config.settings import Pooling
from adaptgrit.dataset.batching.packing import PackedBatch


def pool(hidden: torch.Tensor, batch: PackedBatch, method: Pooling) -> torch.Tensor:
    """Pool hidden states of [num_tokens, dim] into fp32 unit vectors of [num_sequences, dim].

    The weighted sum is not divided by the total weight, because normalising gives the same vector as for the mean.
    """
    weights = _token_weights(batch, method).float()
    # A sum per sequence is deterministic on CUDA, which index_add is not.
    sums = [states.sum(0) for states in (hidden.float() * weights[:, None]).split(batch.lengths)]
    return F.normalize(torch.stack(sums), dim=-1)


def truncate_vectors(vectors: torch.Tensor, dim: int | None) -> torch.Tensor:
    """Keep the first `dim` dimensions of each vector and normalise it again. None keeps the vectors as they are."""
    return vectors if dim is None else F.normalize(vectors[:, :dim], dim=-1)


def _token_weights(batch: PackedBatch, method: Pooling) -> torch.Tensor:
    """Return each token's weight in its sequence's pooled vector."""
    starts = batch.positions == 0
    if method == "mean":
        return batch.mask
    if method == "weightedmean":
        return batch.mask * (batch.positions + 1)
    if method == "lasttoken":
        return starts.roll(-1)
    # cls is the first token after the instruction.
    return batch.mask & (starts | ~batch.mask.roll(1))
