"""Checks whether a model can learn to generate the stop token that should end its replies."""

import torch

_ROWS_PER_CHUNK = 8192
# Two rows count as duplicates within this fraction of the median distance from a row to the mean row. Rows that close
# give nearly equal logits for any input.
_DUPLICATE_DISTANCE = 0.1


def is_untrained(head: torch.Tensor, token: int) -> bool:
    """Return whether the token's LM-head row looks untrained: near zero, near the mean row, or a duplicate of another.

    Adapters leave the head frozen, so no training could make such a token likelier than its duplicate, or than the best
    of the rows that it is the mean of.
    """
    if token >= len(head):
        return True
    row = head[token].float()
    sample = head[:: max(1, len(head) // _ROWS_PER_CHUNK)].float()
    mean = sample.mean(0)
    threshold = _DUPLICATE_DISTANCE * (sample - mean).norm(dim=1).median()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_ROWS_PER_CHUNK)])
    return bool(row.norm() <= threshold or (row - mean).norm() <= threshold or (distances <= threshold).sum() > 1)
